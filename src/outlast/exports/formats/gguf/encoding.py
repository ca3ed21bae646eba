"""Choosing one of ggml's types for each tensor, and packing the tensor into that type's bytes."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as GgmlType
from torch import Tensor

from outlast.exports.formats.gguf.architectures import Architecture, GgufTensor
from outlast.exports.quantize.calibration import Calibration
from outlast.exports.quantize.schemes import QuantizedTensor, QuantScheme, quantize, require_finite
from outlast.exports.source import cast_for_storage

_ROWS_PER_CHUNK = 4096
_FOUR_BIT_TYPES = (GgmlType.Q4_0, GgmlType.Q4_1)
_Q6_K_SCHEME = QuantScheme(bits=6, is_float=False, group_size=16, symmetric=True, is_ggml=True)


def tensor_types(architecture: Architecture, quantization: str) -> dict[str, GgmlType]:
    """Return each tensor's type by its GGUF name. The choices are llama.cpp's own, so the file has the same size.

    Vectors and routers stay in fp32, a 4-bit file has more bits for its output layer, and a matrix whose rows do not
    divide into its type's blocks falls back to fp16.
    """
    main_type = GgmlType[quantization.upper()]
    output_key = "output.weight" if "output.weight" in architecture.tensors else "token_embd.weight"
    types = {}
    for key, entry in architecture.tensors.items():
        width = entry.shape[-1]
        if len(entry.shape) == 1 or "ffn_gate_inp" in key:
            ggml_type = GgmlType.F32
        elif key == output_key and main_type in _FOUR_BIT_TYPES:
            ggml_type = GgmlType.Q8_0 if width % 256 else GgmlType.Q6_K
        else:
            ggml_type = main_type
        block_size, _ = gguf.GGML_QUANT_SIZES[ggml_type]
        types[key] = GgmlType.F16 if width % block_size else ggml_type
    return types


def encode_tensor(entry: GgufTensor, weight: Tensor, ggml_type: GgmlType, calibration: Calibration) -> np.ndarray:
    """Return the data of one tensor of the file, made from the model's fp32 `weight`."""
    name = entry.weight_name
    if ggml_type in _FOUR_BIT_TYPES:
        return _encode_in_4_bits(entry, weight, ggml_type, calibration).numpy()
    tensor = entry.to_gguf_layout(weight)
    if ggml_type == GgmlType.F16:
        return cast_for_storage(name, tensor, torch.float16).contiguous().numpy()
    if ggml_type == GgmlType.BF16:
        return cast_for_storage(name, tensor, torch.bfloat16).contiguous().view(torch.uint8).numpy()
    chunks = tensor.reshape(-1, tensor.shape[-1]).split(_ROWS_PER_CHUNK)
    if ggml_type == GgmlType.Q6_K:
        return np.concatenate([_encode_q6_k(name, rows) for rows in chunks])
    if ggml_type == GgmlType.Q8_0:
        require_finite(name, tensor)
    return np.concatenate([gguf.quantize(rows.numpy(), ggml_type) for rows in chunks])


def _encode_in_4_bits(entry: GgufTensor, weight: Tensor, ggml_type: GgmlType, calibration: Calibration) -> Tensor:
    """Quantize a matrix, or each matrix of a stack of experts, to Q4_0 or Q4_1, and return the bytes."""
    scheme = QuantScheme(bits=4, is_float=False, group_size=32, symmetric=ggml_type == GgmlType.Q4_0, is_ggml=True)

    def encode(matrix: Tensor, expert: int | None) -> Tensor:
        return _pack_4_bits(calibration.quantize(entry.weight_name, expert, matrix, scheme, torch.float16), scheme)

    if weight.ndim == 2:
        # Calibration runs the model on the quantized weight, so its rows are reordered only afterwards.
        return entry.to_gguf_layout(encode(weight, None))
    return torch.stack([encode(matrix, expert) for expert, matrix in enumerate(entry.to_gguf_layout(weight))])


def _pack_4_bits(weight: QuantizedTensor, scheme: QuantScheme) -> Tensor:
    """Pack a matrix into Q4_0 blocks, or Q4_1 blocks if it is not symmetric, and return the bytes of each row.

    A block holds 32 weights: an fp16 scale; in Q4_1 the fp16 value of the lowest level; and 16 bytes, of which byte n
    has weight n in its low half and weight n + 16 in its high half.
    """
    fields = [_fp16_bytes(weight.scales)]
    if not scheme.symmetric:
        fields.append(_fp16_bytes((-8 - weight.zero_points) * weight.scales))
    unsigned_levels = (weight.levels + 8).to(torch.uint8).reshape(-1, 2, 16)
    fields.append(unsigned_levels[:, 0] | unsigned_levels[:, 1] << 4)
    return torch.cat(fields, 1).view(len(weight.levels), -1)


def _encode_q6_k(name: str, rows: Tensor) -> np.ndarray:
    """Quantize rows to 6 bits, and return the bytes of their Q6_K blocks.

    A block holds 256 weights: their low 4 bits, their high 2 bits, an int8 scale for each group of 16, and one fp16
    scale by which those 16 scales are multiplied.
    """
    ideal_scales = quantize(name, rows, _Q6_K_SCHEME, torch.float32).scales.reshape(-1, 16)
    block_scales = (ideal_scales.abs().amax(1, keepdim=True) / 127).clamp(min=2**-24).half().float()
    group_scales = (ideal_scales / block_scales).round().clamp(-127, 127)
    effective_scales = (group_scales * block_scales)[..., None]
    levels = (rows.reshape(-1, 16, 16) / effective_scales).nan_to_num().round().clamp(-32, 31)
    unsigned_levels = (levels + 32).to(torch.uint8)
    # Within each half of a block, weights 64 apart share a byte of low bits, and weights 32 apart a byte of high bits.
    low = (unsigned_levels & 15).reshape(-1, 2, 2, 64)
    high = (unsigned_levels >> 4).reshape(-1, 2, 4, 32)
    low_bytes = low[:, :, 0] | low[:, :, 1] << 4
    high_bytes = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    scale_bytes = group_scales.to(torch.int8).view(torch.uint8)
    return torch.cat([low_bytes.flatten(1), high_bytes.flatten(1), scale_bytes, _fp16_bytes(block_scales)], 1).numpy()


def _fp16_bytes(numbers: Tensor) -> Tensor:
    """Return the two bytes of each number in fp16, as one row for each number."""
    return numbers.half().reshape(-1, 1).view(torch.uint8)
