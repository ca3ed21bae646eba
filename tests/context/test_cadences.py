"""`checkpoint.every: auto`: the real policy under simulated failures, and in a run."""

import random

import pytest

from outlast.context.cadences import Cadences
from outlast.job.settings.job import Job

STEP, RESTART = 5, 30


def goodput(every, cost, life):
    """Of 300 lives in a row, which are the same for every cadence. Each attempt has to measure its saves anew."""
    job, draw = Job.model_validate({"entrypoint": "a:b", "checkpoint": {"every": every}}), random.Random(0)
    used = kept = 0
    for failures in range(300):
        cadences, measured, unsaved = Cadences(job, {}, used, failures), None, 0
        death = used + draw.expovariate(1 / life)
        while (used := used + STEP) < death:
            unsaved += STEP
            if cadences.by_clock(used, measured) and (used := used + cost) < death:
                kept, unsaved, measured, cadences.saved_at = kept + unsaved, 0, cost, used
        used = death
    return kept / (used + 300 * RESTART)


@pytest.mark.parametrize(("cost", "life"), [(4, 400), (4, 4000)])
def test_auto_is_within_a_point_of_the_best_fixed_cadence(cost, life):
    fixed = [goodput(f"{seconds}s", cost, life) for seconds in (20, 40, 60, 90, 130, 180, 260, 600)]
    auto = goodput("auto", cost, life)
    print(f"auto {auto:.4f}, the best fixed {max(fixed):.4f}")
    assert auto > max(fixed) - 0.01 > max(fixed[0], fixed[-1])


def test_auto_waits_for_the_save_in_flight():
    cadences = Cadences(Job.model_validate({"entrypoint": "a:b", "checkpoint": {"every": "auto"}}), {}, 0)
    assert (
        not cadences.by_clock(100, 0.1, is_saving=True) and cadences.by_clock(101, 0.1) and not cadences.by_clock(102)
    )


@pytest.mark.slow
def test_a_save_comes_due_in_a_run(run_job, tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    run = run_job({"entrypoint": f"{tmp_path}/loop.py:train", "checkpoint": {"every": "auto", "keep_last": 9}})
    assert run.state == "completed" and len(run.checkpoints()) == 2


LOOP = """
import time

def train(ctx):
    ctx.report(1, {}, {"n": 1})
    for step in range(2, 10_000):
        time.sleep(0.05)
        if ctx.checkpoint_due(step):
            assert step > 2
            return ctx.report(step, {}, {"n": step})
"""
