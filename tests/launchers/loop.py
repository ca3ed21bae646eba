"""A loop that goes on until the file `finish` appears beside it, and counts what it does."""

import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

print("imported with", os.environ["PASSPHRASE"])


def main(ctx):
    switches = Path(__file__).parent
    state, step = {"total": torch.zeros(1)}, 0
    if ctx.checkpoint:
        state, step = ctx.checkpoint.load(state), ctx.checkpoint.step
    place = f"{ctx.rank}/{ctx.world_size} local {ctx.local_rank}/{ctx.local_world_size} node {ctx.node_rank}"
    print(f"rank {place} on {socket.gethostname()} with {os.environ['FLAVOUR']} and {os.environ['PASSPHRASE']}")
    print(f"threads {torch.get_num_threads()}, GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}")
    last = False
    while not last:
        step += 1
        time.sleep(0.1)
        share = torch.tensor([1 / ctx.world_size])
        dist.all_reduce(share)
        state["total"] += share
        last = ctx.broadcast((switches / "finish").exists())
        due = ctx.checkpoint_due(step, last=last)
        while due and (switches / "hold saves").exists():
            time.sleep(0.05)
        ctx.report(step, {"total": state["total"].item()}, checkpoint=state if due else None)


def score(checkpoint, params):
    job = os.environ.get("SLURM_JOB_NAME")
    print(
        f"eval of job {job} with {os.environ['FLAVOUR']} and {os.environ['PASSPHRASE']}, RANK {os.environ.get('RANK')}"
    )
    return {"value": checkpoint.load()["total"].item()}
