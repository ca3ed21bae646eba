import pytest
from support.evals import planned
from support.models import tiny_model

from outlast.devices.cpu import Cpu
from outlast.models.precision import eval_precision, precision_for
from outlast.training.objectives import training_precision


@pytest.mark.parametrize(("model_type", "expected"), [("gemma3_text", "fp32"), ("llama", "fp16")])
def test_auto_is_never_fp16_for_a_model_that_overflows_it(tmp_path, monkeypatch, model_type, expected):
    job = planned(tiny_model(tmp_path, model_type)).job.changed(train={"precision": "auto"})
    monkeypatch.setattr(Cpu, "has_bf16", lambda _: False)
    monkeypatch.setattr(Cpu, "precision_without_bf16", "fp16")  # as on a T4
    assert training_precision(job, "cpu") == eval_precision("auto", job.model_spec, "cpu") == expected
    assert precision_for([job.model_spec], "fp16", "cpu") == "fp16"
