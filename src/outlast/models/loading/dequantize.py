"""Turning the weights of a model that is stored in nf4, fp8 or mxfp4 into plain numbers that can be trained."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from outlast.models.loading.nf4 import import_bitsandbytes
from outlast.models.stored_quantization import QuantizationConfig, TrainableFormat, trainable_format

NamedTensors = Iterator[tuple[str, Tensor]]
_NF4_STATE_KEY = re.compile(r"(?P<weight>.*)\.(?P<part>(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)")
_FP8_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_FP8_ACTIVATION_SCALE_KEY = re.compile(r"(input|activation|\.[qkv])_scale(_ub)?$")


def dequantized(stored: Mapping[str, Tensor], quantization: QuantizationConfig, dtype: torch.dtype) -> NamedTensors:
    """Yield each weight of the model with its name, one at a time, and leave out the tensors that held their scales.

    Weights from fp8 and mxfp4 are given in `dtype`. Those from nf4 have the dtype that they were quantized from.
    """
    stored_format = trainable_format(quantization)
    assert stored_format, "loading the config has checked the format"
    return _DEQUANTIZERS[stored_format](stored, quantization, dtype)


def _from_nf4(stored: Mapping[str, Tensor], quantization: QuantizationConfig, dtype: torch.dtype) -> NamedTensors:
    """Dequantize the format of bitsandbytes, in which a weight's scales are in tensors named `<weight>.<part>`."""
    import_bitsandbytes()
    from bitsandbytes import functional

    parts_of_weight: dict[str, list[str]] = defaultdict(list)
    for key in stored:
        if match := _NF4_STATE_KEY.fullmatch(key):
            parts_of_weight[match["weight"]].append(match["part"])
    for key in stored:
        owner = key.rpartition(".")[0].removesuffix(".quant_state")
        if key in parts_of_weight:
            parts = {part: stored[f"{key}.{part}"] for part in parts_of_weight[key]}
            state = functional.QuantState.from_dict(parts, torch.device("cpu"))
            yield key, functional.dequantize_4bit(stored[key], state)
        elif owner not in parts_of_weight:
            yield key, stored[key]


def _from_fp8(stored: Mapping[str, Tensor], quantization: QuantizationConfig, dtype: torch.dtype) -> NamedTensors:
    """Multiply each fp8 weight by its scales. The scales of activations are dropped, as they are no longer rounded."""
    block_shape = _fp8_block_shape(quantization)
    for key in stored:
        is_weight_scale = any(key.endswith(end) and key.removesuffix(end) in stored for end in _FP8_SCALE_SUFFIXES)
        if is_weight_scale or _FP8_ACTIVATION_SCALE_KEY.search(key):
            continue
        scale_keys = [key + suffix for suffix in _FP8_SCALE_SUFFIXES if key + suffix in stored]
        if scale_keys:
            weight = stored[key].float()
            scale = _broadcastable_scale(stored[scale_keys[0]], weight.shape, block_shape)
            yield key, weight.mul_(scale).to(dtype)
        else:
            yield key, stored[key]


def _fp8_block_shape(quantization: QuantizationConfig) -> Sequence[int] | None:
    """Return the rows and columns of a block of weights that shares one scale, if the config names them."""
    if block_shape := quantization.get("weight_block_size"):
        return block_shape
    groups = list((quantization.get("config_groups") or {}).values())
    return groups[0]["weights"].get("block_structure") if groups else None


def _broadcastable_scale(scale: Tensor, weight_shape: torch.Size, block_shape: Sequence[int] | None) -> Tensor:
    """Return a weight's stored scales in fp32, in a shape that can multiply the weight.

    There may be one scale for the whole weight, one for each row, or one for each block. The last block may be short.
    """
    # A scale in one byte is the exponent of a power of two, with fp32's bias.
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    while scale.ndim < len(weight_shape):
        scale = scale.unsqueeze(-1)
    for dim in (-2, -1):
        size = weight_shape[dim]
        if scale.shape[dim] not in (1, size):
            block_size = block_shape[dim] if block_shape else size // scale.shape[dim]
            scale = scale.repeat_interleave(block_size, dim).narrow(dim, 0, size)
    return scale


def _from_mxfp4(stored: Mapping[str, Tensor], quantization: QuantizationConfig, dtype: torch.dtype) -> NamedTensors:
    """Dequantize gpt-oss's format, in which a stack of experts is stored as `<name>_blocks` and `<name>_scales`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for key in stored:
        if key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            yield name, convert_moe_packed_tensors(stored[key], stored[f"{name}_scales"], dtype=dtype).cpu()
        elif not key.endswith("_scales"):
            yield key, stored[key]


_DEQUANTIZERS: dict[
    TrainableFormat, Callable[[Mapping[str, Tensor], QuantizationConfig, torch.dtype], NamedTensors]
] = {
    "nf4": _from_nf4,
    "fp8": _from_fp8,
    "mxfp4": _from_mxfp4,
}
