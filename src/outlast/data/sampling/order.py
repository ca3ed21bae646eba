"""Which example comes at each position of training.

A position counts the examples that a run has taken so far. The example is computed from the position alone, so the
order needs no table and is never stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from outlast.data.tokenize.examples import nth_unskipped

_FEISTEL_ROUNDS = 6

Stage = tuple[int, list[float]]
"""A position, and the weights of the sources from that position on."""


def splitmix64(values: np.ndarray) -> np.ndarray:
    """Hash each integer with SplitMix64. Unlike numpy's random generators, this cannot change between versions."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def spaced_indices(size: int, count: int) -> np.ndarray:
    """Pick `count` indices below `size`: one from each of `count` equal stretches. The choice has no seed."""
    edges = np.linspace(0, size, count + 1).round().astype(np.int64)
    offsets = splitmix64(np.arange(count)) % np.diff(edges).astype(np.uint64)
    return edges[:-1] + offsets.astype(np.int64)


def permute(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Return where each index is sent by the pseudo-random permutation of `range(size)` that its key selects.

    A Feistel network permutes a range whose size is a power of four. It is applied again to every result that falls
    outside `range(size)`, until none does.
    """
    half_bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    while len(pending):
        left = values[pending] >> half_bits
        right = values[pending] & mask
        pending_keys = keys[pending]
        for round_number in range(_FEISTEL_ROUNDS):
            mixed = splitmix64(pending_keys + (right << np.uint64(3)) + np.uint64(round_number)) & mask
            left, right = right, left ^ mixed
        values[pending] = (left << half_bits) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Stream:
    """An endless sequence of draws from `size` examples: pass after pass, each pass in an order of its own.

    Checkpoints store these fields by name.
    """

    size: int
    seed: int
    shuffle: bool
    number: int
    """Makes this stream's orders differ from those of other streams with the same seed."""
    drawn: int = 0
    """How many examples the stream gave before the origin of its `Order`."""
    gaps: np.ndarray | None = None
    """The `skip_table` of examples that a parent run has seen. They count as the first draws of the first pass."""

    def at(self, draws: np.ndarray) -> np.ndarray:
        """Return the example that the stream gives at each of these draws, which are counted from its start."""
        passes, places_in_pass = np.divmod(draws, self.size)
        if self.gaps is None:
            return self._shuffled(places_in_pass, self.size, passes)
        # The first pass goes only over the examples that have not been seen.
        is_first = passes == 0
        seen_count = len(self.gaps)
        unseen = self._shuffled(places_in_pass[is_first] - seen_count, self.size - seen_count, passes[is_first])
        examples = np.empty_like(places_in_pass)
        examples[is_first] = nth_unskipped(unseen, self.gaps)
        examples[~is_first] = self._shuffled(places_in_pass[~is_first], self.size, passes[~is_first])
        return examples

    def _shuffled(self, indices: np.ndarray, size: int, passes: np.ndarray) -> np.ndarray:
        """Send each index through the permutation of `range(size)` that belongs to its pass, if the stream shuffles."""
        if not self.shuffle:
            return indices
        stream_key = splitmix64(np.array([self.seed + (self.number << 32)]))
        return permute(indices, size, splitmix64(stream_key + passes.astype(np.uint64)))


@dataclass(frozen=True)
class Order:
    """Maps each position of training to an example, by interleaving streams in proportion to their weights."""

    sizes: list[int]
    """The examples in each stream. Each source is a stream if the sources have weights; otherwise all form one."""
    weights: list[float]
    seed: int
    shuffle: bool
    origin: int = 0
    """The position from which these weights apply."""
    inherited: list[Stream] | None = None
    """The streams as they stood at `origin`, in a branch or a later stage."""
    stages: Sequence[Stage] = ()
    """Later changes of the weights."""

    @property
    def streams(self) -> list[Stream]:
        if self.inherited:
            return self.inherited
        return [Stream(size, self.seed, self.shuffle, number) for number, size in enumerate(self.sizes)]

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Return the example at each position, as an index into the examples of all streams, end to end."""
        examples = np.empty(len(positions), np.int64)
        open_slots = np.arange(len(positions))
        if self.stages:
            is_in_later_stage = positions >= self.stages[0][0]
            if is_in_later_stage.any():
                examples[is_in_later_stage] = self._next_stage.at(positions[is_in_later_stage])
                open_slots = open_slots[~is_in_later_stage]

        # A stream takes a position whenever its share of the positions so far passes a whole number. The positions
        # that it leaves are numbered anew, and the later streams share them out in the same way.
        positions = positions[open_slots] - self.origin
        first_example = 0
        for stream, share in self._shares():
            taken_before = np.floor(positions * share + 0.5).astype(np.int64)
            takes = np.floor((positions + 1) * share + 0.5) > taken_before
            examples[open_slots[takes]] = first_example + stream.at(stream.drawn + taken_before[takes])
            positions = (positions - taken_before)[~takes]
            open_slots = open_slots[~takes]
            first_example += stream.size
        return examples

    def drawn(self, position: int) -> list[int]:
        """Return how many examples each stream has given before `position`."""
        if self.stages and position > self.stages[0][0]:
            return self._next_stage.drawn(position)
        positions_left = position - self.origin
        counts = []
        for stream, share in self._shares():
            taken = int(np.floor(positions_left * share + 0.5))
            counts.append(stream.drawn + taken)
            positions_left -= taken
        return counts

    @cached_property
    def _next_stage(self) -> "Order":
        """The order from the first of `stages` on, in which each stream goes on from where it then stands."""
        (origin, weights), *later_stages = self.stages
        streams = [replace(stream, drawn=drawn) for stream, drawn in zip(self.streams, self.drawn(origin), strict=True)]
        return replace(self, weights=weights, origin=origin, inherited=streams, stages=later_stages)

    def _shares(self) -> Iterator[tuple[Stream, float]]:
        """Yield each stream with its share of the positions that the streams before it leave."""
        for index, stream in enumerate(self.streams):
            yield stream, self.weights[index] / (sum(self.weights[index:]) or 1)
