"""Rounding a weight to a grid of fewer bits: to the nearest level, or by GPTQ for the inputs that the layer gets."""

from typing import NamedTuple

import torch
from torch import Tensor

from outlast.errors import OutlastError
from outlast.models.rounding import Draws, steps_of

# Each group takes the best of these shares of its range.
_RANGE_SHARES = (1.05, 1.025, 1.0, 0.975, 0.95, 0.925, 0.9)
_CALIBRATED_SHARES = (1.1, *_RANGE_SHARES, 0.85, 0.8)
_WEIGHTS_AT_ONCE = 2**18
_COLUMNS_AT_ONCE = 64
_WEIGHTS_TO_JUDGE_BY = 2**14
# A mean distance from the nearest level, in steps. Weights that lie anywhere have a quarter.
_ON_THE_GRID = 0.1


class QuantScheme(NamedTuple):
    bits: int
    is_float: bool
    group_size: int | None
    symmetric: bool
    is_ggml: bool = False
    """A symmetric grid's scale may then be negative, and another grid's offset is any number."""

    @property
    def ends(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1


class QuantizedTensor(NamedTuple):
    """A weight is about (level - zero) * scale. Each group has one zero and one scale."""

    levels: Tensor
    scales: Tensor
    zeros: Tensor

    @property
    def values(self) -> Tensor:
        groups = self.levels.unflatten(1, (self.scales.shape[1], -1)).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


def rounded(
    name: str, weight: Tensor, grid: QuantScheme, dtype: torch.dtype, moments: Tensor | None = None
) -> QuantizedTensor:
    """`dtype` can hold the scales. `moments` is the mean outer product of the layer's inputs, and has an inverse."""
    weight = weight if moments is None else weight.to(moments.device)
    pieces = []
    for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1])):
        require_finite(name, rows)
        groups = rows.float().unflatten(1, (-1, grid.group_size or weight.shape[1]))
        if grid.is_float:
            largest = torch.finfo(torch.float8_e4m3fn).max
            scale = _storable(groups.abs().amax(-1, keepdim=True) / largest, dtype)
            levels, zero = (groups / scale).clamp_(-largest, largest).to(torch.float8_e4m3fn), torch.zeros_like(scale)
        else:
            scale, zero = _fitted(groups, grid, dtype, moments)
            levels = _levels(groups, scale, zero, grid).to(torch.int8)
        pieces.append((levels.flatten(1), scale[..., 0], zero[..., 0]))
    found = QuantizedTensor(*(torch.cat(column) for column in zip(*pieces, strict=True)))
    if moments is not None:
        found = found._replace(levels=_compensated(weight, found, grid, moments))
    return QuantizedTensor(*(each.cpu() for each in found))


def rounded_off_its_grid(name: str, weight: Tensor, grid: QuantScheme, dtype: torch.dtype) -> QuantizedTensor | None:
    """Stochastically, if the trained weight still lies on the grid's levels, and else None.

    It does where the starting model was unpacked from the same format, or was trained for it. The nearest levels would
    then be the starting model's.
    """
    some = weight[:: max(1, weight.numel() // _WEIGHTS_TO_JUDGE_BY)]
    nearest = rounded(name, some, grid, dtype)
    # Beside one that is far larger, any weight is near zero.
    places = _places(some, nearest, grid)[0][nearest.values != 0]
    if len(places) < some.numel() / 2 or (places - places.round()).abs().mean() > _ON_THE_GRID:
        return None
    nearest = rounded(name, weight, grid, dtype)
    places, steps = _places(weight, nearest, grid)
    levels = Draws(name).rounded(places) * steps
    largest = torch.finfo(torch.float8_e4m3fn).max
    ends = (-largest, largest) if grid.is_float else grid.ends
    return nearest._replace(levels=levels.clamp_(*ends).to(nearest.levels.dtype))


def _places(weight: Tensor, nearest: QuantizedTensor, grid: QuantScheme) -> tuple[Tensor, Tensor | float]:
    """Where each weight lies, in steps of the grid; and the levels that a step is there."""
    groups = weight.float().unflatten(1, (nearest.scales.shape[1], -1))
    levels = (groups / nearest.scales[..., None] + nearest.zeros[..., None]).flatten(1)
    steps = steps_of(levels, torch.float8_e4m3fn) if grid.is_float else 1.0
    return levels / steps, steps


def require_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise OutlastError(f"{name} holds NaN or infinity, so it cannot be quantized. Export another step.")


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Weights are rounded against the scale that will be read back, and never against zero."""
    return scale.abs().clamp(min=torch.finfo(dtype).tiny * 2**-4).to(dtype).float().copysign(scale.where(scale != 0, 1))


def _levels(weights: Tensor, scale: Tensor, zero: Tensor, grid: QuantScheme) -> Tensor:
    steps = weights / scale
    return (steps.add_(zero).round_() if grid.is_ggml else steps.round_().add_(zero)).clamp_(*grid.ends)


def _fitted(groups: Tensor, grid: QuantScheme, dtype: torch.dtype, moments: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each group's scale and zero. An error counts by the size of its input, or with no data, of its weight."""
    low, high = grid.ends
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    widest = torch.maximum(least / low, most / high) if grid.symmetric else (most - least) / (high - low)
    if grid.is_ggml and grid.symmetric:  # the largest weight takes the level that has no opposite
        widest = torch.where(-least > most, least, most) / low
    importance = groups if moments is None else moments.diag().sqrt().view(groups.shape[1:])
    trials = []
    for share in (_RANGE_SHARES if moments is None else _CALIBRATED_SHARES) if grid.group_size else [1.0]:
        scale = _storable(widest * share, dtype)
        if grid.symmetric:
            zero = torch.zeros_like(scale)
        elif grid.is_ggml:
            zero = low - (share * least).to(dtype).float() / scale
        else:
            zero = (low - share * least / scale).round().clamp(low, high)
        errors = _levels(groups, scale, zero, grid).sub_(zero).mul_(scale).sub_(groups)
        trials.append((errors.mul_(importance).square_().sum(-1, keepdim=True), scale, zero))
    errors, scales, zeros = (torch.cat(column, -1) for column in zip(*trials, strict=True))
    best = errors.argmin(-1, keepdim=True)
    return scales.gather(-1, best), zeros.gather(-1, best)


def _compensated(weight: Tensor, plain: QuantizedTensor, grid: QuantScheme, moments: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): each column's error is made up for by the columns that are not yet rounded.

    Those with the largest inputs go first. The scales stay, so no runtime needs to know the order.
    """
    order = moments.diag().argsort(descending=True, stable=True)
    # The inverse of this triangle is the Cholesky factor of the inverse, at half the work.
    backwards = order.flip(0)
    triangle = torch.linalg.cholesky(moments[backwards][:, backwards]).flip(0, 1)
    spread = torch.linalg.solve_triangular(triangle, torch.eye(len(order), device=order.device), upper=True)
    spread /= spread.diag()[:, None]
    columns, scales, zeros = (
        weight.T[order].float().contiguous(),
        plain.scales.T.contiguous(),
        plain.zeros.T.contiguous(),
    )
    levels, places = torch.empty_like(columns, dtype=torch.int8), order.tolist()
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        for at in range(start, end):
            group = places[at] // (grid.group_size or len(columns))
            levels[places[at]] = level = _levels(columns[at], scales[group], zeros[group], grid)
            columns[at] -= (level - zeros[group]) * scales[group]
            columns[at + 1 : end].addr_(spread[at, at + 1 : end], columns[at], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    return levels.T.contiguous()
