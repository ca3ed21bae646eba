"""A checkpoint's manifest: one file, named by hash in the commit, with an item for each rank.

Each rank has a part: a description of what it stored. Usually a rank's item in the manifest is that part itself. But a
sharded rank's part lists a piece of every tensor, so with many ranks each part goes into a file of its own. The item
then keeps only the list of the rank's files and, for each shape of array, a box around its pieces of such arrays.
"""

import json
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.messages import Receipt
from outlast.runs.journal.migrate import upgrade_receipt
from outlast.storage import envelope
from outlast.storage.hashed_files import StoredFile, check_size, digest, put_bytes, read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json

_INLINE_BYTES = 2**20
Box = tuple[Sequence[int], Sequence[int]]
"""A rectangular region of an array: the index at which it starts in each dimension, and the index at which it stops."""


def store_part(store: Store, path: str, rank: int, ranks: int, part: Json, boxes: dict[str, Box]) -> Json:
    """Return a rank's item for the manifest of the checkpoint at `path`.

    That is the rank's `part` itself, if parts of this size from all ranks make a small manifest. Otherwise the part is
    written to its own file, and the item points to that file.
    """
    data = to_json(part).encode()
    if len(data) * ranks <= _INLINE_BYTES:
        return part
    name = f"part-{rank}.json"
    stored = put_bytes(store, f"{path}/{name}", data)
    return {"files": part["files"] | {name: stored}, "part": name, "boxes": boxes}


def shape_name(shape: Sequence[int]) -> str:
    """Return the key under which a manifest keeps the box for arrays of this shape, such as `4096x128`."""
    return "x".join(map(str, shape))


def box_of(offsets: Sequence[int], shape: Sequence[int]) -> Box:
    """Return the region of an array that is covered by a piece of this shape at these offsets."""
    return list(offsets), list(map(operator.add, offsets, shape))


def overlap(first: Box, second: Box) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    starts = list(map(max, first[0], second[0]))
    stops = list(map(min, first[1], second[1]))
    is_empty = any(start >= stop for start, stop in zip(starts, stops, strict=True))
    return None if is_empty else (starts, stops)


class Parts(Sequence[Any]):
    """Each rank's part of a committed checkpoint, by rank. A part in a file of its own is read when first asked for."""

    def __init__(self, store: Store, commit: CheckpointCommitted) -> None:
        self._store = store
        self._path = commit.path
        self._items = read_manifest(store, commit)
        self.files = files_of(self._items)
        """The size and hash of every file of the checkpoint, by name."""
        self.loaded = {rank: item for rank, item in enumerate(self._items) if "part" not in item}
        """The parts that have been read so far, by rank."""

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, rank: Any) -> Any:
        if rank not in self.loaded:
            name = self._items[rank]["part"]
            self.loaded[rank] = json.loads(read_checked(self._store, f"{self._path}/{name}", self.files[name]["hash"]))
        return self.loaded[rank]

    def load_overlapping(self, shape: Sequence[int], wanted: Box, must_contain: bool) -> None:
        """Read the parts of the ranks that may hold some of the region `wanted` of an array of this shape.

        With `must_contain`, read only the parts of ranks that may hold the whole region.
        """
        name = shape_name(shape)
        ranks = []
        for rank, item in enumerate(self._items):
            if rank in self.loaded or name not in item["boxes"]:
                continue
            shared = overlap(item["boxes"][name], wanted)
            if shared and (shared == wanted or not must_contain):
                ranks.append(rank)
        self._store.map_in_parallel(self.__getitem__, ranks)


def read_receipt(store: Store, path: str) -> Receipt | None:
    """Return the receipt at `path`, or None if it is missing or damaged. Either way its checkpoint is not complete."""
    try:
        data = store.read(path)
    except FileNotFoundError:
        return None
    body = envelope.decode(upgrade_receipt(data), store.location(path))
    return Receipt.load(body) if body else None


def manifest_of(attempt: int, receipts: list[Receipt]) -> tuple[CheckpointCommitted, bytes]:
    """Return the journal entry that would commit a checkpoint, and its manifest's bytes, given all ranks' receipts.

    The bytes depend only on the receipts, so rival supervisors write the same manifest.
    """
    items = [receipt.contents for receipt in receipts]
    manifest = to_json({"format": envelope.FORMAT, "ranks": items}).encode()
    size = sum(file["size"] for file in files_of(items).values())
    return replace(receipts[0].commit, attempt=attempt, manifest_hash=digest(manifest), size=size), manifest


def read_manifest(store: Store, commit: CheckpointCommitted) -> list[Json]:
    """Return the manifest's item for each rank. Raises DamagedError if the manifest has the wrong hash."""
    manifest = read_checked(store, f"{commit.path}/{layout.MANIFEST}", commit.manifest_hash)
    return list(json.loads(manifest)["ranks"])


def missing_file(store: Store, commit: CheckpointCommitted) -> str | None:
    """Return a message about a file of the checkpoint that is missing or has the wrong size, or None if none is.

    This is a quick check for an interrupted copy: it reads no tensors.
    """
    try:
        files = files_of(read_manifest(store, commit))
        store.map_in_parallel(lambda name: check_size(store, f"{commit.path}/{name}", files[name]["size"]), files)
    except DamagedError as error:
        return str(error)
    return None


def files_of(items: list[Json]) -> dict[str, StoredFile]:
    """Return the size and hash of every file that a manifest's items list, by name."""
    return {name: stored for item in items for name, stored in item["files"].items()}
