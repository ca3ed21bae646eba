"""Mixtures of experts, hybrids and models with a tower: from `check` to every export, judged by stock libraries."""

import json
from functools import cache

import pytest
import torch
from peft import AutoPeftModel, AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support.families import exports_here, logits_of, save_shallow, stock_model, stored_names, train_here
from support.jobs import spec_of
from support.training import small_job, write_rows

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.chat.byte_level import bytes_tokenizer
from outlast.models.sizes import model_sizes
from outlast.training.planning.dry_step import try_step
from outlast.training.planning.memory import state_bytes

EXPERTS = [
    "qwen3_moe",
    "qwen3_5_moe",
    "gpt_oss",
    "glm4_moe",
    "deepseek_v3",
    "llama4",
    "lfm2_moe",
    "jamba",
    "granitemoehybrid",
    "nemotron_h",
]
TOWERS = ["qwen3_5", "qwen3_5_moe", "llama4", "gemma3", "gemma4", "mistral3"]
ALL = list(dict.fromkeys([*EXPERTS, *TOWERS, "lfm2", "bamba", "falcon_h1", "zamba2"]))
FOR_CI = ["gpt_oss", "llama4", "qwen3_5_moe", "gemma3", "jamba"]
# How far rounding may move the logits, as a share of their norm, over four layers. Errors add up in squares.
ROUNDING = {"int8": 0.05, "fp8": 0.2, "int4": 0.45, "w4a8": 0.45}


def cases(names):
    return [pytest.param(name, marks=() if name in FOR_CI else pytest.mark.long) for name in names]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Gives the folder of a tiny model of a type. Tests share it, and only read it."""

    @cache
    def pretrained(model_type):
        folder = save_shallow(tmp_path_factory.mktemp(model_type), model_type)
        (folder / "preprocessor_config.json").write_text('{"size": 28}')
        return folder

    return pretrained


@pytest.fixture
def trained(pretrained, tmp_path):
    def trained(model_type, formats, **model):
        start = pretrained(model_type)
        exports = {name: {"format": name} for name in formats}
        job = small_job(start, write_rows(tmp_path / "rows.jsonl", 3), model=model, train={"lr": 3e-3}, exports=exports)
        plan, learner, losses = train_here(job, 3)
        assert losses[-1] < losses[0]
        folders = exports_here(plan, learner, {name: tmp_path / name for name in formats})
        return start, plan, learner.strategy.model, folders

    return trained


def changed_tensors(start, export):
    before, after = (load_file(folder / "model.safetensors") for folder in (start, export))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("model_type", cases(ALL))
def test_default_lora_reaches_every_export(model_type, trained):
    start, _, model, folders = trained(model_type, ["hf", "adapter", *ROUNDING], lora={})
    starting_model = stock_model(start)
    ours = logits_of(model)
    assert (ours - logits_of(starting_model)).abs().max() > 1e-3
    exported = stock_model(folders["hf"])
    assert type(exported) is type(starting_model)
    torch.testing.assert_close(logits_of(exported), ours, atol=1e-4, rtol=0)
    loader = AutoPeftModel if model_type in TOWERS else AutoPeftModelForCausalLM
    adapted = loader.from_pretrained(folders["adapter"], dtype=torch.float32, use_kernels=False)
    torch.testing.assert_close(logits_of(adapted), ours, atol=1e-4, rtol=0)
    depth_factor = min(1, exported.config.get_text_config().num_hidden_layers / 4) ** 0.5
    for name, share in ROUNDING.items():
        error = logits_of(stock_model(folders[name])) - ours
        assert 0 < error.norm() < share * depth_factor * ours.norm(), name

    changed = changed_tensors(start, folders["hf"])
    assert any("experts" in name or "input_linear" in name for name in changed) == (model_type in EXPERTS)
    assert not [name for name in changed if any(it in name for it in ("router", ".gate.", "vis", "multi_modal"))]
    for folder in folders.values():
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 28}'


@pytest.mark.parametrize("model_type", cases(ALL))
def test_nf4_trains_in_the_memory_that_was_expected_and_exports_what_it_saw(model_type, trained):
    start, plan, model, folders = trained(model_type, ["hf"], lora={}, quantize="nf4")
    assert any(weight.dtype == torch.uint8 for weight in model.parameters())
    torch.testing.assert_close(logits_of(stock_model(folders["hf"])), logits_of(model), atol=2e-4, rtol=0)
    assert stored_names(folders["hf"]) == stored_names(start)
    frozen = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert plan.sizes.trained_parameters == trained
    assert state_bytes(spec_of(plan.job), plan.sizes, "fp32", 2) == pytest.approx(frozen + 16 * trained, rel=0.05)


@pytest.mark.parametrize("model_type", cases(EXPERTS))
def test_named_targets_reach_experts_and_nothing_else(model_type, trained):
    start, _, model, folders = trained(model_type, ["hf"], lora={"targets": ["down_proj"], "dropout": 0.1})
    torch.testing.assert_close(logits_of(stock_model(folders["hf"])), logits_of(model), atol=1e-4, rtol=0)
    changed = changed_tensors(start, folders["hf"])
    assert any("experts" in name or "output_linear" in name for name in changed)
    assert all(any(it in name for it in ("down_proj", ".w2.", "output_linear")) for name in changed)


@pytest.mark.parametrize("model_type", cases(TOWERS))
def test_a_whole_model_is_tuned_beside_its_tower(model_type, trained):
    start, _, model, folders = trained(model_type, ["hf"])
    torch.testing.assert_close(logits_of(stock_model(folders["hf"])), logits_of(model), atol=1e-4, rtol=0)
    tower = {name for name in stored_names(start) if "vis" in name or "multi_modal" in name}
    changed = changed_tensors(start, folders["hf"])
    assert tower and not tower & changed and any("embed_tokens" in name for name in changed)
    configs = [json.loads((folder / "config.json").read_text()) for folder in (start, folders["hf"])]
    before, after = (config["vision_config"] for config in configs)
    assert before.items() <= after.items()
    assert after.keys() - before.keys() <= {"rope_theta", "torch_dtype"}, "the names that transformers 4 reads"


@pytest.mark.parametrize(
    ("model_type", "lora", "message"),
    [
        ("bamba", {"targets": ["out_proj"]}, "Mamba's kernels would go around its adapter"),
        ("gpt_oss", {"targets": ["down_proj"], "dora": True}, "DoRA cannot reach experts"),
        ("gemma3", {"targets": ["fc1"]}, "fc1 matches no linear layer"),
        ("xlnet", {}, "sees the tokens that it is to predict"),
    ],
)
def test_what_would_not_train_is_refused_by_check(model_type, lora, message, trained):
    with pytest.raises(InputError, match=message):
        trained(model_type, [], lora=lora)


@pytest.mark.parametrize("model_type", cases(["llama4", "deepseek_v3"]))
def test_a_model_larger_than_the_memory_is_tried_without_its_weights(model_type):
    config = {"model_type": "llama4_text", "num_local_experts": 128} if model_type == "llama4" else {}
    architecture = {"model_type": model_type, "num_hidden_layers": 4} | config
    spec = spec_of(read_job({"model": {"architecture": architecture}, "data": {"train": "text.txt"}}))
    assert model_sizes(spec, bytes_tokenizer()).parameters > 10**10
    assert try_step(spec, bytes_tokenizer()) == []
