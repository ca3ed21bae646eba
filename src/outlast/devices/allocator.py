"""Main memory for the fused backend's tensors, which is reused so that its pages are not faulted in again."""

import math
import mmap
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from outlast.system.memory import map_pages

_SMALLEST_POOLED_BYTES = 1 << 16
_idle_blocks: dict[int, list[mmap.mmap]] = defaultdict(list)
"""The blocks of memory that no tensor is using, by the bytes of one token in the tensors that they serve."""
_thread_state = threading.local()


def empty_activations(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialized tensor of [tokens, ...], like `torch.empty`, from a pool of memory.

    When the tensor and all its views are gone, its memory serves another tensor of the same width, with any number of
    tokens. In malloc's heap, micro-batches of ever different lengths leave holes: half as much again as the tensors
    themselves, and rising.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED_BYTES:
        return torch.empty(shape, dtype=dtype)
    idle = _idle_blocks[size // shape[0]]
    block = idle.pop() if idle else None
    if block is None or len(block) < size:
        try:
            block = map_pages(2 * size)  # The room for more tokens costs nothing until it is touched.
        except OSError as error:
            raise MemoryError(error.strerror) from None
    view = memoryview(block)[:size]
    weakref.finalize(view, idle.append, block).atexit = False
    return torch.frombuffer(view, dtype=dtype).resize_(shape)


def empty_activations_like(tensor: Tensor) -> Tensor:
    return empty_activations(tensor.shape, tensor.dtype)


def scratch(floats_per_thread: int) -> Tensor:
    """Return working memory for one call of a kernel. It is valid until the calling thread next asks for some."""
    size = torch.get_num_threads() * floats_per_thread
    buffer = getattr(_thread_state, "scratch", None)
    if buffer is None or len(buffer) < size:
        buffer = torch.empty(size)
        _thread_state.scratch = buffer
    return buffer
