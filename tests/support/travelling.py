"""A job for containers: it needs files of its user's, and its result depends on every step, rank and generator."""

import json

from support.runs import write_job

SECRET = "open sesame 4711"
_LOOP = """
import os, socket, time
import torch, torch.distributed as dist
import helper
from outlast.storage.store import open_store

print("imported with", os.environ["PASSPHRASE"])

def main(ctx):
    print("on", socket.gethostname(), "with", os.environ["FLAVOUR"], "and", os.environ["PASSPHRASE"])
    print("after out of memory:", ctx.after_out_of_memory, "token:", os.environ.get("HF_TOKEN"))
    state, start, steps = {"weights": torch.zeros(4)}, 0, ctx.params["steps"]
    if ctx.checkpoint:
        state, start = ctx.checkpoint.load(state), ctx.checkpoint.step
    gate = open_store(os.environ["GATE"]) if "GATE" in os.environ else None
    for step in range(start + 1, steps + 1):
        # Slowly until the test has done its mischief.
        if gate and gate.exists("open"):
            gate = None
        if gate:
            time.sleep(0.5)
        change = torch.randn(4) * helper.scale(ctx.params["scales"]) + ctx.rank
        dist.all_reduce(change)
        state["weights"] = 0.9 * state["weights"] + change
        due = ctx.checkpoint_due(step, last=step == steps)
        ctx.report(step, {"sum": state["weights"].sum()}, checkpoint=state if due else None)

def score(checkpoint, params):
    print("scored on", socket.gethostname())
    return {"norm": checkpoint.load()["weights"].norm().item() * helper.scale(params["scales"])}
"""


def travelling_job(folder, steps=1200, **compute):
    folder.mkdir(exist_ok=True)
    (folder / "loop.py").write_text(_LOOP)
    (folder / "helper.py").write_text(
        "from pathlib import Path\ndef scale(file): return float(Path(file).read_text())\n"
    )
    (folder / "scales.txt").write_text("0.25")
    job = {"name": "My Job.v2", "entrypoint": "loop.py:main", "params": {"steps": steps, "scales": "scales.txt"}}
    job["evals"] = {"norm": {"type": "python", "function": "loop.py:score", "params": {"scales": "scales.txt"}}}
    secrets = ["PASSPHRASE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
    job["compute"] = {"ranks": 2, "threads": 1, "env": {"FLAVOUR": "$(PASSPHRASE) $$"}, "secrets": secrets} | compute
    return write_job(folder, job | {"checkpoint": {"every": "10min"}})


def bits(metrics_json, status):
    """What must not depend on where or how often the job ran."""
    sums = [(row["step"], row["sum"]) for row in map(json.loads, metrics_json.splitlines())]
    return sums, [each["metrics"] for each in status["evals"]]
