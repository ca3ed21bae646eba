"""Rounding trained weights to a narrower type, without rounding the training away.

A pretrained model's weights lie exactly on the values of their type. After a small update each is still nearest to the
value that it began at, so rounding to the nearest gives the starting model back. Stochastic rounding takes either
neighbour, each with a chance in proportion to its nearness, and so keeps the update on average.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from torch import Tensor

_CHUNK_SIZE = 2**18
_FP32_EXPONENT_BITS = 0x7F800000
# For numbers that are spread evenly: the mean and the standard deviation of the distance to the nearest value of a
# type, in units of the spacing between its values.
_UNIFORM_MEAN = 1 / 4
_UNIFORM_STD = 48**-0.5
# If an update is normally distributed and the mean distance falls short by this much, rounding loses 1% of the update.
_SMALLEST_SHORTFALL = 0.001


class StochasticRounder:
    """Rounds stochastically, with random numbers that follow from a name alone.

    The generator is PCG64, from which NumPy promises the same bits in every version.
    """

    def __init__(self, name: str) -> None:
        self._generator = np.random.PCG64(xxhash.xxh3_64_intdigest(name.encode()))

    def round(self, numbers: Tensor) -> Tensor:
        """Round each number down or up to a whole number. Its fractional part is the chance that it goes up."""
        count = numbers.numel()
        random_bits = self._generator.random_raw((count + 1) // 2).view(np.uint32)[:count]
        # 24 random bits are as many as fp32 holds exactly.
        uniform = torch.from_numpy((random_bits >> 8).astype(np.float32)).mul_(2**-24).view(numbers.shape)
        floor = numbers.floor()
        return floor.add_(uniform.to(numbers.device) < numbers - floor)


def round_keeping_update(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a weight to `dtype`: to the nearest values, or stochastically if the nearest would lose its update.

    The random numbers follow from `name`, so the same weight always gives the same result.
    """
    if not nearest_loses_update(tensor, dtype):
        return tensor.to(dtype)
    result = torch.empty(tensor.numel(), dtype=dtype, device=tensor.device)
    # The dtype is part of the seed. Otherwise a weight that went up in fp16 would always go up again in bf16.
    rounder = StochasticRounder(f"{name} {dtype}")
    for chunk, result_chunk in zip(_fp32_chunks(tensor), result.split(_CHUNK_SIZE), strict=True):
        spacing = spacing_at(chunk, dtype)
        rounded = rounder.round(chunk / spacing) * spacing
        result_chunk.copy_(torch.where(chunk.isfinite(), rounded, chunk))
    return result.view(tensor.shape)


def nearest_loses_update(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Return whether rounding a weight to the nearest values of `dtype` would undo part of its training.

    That is so if its numbers crowd around the values of `dtype`, as they do until training has moved them by about the
    spacing between those values. Numbers that lie exactly on the values have no update to lose.
    """
    if dtype not in (torch.bfloat16, torch.float16) or tensor.dtype not in (torch.float32, torch.float16):
        return False
    if tensor.dtype == dtype:
        return False
    if all(torch.equal(chunk, chunk.bfloat16().float()) for chunk in _fp32_chunks(tensor)):
        return False
    standard_error = _UNIFORM_STD / math.sqrt(tensor.numel())
    crowded_below = _UNIFORM_MEAN - max(_SMALLEST_SHORTFALL, 4 * standard_error)
    # Weights that began in fp16 crowd around its values, of which every eighth is a tie in bf16.
    grids = dict.fromkeys((dtype, torch.float16))
    return any(0 < _mean_distance_to_nearest(tensor, grid) < crowded_below for grid in grids)


def spacing_at(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, for each fp32 number, the spacing between the two values of `dtype` that it lies between."""
    powers_of_two = (numbers.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)
    # A spacing that is subnormal in fp32 might be flushed to zero.
    smallest_power = max(torch.finfo(dtype).tiny, 2.0**-100)
    return powers_of_two.clamp_(min=smallest_power).mul_(torch.finfo(dtype).eps)


def _mean_distance_to_nearest(tensor: Tensor, dtype: torch.dtype) -> float:
    """Return the mean distance from the tensor's numbers to the nearest value of `dtype`, in units of its spacing."""
    total = 0
    for chunk in _fp32_chunks(tensor):
        in_spacings = chunk / spacing_at(chunk, dtype)
        distances = in_spacings.sub_(in_spacings.round()).abs_().nan_to_num_()
        # A sum of whole numbers does not depend on the number of threads.
        total += int(distances.mul_(2**24).long().sum())
    return total / 2**24 / tensor.numel()


def _fp32_chunks(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk.float() for chunk in tensor.detach().reshape(-1).split(_CHUNK_SIZE))
