"""A sharded checkpoint of any number of ranks, written by one process with the ranks' own code."""

import math
from types import SimpleNamespace

import torch

from outlast.checkpoint.arrays import Array
from outlast.checkpoint.pieces import Pieces
from outlast.checkpoint.staging import Staging
from outlast.context.saver import Save, Saver
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Progress
from outlast.runs.manifest import Parts


def values(shape, start, stop):
    """Those rows of an array that counts upwards."""
    width = math.prod(shape[1:])
    return torch.arange(start * width, stop * width, dtype=torch.float32).view(-1 if width else 0, *shape[1:])


def rows_of(shape, rank, ranks):
    rows = -(-shape[0] // ranks)
    return min(rank * rows, shape[0]), min(rank * rows + rows, shape[0])


def about(shape):
    return {"library": "torch", "dtype": "float32", "shape": list(shape)}


def save(store, ranks, shapes):
    """Step 1 of attempt 1, up to the receipts. `shapes` has the arrays of each file. `whole` is on every rank."""
    nodes = {key: {"array": key, **about(shape)} for file in shapes.values() for key, shape in file.items()}
    nodes["whole"] = {"array": "whole", **about((8,))}
    reporter = SimpleNamespace(flush=lambda: None, progress=Progress)
    for rank in range(ranks):
        files = {"rest": {"whole": Array(about((8,)), [([0], values((8,), 0, 8))], replicated=True)}}
        for label, file in shapes.items():
            spans = {key: rows_of(shape, rank, ranks) for key, shape in file.items()}
            pieces = {
                key: ([spans[key][0]] + [0] * (len(shape) - 1), values(shape, *spans[key]))
                for key, shape in file.items()
            }
            files[label] = {key: Array(about(shape), [pieces[key]], replicated=False) for key, shape in file.items()}
        contents = {"tree": None if rank else {"dict": list(nodes.items())}, "has_types": True, "own": {}, "copies": {}}
        staging = Staging(rank, torch.device("cpu"))
        saved = Save(CheckpointCommitted(step=1), contents, staging.stage(files, ranks), ranks)
        Saver(store, None, reporter, staging, 1, rank)._write(saved)


def load(store, found, shapes, rank, ranks):
    """One rank's shards, of any number of ranks. It checks their values, and returns the other bytes that were read."""
    sizes, read = [], store.read

    def counted(path, start=0, size=-1):
        data = read(path, start, size)
        sizes.append(0 if start else len(data))
        return data

    store.read = counted
    try:
        parts = Parts(store, found)
        assert parts[0]["tree"] and (rank >= len(parts) or parts[rank])
        pieces = Pieces(store, found.path, parts)
        wanted = [(key, shape, rows_of(shape, rank, ranks)) for file in shapes.values() for key, shape in file.items()]
        for key, shape, (start, stop) in [*wanted, ("whole", (8,), (0, 8))]:
            target = torch.empty(stop - start, *shape[1:])
            pieces.fill(key, shape, [start] + [0] * (len(shape) - 1), target)
            assert torch.equal(target, values(shape, start, stop)), key
    finally:
        del store.read
    return sum(sizes)
