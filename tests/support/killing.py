"""Killing a rank between two chosen checkpoints, however fast its steps are.

An eval does the killing. With a backlog of one, the ranks cannot commit the next checkpoint until that eval has ended.
"""

import os
import shutil
import signal
from pathlib import Path

import torch

import outlast


def kills(run, steps, every=1, name="kill"):
    """Overrides that kill the last rank of `run` once after the checkpoint of each of `steps`.

    The eval is called `name`. It takes a process and a checkpoint `every` so many steps, so make that large.
    """
    spec = {"type": "python", "function": f"{__file__}:kill", "every": f"{every}steps", "baseline": False}
    return [f"evals.{name}={spec | {'params': {'run': str(run), 'steps': steps}}}", "compute.eval_backlog=1"]


def kill(checkpoint, params):
    done = Path(f"{params['run']}.killed-{checkpoint.step}")
    if checkpoint.step in params["steps"] and not done.exists():
        done.touch()
        if "replace" in params:
            shutil.copyfile(*params["replace"])
        os.kill(outlast.open(params["run"]).status()["attempts"][-1]["pids"][-1], signal.SIGKILL)
    return {"ran": 1}


def resumed_from(run):
    return [attempt["resumes"] for attempt in run.status()["attempts"]]


def assert_same_bits(run, other, keys=("model", "optimizer")):
    from support.runs import untimed_metrics

    assert (run.state, other.state) == ("completed", "completed"), (run.status()["message"], run.logs()[-30:])
    assert untimed_metrics(run) == untimed_metrics(other)
    trees = [each.checkpoint().load(keys=keys) for each in (run, other)]
    for tree in trees:
        tree["optimizer"].pop("param_groups", None)
    torch.testing.assert_close(*trees, rtol=0, atol=0)
