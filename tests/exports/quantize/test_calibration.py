"""4-bit weights that are rounded for the user's own rows."""

import json

import pytest
import torch
from support.evals import planned, uneven_rows, write_rows
from support.families import save_shallow, save_tiny, stock_model
from support.jobs import export_warnings, write_export

from outlast.errors import InputError
from outlast.exports.formats import FORMATS
from outlast.exports.quantize import blocks
from outlast.exports.quantize.calibration import calibration_rows
from outlast.exports.quantize.schemes import QuantScheme, quantize
from outlast.job.loader import read_job
from outlast.workers.prepare import prepare
from outlast.workers.run_inputs import export_source_of


@pytest.mark.parametrize("is_ggml", [False, True])
@pytest.mark.parametrize("symmetric", [False, True])
def test_compensation_lowers_the_error_of_a_layers_outputs(symmetric, is_ggml):
    torch.manual_seed(0)
    weight, mixing = torch.randn(40, 160), torch.randn(160, 160) * torch.logspace(0, -2, 160)[:, None]
    seen, unseen = (torch.randn(800, 160) @ mixing for _ in range(2))
    errors = []
    for hessian in (None, seen.T @ seen / 800 + 0.01 * torch.eye(160)):
        found = quantize("w", weight, QuantScheme(4, False, 32, symmetric, is_ggml), torch.float16, hessian)
        assert found.levels.min() == -8 and found.levels.max() == 7
        errors.append((unseen @ (found.dequantize() - weight).T).norm())
    assert errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize(
    ("model_type", "export"),
    [
        ("llama", {"format": "int4"}),
        ("gemma3", {"format": "w4a8"}),
        ("qwen3_moe", {"format": "int4"}),
        ("llama4_text", {"format": "int4"}),
        ("qwen3", {"format": "gguf", "quantization": "q4_0"}),
    ],
)
def test_a_calibrated_export_is_nearer_the_model_on_rows_that_it_never_saw(model_type, export, tmp_path):
    start = save_shallow(tmp_path / "start", model_type)
    data = {"train": uneven_rows(tmp_path / "rows.jsonl", 60), "validation": 0.1}
    plan = planned(start, data=data, exports={"ours": export, "plain": export | {"calibration": "none"}})
    assert not [warning for warning in export_warnings(plan) if "calibrated" in warning]
    rows, errors = [torch.tensor(row.tokens[None].astype(int)) for (row,) in plan.data.validation], {}
    exact = stock_model(start).requires_grad_(False)
    exact_logits = [exact(input_ids=it).logits for it in rows]
    for name in plan.job.exports:
        (folder := tmp_path / name).mkdir()
        write_export(plan.job, name, None, folder)
        kind = FORMATS[export["format"]]
        model = kind.load(plan.job.model_spec, folder, plan.tokenizer, "fp32", "cpu")
        errors[name] = sum(
            (model(input_ids=it).logits - logits).norm() for it, logits in zip(rows, exact_logits, strict=True)
        )
        assert dict(kind.describe(plan.job.model_spec, folder))["Rounding"].startswith("GPTQ") == (name == "ours")
    assert errors["ours"] < 0.8 * errors["plain"]


def test_every_matrix_is_calibrated_with_one_block_in_memory(tmp_path, monkeypatch):
    data = {"train": uneven_rows(tmp_path / "rows.jsonl", 30)}
    plan = planned(save_tiny(tmp_path / "start", "qwen3_moe"), data=data, exports={"it": {"format": "int4"}})
    held, calibrated, drop = [], [], blocks.BlockRunner._unload_weights

    def dropping(self, part):
        held.append({name.split(".")[2] for name, it in self._model.named_parameters() if not it.is_meta})
        drop(self, part)

    def rounding(*arguments):
        calibrated.append(isinstance(arguments[-1], torch.Tensor))
        return quantize(*arguments)

    monkeypatch.setattr(blocks.BlockRunner, "_unload_weights", dropping)
    monkeypatch.setattr("outlast.exports.quantize.calibration.quantize", rounding)
    write_export(plan.job, "it", None, tmp_path)
    assert held == [{"weight"}, {"0"}, {"1"}, {"2"}] and calibrated == [True] * 4 * (4 + 4 * 3)


@pytest.mark.parametrize("own_file", [False, True])
def test_validation_rows_are_never_used(own_file, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "completion": "a"} for n in range(20)])
    export = {"format": "int4"} | ({"calibration": path} if own_file else {})
    plan = planned(
        save_tiny(tmp_path / "start", "llama"), data={"train": path, "validation": 0.25}, exports={"it": export}
    )
    rows = calibration_rows(export_source_of(plan.job), plan.job.exports["it"], "it")
    assert sorted(rows) == sorted(row.tokens.tolist() for (row,) in plan.data.train) and len(rows) == 15


def test_a_file_of_its_own_is_checked_and_is_part_of_the_export(tmp_path):
    export = {"format": "int4", "calibration": "other.jsonl"}
    job = {"model": {"pretrained": str(save_tiny(tmp_path / "start", "llama"))}, "exports": {"it": export}}
    (file := tmp_path / "job.yaml").write_text(json.dumps(job))
    with pytest.raises(InputError, match=r"other\.jsonl") as caught:
        prepare(read_job(file))
    assert caught.value.key == "exports.it.calibration"
    keys = set()
    for seed in (0, 1, 0):
        uneven_rows(tmp_path / "other.jsonl", seed=seed)
        keys.add(prepare(read_job(file)).keys["export/it"])
    assert len(keys) == 2
