"""JSON Lines that grow, on stores that cannot append: the newest segment is rewritten until it is full."""

import heapq
import io
import json
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from xxhash import xxh3_128

from outlast.storage.hashed_files import Stored
from outlast.storage.metric_columns import columns_path, to_columns
from outlast.storage.records import Json
from outlast.storage.store import Store, to_json

SEGMENT_BYTES = 256 * 1024
# A position in a stream is its segment's number times this, plus the bytes of that segment that have been read.
_SEGMENT_SPAN = 1 << 30


class StreamWriter:
    def __init__(self, store: Store, folder: str, durable: bool, columns: bool = False) -> None:
        self._store, self._folder, self._durable, self._columns = store, folder, durable, columns
        self._number, self._segment, self._stored_bytes = 1, bytearray(), 0
        self._hasher = xxh3_128()
        self.stored: Stored = {"size": 0, "hash": self._hasher.hexdigest()}
        """Of all that is in the store so far, over all segments."""

    def write(self, rows: Iterable[Json]) -> None:
        """A row that was taken before a storage error is stored by the next call."""
        for row in rows:
            self._segment += to_json(row).encode() + b"\n"
            if len(self._segment) >= SEGMENT_BYTES:
                self._flush()
        if len(self._segment) > self._stored_bytes:
            self._flush()

    def _flush(self) -> None:
        path, data = f"{self._folder}/{self._number:06d}.jsonl", bytes(self._segment)
        self._store.write(path, data, self._durable)
        self._hasher.update(data[self._stored_bytes :])
        self.stored = {"size": self.stored["size"] + len(data) - self._stored_bytes, "hash": self._hasher.hexdigest()}
        self._stored_bytes = len(data)
        if len(data) >= SEGMENT_BYTES:
            self._number, self._segment, self._stored_bytes = self._number + 1, bytearray(), 0
            if self._columns:
                self._store.write(columns_path(path), to_columns(data), durable=False)


def segments(store: Store, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in store.names(folder) if name[:6].isdigit() and name[6:] == ".jsonl"]


def segment_number(path: str) -> int:
    return int(path.removesuffix(".jsonl")[-6:])


def read_stream(store: Store, folder: str, cursor: dict[str, int] | None = None) -> Iterator[Json]:
    """The rows in order. With a `cursor`, which is updated as they are taken, only those not read with it before."""
    cursor = {} if cursor is None else cursor
    for row, position in _rows_after(store, folder, cursor.get(folder, 0)):
        cursor[folder] = position
        yield row


def merge_streams(store: Store, folders: Iterable[str], cursor: dict[str, int]) -> Iterator[tuple[str, Json]]:
    """Each row with its folder, in order of `time`. Only streams that overlap in time hold a segment in memory."""
    heads: list[tuple[float, str, tuple[Json, int] | None, Iterator[tuple[Json, int]]]] = []
    for folder in folders:
        if first := next(_rows_after(store, folder, cursor.get(folder, 0)), None):
            heads.append((first[0]["time"], folder, None, _rows_after(store, folder, cursor.get(folder, 0))))
    heapq.heapify(heads)
    while heads:
        _, folder, taken, rest = heapq.heappop(heads)
        if taken:
            row, cursor[folder] = taken
            yield folder, row
        if following := next(rest, None):
            heapq.heappush(heads, (following[0]["time"], folder, following, rest))


def _rows_after(store: Store, folder: str, position: int) -> Iterator[tuple[Json, int]]:
    """Each row with the position after it."""
    for path in segments(store, folder):
        start = segment_number(path) * _SEGMENT_SPAN
        if position < start + SEGMENT_BYTES:
            lines = io.BytesIO(store.read(path))
            lines.seek(max(0, position - start))
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                yield row, start + lines.tell()


def rows_in(data: bytes) -> Iterator[Json]:
    """A line that a power failure cut short is passed over."""
    for line in data.splitlines():
        with suppress(ValueError):
            yield json.loads(line)


def by_step(reports: Iterable[Json]) -> Iterator[Json]:
    """One row for all the reports of a step."""
    for _, together in groupby(reports, key=lambda row: row["step"]):
        yield {name: value for report in together for name, value in report.items()}


def renamed(metrics: Json, ours: Container[str]) -> Json:
    """A user's metric that has one of our names gets an underscore after it."""

    def free(name: str) -> str:
        return free(f"{name}_") if name in ours or name in metrics else name

    return {free(name) if name in ours else name: value for name, value in metrics.items()}
