"""A loop that tests can hold at a step. Its loss, 1000 x attempt + step, tells which attempt took the step."""

import math
import time
from pathlib import Path


def gated_job(folder, steps, *, holds=(), late_evals=False, params=None, **sections):
    """It waits after each `(attempt, step)` of `holds` until `release`; with `late_evals`, so does every eval."""
    own = {"steps": steps, "holds": [list(hold) for hold in holds], "late": late_evals, "gates": str(folder)}
    return {
        "entrypoint": f"{__file__}:main",
        "params": own | (params or {}),
        "checkpoint": {"every": "20steps"},
        "evals": {"val": {"type": "python", "function": f"{__file__}:score", "every": "20steps"}},
        **sections,
    }


def release(folder, *gate):
    (Path(folder) / "-".join(map(str, ("go", *gate)))).touch()


def _wait(folder, *gate):
    while not (Path(folder) / "-".join(map(str, ("go", *gate)))).exists():
        time.sleep(0.02)


def main(ctx):
    params = ctx.params
    print(params.get("say", "starting"))
    for step in range(ctx.checkpoint.step + 1 if ctx.checkpoint else 1, params["steps"] + 1):
        metrics = {"loss": 1000 * ctx.attempt + step, "lr": 0.1, "tokens": 8 * step, **params.get("more", {})}
        metrics["loss"] = math.nan if step in params.get("nan", ()) else metrics["loss"]
        for number in range(params.get("lines", 0)):
            print(f"step {step} line {number}")
        due = ctx.checkpoint_due(step, last=step == params["steps"])
        ctx.report(step, metrics, checkpoint={"step": step} if due else None)
        if [ctx.attempt, step] in params["holds"]:
            with ctx.waiting():
                _wait(params["gates"], ctx.attempt, step)


def score(checkpoint, params):
    if params["late"]:
        _wait(params["gates"], "evals")
    return {"loss": checkpoint.step / 10}
