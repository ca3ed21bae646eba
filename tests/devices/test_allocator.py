"""The pool of memory for activations."""

import torch

from outlast.devices.allocator import empty_activations


def test_activations_share_memory_only_once_every_view_has_gone():
    first = empty_activations((300, 997), torch.float32)
    address, view = first.data_ptr(), first[1:].T
    del first
    second = empty_activations((300, 997), torch.float32)
    assert second.data_ptr() != address
    del view
    assert empty_activations((410, 997), torch.float32).fill_(1).data_ptr() == address
    assert empty_activations((900, 997), torch.float32).fill_(1).sum() == 900 * 997
