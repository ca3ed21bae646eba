"""Quantizing one weight matrix: to the nearest levels, by GPTQ for the layer's inputs, or stochastically."""

from typing import NamedTuple

import torch
from torch import Tensor

from outlast.errors import OutlastError
from outlast.models.rounding import StochasticRounder, spacing_at

# Each group tries scales that cover these multiples of its range of weights, and takes the scale with the least error.
_RANGE_FACTORS = (1.05, 1.025, 1.0, 0.975, 0.95, 0.925, 0.9)
_CALIBRATED_RANGE_FACTORS = (1.1, *_RANGE_FACTORS, 0.85, 0.8)
_WEIGHTS_PER_CHUNK = 2**18
_GPTQ_BLOCK_COLUMNS = 64
_SAMPLED_WEIGHTS = 2**14
# Weights whose mean distance from the nearest level is below this many steps lie on the grid. Random ones have 0.25.
_MAX_DISTANCE_ON_GRID = 0.1
_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


class QuantScheme(NamedTuple):
    """The grid of levels that weights are rounded to."""

    bits: int
    is_float: bool
    """Whether the levels are fp8 (E4M3) numbers, and not integers."""
    group_size: int | None
    """How many neighbouring weights of a row share a scale. None means the whole row."""
    symmetric: bool
    """Whether every zero point is 0."""
    is_ggml: bool = False
    """Whether ggml's freedoms apply: a symmetric scale may be negative, and a zero point need not be an integer."""

    @property
    def level_range(self) -> tuple[int, int]:
        """The lowest and the highest integer level."""
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1


class QuantizedTensor(NamedTuple):
    """A quantized matrix, in which a weight is about `(level - zero_point) * scale`."""

    levels: Tensor
    """Shaped [rows, columns]."""
    scales: Tensor
    """Shaped [rows, groups]."""
    zero_points: Tensor
    """Shaped [rows, groups]."""

    def dequantize(self) -> Tensor:
        """Return the fp32 weights that the levels stand for."""
        groups = self.levels.unflatten(1, (self.scales.shape[1], -1)).float()
        return ((groups - self.zero_points[..., None]) * self.scales[..., None]).flatten(1)


