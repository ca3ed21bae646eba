"""A source's cached tokens as numbered examples, which are fitted to `seq_len` as they are read."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from outlast.data.tokenize.on_disk import DiskArray
from outlast.data.tokenize.truncation import Truncator
from outlast.models.sample import Sample

CHUNK = 1 << 15
"""How many examples are looked at together, so that memory does not grow with the data."""

# The token cache has one such record for each document, sequence or preference pair.
RECORD = np.dtype(
    [
        ("start", "<i8"),  # the position of its first token among all the source's tokens
        ("length", "<i8"),  # its tokens; of a pair, those of the chosen side
        ("second", "<i4"),  # the tokens of a pair's rejected side, which follows the chosen one
        ("prompt", "<i4"),  # the tokens before the first learned one; of a pair, only those that both sides share
        ("file", "<i4"),  # this and the next two are its `Place`
        ("line", "<i8"),
        ("number", "<i8"),
        ("hash", "<u8"),  # of its tokens
    ]
)

Example = tuple[Sample, ...]
"""One sample, or the chosen and the rejected sample of a preference pair."""

Indices = TypeVar("Indices", int, np.ndarray)


def chunks(count: int) -> Iterator[np.ndarray]:
    """Yield the numbers from 0 to `count`, a `CHUNK` at a time."""
    for start in range(0, count, CHUNK):
        yield np.arange(start, min(start + CHUNK, count))


def skip_table(skipped: np.ndarray) -> np.ndarray:
    """Return the table with which `nth_unskipped` counts past the sorted indices `skipped`.

    For each skipped index, it has the number of indices below it that are not skipped.
    """
    return skipped - np.arange(len(skipped))


def nth_unskipped(n: Indices, table: np.ndarray) -> Indices:
    """Return the n-th index, counting from 0, that is not among those from which the `skip_table` was made."""
    return n + table.searchsorted(n, "right")  # type: ignore[return-value]


def row_id(file: ArrayLike, number: ArrayLike) -> np.ndarray:
    """Combine the index of a row's file and the row's number there into one id, which no setting of a job changes."""
    return (np.asarray(file, np.int64) << 36) + np.asarray(number, np.int64)


class TextWindows:
    """Running text as examples, each a window of `seq_len` tokens. A stream is a source's documents, or a token shard.

    A stream's last window reaches back so as to be full, and learns only the tokens that no other window has.
    """

    def __init__(self, streams: Sequence[DiskArray], seq_len: int) -> None:
        self.streams = [stream for stream in streams if len(stream) > 1]
        self.seq_len = seq_len
        self._stream_sizes = np.array([len(stream) for stream in self.streams], np.int64)
        windows_per_stream = -(-self._stream_sizes // seq_len)
        # The number of the first window, and of the first token, of each stream. The last entries are the totals.
        self._first_windows = np.cumsum([0, *windows_per_stream])
        self._first_tokens = np.cumsum([0, *self._stream_sizes])
        self.are_all_full = bool((self._stream_sizes >= seq_len).all())
        """Whether every window has `seq_len` tokens. A stream's last window reaches back, if it can, to be full."""

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Return how many tokens each of these windows has."""
        return np.minimum(self._stream_sizes[self._streams_of(indices)], self.seq_len)

    def spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return where the tokens that these windows learn start and stop, counting through all the streams."""
        streams = self._streams_of(indices)
        starts = self._first_tokens[streams] + (indices - self._first_windows[streams]) * self.seq_len
        return starts, np.minimum(starts + self.seq_len, self._first_tokens[streams + 1])

    def overlapping(self, indices: np.ndarray, other_seq_len: int) -> np.ndarray:
        """Return the windows that share a learned token with the windows `indices` of another length."""
        starts, stops = TextWindows(self.streams, other_seq_len).spans(indices)
        streams = np.searchsorted(self._first_tokens, starts, "right") - 1
        firsts = self._first_windows[streams] + (starts - self._first_tokens[streams]) // self.seq_len
        lasts = self._first_windows[streams] + (stops - 1 - self._first_tokens[streams]) // self.seq_len
        return np.unique(np.concatenate([firsts[:0], *map(np.arange, firsts, lasts + 1)]))

    def example(self, index: int) -> Example:
        stream = int(np.searchsorted(self._first_windows, index, "right")) - 1
        first_new_token = (index - int(self._first_windows[stream])) * self.seq_len
        stop = min(first_new_token + self.seq_len, int(self._stream_sizes[stream]))
        start = max(stop - self.seq_len, 0)
        loss_mask = np.arange(start, stop) >= max(first_new_token, start + 1)
        return (Sample(self.streams[stream][start:stop].astype(np.int64), loss_mask),)

    def _streams_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_windows, indices, "right") - 1


