"""Each rank's part of a dataset. The position is a count over all ranks, so their number may change."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from outlast.errors import InputError


class Sharder:
    def __init__(self, rank: int, ranks: int, seed: int, saved: dict[str, list[int]]) -> None:
        self._rank, self._ranks, self._seed, self._saved = rank, ranks, seed, saved
        self._calls: dict[str, int] = {}
        self.positions = dict(saved)
        """By name: the epoch, and how many of its items all ranks together have taken."""

    def shard(self, dataset: Any, name: str, epoch: int | None, shuffle: bool, drop_last: bool) -> Iterator[Any]:
        epoch = self._calls.get(name, 0) if epoch is None else epoch
        self._calls[name] = epoch + 1
        saved_epoch, start = self._saved.get(name, (0, 0))
        if epoch < saved_epoch:
            return iter(())
        start = start if epoch == saved_epoch else 0
        # A streaming Hugging Face dataset has `__getitem__` too, for its columns.
        if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
            order = np.random.default_rng([self._seed, epoch]).permutation(len(dataset)) if shuffle else None
            indices = self._mine(range(start, len(dataset)), name, epoch, start, drop_last)
            return (dataset[index if order is None else int(order[index])] for index in indices)
        if shuffle:
            raise InputError("shard cannot shuffle an iterable. Shuffle it first, with a seed that all ranks share.")
        return self._mine(islice(dataset, start, None), name, epoch, start, drop_last)

    def _mine(self, items: Iterable[Any], name: str, epoch: int, position: int, drop_last: bool) -> Iterator[Any]:
        source = iter(items)
        while (turn := list(islice(source, self._ranks))) and (len(turn) == self._ranks or not drop_last):
            position += len(turn)
            self.positions[name] = [epoch, position]
            yield from turn[self._rank : self._rank + 1]