def quantize(
    name: str, weight: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype, hessian: Tensor | None = None
) -> QuantizedTensor:
    """Quantize a matrix to the nearest levels, or by GPTQ if `hessian` is given. The result is on the CPU.

    `hessian` is the mean outer product of the layer's inputs, and must be invertible. The scales are rounded so that
    `scale_dtype` holds them exactly. `name` is for the error that a weight which is not finite raises.
    """
    if hessian is not None:
        weight = weight.to(hessian.device)
    chunks = []
    for rows in weight.split(max(1, _WEIGHTS_PER_CHUNK // weight.shape[1])):
        require_finite(name, rows)
        chunks.append(_quantize_to_nearest(rows, scheme, scale_dtype, hessian))
    levels, scales, zero_points = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    if hessian is not None:
        levels = _gptq_levels(weight, scales, zero_points, scheme, hessian)
    return QuantizedTensor(levels.cpu(), scales.cpu(), zero_points.cpu())


def quantize_stochastically_if_on_grid(
    name: str, weight: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype
) -> QuantizedTensor | None:
    """Quantize a trained matrix with stochastic rounding if it still lies almost on the grid, and else return None.

    That happens when the starting model was unpacked from the same format, or was trained for it. The nearest levels
    would then be the starting model's, and training's update would be lost. `name` seeds the rounding.
    """
    if not _lies_on_grid(name, weight, scheme, scale_dtype):
        return None
    nearest = quantize(name, weight, scheme, scale_dtype)
    positions, step_sizes = _grid_positions(weight, nearest, scheme)
    levels = StochasticRounder(name).round(positions) * step_sizes
    lowest, highest = (-_FP8_MAX, _FP8_MAX) if scheme.is_float else scheme.level_range
    return nearest._replace(levels=levels.clamp_(lowest, highest).to(nearest.levels.dtype))


def require_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise OutlastError(f"{name} holds NaN or infinity, so it cannot be quantized. Export another step.")


def _lies_on_grid(name: str, weight: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype) -> bool:
    """Return whether a matrix's weights crowd around the scheme's levels, judging by an even sample of its rows."""
    sample = weight[:: max(1, weight.numel() // _SAMPLED_WEIGHTS)]
    nearest = quantize(name, sample, scheme, scale_dtype)
    positions, _ = _grid_positions(sample, nearest, scheme)
    # Weights that round to zero are no evidence: beside a far larger weight in its group, any weight is near zero.
    positions = positions[nearest.dequantize() != 0]
    if len(positions) < sample.numel() / 2:
        return False
    mean_distance = (positions - positions.round()).abs().mean()
    return not mean_distance > _MAX_DISTANCE_ON_GRID


def _grid_positions(weight: Tensor, nearest: QuantizedTensor, scheme: QuantScheme) -> tuple[Tensor, Tensor | float]:
    """Return each weight's unrounded level counted in grid steps, and the size of a step at that weight.

    The levels of the grid are at whole positions. A step is 1 for integers, and grows with the magnitude in fp8.
    """
    groups = weight.float().unflatten(1, (nearest.scales.shape[1], -1))
    exact_levels = (groups / nearest.scales[..., None] + nearest.zero_points[..., None]).flatten(1)
    step_sizes = spacing_at(exact_levels, _FP8) if scheme.is_float else 1.0
    return exact_levels / step_sizes, step_sizes


def _quantize_to_nearest(
    rows: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype, hessian: Tensor | None
) -> QuantizedTensor:
    """Fit a scale to each group of these rows, and round every weight to its nearest level."""
    groups = rows.float().unflatten(1, (-1, scheme.group_size or rows.shape[1]))
    if scheme.is_float:
        scales = _storable_scales(groups.abs().amax(-1, keepdim=True) / _FP8_MAX, scale_dtype)
        zero_points = torch.zeros_like(scales)
        levels = (groups / scales).clamp_(-_FP8_MAX, _FP8_MAX).to(_FP8)
    else:
        scales, zero_points = _fit_scales(groups, scheme, scale_dtype, hessian)
        levels = _nearest_levels(groups, scales, zero_points, scheme).to(torch.int8)
    return QuantizedTensor(levels.flatten(1), scales[..., 0], zero_points[..., 0])


def _storable_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to non-zero values that `dtype` holds, so that weights are fitted to the stored scales."""
    magnitudes = scales.abs().clamp(min=torch.finfo(dtype).tiny * 2**-4).to(dtype).float()
    return magnitudes.copysign(scales.where(scales != 0, 1))


def _nearest_levels(weights: Tensor, scales: Tensor, zero_points: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the integer level nearest to each weight, as floats."""
    levels = weights / scales
    if scheme.is_ggml:  # the zero point may be fractional, so it is added before the rounding
        levels.add_(zero_points).round_()
    else:
        levels.round_().add_(zero_points)
    return levels.clamp_(*scheme.level_range)


def _fit_scales(
    groups: Tensor, scheme: QuantScheme, scale_dtype: torch.dtype, hessian: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return a scale and a zero point for each group of a [rows, groups, group_size] tensor.

    Several scales are tried, and the one with the least squared error wins. A weight's error is weighted by the typical
    size of its input if `hessian` is given, and otherwise by the size of the weight itself.
    """
    lowest_level, _ = scheme.level_range
    min_weights = groups.amin(-1, keepdim=True).clamp(max=0)
    max_weights = groups.amax(-1, keepdim=True).clamp(min=0)
    full_range_scales = _full_range_scales(min_weights, max_weights, scheme)
    importance = groups if hessian is None else hessian.diag().sqrt().view(groups.shape[1:])
    range_factors: tuple[float, ...] = (1.0,)
    if scheme.group_size:
        range_factors = _RANGE_FACTORS if hessian is None else _CALIBRATED_RANGE_FACTORS
    trials = []
    for factor in range_factors:
        scales = _storable_scales(full_range_scales * factor, scale_dtype)
        if scheme.symmetric:
            zero_points = torch.zeros_like(scales)
        elif scheme.is_ggml:
            zero_points = lowest_level - (factor * min_weights).to(scale_dtype).float() / scales
        else:
            zero_points = (lowest_level - factor * min_weights / scales).round().clamp(*scheme.level_range)
        errors = _nearest_levels(groups, scales, zero_points, scheme).sub_(zero_points).mul_(scales).sub_(groups)
        group_errors = errors.mul_(importance).square_().sum(-1, keepdim=True)
        trials.append((group_errors, scales, zero_points))
    all_errors, all_scales, all_zero_points = (torch.cat(parts, -1) for parts in zip(*trials, strict=True))
    best = all_errors.argmin(-1, keepdim=True)
    return all_scales.gather(-1, best), all_zero_points.gather(-1, best)


def _full_range_scales(min_weights: Tensor, max_weights: Tensor, scheme: QuantScheme) -> Tensor:
    """Return the scale at which the scheme's levels just cover each group's smallest and largest weight."""
    lowest_level, highest_level = scheme.level_range
    if not scheme.symmetric:
        return (max_weights - min_weights) / (highest_level - lowest_level)
    if scheme.is_ggml:
        # The weight of the largest magnitude takes the lowest level, which has no positive counterpart.
        return torch.where(-min_weights > max_weights, min_weights, max_weights) / lowest_level
    return torch.maximum(min_weights / lowest_level, max_weights / highest_level)


def _gptq_levels(weight: Tensor, scales: Tensor, zero_points: Tensor, scheme: QuantScheme, hessian: Tensor) -> Tensor:
    """Return a matrix's levels as chosen by GPTQ (Frantar et al., 2022), for fixed scales and zero points.

    Columns are rounded one at a time, and the columns that are not yet rounded make up for each one's error. Columns
    with the largest inputs go first. Since the scales do not change, no runtime needs to know that order.
    """
    order = hessian.diag().argsort(descending=True, stable=True)
    error_weights = _error_propagation_matrix(hessian, order)
    # Everything is transposed, so that a column of the weight is contiguous. `columns` is in the order of rounding.
    columns = weight.T[order].float().contiguous()
    group_scales = scales.T.contiguous()
    group_zero_points = zero_points.T.contiguous()
    levels = torch.empty_like(columns, dtype=torch.int8)
    original_indices = order.tolist()
    group_size = scheme.group_size or len(columns)
    for start in range(0, len(columns), _GPTQ_BLOCK_COLUMNS):
        end = min(start + _GPTQ_BLOCK_COLUMNS, len(columns))
        for index in range(start, end):
            group = original_indices[index] // group_size
            column_levels = _nearest_levels(columns[index], group_scales[group], group_zero_points[group], scheme)
            levels[original_indices[index]] = column_levels
            # From here on, the column holds its own rounding error.
            columns[index] -= (column_levels - group_zero_points[group]) * group_scales[group]
            columns[index + 1 : end].addr_(error_weights[index, index + 1 : end], columns[index], alpha=-1)
        # The columns of later blocks take all of this block's errors in one matmul.
        columns[end:].addmm_(error_weights[start:end, end:].T, columns[start:end], alpha=-1)
    return levels.T.contiguous()


def _error_propagation_matrix(hessian: Tensor, order: Tensor) -> Tensor:
    """Return GPTQ's upper triangular matrix, whose [i, j] is the share of column i's error to subtract from column j.

    This is the Cholesky factor of the inverse Hessian, in `order`, with each row divided by its diagonal entry.
    Factoring the Hessian in reverse order and inverting the triangle gives that factor at half the work.
    """
    reverse_order = order.flip(0)
    triangle = torch.linalg.cholesky(hessian[reverse_order][:, reverse_order]).flip(0, 1)
    factor = torch.linalg.solve_triangular(triangle, torch.eye(len(order), device=order.device), upper=True)
    factor /= factor.diag()[:, None]
    return factor
