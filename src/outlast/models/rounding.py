"""Rounding trained weights to a narrower type, without rounding the training away.

A pretrained model's weights lie exactly on the values of their type. After a small update each is still nearest to the
value that it began at, so rounding to the nearest gives the starting model back. Stochastic rounding takes either
neighbour, each with a chance in proportion to its nearness, and so keeps the update on average.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

_AT_ONCE = 2**18
_EXPONENT_BITS = 0x7F800000
# The mean distance from the nearest value, in steps, of numbers that lie anywhere, and the spread of one distance.
_EVEN_MEAN = 1 / 4
_EVEN_STD = 48**-0.5
# For a normally distributed update, a mean that is this much smaller means that the nearest values lose 1% of it.
_LEAST_SHORTFALL = 0.001


class Draws:
    """Random numbers that follow from a name alone. NumPy promises the same bits from PCG64 in every version."""

    def __init__(self, name: str) -> None:
        self._generator = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode()))

    def rounded(self, numbers: Tensor) -> Tensor:
        """Stochastically, to whole numbers."""
        count = numbers.numel()
        bits = self._generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
        draws = torch.from_numpy((bits >> 8).astype(np.float32)).mul_(2**-24).view(numbers.shape)
        below = numbers.floor()
        return below.add_(draws.to(numbers.device) < numbers - below)


def narrowed(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values of `dtype`, unless those would lose an update. The same `name` gives the same result."""
    if not nearest_loses_update(tensor, dtype):
        return tensor.to(dtype)
    result = torch.empty(tensor.numel(), dtype=dtype, device=tensor.device)
    # With the same draws, a weight that went up in fp16 would always go up again in bf16.
    draws = Draws(f"{name} {dtype}")
    for piece, place in zip(_pieces(tensor), result.split(_AT_ONCE), strict=True):
        steps = steps_of(piece, dtype)
        place.copy_(torch.where(piece.isfinite(), draws.rounded(piece / steps) * steps, piece))
    return result.view(tensor.shape)


def nearest_loses_update(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the numbers crowd around the values of `dtype`, as they do until training has moved them a step or so."""
    if dtype not in (torch.bfloat16, torch.float16) or tensor.dtype not in (torch.float32, torch.float16):
        return False
    if tensor.dtype == dtype or all(torch.equal(piece, piece.bfloat16().float()) for piece in _pieces(tensor)):
        return False
    least_even = _EVEN_MEAN - max(_LEAST_SHORTFALL, 4 * _EVEN_STD / math.sqrt(tensor.numel()))
    # Weights that began in fp16 crowd around its values, of which every eighth is a tie in bf16.
    grids = dict.fromkeys((dtype, torch.float16))
    return any(0 < _mean_distance(tensor, grid) < least_even for grid in grids)


def steps_of(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """For each fp32 number, the distance between the two values of `dtype` that it lies between."""
    powers = (numbers.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    # A step that is subnormal in fp32 might be flushed to zero.
    return powers.clamp_(min=max(torch.finfo(dtype).tiny, 2.0**-100)).mul_(torch.finfo(dtype).eps)


def _mean_distance(tensor: Tensor, dtype: torch.dtype) -> float:
    """The sum is of whole numbers, so that it does not depend on the number of threads."""
    total = 0
    for piece in _pieces(tensor):
        places = piece / steps_of(piece, dtype)
        total += int(places.sub_(places.round()).abs_().nan_to_num_().mul_(2**24).long().sum())
    return total / 2**24 / tensor.numel()


def _pieces(tensor: Tensor) -> Iterable[Tensor]:
    return (piece.float() for piece in tensor.detach().reshape(-1).split(_AT_ONCE))
