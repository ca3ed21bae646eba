"""Handing out the slots of a KV cache, and finding the slots in which the beginning of a prompt already lies."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

NO_SLOTS = np.empty(0, np.int32)
_MAX_REMEMBERED = 1024

_Key = tuple[str, bytes]
"""An adapter's name, and tokens as int32. Sorted, the keys that begin most alike are neighbours."""


class CacheSlots:
    """Knows which slots the running sequences hold, and remembers what other slots have in them until those are needed.

    A prompt may be remembered before it is computed, so whoever shares its slots must look at `is_written`.
    """

    def __init__(self, count: int) -> None:
        self.is_written = np.zeros(count, bool)
        """Whether each slot has its token's keys and values."""
        self._holders = np.zeros(count, np.int32)
        self._memories = np.zeros(count, np.int32)
        """For each slot, how many of the remembered sequences have it."""
        self._remembered: OrderedDict[_Key, np.ndarray] = OrderedDict()
        """The slots of each remembered sequence, beginning with the one that was used longest ago."""
        self._sorted_keys: list[_Key] = []

    def longest_prefix(self, adapter: str, tokens: Sequence[int]) -> np.ndarray:
        """Return the slots of the longest beginning that `tokens` have in common with a remembered sequence."""
        wanted = np.array(tokens, np.int32)
        place = bisect_left(self._sorted_keys, (adapter, wanted.tobytes()))
        longest = NO_SLOTS
        for key in self._sorted_keys[max(place - 1, 0) : place + 1]:
            length = _shared_length(wanted, np.frombuffer(key[1], np.int32)) if key[0] == adapter else 0
            if length > len(longest):
                longest = self._remembered[key][:length]
                self._remembered.move_to_end(key)
        return longest

    def hold(self, shared: np.ndarray, new_count: int) -> np.ndarray | None:
        """Hold the `shared` slots and so many empty ones, and return them all. Returns None if there is no room."""
        self._holders[shared] += 1
        is_unheld = self._holders == 0
        if np.count_nonzero(is_unheld) < new_count:
            self.release(shared)
            return None
        while len(empty := np.flatnonzero(is_unheld & (self._memories == 0))) < new_count:
            self._forget(next(iter(self._remembered)))
        new = empty[:new_count].astype(np.int32)
        self._holders[new] += 1
        self.is_written[new] = False
        return np.concatenate([shared, new])

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1

    def remember(self, adapter: str, tokens: Sequence[int], slots: np.ndarray) -> None:
        """Let later prompts share the slots of these tokens, which are the first of `slots`."""
        key = (adapter, np.array(tokens, np.int32).tobytes())
        if key in self._remembered:
            self._forget(key)
        elif len(self._remembered) == _MAX_REMEMBERED:
            self._forget(next(iter(self._remembered)))
        self._remembered[key] = slots[: len(tokens)]
        self._memories[self._remembered[key]] += 1
        insort(self._sorted_keys, key)

    def forget_adapter(self, adapter: str) -> None:
        for key in [key for key in self._remembered if key[0] == adapter]:
            self._forget(key)

    def _forget(self, key: _Key) -> None:
        self._memories[self._remembered.pop(key)] -= 1
        del self._sorted_keys[bisect_left(self._sorted_keys, key)]


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
