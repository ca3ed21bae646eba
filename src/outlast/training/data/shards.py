"""Token shards: 1-D `.npy` arrays, read where they lie."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from outlast.errors import InputError
from outlast.training.cache import cached_folder, content_hash, remembered
from outlast.training.data.containers import opened
from outlast.training.data.files import DataFile

_CHUNK = 1 << 22


@dataclass(frozen=True)
class Shard:
    name: str
    path: Path
    dtype: np.dtype
    offset: int
    count: int
    largest: int = 0

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> np.ndarray:
        # A map holds its file open, and a corpus can have more shards than a process may open.
        start, stop, _ = span.indices(self.count)
        return np.fromfile(self.path, self.dtype, stop - start, offset=self.offset + start * self.dtype.itemsize)


def open_shard(file: DataFile, key: str) -> Shard:
    content, path = content_hash(file.path), file.path

    def unpack(folder: Path) -> None:
        with opened(file, key) as (_, packed), (folder / "shard.npy").open("wb") as plain:
            shutil.copyfileobj(packed, plain)

    if file.compression:
        path = cached_folder("shards", content, unpack) / "shard.npy"
    fix = "Save token ids with numpy.save, as a 1-D array of uint16 or uint32."
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{file.name}: not a whole .npy file of numbers ({error}). {fix}", key) from None
    if array.ndim != 1 or array.dtype.kind not in "ui" or array.size < 2:
        raise InputError(f"{file.name}: the array is {array.dtype} of shape {array.shape}. {fix}", key)
    shard = Shard(file.name, path, array.dtype, array.offset, array.size)

    def largest() -> str:
        most = 0
        for start in range(0, len(shard), _CHUNK):
            chunk = shard[start : start + _CHUNK]
            if chunk.min() < 0:
                raise InputError(f"{file.name}: token {start + int(chunk.argmin())} is negative. {fix}", key)
            most = max(most, int(chunk.max()))
        return str(most)

    return replace(shard, largest=int(remembered("largest", content, largest)))
