"""Copying arrays into reused buffers that already are safetensors files. The loop waits only for this copy."""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from outlast.checkpoint.arrays import Array, ArrayData, copy_bytes
from outlast.checkpoint.tensor_files import header
from outlast.devices.hardware import is_gpu
from outlast.devices.transfers import CopyStream, pinned_bytes
from outlast.runs.manifest import Box, box_of, shape_name
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json

_Copy = tuple[ArrayData, torch.Tensor]
"""An array, and the bytes of a buffer that it is to be copied to."""


@dataclass
class StagedFile:
    """A safetensors file in memory. Its data is valid until the next save."""

    name: str
    data: memoryview
    header_size: int
    pieces: list[Json]
    """For each tensor in the file: its array's key, its offsets in that array, its shape, and its range of bytes."""
    shapes: dict[str, list[int]]
    """The shape of each whole array, by key."""

    def hashes(self) -> Json:
        """Return the hashes of the header and of each piece, so that a reader can check just the ranges it reads."""
        pieces = []
        for piece in self.pieces:
            data = self.data[piece["start"] : piece["start"] + piece["size"]]
            pieces.append(piece | {"hash": digest(data)})
        return {"header_size": self.header_size, "header_hash": digest(self.data[: self.header_size]), "pieces": pieces}


def boxes_of(files: list[StagedFile]) -> dict[str, Box]:
    """Return, for each shape of array, the smallest box that contains all the files' pieces of arrays of that shape."""
    boxes: dict[str, Box] = {}
    for file in files:
        for piece in file.pieces:
            name = shape_name(file.shapes[piece["key"]])
            starts, stops = box_of(piece["offsets"], piece["shape"])
            starts_so_far, stops_so_far = boxes.get(name, (starts, stops))
            boxes[name] = (list(map(min, starts, starts_so_far)), list(map(max, stops, stops_so_far)))
    return boxes


class _Tensor(NamedTuple):
    """One piece of an array, which becomes one tensor of a safetensors file."""

    key: str
    description: Json
    offsets: list[int]
    data: ArrayData

    @property
    def name(self) -> str:
        """The tensor's name in the file: the array's key, followed by the offsets unless this is the whole array."""
        is_whole = list(self.data.shape) == self.description["shape"]
        return self.key if is_whole else f"{self.key}@{self.offsets}"


class Staging:
    """One rank's buffers for its checkpoint files. They are allocated once and reused by every save."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank = rank
        self._device = device
        self._buffers: dict[str, torch.Tensor] = {}
        self._copy_stream = CopyStream(device) if is_gpu(device) else None

    def stage(self, files: dict[str, dict[str, Array]], writers: int) -> list[StagedFile]:
        """Copy this rank's share of the arrays into files in memory. `files` has the arrays by file label and by key.

        The arrays that every rank holds are divided among the first `writers` ranks. When this returns, the loop may
        change its arrays, but copies from a GPU may still be under way: call `wait` before reading the files.
        """
        written_by_others = self._keys_written_by_others(files, writers)
        staged: list[StagedFile] = []
        copies: list[_Copy] = []
        for label, arrays in files.items():
            mine = {key: array for key, array in arrays.items() if key not in written_by_others}
            if mine:
                file, file_copies = self._lay_out_file(self._file_name(label, staged), mine)
                staged.append(file)
                copies += file_copies
        self._start_copies(copies)
        return staged

    def wait(self) -> None:
        """Block until the staged files are complete. The thread that writes them calls this, and not the loop."""
        if self._copy_stream:
            self._copy_stream.wait()

    def _keys_written_by_others(self, files: dict[str, dict[str, Array]], writers: int) -> set[str]:
        """Deal the replicated arrays out to the writers, evenly by size, and return the keys that other ranks get."""
        replicated = {key: array for arrays in files.values() for key, array in arrays.items() if array.replicated}
        values_per_writer = [0] * writers
        keys = set()
        # Sorted, so that every rank deals in the same order, whatever else it holds.
        for key in sorted(replicated):
            writer = values_per_writer.index(min(values_per_writer))
            values_per_writer[writer] += math.prod(replicated[key].description["shape"])
            if writer != self._rank:
                keys.add(key)
        return keys

    def _file_name(self, label: str, earlier_files: list[StagedFile]) -> str:
        """Return a safe file name for a label that no earlier file has, even on a file system that ignores case."""
        safe_label = re.sub(r"[^A-Za-z0-9_]", "_", label)[:60]
        name = f"{safe_label}-{self._rank}.safetensors"
        while any(name.lower() == file.name.lower() for file in earlier_files):
            name = f"_{name}"
        return name

    def _lay_out_file(self, name: str, arrays: dict[str, Array]) -> tuple[StagedFile, list[_Copy]]:
        """Write a file's header into its buffer, and return the file and the copies that will fill in its data."""
        tensors = []
        for key, array in arrays.items():
            tensors += [_Tensor(key, array.description, offsets, data) for offsets, data in array.pieces if data.nbytes]
        tensors.sort(key=lambda tensor: -tensor.data.itemsize)  # With the widest dtypes first, all are aligned.
        file_header = header(
            (tensor.name, tensor.description["dtype"], tensor.data.shape, tensor.data.nbytes) for tensor in tensors
        )
        buffer = self._buffer(name, len(file_header) + sum(tensor.data.nbytes for tensor in tensors))
        view = buffer.numpy().data
        view[: len(file_header)] = file_header

        pieces = []
        copies: list[_Copy] = []
        start = len(file_header)
        for tensor in tensors:
            size = tensor.data.nbytes
            piece = {
                "key": tensor.key,
                "dtype": tensor.description["dtype"],
                "offsets": tensor.offsets,
                "shape": list(tensor.data.shape),
                "start": start,
                "size": size,
            }
            pieces.append(piece)
            copies.append((tensor.data, buffer[start : start + size]))
            start += size
        shapes = {key: array.description["shape"] for key, array in arrays.items()}
        return StagedFile(name, view, len(file_header), pieces, shapes), copies

    def _buffer(self, name: str, size: int) -> torch.Tensor:
        """Return `size` bytes for a file, reusing the file's buffer from the last save if that is large enough."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = pinned_bytes(size) if self._copy_stream else torch.empty(size, dtype=torch.uint8)
        return self._buffers[name][:size]

    def _start_copies(self, copies: list[_Copy]) -> None:
        """Queue the copies from this rank's GPU on a stream of their own, and make all other copies at once."""
        from_gpu = []
        for data, target in copies:
            if self._copy_stream and isinstance(data, torch.Tensor) and data.device == self._device:
                from_gpu.append((data, target))
            else:
                copy_bytes(data, target)
        if self._copy_stream and from_gpu:
            self._copy_stream.start(from_gpu, partial(copy_bytes, wait=False))
