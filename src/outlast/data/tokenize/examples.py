"""Cached tokens, cut to `seq_len` as they are read."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from outlast.data.tokenize.on_disk import OnDisk
from outlast.data.tokenize.truncation import Shortener
from outlast.models.sample import Sample

CHUNK = 1 << 15  # examples looked at together, so that memory stays level

# One for each document, sequence or pair. `second` is the length of a pair's rejected side, which follows the
# chosen one. `prompt` counts the tokens before the first learned one; in a pair, those that both sides share.
RECORD = np.dtype(
    [(name, "<i8") for name in ("start", "length")]
    + [(name, "<i4") for name in ("second", "prompt", "file")]
    + [("line", "<i8"), ("number", "<i8"), ("hash", "<u8")]
)


Example = tuple[Sample, ...]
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

    def spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the tokens that these windows learn start and stop, counted through all the streams."""
        streams = np.searchsorted(self._firsts, indices, "right") - 1
        offsets = np.cumsum([0, *self._sizes])
        starts = offsets[streams] + (indices - self._firsts[streams]) * self.seq_len
        return starts, np.minimum(starts + self.seq_len, offsets[streams + 1])

    def overlapping(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The windows that learn a token of those `spans`, which may be of another length."""
        offsets = np.cumsum([0, *self._sizes])
        streams = np.searchsorted(offsets, starts, "right") - 1
        firsts = self._firsts[streams] + (starts - offsets[streams]) // self.seq_len
        lasts = self._firsts[streams] + (stops - 1 - offsets[streams]) // self.seq_len
        return np.unique(np.concatenate([firsts[:0], *map(np.arange, firsts, lasts + 1)]))

    def example(self, index: int) -> Example:
        stream = int(np.searchsorted(self._firsts, index, "right")) - 1
        fresh = (index - int(self._firsts[stream])) * self.seq_len
        stop = min(fresh + self.seq_len, int(self._sizes[stream]))
        start = max(stop - self.seq_len, 0)
        learned = np.arange(start, stop) >= max(fresh, start + 1)
        return (Sample(self.streams[stream][start:stop].astype(np.int64), learned),)


class Conversations:
    """Conversations or pairs, each within `seq_len`. No reply is ever cut.

    A conversation that is too long is shortened by `shortener`. A pair is shortened only in the prompt that its
    sides share, since losing a later turn would change what is compared. A row that cannot be made to fit is dropped.
    """

    def __init__(self, records: OnDisk, tokens: OnDisk, learned: OnDisk, shortener: Shortener, pairs: bool) -> None:
        self.records = records
        self.tokens = tokens
        self.loss_mask = learned
        self.shortener = shortener
        self.seq_len = shortener.seq_len
        self.pairs = pairs
        self.shortened = 0
        self.learned_tokens_lost = 0
        long_rows = [np.empty(0, np.int64)]
        sizes: list[int] = []
        for indices in chunks(len(records)):
            some = records[indices[0] : indices[-1] + 1]
            is_long = self._excess(some) > 0
            long_rows.append(indices[is_long])
            sizes += map(self._fit, some[is_long])
        self._long_rows = np.concatenate(long_rows)
        self._long_sizes = np.array(sizes, np.int64)
        self.dropped = self._long_rows[self._long_sizes == 0]
        self._gaps = passing_over(self.dropped)

    def _fit(self, record: Any) -> int:
        """Count what a row that is too long loses, and return the tokens that are left of it."""
        learned = self.loss_mask[self._span(record)]
        kept = np.concatenate(self._kept(record))
        lost = int(learned.sum() - learned[kept].sum())
        self.learned_tokens_lost += lost
        # What a template writes after the last stop token is no loss.
        loses_only_its_tail = len(kept) > 0 and not lost and kept[-1] == len(kept) - 1
        self.shortened += len(kept) > 0 and not loses_only_its_tail
        return len(kept)

    def _span(self, record: Any) -> slice:
        start = int(record["start"])
        return slice(start, start + int(record["length"]) + int(record["second"]) * self.pairs)

    def _kept(self, record: Any) -> list[np.ndarray]:
        """For each side, the positions within the record of the tokens that are kept. None are, in a dropped row."""
        length = int(record["length"])
        excess = int(self._excess(record))
        if self.pairs:
            return self._kept_of_pair(record, excess)
        if not excess:
            return [np.arange(length)]
        span = self._span(record)
        return [self.shortener.kept(self.tokens[span], self.loss_mask[span])]

    def _kept_of_pair(self, record: Any, excess: int) -> list[np.ndarray]:
        length = int(record["length"])
        sides = [np.arange(length), np.arange(length, length + int(record["second"]))]
        if not excess:
            return sides
        shared = self.tokens[self._span(record)][: record["prompt"]]
        kept = self.shortener.without_excess(shared, np.zeros(len(shared), bool), excess)
        if not len(kept):
            return [kept]
        return [np.concatenate([side[kept], side[len(shared) :]]) for side in sides]

    def _excess(self, records: np.ndarray) -> np.ndarray:
        longest = np.maximum(records["length"], records["second"]) if self.pairs else records["length"]
        return np.maximum(longest - self.seq_len, 0)

    def __len__(self) -> int:
        return len(self.records) - len(self.dropped)

    def record_numbers(self, indices: Any) -> Any:
        """Where these examples are among the records, which include the dropped rows."""
        return indices + np.searchsorted(self._gaps, indices, "right")

    def records_at(self, indices: Any) -> Any:
        return self.records[self.record_numbers(indices)]

    def row_ids(self) -> np.ndarray:
        """The row that each example comes from. A conversation that is learned as several sequences repeats its id."""
        return np.delete(row_id(self.records["file"], self.records["number"]), self.dropped)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        numbers = self.record_numbers(indices)
        records = self.records[numbers]
        lengths = records["length"] + records["second"] * self.pairs
        is_long = self._excess(records) > 0
        lengths[is_long] = self._long_sizes[np.searchsorted(self._long_rows, numbers[is_long])]
        return lengths

    def example(self, index: int) -> Example:
        record = self.records_at(index)
        tokens = self.tokens[self._span(record)]
        learned = self.loss_mask[self._span(record)]
        return tuple(Sample(tokens[at].astype(np.int64), learned[at]) for at in self._kept(record))


def row_id(file: Any, number: Any) -> np.ndarray:
    """One number for a row of a source, from its file and its number there. No way of reading rows changes it."""
    return (np.asarray(file, np.int64) << 36) + number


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

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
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
