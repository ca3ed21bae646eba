"""A cheap loop whose result depends on every generator, the optimizer and the data position; and its misbehaviour.

MISCHIEF holds a list of `{do, step, attempts, rank}`. It is a variable, since a run's params may not change.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import faults


def job(steps=12, pause=0.0, every="3steps", **sections):
    return {
        "entrypoint": f"{__file__}:main",
        "params": {"steps": steps},
        "checkpoint": {"every": every} | sections.pop("checkpoint", {}),
        "compute": {"env": {"PAUSE": str(pause)}} | sections.pop("compute", {}),
        **sections,
    }


def python_eval(function, **settings):
    return {"type": "python", "function": f"{__file__}:{function}", **settings}


def weights(run):
    return {name: value.tolist() for name, value in run.checkpoints()[-1].load()["model"].items()}


def main(ctx):
    faults.install()
    _misbehave(ctx, 0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=ctx.params.get("lr", 0.01))
    state, start = {"model": model, "optimizer": optimizer, "step": torch.zeros(())}, 0
    if ctx.checkpoint:
        state, start = ctx.checkpoint.load(state), ctx.checkpoint.step
    steps = ctx.params["steps"]
    ctx.start(steps)
    items = ctx.shard(range(steps * ctx.world_size), shuffle=True)
    for step, item in zip(range(start + 1, steps + 1), items, strict=True):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        _misbehave(ctx, step)
        loss = (model(torch.randn(4)) - random.random() - np.random.rand() - item / steps).square().sum()
        loss.backward()
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
        state["step"].fill_(step)
        due = ctx.checkpoint_due(step, last=step == steps, tokens=7 * step)
        ctx.report(step, {"loss": loss, "tokens": 7 * step}, checkpoint=state if due else None)


def _misbehave(ctx, step):
    for deed in json.loads(os.environ.get("MISCHIEF", "[]")):
        now = deed["step"] == step and ctx.attempt in deed.get("attempts", [1])
        if now and deed.get("rank", ctx.rank) == ctx.rank:
            if deed.get("settled"):
                ctx.checkpoints()
            match deed["do"]:
                case "raise":
                    raise ValueError(f"planted in attempt {ctx.attempt} {os.environ.get('PLANTED_TOKEN', '')}")
                case "exhaust":
                    torch.empty(1 << 60, dtype=torch.uint8)
                case "sleep":
                    stuck_here(deed.get("seconds", 1000))
                case name:
                    signal.raise_signal(getattr(signal, name))


def stuck_here(seconds):
    time.sleep(seconds)


def own_step(checkpoint, params):
    while "GATE" in os.environ and not Path(os.environ["GATE"]).exists():
        time.sleep(0.02)
    return {"step": checkpoint.load()["step"]}


def listed(checkpoint, params):
    value = params["scores"][checkpoint.step - 1]
    return {} if value is None else {"score": float(value)}


def raises(checkpoint, params):
    raise KeyError("the eval is broken")


def sleeps(checkpoint, params):
    stuck_here(1000)