class ConversationExamples:
    """Conversations or preference pairs as examples, each within `seq_len`. No reply is ever cut.

    A conversation that is too long is shortened by `truncator`. A pair is shortened only in the prompt that its sides
    share, since losing a later turn would change what is compared. A record that cannot be made to fit is dropped, and
    gets no example index. Unless `pairs` is set, only the chosen side of a pair is read.
    """

    def __init__(
        self, records: DiskArray, tokens: DiskArray, loss_mask: DiskArray, truncator: Truncator, pairs: bool
    ) -> None:
        self.records = records
        self.tokens = tokens
        self.loss_mask = loss_mask
        self.truncator = truncator
        self.seq_len = truncator.seq_len
        self.pairs = pairs
        self.shortened = 0
        """How many records lose some of their text to `seq_len`, and are kept."""
        self.learned_tokens_lost = 0

        long_records = [np.empty(0, np.int64)]
        kept_tokens: list[int] = []
        for indices in chunks(len(records)):
            chunk = records[indices[0] : indices[-1] + 1]
            is_long = self._excess_tokens(chunk) > 0
            long_records.append(indices[is_long])
            kept_tokens += map(self._count_truncation, chunk[is_long])
        self._long_records = np.concatenate(long_records)
        self._kept_tokens_of_long = np.array(kept_tokens, np.int64)
        self.dropped = self._long_records[self._kept_tokens_of_long == 0]
        """The indices of the records that cannot be made to fit."""
        self._dropped_table = skip_table(self.dropped)

    def __len__(self) -> int:
        return len(self.records) - len(self.dropped)

    def record_indices(self, indices: Indices) -> Indices:
        """Return where these examples are among the records, which include the dropped ones."""
        return nth_unskipped(indices, self._dropped_table)

    def record_of(self, index: int) -> np.ndarray:
        """Return the `RECORD` of one example."""
        return self.records[self.record_indices(index)]

    def row_ids(self) -> np.ndarray:
        """Return the `row_id` of each example. A conversation that is learned as several sequences repeats its id."""
        return np.delete(row_id(self.records["file"], self.records["number"]), self.dropped)

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Return how many tokens each of these examples has after truncation, with both sides of a pair summed."""
        record_indices = self.record_indices(indices)
        records = self.records[record_indices]
        lengths = records["length"] + (records["second"] if self.pairs else 0)
        is_long = self._excess_tokens(records) > 0
        lengths[is_long] = self._kept_tokens_of_long[np.searchsorted(self._long_records, record_indices[is_long])]
        return lengths

    def example(self, index: int) -> Example:
        record = self.record_of(index)
        span = self.token_span(record)
        tokens = self.tokens[span]
        loss_mask = self.loss_mask[span]
        return tuple(Sample(tokens[kept].astype(np.int64), loss_mask[kept]) for kept in self._kept_positions(record))

    def token_span(self, record: np.ndarray) -> slice:
        """Return where a record's tokens lie among all tokens, before any truncation."""
        start = int(record["start"])
        rejected_length = int(record["second"]) if self.pairs else 0
        return slice(start, start + int(record["length"]) + rejected_length)

    def _count_truncation(self, record: np.ndarray) -> int:
        """Add what a record that is too long loses to this source's totals, and return how many tokens it keeps."""
        loss_mask = self.loss_mask[self.token_span(record)]
        kept = np.concatenate(self._kept_positions(record))
        lost = int(loss_mask.sum() - loss_mask[kept].sum())
        self.learned_tokens_lost += lost
        if len(kept):
            # What a template writes after the last stop token is no loss.
            loses_only_its_tail = not lost and kept[-1] == len(kept) - 1
            if not loses_only_its_tail:
                self.shortened += 1
        return len(kept)

    def _kept_positions(self, record: np.ndarray) -> list[np.ndarray]:
        """Return, for each side, the positions within a record of the tokens to keep. A dropped record keeps none."""
        excess = int(self._excess_tokens(record))
        if self.pairs:
            return self._kept_positions_of_pair(record, excess)
        if not excess:
            return [np.arange(int(record["length"]))]
        span = self.token_span(record)
        return [self.truncator.positions_to_keep(self.tokens[span], self.loss_mask[span])]

    def _kept_positions_of_pair(self, record: np.ndarray, excess: int) -> list[np.ndarray]:
        """Cut `excess` tokens from the prompt that a pair's sides share, and return the positions that each keeps."""
        chosen_length = int(record["length"])
        sides = [np.arange(chosen_length), np.arange(chosen_length, chosen_length + int(record["second"]))]
        if not excess:
            return sides
        prompt = self.tokens[self.token_span(record)][: record["prompt"]]
        kept_of_prompt = self.truncator.cut_prompts(prompt, np.zeros(len(prompt), bool), excess)
        if not len(kept_of_prompt):
            return [kept_of_prompt]
        return [np.concatenate([side[kept_of_prompt], side[len(prompt) :]]) for side in sides]

    def _excess_tokens(self, records: np.ndarray) -> np.ndarray:
        """Return by how many tokens each record, or the longer side of its pair, is over `seq_len`."""
        longest = np.maximum(records["length"], records["second"]) if self.pairs else records["length"]
        return np.maximum(longest - self.seq_len, 0)


