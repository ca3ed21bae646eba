import pytest
import torch

from outlast.devices.offload import offloaded, whole_storages


def test_memory_is_freed_and_every_view_gets_its_bytes_back_even_after_an_error():
    buffer = torch.arange(12.0)
    weight = torch.nn.Parameter(torch.ones(2, 3, dtype=torch.bfloat16))
    mapped = torch.frombuffer(bytearray(b"abcd"), dtype=torch.uint8)
    views = [buffer[2:8].view(2, 3).T, buffer[8:]]
    with pytest.raises(ZeroDivisionError), offloaded(whole_storages([*views, weight, mapped, torch.empty(0)])):
        held = [tensor.untyped_storage().nbytes() for tensor in (buffer, weight, mapped)]
        raise ZeroDivisionError
    assert held == [0, 0, 4]
    assert buffer.tolist() == list(range(12)) and views[0].tolist() == [[2, 5], [3, 6], [4, 7]]
    assert weight.requires_grad and weight.eq(1).all()
