"""The loop of orchestration.py, and what it takes to run it under each contender. Start it only through that script."""

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp

import torch

SAVES = 4


def timed(function: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def loop(params: dict, rank: int, reports: int, report: Callable, save: Callable, settle: Callable) -> None:
    """`settle` returns on both ranks together, once the saves so far are complete."""
    now, file = time.time(), Path(params["folder"]) / "times.json"
    if file.exists():
        if rank == 0:
            file.write_text(json.dumps({"restarted": now} | json.loads(file.read_text())))
        return
    times = {"first line": now}
    report(1)
    settle()
    times["report"] = timed(lambda: [report(step) for step in range(2, reports + 2)]) / reports
    state = {f"layer{index}": torch.rand(params["mebibytes"] * 2**13) for index in range(32)}
    if rank == 0:
        copies = [tensor.clone() for tensor in state.values()]
        times["copy"] = statistics.median(timed(torch._foreach_copy_, copies, list(state.values())) for _ in range(5))
        del copies
    saves = []
    for step in range(reports + 2, reports + 2 + SAVES):
        settle()
        saves.append(timed(save, step, state))
    settle()
    if rank == 0:
        times |= {"first save": saves[0], "save": statistics.median(saves[1:]), "killed": time.time()}
        file.write_text(json.dumps(times))
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)


def under_outlast(ctx) -> None:
    def report(step: int) -> None:
        ctx.checkpoint_due(step)
        ctx.report(step, {"loss": 1.0})

    def settle() -> None:
        ctx.checkpoints()
        ctx.barrier()

    loop(ctx.params, ctx.rank, 20_000, report, lambda step, state: ctx.report(step, {"loss": 1.0}, state), settle)


def under_ray(params: dict) -> None:
    from ray import train

    rank = train.get_context().get_world_rank()

    def save(step: int, state: dict) -> None:
        checkpoint = None
        if rank == 0:
            folder = Path(mkdtemp(dir=params["folder"]))
            torch.save(state, folder / "state.pt")
            checkpoint = train.Checkpoint.from_directory(folder)
        train.report({"loss": 1.0}, checkpoint, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC)

    def settle() -> None:
        train.get_all_reported_checkpoints()
        torch.distributed.barrier()

    loop(params, rank, 3, lambda step: train.report({"loss": 1.0}), save, settle)


if __name__ == "__main__":
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    given = json.loads(sys.argv[1])
    settings = RunConfig(
        storage_path=f"{given['folder']}/run",
        failure_config=FailureConfig(max_failures=1),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
    )
    scaling = ScalingConfig(num_workers=2)
    TorchTrainer(under_ray, train_loop_config=given, scaling_config=scaling, run_config=settings).fit()
