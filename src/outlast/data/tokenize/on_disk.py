"""A one-dimensional array that stays in its file."""

from itertools import pairwise

import numpy as np

from outlast.data.readers.checked_file import CheckedFile
from outlast.storage.cache import BLOCK_BYTES

_READ_BYTES = 4 << 20


class DiskArray:
    """An array of `count` items from byte `offset` of a file. Indexing reads only what it needs, and checks its hashes.

    The file is not memory-mapped, since each page that a run had touched would then count as the run's memory.
    """

    def __init__(self, file: CheckedFile, dtype: np.dtype, offset: int = 0, count: int | None = None) -> None:
        self.file = file
        self.dtype = dtype
        self._offset = offset
        self._count = file.content.size // dtype.itemsize if count is None else count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | np.integer | slice | np.ndarray | str) -> np.ndarray:
        """Read one item, a slice with no step, the items at an array of indices, or one field of every item."""
        if isinstance(index, int | np.integer):
            return self[index : index + 1][0]
        if isinstance(index, slice):
            start, stop, _ = index.indices(self._count)
            size = self.dtype.itemsize
            return np.frombuffer(self.file.read(self._offset + start * size, self._offset + stop * size), self.dtype)
        if isinstance(index, str):
            return self._read_field(index)
        return self._read_items(index)

    def _read_field(self, name: str) -> np.ndarray:
        step = _READ_BYTES // self.dtype.itemsize
        return np.concatenate([self[start : start + step][name].copy() for start in range(0, self._count + 1, step)])

    def _read_items(self, indices: np.ndarray) -> np.ndarray:
        """Read the items at indices in any order. Items that lie close together in the file are read together."""
        items = np.empty(len(indices), self.dtype)
        if not len(indices):
            return items
        order = np.argsort(indices)
        ascending = indices[order]
        size = self.dtype.itemsize
        is_far_from_previous = np.diff(ascending) * size > 2 * BLOCK_BYTES
        would_make_read_too_long = np.diff(ascending * size // _READ_BYTES) > 0
        read_starts = np.flatnonzero(is_far_from_previous | would_make_read_too_long) + 1
        for start, stop in pairwise([0, *read_starts, len(indices)]):
            wanted = ascending[start:stop]
            items[order[start:stop]] = self[wanted[0] : wanted[-1] + 1][wanted - wanted[0]]
        return items
