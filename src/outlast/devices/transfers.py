"""Copies between main memory and a GPU that the host does not wait for, so that it can keep the GPU busy."""

import mmap
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from outlast.devices.hardware import is_gpu
from outlast.system.memory import map_pages


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor from main memory to `device`. To a GPU it goes through pinned memory, so the host never waits."""
    if is_gpu(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def indices_to_device(numbers: np.ndarray, device: torch.device) -> Tensor:
    """Return whole numbers, such as token ids or positions, as an int64 tensor on `device`."""
    return to_device(torch.from_numpy(numbers.astype(np.int64)), device)


class PendingRead:
    """A copy of a GPU tensor to main memory that has been queued, and whose value is read later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event()

    def wait(self) -> Tensor:
        """Return the value that the tensor had when the copy was queued. It waits for no later work of the GPU."""
        self._copied.synchronize()
        return self._copy


def pinned_bytes(size: int) -> Tensor:
    """Return a buffer in main memory that a GPU can copy to while the host goes on.

    torch's `pin_memory` is not used, because it would round the size up to a power of two.
    """
    # The buffer has a mapping of its own, because CUDA locks whole pages and refuses a page that is already locked.
    # A fork, as of a data loader, would copy all locked pages if they were not hidden from it.
    pages = map_pages(size, hide_from_forks=True)
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    address = buffer.data_ptr()
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(address, size, 0))

    def unpin(_kept_mapped_until_now: mmap.mmap) -> None:
        runtime.cudaHostUnregister(address)

    weakref.finalize(buffer, unpin, pages).atexit = False
    return buffer


class CopyStream:
    """Copies a GPU's tensors to pinned memory on a stream of its own, beside the stream that the loop computes on."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._stream = torch.cuda.Stream(gpu)
        self._has_room_for_clones: bool | None = None

    def start(self, copies: Sequence[tuple[Tensor, Tensor]], queue_copy: Callable[[Tensor, Tensor], None]) -> None:
        """Call `queue_copy(source, pinned bytes)` on this stream for each pair in `copies`. The host does not wait.

        The loop's stream may change the sources, so it must wait until they have been read. If the GPU has memory to
        spare, the sources are first cloned within it. The loop then waits only for the clones, and the slow copy to
        main memory overlaps the next steps.
        """
        loop_stream = torch.cuda.current_stream(self._gpu)
        if self._has_room_for_clones is None:
            # This is decided once, because the stream keeps the memory of its clones, which then no longer looks free.
            free, _ = torch.cuda.mem_get_info(self._gpu)
            self._has_room_for_clones = 3 * sum(len(target) for _, target in copies) < free
        self._stream.wait_stream(loop_stream)
        with torch.cuda.stream(self._stream):
            if self._has_room_for_clones:
                copies = [(source.clone(), target) for source, target in copies]
                loop_stream.wait_stream(self._stream)
            for source, target in copies:
                queue_copy(source, target)
        if not self._has_room_for_clones:
            loop_stream.wait_stream(self._stream)

    def wait(self) -> None:
        """Block the calling thread until every copy that was started has arrived."""
        self._stream.synchronize()
