"""A checkpoint's manifest: each rank's part, in one file that the commit names by hash.

A sharded rank's part lists a piece of every tensor, so with many ranks it goes into a file of its own. The manifest
then keeps only the rank's files, and for each shape of array the box that holds all its pieces of such arrays.
"""

import json
import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Receipt
from outlast.storage.envelope import decode
from outlast.storage.hashed_files import Stored, check_size, digest, put_bytes, read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json

_INLINE_BYTES = 2**20
Box = tuple[Sequence[int], Sequence[int]]
"""Where a part of an array starts and stops, in each dimension."""


def store_part(store: Store, path: str, rank: int, ranks: int, part: Json, boxes: dict[str, Box]) -> Json:
    """What stands for a rank's part of the checkpoint at `path` in its receipt, and so in the manifest."""
    data, name = to_json(part).encode(), f"part-{rank}.json"
    if len(data) * ranks <= _INLINE_BYTES:
        return part
    return {"files": part["files"] | {name: put_bytes(store, f"{path}/{name}", data)}, "part": name, "boxes": boxes}


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def box_of(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    return list(offsets), list(map(operator.add, offsets, shape))


def overlap(one: Box, other: Box) -> Box | None:
    starts, stops = list(map(max, one[0], other[0])), list(map(min, one[1], other[1]))
    return (starts, stops) if all(map(operator.lt, starts, stops)) else None


class Parts(Sequence[Any]):
    """What each rank stored. A part that has its own file is read when it is first asked for."""

    def __init__(self, store: Store, commit: CheckpointCommitted) -> None:
        self._store, self._path, self._items = store, commit.path, read_manifest(store, commit)
        self.files = files_of(self._items)
        self.at_hand = {rank: item for rank, item in enumerate(self._items) if "part" not in item}

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, rank: Any) -> Any:
        if rank not in self.at_hand:
            name = self._items[rank]["part"]
            self.at_hand[rank] = json.loads(read_checked(self._store, f"{self._path}/{name}", self.files[name]["hash"]))
        return self.at_hand[rank]

    def fetch(self, shape: Sequence[int], wanted: Box, in_one_piece: bool) -> None:
        """Read the parts that may hold some of that box of an array of that shape, or those that may hold it all."""
        name, ranks = shape_name(shape), []
        for rank, item in enumerate(self._items):
            box = rank not in self.at_hand and item["boxes"].get(name)
            if box and (shared := overlap(box, wanted)) and (shared == wanted or not in_one_piece):
                ranks.append(rank)
        self._store.each(self.__getitem__, ranks)


def read_receipt(store: Store, path: str) -> Receipt | None:
    """None if it is missing or damaged; either way its checkpoint is not complete."""
    with suppress(FileNotFoundError):
        return (saved := decode(store.read(path), store.location(path))) and Receipt.load(saved)
    return None


def manifest_of(attempt: int, receipts: list[Receipt]) -> tuple[CheckpointCommitted, bytes]:
    """The entry that would publish a checkpoint, and its manifest. Rival supervisors make the same bytes."""
    ranks = [receipt.contents for receipt in receipts]
    data = to_json({"format": layout.FORMAT, "ranks": ranks}).encode()
    size = sum(file["size"] for file in files_of(ranks).values())
    return replace(receipts[0].commit, attempt=attempt, manifest_hash=digest(data), size=size), data


def read_manifest(store: Store, commit: CheckpointCommitted) -> list[Json]:
    """An item for each rank."""
    return list(json.loads(read_checked(store, f"{commit.path}/{layout.MANIFEST}", commit.manifest_hash))["ranks"])


def missing_file(store: Store, commit: CheckpointCommitted) -> str | None:
    """What a copy left out of the checkpoint, or cut short. It reads no tensors."""
    try:
        files = files_of(read_manifest(store, commit))
        store.each(lambda name: check_size(store, f"{commit.path}/{name}", files[name]["size"]), files)
    except DamagedError as error:
        return str(error)
    return None


def files_of(ranks: list[Json]) -> dict[str, Stored]:
    return {name: stored for rank in ranks for name, stored in rank["files"].items()}
