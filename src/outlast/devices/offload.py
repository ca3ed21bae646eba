"""Lending a device's memory for a while, by keeping the content of its tensors in main memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from outlast.devices.gpus import release_cached_gpu_memory


def whole_storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return one flat tensor for all the memory of each storage that lies under these tensors and can be freed."""
    flat_by_storage: dict[torch.UntypedStorage, Tensor] = {}
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.resizable():
            flat_by_storage[storage] = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
    return list(flat_by_storage.values())


@contextmanager
def offloaded(storages: list[Tensor]) -> Iterator[None]:
    """Free the memory of these `whole_storages` within the block, and then give them the same bytes again.

    Every tensor and view on them stays the same object, so no optimizer, hook or compiled graph notices. None of those
    tensors may be used within the block.
    """
    copies = [flat.to("cpu", copy=True) for flat in storages]
    for flat in storages:
        flat.untyped_storage().resize_(0)
    release_cached_gpu_memory()
    try:
        yield
    finally:
        release_cached_gpu_memory()
        for flat, copy in zip(storages, copies, strict=True):
            flat.untyped_storage().resize_(copy.nbytes)
            flat.copy_(copy)
