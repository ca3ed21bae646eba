"""A run's metrics as series that are short enough to draw, and that still have every spike."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from outlast.runs import layout
from outlast.runs.journal.state import Attempt
from outlast.storage.metric_columns import DOUBLE, columns_path, from_columns, to_columns
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, segments

Numbers = NDArray[np.float64]
Series = tuple[Numbers, Numbers]
"""Rising steps, and their values."""
Columns = dict[str, Series]
MOST_METRICS = 200


class Curves:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._settled: dict[str, Columns] = {}
        """Segments that will not change."""
        self.size = 0

    def thinned(self, attempts: Sequence[Attempt], start: float, end: float, buckets: int) -> Json:
        kept = [attempt for attempt in attempts if attempt.void_after is None or attempt.void_after > attempt.resumes]
        parts = [(attempt, self._read(attempt)) for attempt in kept]
        names = {name: None for _, segments in parts for columns in segments for name in columns}
        shown = [name for name in names if name not in ("step", "time")]

        def series(name: str) -> Series:
            return _joined([_of_attempt(attempt, segments, name) for attempt, segments in parts])

        # Within each attempt, so that the time of a restart is not taken for a slow step.
        speed = _joined([_speed(attempt, segments, "tokens" in names) for attempt, segments in parts])
        found = {name: thin(series(name), start, end, buckets) for name in shown[:MOST_METRICS]}
        if len(speed[0]):
            found["tokens/s" if "tokens" in names else "steps/s"] = thin(speed, start, end, buckets, harmonic=True)
        return {"series": found, "left_out": len(shown[MOST_METRICS:])}

    def _read(self, attempt: Attempt) -> list[Columns]:
        paths = segments(self._store, layout.metrics(attempt.number))
        unread = [path for path in paths[:-1] if path not in self._settled]
        with ThreadPoolExecutor(16) as pool:
            for path, data in zip(unread, (map if self._store.is_local else pool.map)(self._full, unread), strict=True):
                self._settle(path, data)
        if not paths or paths[-1] in self._settled:
            return [self._settled[path] for path in paths]
        text = self._store.read(paths[-1])
        newest = to_columns(text)
        if len(text) >= SEGMENT_BYTES or attempt.outcome == "completed":
            self._settle(paths[-1], newest)
        return [*(self._settled[path] for path in paths[:-1]), _arrays(newest)]

    def _full(self, path: str) -> bytes:
        with suppress(FileNotFoundError, ValueError):
            from_columns(data := self._store.read(columns_path(path)))
            return data
        return to_columns(self._store.read(path))

    def _settle(self, path: str, data: bytes) -> None:
        self._settled[path] = _arrays(data)
        self.size += len(data)


def thin(series: Series, start: float, end: float, buckets: int, harmonic: bool = False) -> Json:
    """The points from `start` to `end`, and one beyond each so that lines reach the edges.

    Of a long series, each bucket gives its lowest and its highest point at their own steps, and its mean. The mean
    of a speed is `harmonic`, since slow steps take more of the time. `not_finite` has the steps whose value was NaN or
    infinite, at most one of each bucket.
    """
    if (is_nan := np.isnan(series[1])).any():
        bad = series[0][is_nan & (start <= series[0]) & (series[0] <= end)]
        width = (min(end, series[0][-1]) - max(start, series[0][0]) + 1) / buckets
        marks = bad[np.unique(bad // width, return_index=True)[1]].astype(int).tolist()
        return thin(_finite(series), start, end, buckets, harmonic) | {"not_finite": marks}
    first, last = np.searchsorted(series[0], start), np.searchsorted(series[0], end, side="right")
    steps, values = (part[max(first - 1, 0) : last + 1] for part in series)
    if len(steps) <= 2 * buckets:
        return {"steps": steps.astype(int).tolist(), "values": values.tolist()}
    width = math.ceil(len(steps) / buckets)
    starts = np.arange(0, len(steps), width)
    table = np.pad(values, (0, len(starts) * width - len(values)), mode="edge").reshape(-1, width)
    picks = np.unique([0, len(steps) - 1, *(starts + table.argmin(axis=1)), *(starts + table.argmax(axis=1))])
    with np.errstate(all="ignore"):
        means = np.add.reduceat(1 / values if harmonic else values, starts) / np.diff(starts, append=len(values))
        means = 1 / means if harmonic else means
    picked = {"steps": steps[picks].astype(int), "values": values[picks], "means": means[picks // width]}
    return {name: numbers.tolist() for name, numbers in picked.items()}


def _finite(series: Series) -> Series:
    return series[0][kept := ~np.isnan(series[1])], series[1][kept]


def _arrays(data: bytes) -> Columns:
    return {
        name: (np.frombuffer(steps, DOUBLE), np.frombuffer(values, DOUBLE))
        for name, (steps, values) in from_columns(data).items()
    }


def _joined(pieces: Sequence[Series]) -> Series:
    if len(pieces) == 1:
        return pieces[0]
    steps, values = zip(*pieces, strict=True) if pieces else ([[]], [[]])
    return np.concatenate(steps), np.concatenate(values)


def _of_attempt(attempt: Attempt, segments: Sequence[Columns], name: str) -> Series:
    pieces = [columns[name] for columns in segments if name in columns]
    for index in range(len(pieces) - 1):
        # Two reports of one step can fall in two segments.
        if len(pieces[index + 1][0]) and pieces[index][0][-1] == pieces[index + 1][0][0]:
            pieces[index] = pieces[index][0][:-1], pieces[index][1][:-1]
    steps, values = _joined(pieces)
    end = None if attempt.void_after is None else np.searchsorted(steps, attempt.void_after, side="right")
    return steps[:end], values[:end]


def _speed(attempt: Attempt, segments: Sequence[Columns], in_tokens: bool) -> Series:
    timed, times = _of_attempt(attempt, segments, "time")
    steps, counts = _finite(_of_attempt(attempt, segments, "tokens")) if in_tokens else (timed, timed)
    if len(steps) != len(timed) and len(timed):
        times = np.interp(steps, timed, times)
    seconds = np.diff(times)
    with np.errstate(over="ignore"):
        return steps[1:][seconds > 0], np.diff(counts)[seconds > 0] / seconds[seconds > 0]
