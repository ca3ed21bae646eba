"""Token shards: one-dimensional `.npy` arrays of token ids, which are read where they lie."""

import shutil
from functools import cached_property
from pathlib import Path

import numpy as np

from outlast.data.readers.checked_file import CheckedFile
from outlast.data.readers.file_formats import open_data_file
from outlast.data.readers.files import DataFile
from outlast.data.tokenize.on_disk import DiskArray
from outlast.errors import InputError
from outlast.storage.cache import CacheEntry, cached_text

_CHUNK_TOKENS = 1 << 22
_FIX = "Save token ids with numpy.save, as a 1-D array of uint16 or uint32."


class TokenShard(DiskArray):
    """The token ids in a user's `.npy` file. `key` is the job setting that names the file, for errors.

    The file is opened for each read, since a corpus can have more shards than a process may keep open.
    """

    def __init__(self, file: DataFile, key: str) -> None:
        self.name = file.name
        self._key = key
        npy_file = _decompressed(file, key) if file.compression else file.checked
        npy_file.read(0, 1)  # checks the block that holds the header
        try:
            array = np.lib.format.open_memmap(npy_file.path, mode="r")
        except (ValueError, EOFError) as error:
            raise InputError(f"{file.name}: not a whole .npy file of numbers ({error}). {_FIX}", key) from None
        if array.ndim != 1 or array.dtype.kind not in "ui" or array.size < 2:
            raise InputError(f"{file.name}: the array is {array.dtype} of shape {array.shape}. {_FIX}", key)
        super().__init__(npy_file, array.dtype, array.offset, array.size)

    @cached_property
    def largest_token(self) -> int:
        """The largest id in the shard, which the cache remembers. A negative id raises `InputError`."""
        return int(cached_text("largest", self.file.content.hash, lambda: str(self._find_largest_token())))

    def _find_largest_token(self) -> int:
        largest = 0
        for start in range(0, len(self), _CHUNK_TOKENS):
            chunk = self[start : start + _CHUNK_TOKENS]
            if chunk.min() < 0:
                raise InputError(f"{self.name}: token {start + int(chunk.argmin())} is negative. {_FIX}", self._key)
            largest = max(largest, int(chunk.max()))
        return largest


def _decompressed(file: DataFile, key: str) -> CheckedFile:
    """Return an uncompressed copy of a shard, which is kept in the cache."""

    def unpack(folder: Path) -> None:
        with open_data_file(file, key) as (_, content), (folder / "shard.npy").open("wb") as copy:
            shutil.copyfileobj(content, copy)

    return CheckedFile.in_cache(CacheEntry("shards", file.checked.content.hash, unpack), "shard.npy")
