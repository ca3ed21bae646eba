"""An update far smaller than a step of bf16 reaches scores and exports."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.evals import EXPERTS, moved_weights, planned, uneven_rows
from support.jobs import write_export
from support.models import tiny_model
from transformers import AutoModelForCausalLM

from outlast.exports.formats import FORMATS
from outlast.exports.kept_update import kept_update_share
from outlast.exports.quantize.schemes import QuantScheme, quantize, quantize_stochastically_if_on_grid
from outlast.inference.local import make_sampler
from outlast.inference.sampler import CompletionRequest
from outlast.job.identity import is_scored_as_now, rows_key, work_keys
from outlast.job.loader import read_job
from outlast.kernels.forward import Forward
from outlast.models.loading.loader import build_model, load_folder, load_model, trained_weights
from outlast.models.sample import Sample
from outlast.runs.journal.metadata import RunMetadata
from outlast.workers.run_inputs import export_source_of

WIDE = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
TOKENS = torch.arange(40, 70)[None]
EXPORTS = {
    "hf": {},
    "fp16": {"dtype": "fp16"},
    "fp32": {"dtype": "fp32"},
    "gguf_f16": {"format": "gguf", "quantization": "f16"},
    "gguf_bf16": {"format": "gguf", "quantization": "bf16"},
}
TRAININGS = {
    "full": ("qwen3", {}, {}),
    "lora": ("qwen3", {}, {"lora": {}}),
    "dora": ("qwen2", {}, {"lora": {"dora": True}}),
    "ends": ("llama", {"tie_word_embeddings": True}, {"lora": {"targets": ["embed_tokens", "lm_head", "up_proj"]}}),
    "experts": ("qwen3_moe", EXPERTS, {"lora": {}}),
}


def nudged(tmp_path, training, exports=None, size=2e-5):
    """A plan on a model in bf16, and a checkpoint whose weights have moved by about `size`."""
    model_type, config, settings = TRAININGS[training]
    base = tiny_model(tmp_path / "base", model_type, **WIDE | config)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    data = {"train": uneven_rows(tmp_path / "rows.jsonl")}
    plan = planned({"pretrained": str(base), **settings}, data=data, train={"precision": "bf16"}, exports=exports or {})
    weights = trained_weights(build_model(plan.job.model_spec, plan.tokenizer, "fp32", "cpu"))
    sizes = {name: size * (4 if "lora_B" in name else 0.25 if "embedding_A" in name else 1) for name in weights}
    return plan, {name: it.detach() + sizes[name] * torch.randn_like(it) for name, it in weights.items()}


def exported(plan, name, weights, folder):
    folder.mkdir()
    write_export(plan.job, name, weights, folder, "bf16")
    return folder


def share_along(found, start, exact):
    """Of the change from `start` to `exact`, by the same names."""
    along = sum(((found[name].float() - start[name]) * (exact[name] - start[name])).sum() for name in exact)
    return (along / sum((exact[name] - start[name]).square().sum() for name in exact)).item()


def in_fp32(plan, weights):
    return load_model(plan.job.model_spec, plan.tokenizer, weights, "fp32", "cpu").state_dict()


@pytest.mark.parametrize("training", TRAININGS)
def test_the_default_export_keeps_the_update_in_bf16_with_the_same_bytes_every_time(tmp_path, training):
    plan, weights = nudged(tmp_path, training, {"hf": {}})
    first, threads = exported(plan, "hf", weights, tmp_path / "first"), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        second = exported(plan, "hf", weights, tmp_path / "second")
    finally:
        torch.set_num_threads(threads)
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    stock = AutoModelForCausalLM.from_pretrained(first)
    start, exact = in_fp32(plan, None), in_fp32(plan, weights)
    assert stock.dtype == torch.bfloat16
    assert share_along({name: it.bfloat16() for name, it in exact.items()}, start, exact) < 0.4
    assert share_along(stock.state_dict(), start, exact) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("training", ["full", "lora"])
def test_every_unquantized_export_keeps_the_update_in_its_files_and_as_it_is_scored(tmp_path, training):
    plan, weights = nudged(tmp_path, training, EXPORTS)
    start, exact = in_fp32(plan, None), in_fp32(plan, weights)
    source = export_source_of(plan.job, plan.tokenizer, weights, RunMetadata(precision="bf16"))
    for name, export in plan.job.exports.items():
        folder = exported(plan, name, weights, tmp_path / name)
        assert kept_update_share(source, export, folder) == pytest.approx(1, abs=0.1), name
        scored = FORMATS[export.format].load(plan.job.model_spec, folder, plan.tokenizer, "bf16", "cpu")
        assert share_along(scored.state_dict(), start, exact) == pytest.approx(1, abs=0.1), name
    file = tmp_path / "fp32/model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(file).items()}, file)
    assert kept_update_share(source, plan.job.exports["fp32"], file.parent) < 0.4


def test_a_quantized_export_keeps_the_update_of_what_it_does_not_quantize(tmp_path):
    plan, weights = nudged(tmp_path, "full", {"int8": {"format": "int8"}}, size=5e-5)
    stored = load_file(exported(plan, "int8", weights, tmp_path / "int8") / "model.safetensors")
    ends = {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert share_along(stored, in_fp32(plan, None), ends) == pytest.approx(1, abs=0.1)


def test_weights_that_have_moved_far_are_stored_as_training_computed_with_them(tmp_path):
    plan, weights = nudged(tmp_path, "full", {"hf": {}}, size=0.05)
    stored = load_file(exported(plan, "hf", weights, tmp_path / "hf") / "model.safetensors")
    torch.testing.assert_close(stored, {name: it.bfloat16() for name, it in weights.items()}, atol=0, rtol=0)


GRIDS = {
    "int8": QuantScheme(8, False, None, True),
    "fp8": QuantScheme(8, True, None, True),
    "int4": QuantScheme(4, False, 32, False),
    "q4_0": QuantScheme(4, False, 32, True, is_ggml=True),
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_quantizing_keeps_the_update_of_a_model_that_began_on_the_same_grid(grid):
    torch.manual_seed(0)
    drawn, update = torch.randn(2, 512, 1024) * 0.1
    update *= 0.002 if grid.bits == 8 else 0.01
    start = quantize("it", drawn, grid, torch.bfloat16).dequantize().bfloat16().float()

    def kept(stored):
        return share_along({"it": stored.dequantize()}, {"it": start}, {"it": start + update})

    assert kept(quantize("it", start + update, grid, torch.bfloat16)) < 0.6
    assert kept(quantize_stochastically_if_on_grid("it", start + update, grid, torch.bfloat16)) == pytest.approx(
        1, abs=0.1
    )
    assert quantize_stochastically_if_on_grid("it", drawn.bfloat16() + update, grid, torch.bfloat16) is None
    drawn[:, ::32] *= 10_000
    assert grid.is_float or quantize_stochastically_if_on_grid("it", drawn, grid, torch.bfloat16) is None


def test_an_fp8_export_of_a_model_that_was_unpacked_from_fp8_keeps_the_update(tmp_path):
    plan, weights = nudged(tmp_path, "lora", {"fp8": {"format": "fp8"}}, size=2e-4)
    file = tmp_path / "base/model.safetensors"
    start = {
        name: quantize(name, it, GRIDS["fp8"], torch.bfloat16).dequantize().bfloat16() if "proj" in name else it
        for name, it in load_file(file).items()
    }
    save_file(start, file)
    stored = load_file(exported(plan, "fp8", weights, tmp_path / "fp8") / "model.safetensors")
    exact = {name: it for name, it in in_fp32(plan, weights).items() if "proj" in name}
    found = {name: stored[name].float() * stored[f"{name}_scale"] for name in exact}
    assert share_along(found, start, exact) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("training", ["dora", "ends", "experts"])
def test_adapters_that_are_merged_to_be_scored_keep_their_update(tmp_path, training):
    plan, weights = nudged(tmp_path, training)
    scored = load_model(plan.job.model_spec, plan.tokenizer, weights, "bf16", "cpu").state_dict()
    merged = {name: it for name, it in in_fp32(plan, weights).items() if name in scored}
    assert share_along(scored, in_fp32(plan, None), merged) == pytest.approx(1, abs=0.1)


def test_a_layer_adds_its_adapter_before_its_output_is_rounded(tmp_path):
    plan, weights = nudged(tmp_path, "lora", {"adapter": {"format": "adapter"}})
    spec, path = plan.job.model_spec, "model.layers.0.mlp.up_proj"
    folder = exported(plan, "adapter", weights, tmp_path / "adapter")
    x = torch.randn(4, 200, 128).bfloat16()
    start, exact = (x.float() @ in_fp32(plan, it)[f"{path}.weight"].T for it in (None, weights))
    for model in (
        load_model(spec, plan.tokenizer, weights, "bf16", "cpu"),
        load_folder(spec, folder, plan.tokenizer, "bf16", "cpu"),
    ):
        layer = model.get_submodule(path)
        by_peft = type(layer).forward(layer, x)
        assert share_along({"y": by_peft}, {"y": start}, {"y": exact}) < 0.4
        assert share_along({"y": layer(x)}, {"y": start}, {"y": exact}) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("training", ["lora", "full"])
def test_a_checkpoint_is_scored_and_generates_as_its_training_computed(tmp_path, training):
    plan, weights = nudged(tmp_path, training, size=2e-4)
    trained = build_model(plan.job.model_spec, plan.tokenizer, "bf16", "cpu").eval()
    for name, weight in trained_weights(trained).items():
        weight.data = weights[name]
    scored = load_model(plan.job.model_spec, plan.tokenizer, weights, "bf16", "cpu")
    rows = [Sample(TOKENS[0].numpy(), TOKENS[0].numpy() > 40)]
    assert torch.equal(*(Forward(it, "bf16", "fused").token_log_probs(rows, 1) for it in (trained, scored)))
    requests = [CompletionRequest(TOKENS[0].tolist(), 6)]
    samplers = make_sampler(scored, plan.tokenizer), make_sampler(trained, plan.tokenizer, dtype=torch.bfloat16)
    assert samplers[0].complete(requests)[0].tokens == samplers[1].complete(requests)[0].tokens
    assert scored(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt2", "gpt_neox", "olmo2"])
def test_norms_that_rounding_would_take_back_are_scored_in_fp32(tmp_path, model_type):
    plan = planned(tiny_model(tmp_path / "base", model_type), data={"train": uneven_rows(tmp_path / "rows.jsonl")})
    start = trained_weights(build_model(plan.job.model_spec, plan.tokenizer, "fp32", "cpu"))
    norms = [name for name in start if name.endswith(("norm.weight", "ln_f.weight"))]
    weights = {name: torch.full_like(it, 0.5001) if name in norms else it.detach() for name, it in start.items()}
    model = load_model(plan.job.model_spec, plan.tokenizer, weights, "bf16", "cpu")
    wide = [name for name in norms if len(start[name]) > 8]
    assert wide and all(torch.equal(model.get_parameter(name), weights[name]) for name in wide)
    assert model.dtype == model(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"lora": {"targets": ["lm_head"]}}),
        ("llama", {"lora": {"dropout": 0.5}, "quantize": "nf4"}),
        ("llama", {"lora": {}, "add_tokens": ["<new>"]}),
        ("qwen2", {"lora": {}}),
        ("gpt2", {"lora": {}}),
    ],
    ids=str,
)
def test_adapters_in_bf16_give_the_logits_that_they_give_in_fp32(tmp_path, model_type, settings):
    base = tiny_model(tmp_path / "base", model_type, tie_word_embeddings=True, hidden_size=64, initializer_range=0.1)
    plan = planned({"pretrained": str(base), **settings}, data={"train": uneven_rows(tmp_path / "rows.jsonl")})
    spec, weights = plan.job.model_spec, moved_weights(plan)
    start, exact = (load_model(spec, plan.tokenizer, it, "fp32", "cpu")(TOKENS).logits for it in (None, weights))
    model = load_model(spec, plan.tokenizer, weights, "bf16", "cpu")
    model.tie_weights()
    assert (model(TOKENS).logits - exact).norm() < 0.2 * (start - exact).norm()


def test_an_adapter_that_a_run_starts_from_is_merged_with_its_update(tmp_path):
    plan, weights = nudged(tmp_path, "lora", {"adapter": {"format": "adapter"}})
    later = planned(exported(plan, "adapter", weights, tmp_path / "adapter"), exports={"hf": {}})
    assert share_along(in_fp32(later, None), in_fp32(plan, None), in_fp32(plan, weights)) == pytest.approx(1, abs=0.1)


def test_only_the_keys_of_adapters_in_16_bits_carry_a_version_of_their_scoring():
    def job_and_key(precision, **model):
        given = {"model": {"pretrained": "a/b", **model}, "data": {"train": "rows.jsonl"}, "evals": {"val": {}}}
        job = read_job(given | {"train": {"precision": precision}})
        return job, work_keys(job, {"val": "rows"})["eval/val"]

    job, key = job_and_key("auto", lora={})
    assert rows_key(key) == job_and_key("bf16")[1] == job_and_key("fp32", lora={})[1] != key
    assert is_scored_as_now(job, "val", key) and not is_scored_as_now(job, "val", rows_key(key))