class SourceSubset:
    """One side of a source's validation split: all its examples but the sorted indices held out, or only those."""

    def __init__(
        self,
        examples: TextWindows | ConversationExamples,
        held_out: np.ndarray | None = None,
        only_held_out: bool = False,
    ) -> None:
        self.all_examples = examples
        self.held_out = np.empty(0, np.int64) if held_out is None else held_out
        self._only_held_out = only_held_out
        self._held_out_table = skip_table(self.held_out)

    def __len__(self) -> int:
        return len(self.held_out) if self._only_held_out else len(self.all_examples) - len(self.held_out)

    def locate(self, indices: Indices) -> Indices:
        """Convert indices within this subset to indices among all the source's examples."""
        return self.held_out[indices] if self._only_held_out else nth_unskipped(indices, self._held_out_table)

    def rows(self) -> set[tuple[int, int]]:
        """Return the file index and the row number of each row that the examples come from. Running text has none."""
        if not isinstance(self.all_examples, ConversationExamples):
            return set()
        records = (self.all_examples.record_of(self.locate(index)) for index in range(len(self)))
        return {(int(record["file"]), int(record["number"])) for record in records}


class _TokenCounts(NamedTuple):
    total: int
    longest: int


class Examples:
    """The examples of several sources as one sequence, with the sources one after another."""

    def __init__(self, parts: list[SourceSubset]) -> None:
        self.parts = parts
        self.first_indices = np.cumsum([0, *map(len, parts)])
        """The index of each source's first example, and then the total."""

    def __len__(self) -> int:
        return int(self.first_indices[-1])

    def locate(self, index: int) -> tuple[int, int]:
        """Return the index of an example's source, and the example's index among all of that source's examples."""
        index = range(len(self))[operator.index(index)]  # counts a negative index from the end, and checks the bounds
        source = int(np.searchsorted(self.first_indices, index, "right")) - 1
        return source, int(self.parts[source].locate(index - int(self.first_indices[source])))

    def __getitem__(self, index: int) -> Example:
        source, index_in_source = self.locate(index)
        return self.parts[source].all_examples.example(index_in_source)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        """Return how many tokens each of these examples has, with both sides of a pair summed."""
        lengths = np.empty(len(indices), np.int64)
        for part, first in zip(self.parts, self.first_indices, strict=False):
            is_in_part = (indices >= first) & (indices < first + len(part))
            lengths[is_in_part] = part.all_examples.lengths(part.locate(indices[is_in_part] - first))
        return lengths

    @property
    def tokens(self) -> int:
        """The tokens in all the examples."""
        return self._token_counts.total

    @property
    def longest(self) -> int:
        """The tokens in the longest example."""
        return self._token_counts.longest

    @cached_property
    def _token_counts(self) -> _TokenCounts:
        total = 0
        longest = 0
        for part in filter(len, self.parts):
            if (
                isinstance(part.all_examples, TextWindows) and part.all_examples.are_all_full
            ):  # a corpus can have billions of windows
                total += len(part) * part.all_examples.seq_len
                longest = max(longest, part.all_examples.seq_len)
                continue
            for indices in chunks(len(part)):
                lengths = part.all_examples.lengths(part.locate(indices))
                total += int(lengths.sum())
                longest = max(longest, int(lengths.max()))
        return _TokenCounts(total, longest)


AnyExamples = Examples | Sequence[Example]
