"""The one copy that a save blocks for: arrays go into reused buffers that already are safetensors files."""

import math
import mmap
import re
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from outlast.checkpoint.arrays import Array, copy_bytes
from outlast.checkpoint.tensor_files import header
from outlast.runs.manifest import Box, box_of, shape_name
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json

Copy = tuple[Any, torch.Tensor]
"""An array, and the bytes that it goes to."""


@dataclass
class StagedFile:
    name: str
    data: memoryview
    header_size: int
    pieces: list[Json]
    shapes: dict[str, list[int]]
    """Of the whole arrays, by key."""

    def hashes(self) -> Json:
        """The header's and each piece's, so that a reader can check just the ranges that it needs."""
        pieces = [p | {"hash": digest(self.data[p["start"] : p["start"] + p["size"]])} for p in self.pieces]
        return {"header_size": self.header_size, "header_hash": digest(self.data[: self.header_size]), "pieces": pieces}


def boxes_of(files: list[StagedFile]) -> dict[str, Box]:
    """For each shape of array, the smallest box around all the pieces of such arrays."""
    boxes: dict[str, Box] = {}
    for file in files:
        for piece in file.pieces:
            name, box = shape_name(file.shapes[piece["key"]]), box_of(piece["offsets"], piece["shape"])
            before = boxes.get(name, box)
            boxes[name] = list(map(min, box[0], before[0])), list(map(max, box[1], before[1]))
    return boxes


def pinned(size: int) -> torch.Tensor:
    """Bytes that a GPU can copy to while the host goes on. `pin_memory` would round them up to a power of two."""
    # A mapping of its own, since CUDA locks whole pages and refuses one that is locked already.
    pages, runtime = mmap.mmap(-1, size, mmap.MAP_PRIVATE), torch.cuda.cudart()
    pages.madvise(mmap.MADV_DONTFORK)  # Else a fork, as of a data loader, would copy them all.
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 0))
    weakref.finalize(buffer, lambda at, _: runtime.cudaHostUnregister(at), buffer.data_ptr(), pages).atexit = False
    return buffer


class Staging:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._buffers: dict[str, torch.Tensor] = {}
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._has_room: bool | None = None

    def stage(self, files: dict[str, dict[str, Array]], writers: int) -> list[StagedFile]:
        """Copy this rank's share. What every rank holds is divided by size among the first `writers` ranks."""
        shared = {key: array for arrays in files.values() for key, array in arrays.items() if array.replicated}
        loads, others, staged, copies = [0] * writers, set[str](), list[StagedFile](), list[Copy]()
        # In an order that all ranks share, whatever else each of them holds.
        for key in sorted(shared):
            writer = loads.index(min(loads))
            loads[writer] += math.prod(shared[key].about["shape"])
            if writer != self._rank:
                others.add(key)
        for label, arrays in files.items():
            mine = {key: array for key, array in arrays.items() if key not in others}
            name = f"{re.sub(r'[^A-Za-z0-9_]', '_', label)[:60]}-{self._rank}.safetensors"
            while any(name.lower() == file.name.lower() for file in staged):
                name = f"_{name}"
            if mine:
                staged.append(self._lay_out(name, mine, copies))
        on_gpu = []
        for data, target in copies:
            if self._side and isinstance(data, torch.Tensor) and data.device == self._device:
                on_gpu.append((data, target))
            else:
                copy_bytes(data, target)
        if on_gpu:
            self._copy_aside(on_gpu)
        return staged

    def wait(self) -> None:
        """Until the staged files are complete. For the thread that writes them."""
        if self._side:
            self._side.synchronize()

    def _lay_out(self, name: str, arrays: dict[str, Array], copies: list[Copy]) -> StagedFile:
        parts = [(key, array.about, *piece) for key, array in arrays.items() for piece in array.pieces]
        parts = sorted((part for part in parts if part[3].nbytes), key=lambda part: -part[3].itemsize)
        start = header(
            (key if list(data.shape) == about["shape"] else f"{key}@{offsets}", about["dtype"], data.shape, data.nbytes)
            for key, about, offsets, data in parts
        )
        size = len(start) + sum(part[3].nbytes for part in parts)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = pinned(size) if self._side else torch.empty(size, dtype=torch.uint8)
        buffer, pieces, at = self._buffers[name][:size], [], len(start)
        view = buffer.numpy().data
        view[:at] = start
        for key, about, offsets, data in parts:
            piece = {"key": key, "dtype": about["dtype"], "offsets": offsets, "shape": list(data.shape)}
            pieces.append(piece | {"start": at, "size": data.nbytes})
            copies.append((data, buffer[at : at + data.nbytes]))
            at += data.nbytes
        return StagedFile(name, view, len(start), pieces, {key: array.about["shape"] for key, array in arrays.items()})

    def _copy_aside(self, copies: list[Copy]) -> None:
        """The host waits for nothing. The loop's stream may change the arrays, so it waits until they have been read.

        Where the GPU has memory to spare, that is only for a copy within it, and the slow one overlaps the next steps.
        """
        assert self._side
        main = torch.cuda.current_stream(self._device)
        if self._has_room is None:  # Decided once, since the side stream then keeps what it took.
            self._has_room = 3 * sum(len(target) for _, target in copies) < torch.cuda.mem_get_info(self._device)[0]
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            if self._has_room:
                copies = [(data.clone(), target) for data, target in copies]
                main.wait_stream(self._side)
            for data, target in copies:
                copy_bytes(data, target, wait=False)
        if not self._has_room:
            main.wait_stream(self._side)
