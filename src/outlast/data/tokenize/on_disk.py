"""An array that stays in its file."""

from itertools import pairwise
from typing import Any

import numpy as np

from outlast.data.readers.checked import CheckedFile
from outlast.storage.cache import BLOCK_BYTES

_READ_BYTES = 4 << 20


class OnDisk:
    """Indexing reads and checks what it gives. With a map, each page that a run touched would count as its memory."""

    def __init__(self, file: CheckedFile, dtype: np.dtype, offset: int = 0, count: int | None = None) -> None:
        self.file, self.dtype, self._offset = file, dtype, offset
        self._count = file.content.size // dtype.itemsize if count is None else count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """By a number, a slice with no step, an array of numbers, or a field's name."""
        size = self.dtype.itemsize
        if isinstance(index, int | np.integer):
            return self[index : index + 1][0]
        if isinstance(index, slice):
            start, stop = (self._offset + int(at) * size for at in index.indices(self._count)[:2])
            return np.frombuffer(self.file.read(start, stop), self.dtype)
        if isinstance(index, str):
            starts = range(0, self._count + 1, step := _READ_BYTES // size)
            return np.concatenate([self[start : start + step][index].copy() for start in starts])
        # Neighbours are read together.
        order = np.argsort(index)
        wanted, found = index[order], np.empty(len(index), self.dtype)
        apart = (np.diff(wanted) * size > 2 * BLOCK_BYTES) | (np.diff(wanted * size // _READ_BYTES) > 0)
        for first, after in pairwise([0, *np.flatnonzero(apart) + 1, len(index)] if len(index) else []):
            found[order[first:after]] = self[wanted[first] : wanted[after - 1] + 1][wanted[first:after] - wanted[first]]
        return found
