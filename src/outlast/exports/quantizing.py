"""Rounding a weight to fewer bits, packed as compressed-tensors stores it. It needs no data."""

from typing import NamedTuple

import torch
from torch import Tensor

from outlast.errors import OutlastError

# Each group takes the best of these shares of its range. Large weights matter most, so errors are weighted by them.
_RANGE_SHARES = (1.05, 1.025, 1.0, 0.975, 0.95, 0.925, 0.9)
_WEIGHTS_AT_ONCE = 2**18


class Grid(NamedTuple):
    bits: int
    is_float: bool
    group_size: int | None
    symmetric: bool


def quantized(name: str, weight: Tensor, grid: Grid, dtype: torch.dtype) -> dict[str, Tensor]:
    """What is stored in place of the weight `name`. Scales are in `dtype`."""
    from compressed_tensors.compressors import pack_to_int32

    pieces = []
    for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        if not rows.isfinite().all():
            raise OutlastError(f"{name} holds NaN or infinity, so it cannot be quantized. Export another step.")
        groups = rows.float().unflatten(1, (-1, grid.group_size or weight.shape[1]))
        if grid.is_float:
            largest = torch.finfo(torch.float8_e4m3fn).max
            scale = _storable(groups.abs().amax(-1, keepdim=True) / largest, dtype)
            values = (groups / scale).clamp_(-largest, largest).to(torch.float8_e4m3fn).flatten(1)
            zero = torch.zeros_like(scale)
        else:
            levels, scale, zero = _rounded(groups, grid, dtype)
            values = pack_to_int32(levels.flatten(1).to(torch.int8), grid.bits)
        pieces.append((values, scale[..., 0].to(dtype), zero[..., 0].to(torch.int8)))
    values, scale, zero = (torch.cat(column) for column in zip(*pieces, strict=True))
    if grid.is_float:
        return {name: values, f"{name}_scale": scale}
    stored = {f"{name}_packed": values, f"{name}_scale": scale, f"{name}_shape": torch.tensor(weight.shape)}
    return stored | ({} if grid.symmetric else {f"{name}_zero_point": pack_to_int32(zero, grid.bits, 0)})


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Weights are rounded against the scale that will be read back, and never against zero."""
    return scale.clamp(min=torch.finfo(dtype).tiny * 2**-4).to(dtype).float()


def _rounded(groups: Tensor, grid: Grid, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Levels, scales and zero points, such that a weight is about (level - zero) * scale."""
    low, high = -(2 ** (grid.bits - 1)), 2 ** (grid.bits - 1) - 1
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    widest = torch.maximum(least / low, most / high) if grid.symmetric else (most - least) / (high - low)

    def levels(scale: Tensor, zero: Tensor) -> Tensor:
        return (groups / scale).round_().add_(zero).clamp_(low, high)

    trials = []
    for share in _RANGE_SHARES if grid.group_size else [1.0]:
        scale = _storable(widest * share, dtype)
        zero = torch.zeros_like(scale) if grid.symmetric else (low - share * least / scale).round().clamp(low, high)
        error = levels(scale, zero).sub_(zero).mul_(scale).sub_(groups).mul_(groups).square_().sum(-1, keepdim=True)
        trials.append((error, scale, zero))
    errors, scales, zeros = (torch.cat(column, -1) for column in zip(*trials, strict=True))
    best = errors.argmin(-1, keepdim=True)
    scale, zero = scales.gather(-1, best), zeros.gather(-1, best)
    return levels(scale, zero), scale, zero
