"""Which examples are kept from training when `data.validation` is a share. Neither seed nor weights play a part."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from outlast.data.order import scramble

DEFAULT_SHARE, DEFAULT_MOST = 0.02, 500


class Split(NamedTuple):
    """Of one source."""

    withheld: np.ndarray
    """Not trained on."""
    scored: np.ndarray
    """Those of them that validation takes."""


def held_out(size: int, count: int) -> np.ndarray:
    """One index from each of `count` equal stretches."""
    edges = np.linspace(0, size, count + 1).round().astype(np.int64)
    return edges[:-1] + (scramble(np.arange(count)) % np.diff(edges).astype(np.uint64)).astype(np.int64)


def _wanted(size: int, share: float | None) -> int:
    return min(round(DEFAULT_SHARE * size), DEFAULT_MOST) if share is None else max(round(share * size), share > 0)


def shared_out(sizes: list[int], share: float | None) -> list[Split]:
    """Each source gives its part of the validation examples, and keeps at least one to train on."""
    total = sum(sizes)
    wanted = _wanted(total, share)
    counts = [after - before for before, after in pairwise(round(wanted * n / total) for n in np.cumsum([0, *sizes]))]
    held = [held_out(size, min(count, size - 1)) for size, count in zip(sizes, counts, strict=True)]
    return [Split(indices, indices) for indices in held]


def each_on_its_own(sizes: list[int], share: float | None) -> list[Split]:
    """A source withholds what it would alone, so a branch onto another mix is never scored on rows it trained on."""
    counts, total = [min(_wanted(size, share), size - 1) for size in sizes], sum(sizes)
    if not any(counts):
        return shared_out(sizes, share)
    splits = []
    for size, count in zip(sizes, counts, strict=True):
        withheld = held_out(size, count)
        too_many = share is None and sum(counts) > DEFAULT_MOST
        scored = min(count, DEFAULT_MOST * size // total) if too_many else count
        splits.append(Split(withheld, withheld[held_out(count, scored)]))
    return splits
