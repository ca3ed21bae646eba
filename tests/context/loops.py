"""Entrypoints for test_context.py. Each asserts what it sees, so a wrong answer fails its run."""

import dataclasses
import os
import random
import signal
import time
from collections import defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import outlast
from outlast.context import saver

saver._FIRST_UPLOAD_PAUSE_SECONDS = 0.01

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    count: int
    values: np.ndarray


def identity(ctx):
    total = torch.tensor(ctx.rank + 1)
    dist.all_reduce(total)
    ctx.barrier()
    facts = {"total": total, "from_one": ctx.broadcast({"r": ctx.rank}, source=1)["r"], "given": os.environ["GIVEN"]}
    ctx.report(1, facts | {"ranks": ctx.world_size, "local": ctx.local_world_size, "device": str(ctx.device)})
    moving = torch.zeros(1)
    for step in range(2, 2000):
        ctx.report(step, {"value": moving.add_(1), "numpy": np.float32(0.5), "nan": float("nan")})


def everything(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False), torch.nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(seed):
        model(torch.tensor([1, 2])).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "tensors": [torch.randn(2, 3).bfloat16().T, torch.rand(3) > 0.5, torch.empty(0, 2), torch.randn(())],
        "a/b": Pair(np.full((2, 2), seed, np.int16), Frozen(seed, np.arange(3.0) * seed)),
        "plain": {1: (None, float("inf") * (seed - 1.5), b"\xff" * seed), "set": {seed}, "np": np.float32(seed)},
        "recent": [deque([seed], maxlen=3), defaultdict(list, {"\ud800" * seed: [seed]})],
        "generators": (random.Random(seed), np.random.default_rng(seed), torch.Generator().manual_seed(seed)),
    }


def comparable(state):
    python, numpy, generator = state["generators"]
    drawn = python.random(), numpy.random(), torch.rand(1, generator=generator)
    held = [state[key].state_dict() for key in ("model", "optimizer", "scheduler")]
    return repr([drawn, [dict(each) for each in held], *(state[key] for key in ("tensors", "a/b", "plain", "recent"))])


def round_trip(ctx):
    ctx.report(1, checkpoint=everything(2), name="named")
    (checkpoint,) = ctx.checkpoints()
    assert checkpoint.name == "named"
    assert comparable(checkpoint.load(everything(0))) == comparable(everything(2)) != comparable(everything(0))


def sharded(ctx):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    whole, mesh = torch.arange(35.0).reshape(5, 7), init_device_mesh("cpu", (ctx.world_size,))
    if not ctx.checkpoint:
        state = {"w": distribute_tensor(whole, mesh, [Shard(0)]), "own": outlast.PerRank(torch.tensor(ctx.rank))}
        state["sums"] = {"all": torch.ones(3), "mine": torch.full((300, 300), ctx.rank + 1.0), "too": torch.ones(5)}
        ctx.report(1, checkpoint=state, wait=True)
        raise outlast.OutlastError("saved")
    state = {"w": distribute_tensor(whole * 0, mesh, [Shard(1)]), "own": outlast.PerRank(-1), "sums": {}}
    state = ctx.checkpoint.load(state)
    assert [sums.unique().item() for sums in state["sums"].values()] == [1, (1, 2, 1)[ctx.rank], 1]
    assert torch.equal(state["w"].full_tensor(), whole)
    assert state["own"].value == (ctx.rank if ctx.rank < 2 else -1)


def buffers(ctx):
    def normed(broadcast):
        layers = [layer for _ in range(3) for layer in (torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))]
        return torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), broadcast_buffers=broadcast)

    def train(models):
        torch.manual_seed(ctx.rank)
        for model in models * 2:
            model(torch.randn(4, 4)).square().sum().backward()

    def state_of(models):
        return {"broadcast": models[0], "apart": models[1], "as_dict": models[2].state_dict()}

    expected, loaded = ([normed(True), normed(False), normed(False)] for _ in range(2))
    train(expected)
    if not ctx.checkpoint:
        ctx.report(1, checkpoint=state_of(expected), wait=True)
        raise outlast.OutlastError("saved")
    ctx.checkpoint.load(state_of(loaded))
    for pair in zip(expected, loaded, strict=True):
        torch.testing.assert_close(*(model.state_dict() for model in pair), rtol=0, atol=0)
    ctx.report(2, {"mean": expected[1].module[3].running_mean[0]})


def flat(ctx):
    weights = {f"layers.{n}.weight": torch.full((4,), n) for n in range(300)}
    weights["tied"] = weights["layers.7.weight"]
    ctx.report(1, checkpoint=weights | {"optimizer": [torch.ones(1), torch.ones(2)]})
    ctx.report(2, checkpoint={name: [weight, weight + 1] for name, weight in weights.items()})


def records(ctx):
    mine = {"steps": "many", "threads": 99, "warning": "w", "content": 1, "precision": "fp4", "self": 2, "loop.seed": 3}
    if not ctx.checkpoint:
        ctx.record(**mine, evals_fit=False, width=8)
    ctx.start(2)
    assert ctx.facts.items() >= (mine | {"width": 8, "ranks": 1}).items() and torch.get_num_threads() == 1
    ctx.report(ctx.attempt, checkpoint={}, wait=True)
    if not ctx.checkpoint:
        raise outlast.OutlastError("saved")


