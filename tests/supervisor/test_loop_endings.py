"""What counts as the end of a user's loop, and its names beside ours."""

import pytest

from outlast.runs.views.status import scores_by_step, with_scores

LOOP = """
import os, sys, torch

def main(ctx):
    says, leaves_at, leave = ctx.params["says"], ctx.params["at"], {"os": os._exit, "sys": sys.exit}[ctx.params["by"]]
    ctx.start(6 if says == "steps" else None)
    for step in range((ctx.checkpoint.step if ctx.checkpoint else 0) + 1, 7):
        due = ctx.checkpoint_due(step, last=step == 6) if says == "last" else step % 2 == 0
        ctx.report(step, {}, {"w": torch.ones(2)} if due else None, wait=True)
        if step == leaves_at and ctx.attempt == 1:
            leave(0)

def names(ctx):
    for step in (1, 2):
        metrics = {"time": 1.5, "time_": 2.5, "step": 1, "mine/score": 7}
        ctx.report(step, metrics, {"w": torch.ones(2)} if ctx.checkpoint_due(step, last=step == 2) else None)

def score(checkpoint, params):
    return {"score": 9}
"""


@pytest.fixture
def loop(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    return tmp_path / "loop.py"


@pytest.mark.parametrize(
    ("by", "says", "at", "attempts"),
    [
        ("os", "steps", 3, 2),
        ("os", "nothing", 4, 2),
        ("sys", "steps", 4, 2),
        ("sys", "last", 4, 2),
        ("sys", "nothing", 3, 2),
        ("os", "steps", 6, 1),
        ("os", "last", 6, 1),
        ("sys", "nothing", 6, 1),
    ],
)
def test_exiting_with_zero_completes_a_loop_only_at_its_end(by, says, at, attempts, loop, run_job):
    params = {"by": by, "says": says, "at": at}
    status = run_job({"entrypoint": f"{loop}:main", "params": params, "checkpoint": {"every": "2steps"}}).status()
    assert (status["state"], status["step"], len(status["attempts"])) == ("completed", 6, attempts)
    assert all("status 0" in attempt["message"] for attempt in status["attempts"][:-1])


def test_a_users_metric_keeps_its_value_beside_ours_of_the_same_name(loop, run_job):
    run = run_job({"entrypoint": f"{loop}:names", "evals": {"mine": {"type": "python", "function": f"{loop}:score"}}})
    first, second = with_scores(run.metrics(), scores_by_step(run.status()))
    assert first.pop("time") > 1e9 and second.pop("time") > 1e9
    assert first == {"step": 1, "time__": 1.5, "time_": 2.5, "mine/score_": 7}
    assert second == first | {"step": 2, "step_": 1, "mine/score": 9}
