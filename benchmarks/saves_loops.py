"""The loop of saves.py, under each contender. Start it only through that script."""

import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from orchestration_loops import timed

SAVES = 6


def loop(params: dict, save: Callable[[int, dict], Iterator[None]]) -> None:
    """`save` yields when its call returns, when the state may change, and when the checkpoint is complete."""
    state = {f"layer{index}": torch.rand(params["mebibytes"] * 2**13) for index in range(32)}
    tensors, saves = list(state.values()), []
    for step in range(1, SAVES + 1):
        torch._foreach_add_(tensors, 1)
        began = time.perf_counter()
        saves.append([time.perf_counter() - began for _ in save(step, state)])
    returns, blocked, complete = map(median, zip(*saves[1:], strict=True))
    copies = [tensor.clone() for tensor in tensors]
    figures = {
        "returns, s": returns,
        "blocked, s": blocked,
        "first blocked, s": saves[0][1],
        "complete, s": complete,
        "copy, s": median(timed(torch._foreach_copy_, copies, tensors) for _ in range(5)),
    }
    Path(params["folder"], "figures.json").write_text(json.dumps(figures))


def under_outlast(ctx) -> None:
    def save(step: int, state: dict) -> Iterator[None]:
        ctx.report(step, {"loss": 1.0}, state)
        yield
        yield
        ctx.checkpoints()
        yield

    loop(ctx.params, save)


def under_torch(params: dict) -> None:
    from torch.distributed.checkpoint import async_save
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    background = params["way"] == "background staging"
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=background, use_non_blocking_copy=False
    )
    stager = None if params["way"] == "as it comes" else DefaultStager(options)

    def save(step: int, state: dict) -> Iterator[None]:
        folder = Path(params["folder"], str(step))
        saving = async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
        yield
        if background:
            saving.staging_completion.result()
        yield
        (saving.upload_completion if background else saving).result()
        yield
        shutil.rmtree(folder)

    loop(params, save)


if __name__ == "__main__":
    under_torch(json.loads(sys.argv[1]))
