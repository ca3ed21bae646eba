"""Filling any part of a saved array from the pieces that the ranks stored, checking each piece against its hash."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from outlast.errors import DamagedError
from outlast.runs.manifest import Box, Parts, box_of, overlap
from outlast.storage.hashed_files import check_size, digest, read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store

_BLOCK_BYTES = 8 << 20
_CACHED_BLOCKS = 4


class _Overlap(NamedTuple):
    """A stored piece, and the region of the whole array in which it has values that are wanted."""

    piece: Json
    box: Box


class Pieces:
    """Reads the arrays of the checkpoint at `path`, under any sharding and on any number of ranks."""

    def __init__(self, store: Store, path: str, parts: Parts) -> None:
        self._store = store
        self._path = path
        self._parts = parts
        self._pieces_by_key: dict[str, list[Json]] = defaultdict(list)
        self._indexed_ranks: set[int] = set()
        self._checked_files: set[str] = set()
        self._read_block = lru_cache(maxsize=_CACHED_BLOCKS)(
            lambda file_path, block: store.read(file_path, block * _BLOCK_BYTES, _BLOCK_BYTES)
        )

    def fill(self, key: str, shape: Sequence[int], offsets: Sequence[int], target: torch.Tensor) -> None:
        """Fill `target` with the part of a saved array that begins at `offsets`. `shape` is that of the whole array."""
        overlaps = self._find_pieces(key, shape, box_of(offsets, target.shape), target.numel())
        # In a bucket, a request for each of a thousand small tensors would take most of a restart's time. So small
        # pieces are read through cached blocks, if they lie in few enough files for the cache to help.
        use_blocks = not self._store.is_local and len(overlaps) <= _CACHED_BLOCKS
        contents = self._store.map_in_parallel(lambda found: self._read_piece(found.piece, use_blocks), overlaps)
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only buffer, which is only copied from.
            for (piece, box), data in zip(overlaps, contents, strict=True):
                source = torch.frombuffer(data, dtype=getattr(torch, piece["dtype"])).view(piece["shape"])
                target[_slices(box, offsets)] = source[_slices(box, piece["offsets"])]

    def _find_pieces(self, key: str, shape: Sequence[int], wanted: Box, value_count: int) -> list[_Overlap]:
        """Return the pieces that cover a region of an array, reading few of the other ranks' manifest parts.

        It tries the parts already read, then those that may hold the whole region, then all that may hold some of it.
        """
        overlaps = self._overlapping_pieces(key, wanted)
        for must_contain in (True, False):
            if _count_values(overlaps) != value_count:
                self._parts.load_overlapping(shape, wanted, must_contain)
                overlaps = self._overlapping_pieces(key, wanted)
        found_count = _count_values(overlaps)
        if found_count != value_count:
            location = self._store.location(self._path)
            message = f"{location}: its shards hold {found_count} of the {value_count} values wanted of {key}"
            raise DamagedError(message, location)
        return overlaps

    def _overlapping_pieces(self, key: str, wanted: Box) -> list[_Overlap]:
        """Return the pieces of an array that overlap a region, among the ranks whose parts have been read so far."""
        for rank in self._parts.loaded.keys() - self._indexed_ranks:
            self._index_pieces_of(rank)
        overlaps = []
        for piece in self._pieces_by_key[key]:
            if box := overlap(wanted, box_of(piece["offsets"], piece["shape"])):
                overlaps.append(_Overlap(piece, box))
        return overlaps

    def _index_pieces_of(self, rank: int) -> None:
        """Add the pieces that a rank stored to the index by array key, each with a description of its `file`."""
        for name, hashes in self._parts[rank]["tensors"].items():
            file = {"path": f"{self._path}/{name}", "size": self._parts.files[name]["size"], **hashes}
            for piece in hashes["pieces"]:
                self._pieces_by_key[piece["key"]].append(piece | {"file": file})
        self._indexed_ranks.add(rank)

    def _read_piece(self, piece: Json, use_blocks: bool) -> bytes:
        """Return a piece's bytes, checked against its hash. A file's first read also checks its size and header."""
        file = piece["file"]
        if file["path"] not in self._checked_files:
            check_size(self._store, file["path"], file["size"])
            read_checked(self._store, file["path"], file["header_hash"], 0, file["header_size"])
            self._checked_files.add(file["path"])
        if use_blocks and piece["size"] < _BLOCK_BYTES // 8:
            block, start = divmod(piece["start"], _BLOCK_BYTES)
            data = self._read_block(file["path"], block)[start : start + piece["size"]]
            # The hash also fails for a piece that runs over the end of its block, which is then read by itself.
            if digest(data) == piece["hash"]:
                return data
        return read_checked(self._store, file["path"], piece["hash"], piece["start"], piece["size"])


def _count_values(overlaps: list[_Overlap]) -> int:
    """Return the number of array elements in all the overlaps' regions together."""
    count = 0
    for _, (starts, stops) in overlaps:
        count += math.prod(stop - start for start, stop in zip(starts, stops, strict=True))
    return count


def _slices(box: Box, origin: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that selects a region of the whole array from a tensor that begins at `origin` in it."""
    starts, stops = box
    return tuple(
        slice(start - offset, stop - offset) for start, stop, offset in zip(starts, stops, origin, strict=True)
    )
