"""Filling any part of a saved array from the pieces that the ranks stored, each checked against its hash."""

import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch

from outlast.errors import DamagedError
from outlast.runs.manifest import Box, Parts, box_of, overlap
from outlast.storage.hashed_files import check_size, digest, read_checked
from outlast.storage.records import Json
from outlast.storage.store import Store

_BLOCK_BYTES, _BLOCKS = 8 << 20, 4


class Pieces:
    def __init__(self, store: Store, path: str, parts: Parts) -> None:
        self._store, self._path, self._parts = store, path, parts
        self._by_key: dict[str, list[Json]] = defaultdict(list)
        self._listed: set[int] = set()
        self._opened: set[str] = set()
        self._block = lru_cache(maxsize=_BLOCKS)(lambda path, n: store.read(path, n * _BLOCK_BYTES, _BLOCK_BYTES))

    def fill(self, key: str, shape: Sequence[int], offsets: Sequence[int], target: torch.Tensor) -> None:
        """`shape` is the whole array's. No more of the other ranks' parts are read than it takes."""
        wanted = box_of(offsets, target.shape)
        for in_one_piece in (None, True, False):
            if in_one_piece is not None:
                self._parts.fetch(shape, wanted, in_one_piece)
            found = self._overlapping(key, wanted)
            if (count := sum(math.prod(map(operator.sub, box[1], box[0])) for _, box in found)) == target.numel():
                break
        else:
            place = self._store.location(self._path)
            raise DamagedError(
                f"{place}: its shards hold {count} of the {target.numel()} values wanted of {key}", place
            )
        # A request for each of a thousand small tensors would take most of a restart. Blocks serve a few files at once.
        by_blocks = not self._store.is_local and len(found) <= _BLOCKS
        values = self._store.each(lambda piece: self._read(piece, by_blocks), [piece for piece, _ in found])
        with warnings.catch_warnings(action="ignore"):  # about a read-only buffer, which is only copied from
            for (piece, box), data in zip(found, values, strict=True):
                source = torch.frombuffer(data, dtype=getattr(torch, piece["dtype"])).view(piece["shape"])
                target[_within(box, offsets)] = source[_within(box, piece["offsets"])]

    def _overlapping(self, key: str, wanted: Box) -> list[tuple[Json, Box]]:
        for rank in self._parts.at_hand.keys() - self._listed:
            for name, hashes in self._parts[rank]["tensors"].items():
                file = {"path": f"{self._path}/{name}", "size": self._parts.files[name]["size"], **hashes}
                for piece in hashes["pieces"]:
                    self._by_key[piece["key"]].append(piece | {"file": file})
            self._listed.add(rank)
        boxes = ((piece, overlap(wanted, box_of(piece["offsets"], piece["shape"]))) for piece in self._by_key[key])
        return [(piece, box) for piece, box in boxes if box]

    def _read(self, piece: Json, by_blocks: bool) -> bytes:
        file, data = piece["file"], b""
        if file["path"] not in self._opened:
            check_size(self._store, file["path"], file["size"])
            read_checked(self._store, file["path"], file["header_hash"], 0, file["header_size"])
            self._opened.add(file["path"])
        if by_blocks and piece["size"] < _BLOCK_BYTES // 8:
            block, start = divmod(piece["start"], _BLOCK_BYTES)
            data = self._block(file["path"], block)[start : start + piece["size"]]
        if not data or digest(data) != piece["hash"]:
            data = read_checked(self._store, file["path"], piece["hash"], piece["start"], piece["size"])
        return data


def _within(box: Box, origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(*box, origin, strict=True))
