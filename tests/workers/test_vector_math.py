"""MKL's vector math has looked at the processor before any of our threads can race to make it."""

import os

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs a build of torch with MKL")


def cosine_error(*_):
    # If MKL has yet to look, this makes it see what the loser of the race sees.
    os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
    angles = torch.linspace(0, 40, 1000)
    return {"error": (angles.cos() - angles.double().cos()).abs().max().item()}


def loop(ctx):
    ctx.report(1, cosine_error(), checkpoint={"nothing": torch.zeros(1)})


def test_the_first_cosine_of_a_rank_and_of_an_eval_is_accurate(run_job):
    evals = {"first": {"type": "python", "function": f"{__file__}:cosine_error"}}
    run = run_job({"entrypoint": f"{__file__}:loop", "evals": evals})
    (step,), (scored,) = run.metrics(), run.status()["evals"]
    assert step["error"] < 1e-6 and scored["metrics"]["error"] < 1e-6
