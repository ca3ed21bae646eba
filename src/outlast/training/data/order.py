"""Which example comes at each position. All of it is computed from the position, so no order is ever stored."""

from dataclasses import dataclass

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


def held_out(size: int, count: int) -> np.ndarray:
    """One index from each of `count` equal stretches. The seed plays no part, so runs can be compared."""
    edges = np.linspace(0, size, count + 1).round().astype(np.int64)
    return edges[:-1] + (scramble(np.arange(count)) % np.diff(edges).astype(np.uint64)).astype(np.int64)


@dataclass(frozen=True)
class Order:
    sizes: list[int]
    """The examples in each source. Each source goes through epochs of its own."""
    weights: list[float]
    seed: int
    shuffle: bool

    def at(self, positions: np.ndarray) -> np.ndarray:
        result, slots, first = np.empty(len(positions), np.int64), np.arange(len(positions)), 0
        for source, size in enumerate(self.sizes):
            # A source takes a position whenever its share of the positions so far passes a whole number. The
            # later sources share out the remaining positions in the same way.
            share = self.weights[source] / sum(self.weights[source:])
            taken = np.floor(positions * share + 0.5).astype(np.int64)
            takes = np.floor((positions + 1) * share + 0.5) > taken
            epochs, indices = np.divmod(taken[takes], size)
            if self.shuffle:
                keys = scramble(scramble(np.array([self.seed + (source << 32)])) + epochs.astype(np.uint64))
                indices = permuted(indices, size, keys)
            result[slots[takes]] = first + indices
            positions, slots, first = (positions - taken)[~takes], slots[~takes], first + size
        return result
