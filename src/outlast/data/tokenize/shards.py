"""Token shards: 1-D `.npy` arrays, read where they lie."""

import shutil
from functools import cached_property
from pathlib import Path

import numpy as np

from outlast.data.readers.checked import CheckedFile
from outlast.data.readers.file_formats import opened
from outlast.data.readers.files import DataFile
from outlast.data.tokenize.on_disk import OnDisk
from outlast.errors import InputError
from outlast.storage.cache import CacheEntry, remembered

_CHUNK = 1 << 22
_FIX = "Save token ids with numpy.save, as a 1-D array of uint16 or uint32."


class Shard(OnDisk):
    """Its file is opened for each read, since a corpus can have more shards than a process may open."""

    def __init__(self, file: DataFile, key: str) -> None:
        def unpack(folder: Path) -> None:
            with opened(file, key) as (_, packed), (folder / "shard.npy").open("wb") as plain:
                shutil.copyfileobj(packed, plain)

        plain = file.checked
        if file.compression:
            plain = CheckedFile.in_cache(CacheEntry("shards", plain.content.hash, unpack), "shard.npy")
        plain.read(0, 1)  # checks the block that holds the header
        try:
            array = np.lib.format.open_memmap(plain.path, mode="r")
        except (ValueError, EOFError) as error:
            raise InputError(f"{file.name}: not a whole .npy file of numbers ({error}). {_FIX}", key) from None
        if array.ndim != 1 or array.dtype.kind not in "ui" or array.size < 2:
            raise InputError(f"{file.name}: the array is {array.dtype} of shape {array.shape}. {_FIX}", key)
        super().__init__(plain, array.dtype, array.offset, array.size)
        self.name, self._key = file.name, key

    @cached_property
    def largest(self) -> int:
        def find() -> str:
            most = 0
            for start in range(0, len(self), _CHUNK):
                chunk = self[start : start + _CHUNK]
                if chunk.min() < 0:
                    raise InputError(f"{self.name}: token {start + int(chunk.argmin())} is negative. {_FIX}", self._key)
                most = max(most, int(chunk.max()))
            return str(most)

        return int(remembered("largest", self.file.content.hash, find))
