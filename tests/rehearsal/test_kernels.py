"""What the packed backend asks of a fake GPU in a step."""

import pytest
from rehearsal.reports import all_said, told
from support.models import tiny_model
from support.training import write_rows

pytestmark = pytest.mark.slow
ROWS = 12


def one_step(run_job, model, gpu, *overrides):
    job = {
        "model": {"pretrained": str(model)},
        "data": {"train": write_rows(model.parent / "rows.jsonl", ROWS), "validation": 0, "chat_template": "none"},
        "train": {"duration": "1steps", "batch_size": ROWS, "micro_batch_tokens": 4096},
        "compute": {"max_failures": 0, "env": {"HF_DEACTIVATE_ASYNC_LOAD": "1", "REHEARSAL_GPU": gpu}},
        "evals": {},
        "drift": False,
        "exports": {},
    }
    run = run_job(job, *overrides)
    status = run.status()
    assert (status["state"], status["facts"]["kernels"]) == ("completed", "packed"), all_said(run)
    assert not [warning for warning in status["warnings"] if "failed its trial" in warning]
    return told(run, "attempt 1")["calls"]


def test_a_t4_attends_to_all_rows_in_one_call_with_a_window_and_grouped_heads(run_job, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    calls = one_step(run_job, tiny_model(tmp_path / "model", "mistral", sliding_window=4, **sizes), "T4")
    assert 0 < calls["_efficient_attention_backward"] == calls["_efficient_attention_forward"] < ROWS
    assert not [name for name in calls if "scaled_dot_product" in name or "flash" in name]


def test_all_weights_of_a_mixture_are_trained_with_grouped_matmuls_in_bf16(run_job, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    assert one_step(run_job, tiny_model(tmp_path / "mixture", "qwen3_moe", **sizes), "H100")["_grouped_mm"]
