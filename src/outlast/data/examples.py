"""Cached tokens, cut to `seq_len` as they are read."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outlast.data.on_disk import OnDisk
from outlast.models.rows import Row

CHUNK = 1 << 15  # examples looked at together, so that memory stays level
MIN_PAIR_PROMPT = 8

# One for each document, sequence or pair. `second` is the length of a pair's rejected side, which follows the
# chosen one. `prompt` counts the tokens before the first learned one; in a pair, those that both sides share.
RECORD = np.dtype(
    [(name, "<i8") for name in ("start", "length")]
    + [(name, "<i4") for name in ("second", "prompt", "file")]
    + [("line", "<i8"), ("number", "<i8"), ("hash", "<u8")]
)


Example = tuple[Row, ...]
"""One row, or (chosen, rejected)."""


def chunks(count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, CHUNK):
        yield np.arange(start, min(start + CHUNK, count))


def passing_over(left_out: np.ndarray) -> np.ndarray:
    """With `i + searchsorted(result, i, "right")`, the i-th index that is not in the sorted `left_out`."""
    return left_out - np.arange(len(left_out))


class Windows:
    """Running text as windows of `seq_len` tokens.

    A stream's last window reaches back to be full, and learns only the tokens that no other window has.
    """

    def __init__(self, streams: Sequence[Any], seq_len: int) -> None:
        self.streams, self.seq_len = [stream for stream in streams if len(stream) > 1], seq_len
        self._sizes = np.array([len(stream) for stream in self.streams], np.int64)
        self._firsts = np.cumsum([0, *(-(-self._sizes // seq_len))])
        self.all_full = bool((self._sizes >= seq_len).all())

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.minimum(self._sizes[np.searchsorted(self._firsts, indices, "right") - 1], self.seq_len)

    def example(self, index: int) -> Example:
        stream = int(np.searchsorted(self._firsts, index, "right")) - 1
        fresh = (index - int(self._firsts[stream])) * self.seq_len
        stop = min(fresh + self.seq_len, int(self._sizes[stream]))
        start = max(stop - self.seq_len, 0)
        learned = np.arange(start, stop) >= max(fresh, start + 1)
        return (Row(self.streams[stream][start:stop].astype(np.int64), learned),)


class Conversations:
    """Rows are cut at their end. Pairs are cut at the start of their shared prompt, after its first token."""

    def __init__(self, records: OnDisk, tokens: OnDisk, learned: OnDisk, seq_len: int, pairs: bool) -> None:
        self.records, self.tokens, self.learned, self.seq_len, self.pairs = records, tokens, learned, seq_len, pairs
        self.shortened, dropped = 0, [np.empty(0, np.int64)]
        for indices in chunks(len(records)):
            some = records[indices[0] : indices[-1] + 1]
            excess = self._excess(some)
            if pairs:
                hopeless = (excess > 0) & (excess > some["prompt"] - 1 - MIN_PAIR_PROMPT)
            else:
                hopeless = (excess > 0) & ~self._learns_within(some)
            self.shortened += int(((excess > 0) & ~hopeless).sum())
            dropped.append(indices[hopeless])
        self.dropped = np.concatenate(dropped)
        self._gaps = passing_over(self.dropped)

    def _learns_within(self, records: np.ndarray) -> np.ndarray:
        within = records["prompt"] < self.seq_len
        # Where only the chosen side of a pair is used, its first learned token may lie past the shared prompt.
        for at in np.flatnonzero(within & (records["second"] > 0) & (records["length"] > self.seq_len)):
            start = records["start"][at]
            within[at] = self.learned[start : start + self.seq_len].any()
        return within

    def _excess(self, records: np.ndarray) -> np.ndarray:
        longest = np.maximum(records["length"], records["second"]) if self.pairs else records["length"]
        return np.maximum(longest - self.seq_len, 0)

    def __len__(self) -> int:
        return len(self.records) - len(self.dropped)

    def records_at(self, indices: Any) -> Any:
        return self.records[indices + np.searchsorted(self._gaps, indices, "right")]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        records = self.records_at(indices)
        excess = self._excess(records)
        return records["length"] + records["second"] - 2 * excess if self.pairs else records["length"] - excess

    def example(self, index: int) -> Example:
        record = self.records_at(index)
        start, length, excess = int(record["start"]), int(record["length"]), int(self._excess(record))
        if self.pairs:
            size = length + int(record["second"])
            kept = [np.r_[first, first + 1 + excess : stop] for first, stop in ((0, length), (length, size))]
        else:
            kept = [np.arange(size := length - excess)]
        tokens, learned = self.tokens[start : start + size], self.learned[start : start + size]
        return tuple(Row(tokens[at].astype(np.int64), learned[at]) for at in kept)


class Part:
    """Some of one source's examples: all but `left_out`, or only those."""

    def __init__(self, whole: Windows | Conversations, left_out: np.ndarray | None = None, only: bool = False) -> None:
        self.whole, self.only = whole, only
        self.left_out = np.empty(0, np.int64) if left_out is None else left_out
        self._gaps = passing_over(self.left_out)

    def __len__(self) -> int:
        return len(self.left_out) if self.only else len(self.whole) - len(self.left_out)

    def locate(self, indices: Any) -> Any:
        return self.left_out[indices] if self.only else indices + np.searchsorted(self._gaps, indices, "right")

    def rows(self) -> set[tuple[int, int]]:
        """The file and the number of each row that its examples come from. Running text has none."""
        if not isinstance(whole := self.whole, Conversations):
            return set()
        records = (whole.records_at(self.locate(index)) for index in range(len(self)))
        return {(int(record["file"]), int(record["number"])) for record in records}


class Examples:
    """The examples of several sources, one after another."""

    def __init__(self, parts: list[Part], digest: str) -> None:
        self.parts, self.digest = parts, digest
        self.firsts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def locate(self, index: int) -> tuple[int, int]:
        """The example's source, and its index among all of that source's."""
        index = range(len(self))[operator.index(index)]
        source = int(np.searchsorted(self.firsts, index, "right")) - 1
        return source, int(self.parts[source].locate(index - int(self.firsts[source])))

    def __getitem__(self, index: int) -> Example:
        source, inner = self.locate(index)
        return self.parts[source].whole.example(inner)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """The tokens in each of these examples, both sides of a pair summed."""
        lengths = np.empty(len(indices), np.int64)
        for part, first in zip(self.parts, self.firsts, strict=False):
            inside = (indices >= first) & (indices < first + len(part))
            lengths[inside] = part.whole.lengths(part.locate(indices[inside] - first))
        return lengths

    @cached_property
    def _totals(self) -> tuple[int, int]:
        tokens = longest = 0
        for part in filter(len, self.parts):
            if isinstance(part.whole, Windows) and part.whole.all_full:  # a corpus can have billions
                tokens, longest = tokens + len(part) * part.whole.seq_len, max(longest, part.whole.seq_len)
                continue
            for indices in chunks(len(part)):
                lengths = part.whole.lengths(part.locate(indices))
                tokens, longest = tokens + int(lengths.sum()), max(longest, int(lengths.max()))
        return tokens, longest

    @property
    def tokens(self) -> int:
        return self._totals[0]

    @property
    def longest(self) -> int:
        return self._totals[1]


AnyExamples = Examples | Sequence[Example]
