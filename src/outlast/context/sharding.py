"""Dividing a dataset among the ranks. The position is one count over all ranks, so their number may change."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from outlast.errors import InputError

T = TypeVar("T")


class Sharder:
    """Does the work of `Context.shard`. `saved` has the `positions` of the checkpoint that the attempt resumes from."""

    def __init__(self, rank: int, ranks: int, seed: int, saved: dict[str, list[int]]) -> None:
        self._rank = rank
        self._ranks = ranks
        self._seed = seed
        self._saved = saved
        self._next_epochs: dict[str, int] = {}
        self.positions = dict(saved)
        """For each dataset's name: its epoch, and how many of that epoch's items all ranks together have taken."""

    def shard(self, dataset: Any, name: str, epoch: int | None, shuffle: bool, drop_last: bool) -> Iterator[Any]:
        """Return this rank's items of one epoch, leaving out those that were taken before the checkpoint."""
        if epoch is None:
            epoch = self._next_epochs.get(name, 0)
        self._next_epochs[name] = epoch + 1
        saved_epoch, saved_position = self._saved.get(name, (0, 0))
        if epoch < saved_epoch:
            return iter(())
        start = saved_position if epoch == saved_epoch else 0
        # `__getitem__` alone is not enough: a streaming Hugging Face dataset has it too, for its columns.
        is_sequence = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_sequence:
            if shuffle:
                raise InputError(
                    "shard cannot shuffle an iterable. Shuffle it first, with a seed that all ranks share."
                )
            return self._deal(islice(dataset, start, None), name, epoch, start, drop_last)
        indices = self._deal(range(start, len(dataset)), name, epoch, start, drop_last)
        if not shuffle:
            return (dataset[index] for index in indices)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(dataset))
        return (dataset[int(order[index])] for index in indices)

    def _deal(self, items: Iterable[T], name: str, epoch: int, position: int, drop_last: bool) -> Iterator[T]:
        """Take the items in rounds of one for each rank, record the position after each, and yield this rank's item."""
        remaining = iter(items)
        while round_items := list(islice(remaining, self._ranks)):
            if drop_last and len(round_items) < self._ranks:
                return
            position += len(round_items)
            self.positions[name] = [epoch, position]
            if self._rank < len(round_items):
                yield round_items[self._rank]
