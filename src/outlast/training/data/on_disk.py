"""An array that stays in its file."""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np


class OnDisk:
    """Indexing gives a copy. A lasting map would do too, but each page that a run touched would count as its memory."""

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self.dtype, self._count = dtype, path.stat().st_size // dtype.itemsize
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        """By a number, a slice with no step, an array of numbers, or a field's name."""
        if isinstance(index, int | np.integer):
            return self[index : index + 1][0]
        if isinstance(index, slice):
            start, stop, _ = index.indices(self._count)
            size = self.dtype.itemsize
            return np.frombuffer(os.pread(self._descriptor, max(stop - start, 0) * size, start * size), self.dtype)
        whole = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self._count else b""
        return np.frombuffer(whole, self.dtype)[index].copy()
