"""Rounding a model's linear layers, in the compressed-tensors format. No data is needed for any of the schemes."""

import math
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError, OutlastError
from outlast.exports.tensors import Layout
from outlast.job.eval_settings import Export

FORMATS = {
    "int8": "int8 weights, one scale for each output",
    "int4": "int4 weights, one scale for each group",
    "fp8": "fp8 (E4M3) weights, one scale for each output; activations rounded to fp8 for each token",
    "w4a8": "int4 weights, one scale for each group; activations rounded to int8 for each token",
}
_DEFAULT_GROUPS = (32, 16, 8)
# Above this share of the matrices' weights, an export that left them as they are would not be what was asked for.
_MOST_LEFT = 0.1
# Each group takes the best of these shares of its range. Large weights matter most, so errors are weighted by them.
_RANGE_SHARES = (1.05, 1.025, 1.0, 0.975, 0.95, 0.925, 0.9)
_WEIGHTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Scheme:
    format: str
    layers: frozenset[str]
    """The stored names of the weights that are rounded."""
    left: list[str]
    """Matrices inside the blocks that the format cannot hold, such as routers."""
    ignored: list[str]
    group_size: int | None
    symmetric: bool

    @property
    def bits(self) -> int:
        return 4 if self.group_size else 8


def choose_scheme(layout: Layout, export: Export, key: str) -> Scheme:
    model = layout.model
    modules = {name: getattr(module, "base_layer", module) for name, module in model.named_modules()}
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    layers: dict[str, Tensor] = {}
    left: dict[str, Tensor] = {}
    experts = False
    for name, tensor in layout.tensors.items():
        path = name.rpartition(".")[0]
        if tensor.ndim < 2 or path == head or isinstance(modules[path], nn.Embedding):
            continue
        parts = layout.stored_parts(name, tensor.to("meta"))
        split = tensor.ndim == 3 and all(part.endswith(".weight") and each.ndim == 2 for part, each in parts.items())
        experts |= split
        (layers if split or isinstance(modules[path], nn.Linear) else left).update(parts)
    left_size = sum(tensor.numel() for tensor in left.values())
    if not layers or left_size > _MOST_LEFT * (left_size + sum(tensor.numel() for tensor in layers.values())):
        example = max(left, key=lambda name: left[name].numel(), default="none")
        raise InputError(
            f"{key}: compressed-tensors holds only linear layers, and this {model.config.model_type} model keeps its "
            f"weights in another kind, such as {example}. Use format: hf.",
            f"{key}.format",
        )
    widths = {tensor.shape[1]: name for name, tensor in layers.items()}
    group_size = _group_size(export.group_size, widths, key) if export.format in ("int4", "w4a8") else None
    ignored = sorted({head, *(name.rpartition(".")[0] for name in left)})
    # transformers drops the zero points of experts as it loads them.
    symmetric = export.format != "int4" or experts
    return Scheme(export.format, frozenset(layers), sorted(left), ignored, group_size, symmetric)


def _group_size(asked: int | None, widths: dict[int, str], key: str) -> int:
    common = math.gcd(*widths)
    sizes = [asked] if asked else _DEFAULT_GROUPS
    if fitting := next((size for size in sizes if common % size == 0), None):
        return fitting
    width = next(width for width in widths if width % sizes[-1])
    choices = ", ".join(str(size) for size in range(2, common + 1) if common % size == 0)
    raise InputError(
        f"{key}: {widths[width].removesuffix('.weight')} is {width} wide, which groups of {sizes[-1]} do not divide. "
        + (f"Set group_size to one of {choices}." if choices else "No group size fits every layer. Use format: int8."),
        f"{key}.group_size",
    )


def short_names(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight") for name in names))


def quantization_config(scheme: Scheme) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    kind, packing = ("float", "float-quantized") if scheme.format == "fp8" else ("int", "pack-quantized")
    weights = {"num_bits": scheme.bits, "type": kind, "symmetric": scheme.symmetric, "dynamic": False}
    weights |= {"strategy": "group" if scheme.group_size else "channel", "group_size": scheme.group_size}
    activations = {"num_bits": 8, "type": kind, "symmetric": kind == "float", "dynamic": True, "strategy": "token"}
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": activations if scheme.format in ("fp8", "w4a8") else None,
        "format": packing,
    }
    return {
        "quant_method": "compressed-tensors",
        "version": version("compressed-tensors"),
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": scheme.ignored,
    }


def quantized(name: str, weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """What is stored in place of the weight `name`. Scales are in `dtype`."""
    from compressed_tensors.compressors import pack_to_int32

    pieces = []
    for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        if not rows.isfinite().all():
            raise OutlastError(f"{name} holds NaN or infinity, so it cannot be quantized. Export another step.")
        groups = rows.float().unflatten(1, (-1, scheme.group_size or weight.shape[1]))
        if scheme.format == "fp8":
            largest = torch.finfo(torch.float8_e4m3fn).max
            scale = _storable(groups.abs().amax(-1, keepdim=True) / largest, dtype)
            values = (groups / scale).clamp_(-largest, largest).to(torch.float8_e4m3fn).flatten(1)
            zero = torch.zeros_like(scale)
        else:
            levels, scale, zero = _rounded(groups, scheme, dtype)
            values = pack_to_int32(levels.flatten(1).to(torch.int8), scheme.bits)
        pieces.append((values, scale[..., 0].to(dtype), zero[..., 0].to(torch.int8)))
    values, scale, zero = (torch.cat(column) for column in zip(*pieces, strict=True))
    if scheme.format == "fp8":
        return {name: values, f"{name}_scale": scale}
    stored = {f"{name}_packed": values, f"{name}_scale": scale, f"{name}_shape": torch.tensor(weight.shape)}
    return stored | ({} if scheme.symmetric else {f"{name}_zero_point": pack_to_int32(zero, scheme.bits, 0)})


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Weights are rounded against the scale that will be read back, and never against zero."""
    return scale.clamp(min=torch.finfo(dtype).tiny * 2**-4).to(dtype).float()


def _rounded(groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Levels, scales and zero points, such that a weight is about (level - zero) * scale."""
    low, high = -(2 ** (scheme.bits - 1)), 2 ** (scheme.bits - 1) - 1
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    widest = torch.maximum(least / low, most / high) if scheme.symmetric else (most - least) / (high - low)

    def levels(scale: Tensor, zero: Tensor) -> Tensor:
        return (groups / scale).round_().add_(zero).clamp_(low, high)

    trials = []
    for share in _RANGE_SHARES if scheme.group_size else [1.0]:
        scale = _storable(widest * share, dtype)
        zero = torch.zeros_like(scale) if scheme.symmetric else (low - share * least / scale).round().clamp(low, high)
        error = levels(scale, zero).sub_(zero).mul_(scale).sub_(groups).mul_(groups).square_().sum(-1, keepdim=True)
        trials.append((error, scale, zero))
    errors, scales, zeros = (torch.cat(column, -1) for column in zip(*trials, strict=True))
    best = errors.argmin(-1, keepdim=True)
    scale, zero = scales.gather(-1, best), zeros.gather(-1, best)
    return levels(scale, zero), scale, zero
