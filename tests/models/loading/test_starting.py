"""Starting from an adapter, from a checkpoint that is stored quantized, and with more tokens than the model has."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support.families import export_here, logits_of, save_shallow, stock_model, train_here
from support.jobs import spec_of
from support.training import learner_of, plan_of, small_job, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.models.loading import nf4
from outlast.models.loading.loader import load_trained
from outlast.workers.prepare import prepare

BOTH = {name: {"format": name} for name in ("hf", "adapter")}


@pytest.fixture
def job_on(tmp_path):
    def job_on(start, exports=None, **model):
        rows = tmp_path / "rows.jsonl"
        rows.exists() or write_rows(rows, 3)
        return small_job(start, rows, model=model, train={"lr": 3e-3}, exports=exports or {"hf": {"format": "hf"}})

    return job_on


def same(ours, theirs, **options):
    torch.testing.assert_close(logits_of(ours, **options), logits_of(theirs, **options), atol=2e-4, rtol=0)


def save_adapter(base, folder, model=None, **settings):
    config = LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    adapted = get_peft_model(model or stock_model(base), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("lora", [{}, {"rank": 16}, None], ids=["continued", "under new adapters", "merged"])
def test_training_starts_from_what_an_adapter_had_learned(lora, job_on, tmp_path):
    theirs = save_adapter(save_shallow(tmp_path / "base", "qwen3"), tmp_path / "theirs")
    job = job_on(tmp_path / "theirs", BOTH if lora == {} else None, lora=lora)
    plan = plan_of(job)
    same(learner_of(plan).strategy.model, theirs)
    same(load_trained(spec_of(plan.job), plan.tokenizer, None, "fp32", "cpu"), theirs)
    plan, learner, _ = train_here(job)
    same(stock_model(export_here(plan, learner, "hf", tmp_path / "hf")), learner.strategy.model)
    if lora == {}:
        assert plan.job.model.lora.rank == 4
        folder = export_here(plan, learner, "adapter", tmp_path / "adapter")
        same(AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32), learner.strategy.model)
    elif lora:
        with pytest.raises(InputError, match="would fit no stored model"):
            prepare(read_job(job | {"exports": BOTH}))


def test_an_adapter_of_the_text_model_alone_fits_the_model_with_its_tower(job_on, tmp_path):
    base = save_shallow(tmp_path / "base", "qwen3_5")
    text_only = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, use_kernels=False)
    theirs = save_adapter(base, tmp_path / "theirs", text_only)
    same(learner_of(plan_of(job_on(tmp_path / "theirs", lora={}))).strategy.model, theirs)


def test_an_adapter_of_another_model_is_refused(job_on, tmp_path):
    save_adapter(save_shallow(tmp_path / "base", "qwen3"), tmp_path / "theirs")
    save_shallow(tmp_path / "base", "qwen3", hidden_size=32)
    for lora in ({}, None):
        with pytest.raises(InputError, match="the adapter does not fit this qwen3 model"):
            prepare(read_job(job_on(tmp_path / "theirs", lora=lora)))


def store(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def in_nf4(folder):
    nf4.import_bitsandbytes()
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    plain = save_shallow(folder.with_name("plain"), "llama")
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, dtype=torch.float32)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(plain).save_pretrained(folder)
    return model.dequantize(torch.float32)


def in_fp8(folder):
    """As DeepSeek and Qwen publish it: a scale for each block, of which the last may be short."""
    tensors = load_file(save_shallow(folder, "qwen3_moe") / "model.safetensors")
    exact, stored = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            scales = torch.rand([-(-size // 24) for size in weight.shape]) * 1e-3 + 1e-3
            spread = torch.kron(scales, torch.ones(24, 24))[: len(weight), : weight.shape[1]]
            stored |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            exact[name] = stored[name].float() * spread
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    model = stock_model(folder)
    for weight in model.parameters():
        weight.data = weight.data.clone()
    (folder / "model.safetensors").unlink()
    store(folder, stored, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [24, 24]})
    return model


def in_mxfp4(folder):
    """As gpt-oss is published. transformers unpacks it for the comparison."""
    tensors = load_file(save_shallow(folder, "gpt_oss") / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 122, (experts, outputs, inputs // 32), dtype=torch.uint8)
    store(folder, {name: each.clone() for name, each in tensors.items()}, {"quant_method": "mxfp4"})
    return stock_model(folder).float()


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "whole"])
@pytest.mark.parametrize("stored", [in_nf4, in_fp8, in_mxfp4])
def test_a_checkpoint_that_is_stored_quantized_trains_from_its_own_values(stored, lora, job_on, tmp_path):
    theirs = stored(tmp_path / "start")
    job = job_on(tmp_path / "start", {name: {"format": name} for name in ("hf", "int8")}, lora=lora)
    plan = plan_of(job)
    assert plan.job.model.quantize == ("nf4" if stored is in_nf4 and lora == {} else None)
    same(learner_of(plan).strategy.model, theirs)
    plan, learner, losses = train_here(job)
    assert losses[1] < losses[0]
    folder = export_here(plan, learner, "hf", tmp_path / "hf")
    assert "quantization_config" not in (folder / "config.json").read_text()
    same(stock_model(folder), learner.strategy.model)


def test_another_quantization_is_refused(job_on, tmp_path):
    start = save_shallow(tmp_path / "start", "llama")
    store(start, {"a": torch.zeros(1)}, {"quant_method": "awq"})
    with pytest.raises(InputError, match=r"stored quantized \(awq\), and only nf4, fp8 and mxfp4"):
        prepare(read_job(job_on(start)))


@pytest.mark.parametrize(
    ("model_type", "config", "model"),
    [
        ("llama", {"tie_word_embeddings": True}, {"lora": {}}),
        ("llama", {"tie_word_embeddings": False}, {"lora": {}}),
        ("llama", {}, {"lora": {}, "quantize": "nf4"}),
        ("llama", {}, {}),
        ("gemma3", {}, {"lora": {}}),
        ("gemma4_text", {}, {"lora": {}}),
    ],
)
def test_added_tokens_get_rows_that_are_trained(model_type, config, model, job_on, tmp_path):
    start = save_shallow(tmp_path / "start", model_type, **config)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Go <q>", "completion": "<plan>on"}))
    job = job_on(start, BOTH if model else None, add_tokens=["<q>", "<plan>"], **model)
    old = stock_model(start)
    begun = logits_of(learner_of(plan_of(job)).strategy.model)
    if "quantize" not in model:
        torch.testing.assert_close(begun[..., :257], logits_of(old), atol=1e-5, rtol=0)
    plan, learner, _ = train_here(job, 5)
    folder = export_here(plan, learner, "hf", tmp_path / "hf")
    assert AutoTokenizer.from_pretrained(folder).encode("<q><plan>") == [257, 258]
    exported = stock_model(folder)
    same(exported, learner.strategy.model, last=257)
    for ends in ("get_input_embeddings", "get_output_embeddings"):
        rows, before = getattr(exported, ends)().weight, getattr(old, ends)().weight
        assert (rows[257:] - before.mean(0)).abs().amax(1).min() > 3e-3
        assert torch.equal(rows[:257], before) == bool(model)
    if model == {"lora": {}} and model_type == "llama":
        folder = export_here(plan, learner, "adapter", tmp_path / "adapter")
        same(AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32), exported, last=257)


def test_dpo_holds_a_model_near_the_adapter_that_it_starts_from(run_job, tmp_path):
    save_adapter(save_shallow(tmp_path / "base", "qwen3"), tmp_path / "theirs")
    job = small_job(
        tmp_path / "theirs",
        write_rows(tmp_path / "pairs.jsonl", 8, pairs=True),
        model={"lora": {}},
        data={"validation": 0.25},
        train={"duration": "2steps"},
        exports=BOTH,
    )
    run = run_job(job)
    assert run.state == "completed", run.status()["message"]
    assert next(run.metrics())["reward_chosen"] == pytest.approx(0, abs=1e-5)
