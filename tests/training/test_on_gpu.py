"""Whole jobs on CUDA. `make gpu` runs them."""

import pytest
import torch
from support.models import tiny_model
from support.runs import untimed_metrics

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(3000)))
    return {
        "model": {"pretrained": tiny_model(tmp_path / "model")},
        "data": {"train": tmp_path / "text.txt", "seq_len": 64},
        "train": {"duration": "40steps", "batch_size": 8, "lr": 1e-3},
        "checkpoint": {"keep_every": "20steps"},
        "compute": {"ranks": 1},
    }


def test_the_tuned_path_ends_where_the_plain_one_does(job, run_job, tmp_path):
    tuned, plain = (run_job(job, f"train.kernels={name}", dir=tmp_path / name).status() for name in ("auto", "plain"))
    assert (tuned["state"], tuned["facts"]["kernels"], tuned["facts"]["tuned_for"][:4]) == (
        "completed",
        "packed",
        "cuda",
    )
    losses = [status["exports"][0]["metrics"]["val/loss"] for status in (tuned, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_a_deterministic_run_continues_bit_for_bit(job, run_job, tmp_path):
    whole = run_job(job, "train.deterministic=true")
    rest = run_job(job, "train.deterministic=true", dir=tmp_path / "rest", parent=f"{whole.path}@20")
    assert untimed_metrics(rest) == untimed_metrics(whole)[20:]