def rewinds(ctx):
    if ctx.attempt == 1:
        ctx.record(loss=float("nan"), nested={1: (float("inf"), -float("inf"))}, seen=[])
        ctx.facts["seen"].append(("not", "recorded"))
    assert (ctx.facts["loss"], ctx.facts["nested"]) == (None, {"1": [None, None]})
    if ctx.attempt == 1:
        ctx.rewind()
    assert ctx.facts["seen"] == []


def items(ctx):
    step = ctx.checkpoint.step if ctx.checkpoint else 0
    for _ in range(2):
        for item in ctx.shard([{"n": n} for n in range(12)], shuffle=True):
            step, taken = step + 1, [None] * ctx.world_size
            dist.all_gather_object(taken, item["n"])
            ctx.report(step, {"taken": " ".join(map(str, taken))}, checkpoint={}, wait=True)
            if ctx.attempt == 1 and step == 9:
                raise outlast.OutlastError("half way through the second epoch")


def uneven(ctx):
    for step, _ in enumerate(ctx.shard(range(7)), 1):
        ctx.report(step, {"loss": 1})


def folders(ctx):
    base, tries = Path(ctx.params["base"]), []

    def written(step):
        (folder := base / f"{ctx.rank}-{step}" / "inner").mkdir(parents=True)
        (folder / f"rank{ctx.rank}.txt").write_text(str(step))
        (folder.parent / "shared.txt").write_text(str(ctx.rank))
        return folder.parent

    def flaky_upload(folder, step):
        tries.append(step)
        if len(tries) == 1:
            raise ConnectionError("try again")
        return f"vault://{(folder / 'shared.txt').read_text()}/{step}"

    if not ctx.checkpoint:
        ctx.report(1, checkpoint=outlast.Location(str(written(1))))
        ctx.report(2, checkpoint=written(2), upload=flaky_upload)
        ctx.report(3, checkpoint=written(3), keep_folder=True)
        ctx.report(4, checkpoint=written(4), wait=True)
        raise outlast.OutlastError("saved")
    folder = ctx.checkpoint.folder()
    assert sorted(path.name for path in (folder / "inner").iterdir()) == ["rank0.txt", "rank1.txt"]
    assert (folder / "shared.txt").read_text() == str(ctx.rank)


def shared_folders(ctx):
    """Ranks 1 and 2 stand for a node, and rank 0 for another."""
    base, node = Path(ctx.params["base"]), "ab"[ctx.rank > 0]
    if ctx.checkpoint:
        target = ctx.checkpoint.folder(base / f"target-{node}")
        for folder in (ctx.checkpoint.folder(), target):
            assert {file.name: file.read_text() for file in folder.iterdir()} == {"node": node} | dict.fromkeys(
                "012", "4"
            )
        return
    for step, (name, keep) in enumerate([("out", False), ("out", False), ("kept", True), (node, False)], 1):
        (folder := base / name).mkdir(parents=True, exist_ok=True)
        (folder / str(ctx.rank)).write_text(str(step))
        if name == node:
            (folder / "node").write_text(node)
        ctx.report(step, checkpoint=folder, keep_folder=keep, wait=step == 4)
    ctx.barrier()
    raise outlast.OutlastError("saved")


def killed_with_copies(ctx):
    if ctx.checkpoint:
        ctx.checkpoint.folder()
    (folder := Path(ctx.params["base"])).mkdir()
    (folder / "weights").write_text("w")
    ctx.report(ctx.attempt, checkpoint=folder, wait=True)
    if ctx.attempt < 3:
        os.kill(os.getpid(), signal.SIGKILL)


def asks_for_evals(ctx):
    ctx.report(1, {"loss": 3}, checkpoint={"x": 2}, evals={"times": {"by": 10}})
    (checkpoint,) = ctx.checkpoints(wait_for="evaluated")
    assert checkpoint.metrics == {"loss": 3, "times/x": 20}
    due = ctx.checkpoint_due(2, last=True)
    ctx.report(2, checkpoint={"x": 5} if due and ctx.rank == 0 else None)


def times(checkpoint, params):
    return {"x": checkpoint.load()["x"] * params["by"]}


def mistaken(ctx):
    def refuse(folder, step):
        raise PermissionError("the vault is locked")

    match ctx.params["mistake"]:
        case "object":
            ctx.report(1, checkpoint={"extra": [0, {"file": object()}]})
        case "vector":
            ctx.report(1, {"per_token": torch.zeros(3)})
        case "backwards":
            ctx.report(2)
            ctx.report(1)
        case "steps":
            ctx.report(1 + ctx.rank)
        case "trees":
            ctx.report(1, checkpoint={"x": torch.zeros(1 + ctx.rank)})
        case "uncounted":
            ctx.checkpoint_due(1)
        case "silent":
            time.sleep(1000 * ctx.rank)
            ctx.report(1)
        case "barrier":
            time.sleep(1000 * ctx.rank)
            ctx.barrier(timeout=1)
        case "upload":
            (folder := Path(ctx.params["base"]) / str(ctx.rank)).mkdir()
            ctx.report(1, checkpoint=folder, upload=refuse)
            for step in range(2, 10_000):
                time.sleep(0.01)
                ctx.report(step)
