"""Memory for the fused path's tensors, which is used again and not faulted in again."""

import ctypes
import math
import mmap
import platform
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 16
_idle: dict[int, list[mmap.mmap]] = defaultdict(list)
"""Blocks that no tensor is using, by the bytes of one token."""
_scratch = threading.local()


def keep_freed_memory(of_any_size: bool) -> None:
    """glibc hands large freed blocks back to the system, and every step would then fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        if of_any_size:
            ctypes.CDLL(None).mallopt(mmap_max, 0)


def activations(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty` for [tokens, ...]. Its memory next serves another of the same width, with any number of tokens.

    In malloc's heap, micro-batches of ever different lengths left holes: half as much again as the tensors, and rising.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_BYTES:
        return torch.empty(shape, dtype=dtype)
    idle = _idle[size // shape[0]]
    if not idle or len(block := idle.pop()) < size:
        try:
            # With room for more tokens, which costs nothing until it is touched.
            block = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from None
    used = memoryview(block)[:size]
    weakref.finalize(used, idle.append, block).atexit = False
    return torch.frombuffer(used, dtype=dtype).resize_(shape)


def like(tensor: Tensor) -> Tensor:
    return activations(tensor.shape, tensor.dtype)


def scratch(floats: int) -> Tensor:
    """That many for each thread of a kernel, until this thread next asks."""
    size, kept = torch.get_num_threads() * floats, getattr(_scratch, "kept", None)
    if kept is None or kept.shape[0] < size:
        kept = _scratch.kept = torch.empty(size)
    return kept
