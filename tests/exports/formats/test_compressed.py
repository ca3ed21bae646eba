import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.evals import EXPERTS, lively_model, planned, uneven_rows
from support.jobs import export_warnings, write_export
from transformers import AutoModelForCausalLM

from outlast.errors import InputError, OutlastError
from outlast.exports.formats.compressed import FP8, W4A8
from outlast.models.hub.files import model_digest
from outlast.models.loading.loader import load_folder
from outlast.text import score_text

# The root-mean-square error that each format may leave in normally distributed weights, as a share of theirs.
ERRORS = {"int8": 0.008, "fp8": 0.035, "int4": 0.11, "w4a8": 0.11}


def written(base, folder, **export):
    plan = planned(base, exports={"it": export})
    folder.mkdir()
    write_export(plan.job, "it", None, folder)
    return plan, folder


@pytest.fixture(scope="module", params=["llama", "qwen3_moe", "mixtral", "gpt_neox"])
def unquantized(request, tmp_path_factory):
    """A plan with an export in each format, and the weights of its model."""
    base = lively_model(tmp_path_factory.mktemp("base"), request.param, **EXPERTS)
    plan = planned(base, exports={name: {"format": name} for name in ERRORS})
    return plan, AutoModelForCausalLM.from_pretrained(base).state_dict()


@pytest.mark.parametrize("format", ERRORS)
def test_every_layer_is_quantized_and_read_back_near_its_value(tmp_path, format, unquantized):
    plan, weights = unquantized
    write_export(plan.job, format, None, tmp_path)
    loaded = load_folder(plan.job.model_spec, tmp_path, plan.tokenizer, "fp32", "cpu").state_dict()
    for name, weight in weights.items():
        error = (loaded[name] - weight).norm() / weight.norm().clamp(min=1e-9)
        rounded = ".layers." in name and weight.ndim > 1 and not name.endswith(".gate.weight")
        assert ERRORS[format] / 3 < error < ERRORS[format] if rounded else error < 0.002, name


def test_the_default_group_shrinks_to_fit_and_a_chosen_one_must_fit(tmp_path):
    base = lively_model(tmp_path / "base", "llama", hidden_size=48)
    _, folder = written(base, tmp_path / "export", format="int4")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (config["config_groups"]["group_0"]["weights"]["group_size"], config["ignore"]) == (16, ["lm_head"])
    assert sum(name.endswith("weight_packed") for name in load_file(folder / "model.safetensors")) == 14
    with pytest.raises(InputError, match=r"is 48 wide.*one of 2, 4, 8, 16\.") as caught:
        export_warnings(planned(base, exports={"it": {"format": "w4a8", "group_size": 32}}))
    assert caught.value.key == "exports.it.group_size"


def test_no_layer_is_left_out_in_silence(tmp_path):
    exports = {"it": {"format": "int8"}}
    with pytest.raises(InputError, match="only linear layers"):
        export_warnings(planned(lively_model(tmp_path / "gpt2", "gpt2"), exports=exports))
    (warning,) = export_warnings(planned(lively_model(tmp_path / "moe", "qwen3_moe", **EXPERTS), exports=exports))
    assert "model.layers.*.mlp.gate unquantized" in warning


def test_a_quantized_model_is_not_exported_again(tmp_path):
    _, folder = written(lively_model(tmp_path / "base"), tmp_path / "export", format="int8")
    with pytest.raises(InputError, match="stored quantized"):
        export_warnings(planned(folder, exports={"it": {"format": "int4"}}))


@pytest.mark.parametrize("format", ERRORS)
def test_zeros_stay_zeros_and_nan_is_refused(tmp_path, format):
    base, name = lively_model(tmp_path / "base"), "model.layers.0.mlp.up_proj.weight"
    weights = {key: tensor.clone() for key, tensor in load_file(base / "model.safetensors").items()}
    weights[name][:3] = 0
    save_file(weights, base / "model.safetensors")
    plan, folder = written(base, tmp_path / "export", format=format)
    assert not load_folder(plan.job.model_spec, folder, plan.tokenizer, "fp32", "cpu").state_dict()[name][:3].any()
    weights[name][5, 5] = float("nan")
    save_file(weights, base / "model.safetensors")
    with pytest.raises(OutlastError, match=r"up_proj\.weight holds NaN"):
        written(base, tmp_path / "broken", format=format)


def test_the_card_has_both_scores_and_no_local_path_or_markup(tmp_path, run_job):
    job = {
        "name": "<script>a|b",
        "model": {"pretrained": lively_model(tmp_path / "base")},
        "evals": {"val": {"type": "loss", "data": uneven_rows(tmp_path / "rows.jsonl")}},
        "exports": {"it": {"format": "int4"}},
    }
    status = run_job(job).status()
    before, after = status["evals"][0]["metrics"]["loss"], status["exports"][0]["metrics"]["val/loss"]
    card = (tmp_path / "run/exports/it/README.md").read_text()
    line = next(line for line in card.splitlines() if line.startswith("| val/loss | 7 |"))
    texts = (
        score_text(before, status["evals"][0]["spread"]["loss"]),
        score_text(after, status["exports"][0]["spread"]["val/loss"]),
    )
    assert before != after and all(text in line for text in texts)
    assert model_digest(str(tmp_path / "base")) in card and "Groups of 32, asymmetric" in card and "kB" in card
    assert str(tmp_path) not in card and "<script>" not in card


@pytest.mark.parametrize("format", ["fp8", "w4a8"])
def test_the_inputs_of_both_matmuls_of_an_expert_are_rounded_when_it_is_scored(tmp_path, format):
    def rounded(values):
        largest = values.abs().amax(-1, keepdim=True)
        if format == "fp8":
            return (values / (largest / 448)).to(torch.float8_e4m3fn).float() * (largest / 448)
        return (values / (largest / 127.5)).round().clamp(-128, 127) * (largest / 127.5)

    plan, folder = written(lively_model(tmp_path / "base", "qwen3_moe", **EXPERTS), tmp_path / "it", format=format)
    model = {"fp8": FP8, "w4a8": W4A8}[format].load(plan.job.model_spec, folder, plan.tokenizer, "fp32", "cpu")
    experts = model.model.layers[0].mlp.experts.float()
    inputs = torch.randn(5, experts.gate_up_proj.shape[-1], generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        gate, up = (rounded(inputs) @ experts.gate_up_proj[1].T).chunk(2, -1)
        expected = rounded(torch.nn.functional.silu(gate) * up) @ experts.down_proj[1].T
        actual = experts(inputs, torch.ones(5, 1, dtype=torch.long), torch.ones(5, 1))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
