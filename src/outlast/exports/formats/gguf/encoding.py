"""Which of ggml's types each tensor gets, and its bytes in that type."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from outlast.exports.formats.gguf.architectures import Architecture, Part
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.quantize.schemes import QuantizedTensor, QuantScheme, require_finite, rounded
from outlast.exports.tensors import converted

_ROWS_AT_ONCE = 4096


def types_of(architecture: Architecture, quantization: str) -> dict[str, Type]:
    """As llama.cpp's own quantizer chooses, so that the sizes are the same."""
    parts, usual, types = architecture.parts, Type[quantization.upper()], {}
    for key, part in parts.items():
        is_output = key == ("output.weight" if "output.weight" in parts else "token_embd.weight")
        if len(part.shape) == 1 or "ffn_gate_inp" in key:
            types[key] = Type.F32
        elif is_output and usual in (Type.Q4_0, Type.Q4_1):
            types[key] = Type.Q8_0 if part.shape[-1] % 256 else Type.Q6_K
        else:
            types[key] = usual
        if part.shape[-1] % gguf.GGML_QUANT_SIZES[types[key]][0]:
            types[key] = Type.F16
    return types


def encoded(part: Part, weight: Tensor, kind: Type, calibration: Calibration) -> np.ndarray:
    name = part.name
    if kind in (Type.Q4_0, Type.Q4_1):
        grid = QuantScheme(4, False, 32, kind == Type.Q4_0, is_ggml=True)
        if weight.ndim == 2:  # rows are reordered only after the model has had them back
            return part.stored(_in_4_bits(calibration.round(name, None, weight, grid, torch.float16), grid)).numpy()
        experts = (calibration.round(name, *each, grid, torch.float16) for each in enumerate(part.stored(weight)))
        return torch.stack([_in_4_bits(each, grid) for each in experts]).numpy()
    tensor = part.stored(weight)
    if kind == Type.F16:
        return converted(name, tensor, torch.float16).contiguous().numpy()
    if kind == Type.BF16:
        return converted(name, tensor, torch.bfloat16).contiguous().view(torch.uint8).numpy()
    pieces = tensor.reshape(-1, tensor.shape[-1]).split(_ROWS_AT_ONCE)
    if kind == Type.Q6_K:
        return np.concatenate([_in_6_bits(name, rows) for rows in pieces])
    if kind == Type.Q8_0:
        require_finite(name, tensor)
    return np.concatenate([gguf.quantize(rows.numpy(), kind) for rows in pieces])


def _in_4_bits(weight: QuantizedTensor, grid: QuantScheme) -> Tensor:
    """For each 32 weights: a scale, in Q4_1 the value of the lowest level, and weights n and n + 16 in each byte."""
    levels = (weight.levels + 8).to(torch.uint8).reshape(-1, 2, 16)
    numbers = [weight.scales] if grid.symmetric else [weight.scales, (-8 - weight.zeros) * weight.scales]
    return torch.cat([*map(_half_bytes, numbers), levels[:, 0] | levels[:, 1] << 4], 1).view(len(weight.levels), -1)


def _in_6_bits(name: str, rows: Tensor) -> np.ndarray:
    """For each 256 weights: their low 4 bits, their high 2, an int8 scale for each 16, and the scale of those."""
    wanted = rounded(name, rows, QuantScheme(6, False, 16, True, is_ggml=True), torch.float32).scales.reshape(-1, 16)
    unit = (wanted.abs().amax(1, keepdim=True) / 127).clamp(min=2**-24).half().float()
    scales = (wanted / unit).round().clamp(-127, 127)
    levels = (rows.reshape(-1, 16, 16) / (scales * unit)[..., None]).nan_to_num().round().clamp(-32, 31)
    levels = (levels + 32).to(torch.uint8)
    low, high = (levels & 15).reshape(-1, 2, 2, 64), (levels >> 4).reshape(-1, 2, 4, 32)
    high = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    packed = [(low[:, :, 0] | low[:, :, 1] << 4).flatten(1), high.flatten(1), scales.to(torch.int8).view(torch.uint8)]
    return torch.cat([*packed, _half_bytes(unit)], 1).numpy()


def _half_bytes(numbers: Tensor) -> Tensor:
    return numbers.half().reshape(-1, 1).view(torch.uint8)
