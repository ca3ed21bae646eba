"""Where a model's weights go when it is loaded to be scored, since one device may not hold them all."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from outlast.devices.gpus import gpus_for
from outlast.devices.hardware import CPU, USABLE_SHARE, available_memory, is_gpu
from outlast.models.parts import blocks_of

NF4_BYTES = 0.5 + 4 / 64
"""The bytes that one weight takes in nf4, which also keeps an fp32 scale for every 64 weights."""
Target = int | str | torch.device
"""A device as transformers' `device_map` names it: a GPU's index, "cpu", "disk" or a torch device."""
DeviceMap = dict[str, Target]
"""The device of each module, by name. The name "" stands for the whole model."""
Room = tuple[Target, float]
"""A device, and how many bytes of weights it can take."""


@dataclass(frozen=True)
class Placement:
    """Where a model's modules are to be loaded, and whether its linear layers are quantized to fit there."""

    device_map: DeviceMap
    in_4_bits: bool = False


def choose_placement(empty_model: nn.Module, device: torch.device, may_quantize: bool, may_offload: bool) -> Placement:
    """Return the fastest placement that the model fits in. Only the shapes of `empty_model` are read.

    In order, the choices are: `device`, or all GPUs if `device` has no index; the same in 4 bits; and offloading to
    main memory or disk, from where each weight is fetched when it is used. If none fits, all goes on `device` anyway.
    """
    if device_map := fit_into_rooms(empty_model, _rooms(device), in_4_bits=False):
        return Placement(device_map)
    if may_quantize and (device_map := fit_into_rooms(empty_model, _rooms(device), in_4_bits=True)):
        return Placement(device_map, in_4_bits=True)
    if may_offload and device.index is None:
        main_memory = _rooms(CPU) if is_gpu(device) else ()
        rooms = chain(_rooms(device), main_memory, [("disk", math.inf)])
        device_map = fit_into_rooms(empty_model, rooms, in_4_bits=False)
        # The model computes on its first layer's device, which therefore cannot be the disk.
        if device_map and next(iter(device_map.values())) != "disk":
            return Placement(device_map)
    return Placement({"": device}, in_4_bits=may_quantize)


def fit_into_rooms(empty_model: nn.Module, rooms: Iterable[Room], in_4_bits: bool) -> DeviceMap | None:
    """Fill each room in turn with whole layers, and return where each went, or None if some are left over."""
    quantized = _linear_weights_in_blocks(empty_model) if in_4_bits else set()
    remaining_rooms = iter(rooms)
    target: Target = ""
    free_bytes = -1.0  # No room has been taken yet, so even a layer without weights asks for the first.
    device_map: DeviceMap = {}
    target_of_weight: dict[Tensor, Target] = {}
    for name, weights in _indivisible_parts(empty_model, ""):
        unplaced = [weight for weight in weights if weight not in target_of_weight]
        size = sum(weight.numel() * (NF4_BYTES if weight in quantized else weight.itemsize) for weight in unplaced)
        while size > free_bytes:
            room = next(remaining_rooms, None)
            if room is None:
                return None
            target, free_bytes = room
        if weights and not unplaced:
            # An output layer that is tied to the embeddings goes where they are.
            device_map[name] = target_of_weight[weights[0]]
        else:
            device_map[name] = target
        free_bytes -= size
        target_of_weight |= dict.fromkeys(unplaced, target)
    return device_map if len(set(device_map.values())) > 1 else {"": target}


def _linear_weights_in_blocks(model: nn.Module) -> set[Tensor]:
    layers = (layer for block in blocks_of(model) for layer in block.modules())
    return {layer.weight for layer in layers if isinstance(layer, nn.Linear)}


def _indivisible_parts(module: nn.Module, name: str) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield the name and the weights of each part of `module` that must stay on one device.

    Such a part is a block, a module with no blocks inside it, or a tensor that belongs directly to a module above them.
    """
    if not blocks_of(module):
        yield name, list(module.parameters())
        return
    prefix = f"{name}." if name else ""
    for tensor_name, tensor in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
        yield prefix + tensor_name, [tensor]
    for child_name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            yield prefix + child_name, list(child.parameters())
        else:
            yield from _indivisible_parts(child, prefix + child_name)


def _rooms(device: torch.device) -> Iterator[Room]:
    """Yield the room on each device that `device` allows. It is lazy, since merely asking a GPU takes memory on it."""
    if not is_gpu(device):
        yield "cpu", available_memory(device) * USABLE_SHARE
        return
    for gpu in gpus_for(device):
        yield gpu.index, available_memory(gpu) * USABLE_SHARE
