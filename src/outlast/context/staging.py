"""The one copy that a save blocks for: arrays go into reused buffers that already are safetensors files."""

import json
import math
import re
from dataclasses import dataclass

import torch

from outlast.context.arrays import SAFETENSORS_DTYPES, Array, copy_bytes
from outlast.runs.entries import Json
from outlast.runs.hashed_files import digest


@dataclass
class StagedFile:
    name: str
    data: memoryview
    header_size: int
    pieces: list[Json]

    def hashes(self) -> Json:
        """The header's and each piece's, so that a reader can check just the ranges that it needs."""
        pieces = [p | {"hash": digest(self.data[p["start"] : p["start"] + p["size"]])} for p in self.pieces]
        return {"header_size": self.header_size, "header_hash": digest(self.data[: self.header_size]), "pieces": pieces}


class Staging:
    def __init__(self, rank: int, pinned: bool) -> None:
        self._rank, self._pinned = rank, pinned
        self._buffers: dict[str, torch.Tensor] = {}

    def stage(self, files: dict[str, dict[str, Array]], writers: int) -> list[StagedFile]:
        """Copy this rank's share. What every rank holds is divided by size among the first `writers` ranks."""
        loads, staged = [0] * writers, list[StagedFile]()
        for label, arrays in files.items():
            mine = {}
            for key, array in arrays.items():
                if array.replicated:
                    writer = loads.index(min(loads))
                    loads[writer] += math.prod(array.about["shape"])
                    if writer != self._rank:
                        continue
                mine[key] = array
            name = f"{re.sub(r'[^A-Za-z0-9_]', '_', label)[:60]}-{self._rank}.safetensors"
            while any(name.lower() == file.name.lower() for file in staged):
                name = f"_{name}"
            if mine:
                staged.append(self._stage_file(name, mine))
        if self._pinned:
            torch.cuda.current_stream().synchronize()
        return staged

    def _stage_file(self, name: str, arrays: dict[str, Array]) -> StagedFile:
        parts = [(key, array, *piece) for key, array in arrays.items() for piece in array.pieces if piece[1].nbytes]
        # The format allows no gaps, so wide types go first to keep each aligned.
        parts.sort(key=lambda part: -part[3].itemsize)
        header, pieces, end = {}, [], 0
        for key, array, offsets, data in parts:
            shape = list(data.shape)
            header[key if shape == array.about["shape"] else f"{key}@{offsets}"] = {
                "dtype": SAFETENSORS_DTYPES[array.about["dtype"]],
                "shape": shape,
                "data_offsets": [end, end + data.nbytes],
            }
            piece = {"key": key, "dtype": array.about["dtype"], "offsets": offsets, "shape": shape}
            pieces.append(piece | {"start": end, "size": data.nbytes})
            end += data.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        header_size = 8 + len(text)
        if name not in self._buffers or len(self._buffers[name]) < header_size + end:
            self._buffers[name] = torch.empty(header_size + end, dtype=torch.uint8, pin_memory=self._pinned)
        buffer = self._buffers[name][: header_size + end]
        view = buffer.numpy().data
        view[:header_size] = len(text).to_bytes(8, "little") + text
        for piece, part in zip(pieces, parts, strict=True):
            piece["start"] += header_size
            copy_bytes(part[3], buffer[piece["start"] : piece["start"] + piece["size"]])
        return StagedFile(name, view, header_size, pieces)
