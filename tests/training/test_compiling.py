"""The compiler runs only before the first step, in the same way in every attempt, and never fails unseen."""

from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.gradients import random_model, random_rows
from support.models import tiny_model
from support.runs import untimed_metrics
from support.training import learner_of, plan_of, small_job, write_rows

from outlast.kernels.cpu import losses
from outlast.kernels.cuda.compiler import is_compiler_available, warming_up
from outlast.kernels.forward import Forward
from outlast.training import setup
from outlast.training.batch_source import FileSource

IN_RANK = Path(__file__).parents[1] / "support" / "compiling_rank.py"


@pytest.fixture
def job(tmp_path):
    """The fused backend has no `gelu`, so a CPU takes the packed backend, as a GPU does."""
    model = tiny_model(tmp_path / "model", num_hidden_layers=1, hidden_act="gelu")
    env = {"OUTLAST_TEST_IN_RANK": str(IN_RANK), "COMPILER_LOG": str(tmp_path / "compilations")}
    train = {"duration": "4steps", "batch_size": 4, "lr": 0.01}
    rows = write_rows(tmp_path / "rows.jsonl", 16)
    return small_job(model, rows, train=train, checkpoint={"every": "2steps"}, compute={"env": env, "max_failures": 0})


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [(), pytest.param(("compute.parallelism=fsdp",), marks=pytest.mark.long)])
def test_no_step_compiles_and_another_attempt_gets_the_same_kernels(sharding, job, run_job, tmp_path):
    overrides = (*sharding, "compute.ranks=2") if sharding else ()
    whole = run_job(job, *overrides)
    assert whole.status()["facts"]["gpu_kernels"] == "torch.compile", whole.status()["message"]
    rest = run_job(job, *overrides, dir=tmp_path / "rest", parent=f"{whole.path}@2")
    assert untimed_metrics(rest)[-2:] == untimed_metrics(whole)[-2:]
    assert set((tmp_path / "compilations").read_text().split()) == {"before"}


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["forward", pytest.param("backward", marks=pytest.mark.long)])
def test_one_ranks_compile_error_turns_the_compiler_off_for_all_and_is_no_failure(direction, job, run_job, tmp_path):
    run = run_job(job, "compute.ranks=2", f"compute.env.COMPILER_FAULT=1,{direction}")
    status = run.status()
    assert (status["state"], [attempt["cause"] for attempt in status["attempts"]]) == (
        "completed",
        ["fallback", "completed"],
    )
    assert status["facts"]["gpu_kernels"] == "" and status["changes"] == []
    assert any(f"no kernel for the {direction} pass" in warning for warning in status["warnings"])
    job["compute"]["env"] = {}
    assert untimed_metrics(run) == untimed_metrics(run_job(job, "compute.ranks=2", dir=tmp_path / "uncompiled"))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_the_graphs_of_the_warm_up_serve_passes_of_other_sizes(lora, monkeypatch):
    """The warm-up's loss has several chunks, and it has as many tokens as the model is wide."""
    calls = Counter()

    def counting(graph, _inputs):
        return lambda *arguments: (calls.update([graph]), graph(*arguments))[1]

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 1)
    forward = Forward(random_model("llama", lora=lora, hidden_size=512, num_hidden_layers=1), "fp32", "packed")
    forward.runner.compile()
    loss_of = forward.log_probs if lora is None else forward.summed_loss
    with warming_up(512):
        loss_of(random_rows(256, 256)).sum().backward()
    graphs = set(calls)
    assert len(graphs) >= 2
    for lengths in ((9,), (400, 400, 300)):
        calls.clear()
        loss_of(random_rows(*lengths)).sum().backward()
        assert set(calls) == graphs


@pytest.mark.parametrize("variable", ["TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE"])
def test_a_compiler_that_is_turned_off_is_not_recorded_as_in_use(variable, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)
    assert is_compiler_available()
    monkeypatch.setenv(variable, "1")
    assert not is_compiler_available()


def test_a_compiler_that_has_nothing_to_compile_is_not_recorded_as_in_use(job, run_job):
    status = run_job(job, "compute.env.COMPILER_IS_IDLE=1", "train.duration=1steps").status()
    assert (status["state"], status["facts"]["gpu_kernels"]) == ("completed", "")


def test_kernels_that_a_gpu_builds_for_new_shapes_do_not_count_as_a_steps_time(job, monkeypatch):
    plan = plan_of(job)
    clock = SimpleNamespace(now=0.0)
    seen = set()

    def step(_number, batch, _optimizer, lr):
        clock.now += 0.25 if batch.tokens in seen else 30
        seen.add(batch.tokens)
        return {"skipped": np.zeros(1)}

    real = learner_of(plan)
    learner = SimpleNamespace(strategy=real.strategy, plan=real.plan, step=step)
    ctx = SimpleNamespace(device=torch.device("cpu"), broadcast=lambda value: value)
    monkeypatch.setattr(setup, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(setup, "is_gpu", lambda _: True)
    assert setup._time_a_step(ctx, plan.job.train, plan.data, learner, FileSource()) == 0.25
    assert len(seen) > 2
