"""JSON Lines that grow, on stores that cannot append: the newest segment is rewritten until it is full."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from outlast.runs.columns import write_columns
from outlast.runs.entries import Json
from outlast.runs.store import Store, to_json

SEGMENT_BYTES = 256 * 1024


class StreamWriter:
    def __init__(self, store: Store, folder: str, durable: bool, columns: bool = False) -> None:
        self._store, self._folder, self._durable, self._columns = store, folder, durable, columns
        self._number, self._segment = 1, bytearray()

    def write(self, rows: Iterable[Json]) -> None:
        unwritten = False
        for row in rows:
            self._segment += to_json(row).encode() + b"\n"
            unwritten = len(self._segment) < SEGMENT_BYTES
            if not unwritten:
                self._flush()
                self._number, self._segment = self._number + 1, bytearray()
        if unwritten:
            self._flush()

    def _flush(self) -> None:
        path, data = f"{self._folder}/{self._number:06d}.jsonl", bytes(self._segment)
        self._store.write(path, data, self._durable)
        if self._columns and len(data) >= SEGMENT_BYTES:
            write_columns(self._store, path, data)


def segments(store: Store, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in store.names(folder)]


def read_stream(store: Store, folder: str, cursor: dict[str, int] | None = None) -> Iterator[Json]:
    """The rows in order. With a `cursor`, which is updated as they are taken, only those not read with it before."""
    cursor = {} if cursor is None else cursor
    for path in segments(store, folder):
        if cursor.get(path, 0) >= SEGMENT_BYTES:
            continue
        for line in store.read(path)[cursor.get(path, 0) :].splitlines(keepends=True):
            cursor[path] = cursor.get(path, 0) + len(line)
            yield from rows_in(line)


def rows_in(data: bytes) -> Iterator[Json]:
    """A line that a power failure cut short is passed over."""
    for line in data.splitlines():
        with suppress(ValueError):
            yield json.loads(line)


def by_step(reports: Iterable[Json]) -> Iterator[Json]:
    """One row for all the reports of a step."""
    for _, together in groupby(reports, key=lambda row: row["step"]):
        yield {name: value for report in together for name, value in report.items()}
