"""Where a model goes to be scored, when one device may not hold it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from outlast.devices.hardware import USABLE_SHARE, available_memory

# nf4 keeps an fp32 scale for each 64 weights.
NF4_BYTES = 0.5 + 4 / 64
Room = tuple[Any, float]
"""A device as transformers' `device_map` names it, and the bytes of weights that it can take."""


@dataclass(frozen=True)
class Placement:
    device_map: dict[str, Any]
    in_4_bits: bool = False


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost module lists: a transformer's layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


def place(empty: nn.Module, device: torch.device, may_quantize: bool, may_offload: bool) -> Placement:
    """The fastest that fits: one device, all GPUs if `device` names none, 4 bits, or weights fetched at each use."""
    for in_4_bits in (False, True) if may_quantize else (False,):
        if device_map := fit(empty, _rooms(device), in_4_bits):
            return Placement(device_map, in_4_bits)
    if may_offload and device.index is None:
        host = _rooms(torch.device("cpu")) if device.type == "cuda" else ()
        device_map = fit(empty, chain(_rooms(device), host, [("disk", math.inf)]), in_4_bits=False)
        # The first layer's device is the model's.
        if device_map and next(iter(device_map.values())) != "disk":
            return Placement(device_map)
    return Placement({"": device}, may_quantize)


def fit(empty: nn.Module, rooms: Iterable[Room], in_4_bits: bool) -> dict[str, Any] | None:
    """Fills each room in turn with whole layers. None if some are left over."""
    rooms, device, free = iter(rooms), None, -1.0
    linear = {each.weight for block in blocks_of(empty) for each in block.modules() if isinstance(each, nn.Linear)}
    device_map: dict[str, Any] = {}
    placed: dict[Any, Any] = {}
    for name, weights in _units(empty, ""):
        new = [weight for weight in weights if weight not in placed]
        size = sum(each.numel() * (NF4_BYTES if in_4_bits and each in linear else each.itemsize) for each in new)
        while size > free:
            if not (room := next(rooms, None)):
                return None
            device, free = room
        # An output layer that is tied to the embeddings goes where they are.
        device_map[name], free = device if new or not weights else placed[weights[0]], free - size
        placed |= dict.fromkeys(new, device)
    return device_map if len(set(device_map.values())) > 1 else {"": device}


def _units(module: nn.Module, name: str) -> Iterator[tuple[str, list[Any]]]:
    """What is never divided among devices, with its weights."""
    prefix = name and f"{name}."
    if not blocks_of(module):
        yield name, list(module.parameters())
        return
    own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    yield from ((prefix + key, [tensor]) for key, tensor in own)
    for key, child in module.named_children():
        is_block = isinstance(module, nn.ModuleList)
        yield from [(prefix + key, list(child.parameters()))] if is_block else _units(child, prefix + key)


def _rooms(device: torch.device) -> Iterator[Room]:
    """One at a time, since asking a GPU for its free memory takes some."""
    if device.type != "cuda":
        yield "cpu", available_memory(device) * USABLE_SHARE
        return
    first = torch.cuda.current_device() if device.index is None else device.index
    others = range(torch.cuda.device_count()) if device.index is None else ()
    for index in dict.fromkeys([first, *others]):
        yield index, available_memory(torch.device("cuda", index)) * USABLE_SHARE
