"""Streams: JSON Lines that grow, such as metrics and logs, on stores that cannot append to a file.

A stream is a folder of numbered segments. The newest segment is rewritten whole, with its new rows, until it is full.
"""

import heapq
import io
import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from xxhash import xxh3_128

from outlast.storage.hashed_files import StoredFile
from outlast.storage.metric_columns import columns_path, to_columns
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json

SEGMENT_BYTES = 256 * 1024
"""A segment is full once it has at least this many bytes."""
# A position in a stream is its segment's number times this, plus the bytes of that segment that have been read.
_SEGMENT_SPAN = 1 << 30


class StreamWriter:
    """Appends rows to a new stream in `folder`. With `columns`, it also writes each full segment's cache of columns."""

    def __init__(self, store: Store, folder: str, durable: bool, columns: bool = False) -> None:
        self._store = store
        self._folder = folder
        self._durable = durable
        self._writes_columns = columns
        self._segment_number = 1
        self._segment = bytearray()
        self._flushed_bytes = 0
        """How much of the newest segment is in the store."""
        self._hasher = xxh3_128()
        self.stored: StoredFile = {"size": 0, "hash": self._hasher.hexdigest()}
        """The size and hash of all the rows that are in the store so far, over all segments."""

    def write(self, rows: Iterable[Json]) -> None:
        """Append the rows and store them. If storage fails, the rows taken so far are stored by the next call."""
        for row in rows:
            self._segment += to_json(row).encode() + b"\n"
            if len(self._segment) >= SEGMENT_BYTES:
                self._flush()
        if len(self._segment) > self._flushed_bytes:
            self._flush()

    def _flush(self) -> None:
        """Rewrite the newest segment in the store, and begin the next segment if this one is full."""
        path = f"{self._folder}/{self._segment_number:06d}.jsonl"
        data = bytes(self._segment)
        self._store.write(path, data, self._durable)
        added = data[self._flushed_bytes :]
        self._hasher.update(added)
        self.stored = {"size": self.stored["size"] + len(added), "hash": self._hasher.hexdigest()}
        self._flushed_bytes = len(data)
        if len(data) >= SEGMENT_BYTES:
            self._segment_number += 1
            self._segment = bytearray()
            self._flushed_bytes = 0
            if self._writes_columns:
                self._store.write(columns_path(path), to_columns(data), durable=False)


class _Row(NamedTuple):
    """A row that was read from a stream."""

    fields: Json
    end: int
    """The position in the stream just after the row."""


def segments(store: Store, folder: str) -> list[str]:
    """Return the paths of a stream's segments, in order."""
    return [f"{folder}/{name}" for name in store.names(folder) if name[:6].isdigit() and name[6:] == ".jsonl"]


def segment_number(path: str) -> int:
    """Return the number in a segment's file name. The first segment of a stream is 1."""
    return int(path.removesuffix(".jsonl")[-6:])


def read_stream(store: Store, folder: str, cursor: dict[str, int] | None = None) -> Iterator[Json]:
    """Yield a stream's rows in order.

    `cursor` holds a position for each stream's folder. Reading starts there, and advances it as rows are yielded, so
    the next call with the same cursor yields only new rows.
    """
    if cursor is None:
        cursor = {}
    for row in _rows_after(store, folder, cursor.get(folder, 0)):
        cursor[folder] = row.end
        yield row.fields


def merge_streams(store: Store, folders: Iterable[str], cursor: dict[str, int]) -> Iterator[tuple[str, Json]]:
    """Yield the rows of several streams in order of their `time`, each with its stream's folder, advancing `cursor`.

    A stream holds a segment in memory only once its first row is due, so streams that follow each other cost little.
    """
    # An entry has the time of a stream's next row, the folder, that row (None until it is due), and the later rows.
    heap: list[tuple[float, str, _Row | None, Iterator[_Row]]] = []
    for folder in folders:
        position = cursor.get(folder, 0)
        if first := next(_rows_after(store, folder, position), None):
            heap.append((first.fields["time"], folder, None, _rows_after(store, folder, position)))
    heapq.heapify(heap)
    while heap:
        _, folder, row, later_rows = heapq.heappop(heap)
        if row:
            cursor[folder] = row.end
            yield folder, row.fields
        if next_row := next(later_rows, None):
            heapq.heappush(heap, (next_row.fields["time"], folder, next_row, later_rows))


def _rows_after(store: Store, folder: str, position: int) -> Iterator[_Row]:
    """Yield a stream's rows from `position` on, skipping any line that is not JSON."""
    for path in segments(store, folder):
        segment_start = segment_number(path) * _SEGMENT_SPAN
        if position >= segment_start + SEGMENT_BYTES:  # The segment is full, and has been read to its end.
            continue
        lines = io.BytesIO(store.read(path))
        lines.seek(max(0, position - segment_start))
        for line in lines:
            try:
                fields = json.loads(line)
            except ValueError:
                continue
            yield _Row(fields, segment_start + lines.tell())


def rows_in(data: bytes) -> Iterator[Json]:
    """Yield the rows in a segment's bytes, skipping a line that a power failure cut short."""
    for line in data.splitlines():
        with suppress(ValueError):
            yield json.loads(line)


def merge_by_step(reports: Iterable[Json]) -> Iterator[Json]:
    """Merge consecutive rows that have the same `step` into one row. Of two values for one name, the later is kept."""
    for _, reports_of_step in groupby(reports, key=lambda row: row["step"]):
        merged: Json = {}
        for report in reports_of_step:
            merged.update(report)
        yield merged


def rename_reserved(metrics: Json, reserved: Container[str]) -> Json:
    """Return the metrics with underscores appended to each name in `reserved`, until the name is free."""
    result = {}
    for name, value in metrics.items():
        free_name = name
        if name in reserved:
            while free_name in reserved or free_name in metrics:
                free_name += "_"
        result[free_name] = value
    return result
