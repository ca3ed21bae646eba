"""Which example comes at each position. All of it is computed from the position, so no order is ever stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

_ROUNDS = 6


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. numpy's generators may change between versions; this cannot."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def permuted(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Where a permutation of range(size) sends each index: a Feistel network, repeated until it lands in range."""
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, todo = indices.astype(np.uint64), np.arange(len(indices))
    while len(todo):
        left, right, key = values[todo] >> half, values[todo] & mask, keys[todo]
        for round_ in range(_ROUNDS):
            left, right = right, left ^ (scramble(key + (right << np.uint64(3)) + np.uint64(round_)) & mask)
        values[todo] = (left << half) | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Stream:
    """Pass after pass over `size` examples, each pass in an order of its own."""

    size: int
    seed: int
    shuffle: bool
    number: int
    """Tells this stream's orders from those of the others."""
    drawn: int = 0
    """How many examples it gave before the order's origin."""
    gaps: np.ndarray | None = None
    """From `passing_over`: examples that count as the first draws, whatever the first pass's order would be."""

    def at(self, draws: np.ndarray) -> np.ndarray:
        passes, indices = np.divmod(draws, self.size)
        if self.gaps is None:
            return self._shuffled(indices, self.size, passes)
        first, seen = passes == 0, len(self.gaps)
        rest = self._shuffled(indices[first] - seen, self.size - seen, passes[first])
        indices[first] = rest + np.searchsorted(self.gaps, rest, "right")
        indices[~first] = self._shuffled(indices[~first], self.size, passes[~first])
        return indices

    def _shuffled(self, indices: np.ndarray, size: int, passes: np.ndarray) -> np.ndarray:
        keys = scramble(scramble(np.array([self.seed + (self.number << 32)])) + passes.astype(np.uint64))
        return permuted(indices, size, keys) if self.shuffle else indices


@dataclass(frozen=True)
class Order:
    sizes: list[int]
    """The examples in each stream: one for each source if they have weights, and else one for all."""
    weights: list[float]
    seed: int
    shuffle: bool
    origin: int = 0
    """The position at which this mix began."""
    inherited: list[Stream] | None = None
    """In a branch, the streams as they stood there."""
    stages: Sequence[tuple[int, list[float]]] = ()
    """Later weights, each with the position at which it begins."""

    @property
    def streams(self) -> list[Stream]:
        return self.inherited or [Stream(size, self.seed, self.shuffle, n) for n, size in enumerate(self.sizes)]

    def at(self, positions: np.ndarray) -> np.ndarray:
        result, slots, first = np.empty(len(positions), np.int64), np.arange(len(positions)), 0
        if self.stages and (later := positions >= self.stages[0][0]).any():
            result[later], slots = self._next_stage.at(positions[later]), slots[~later]
        positions = positions[slots] - self.origin
        for stream, share in self._shares():
            # A stream takes a position whenever its share of the positions so far passes a whole number. The
            # later streams share out the remaining positions in the same way.
            taken = np.floor(positions * share + 0.5).astype(np.int64)
            takes = np.floor((positions + 1) * share + 0.5) > taken
            result[slots[takes]] = first + stream.at(stream.drawn + taken[takes])
            positions, slots, first = (positions - taken)[~takes], slots[~takes], first + stream.size
        return result

    def drawn(self, position: int) -> list[int]:
        """How many examples each stream has given before that position."""
        if self.stages and position > self.stages[0][0]:
            return self._next_stage.drawn(position)
        left, counts = position - self.origin, []
        for stream, share in self._shares():
            taken = int(np.floor(left * share + 0.5))
            counts.append(stream.drawn + taken)
            left -= taken
        return counts

    @cached_property
    def _next_stage(self) -> "Order":
        (origin, weights), *later = self.stages
        streams = [replace(it, drawn=drawn) for it, drawn in zip(self.streams, self.drawn(origin), strict=True)]
        return replace(self, weights=weights, origin=origin, inherited=streams, stages=later)

    def _shares(self) -> Iterator[tuple[Stream, float]]:
        return ((stream, self.weights[n] / (sum(self.weights[n:]) or 1)) for n, stream in enumerate(self.streams))
