"""A run's metrics as series that are short enough to draw, and that still have every spike."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outlast.runs import layout
from outlast.runs.journal.state import Attempt
from outlast.storage.metric_columns import DOUBLE, columns_path, from_columns, to_columns
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, segments

MAX_METRICS = 200


class Series(NamedTuple):
    """One metric's values, at rising steps."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]


Segment = dict[str, Series]
"""The series in one file of an attempt's metrics, by the metric's name."""


class Curves:
    """Reads a run's metrics for drawing, and keeps in memory the files of metrics that can no longer change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached_segments: dict[str, Segment] = {}
        self.cached_bytes = 0

    def downsampled(self, attempts: Sequence[Attempt], start: float, end: float, buckets: int) -> Json:
        """Return each metric from step `start` to step `end`, downsampled, with the speed as a further metric.

        Steps that a restart has discarded are not included. `left_out` counts the metrics beyond `MAX_METRICS`.
        """
        segments_of_attempts = [
            (attempt, self._read_attempt(attempt)) for attempt in attempts if not attempt.is_wholly_discarded
        ]
        names: dict[str, None] = {}  # A dict keeps the order in which the names first appear.
        for _, attempt_segments in segments_of_attempts:
            for segment in attempt_segments:
                names.update(dict.fromkeys(segment))
        metrics = [name for name in names if name not in ("step", "time")]

        curves = {}
        for name in metrics[:MAX_METRICS]:
            series = _concatenate([_attempt_series(attempt, parts, name) for attempt, parts in segments_of_attempts])
            curves[name] = downsample(series, start, end, buckets)
        # Speed is worked out within each attempt, so that the time of a restart is not taken for a slow step.
        has_tokens = "tokens" in names
        speed = _concatenate([_attempt_speed(attempt, parts, has_tokens) for attempt, parts in segments_of_attempts])
        if len(speed.steps):
            curves["tokens/s" if has_tokens else "steps/s"] = downsample(speed, start, end, buckets, harmonic=True)
        return {"series": curves, "left_out": len(metrics[MAX_METRICS:])}

    def _read_attempt(self, attempt: Attempt) -> list[Segment]:
        """Return all the segments of an attempt's metrics. Only the last can still grow, so the others are cached."""
        paths = segments(self._store, layout.metrics(attempt.number))
        if not paths:
            return []
        *full_paths, last_path = paths
        self._cache_full_segments([path for path in full_paths if path not in self._cached_segments])
        earlier = [self._cached_segments[path] for path in full_paths]
        if last_path in self._cached_segments:
            return [*earlier, self._cached_segments[last_path]]
        text = self._store.read(last_path)
        columns = to_columns(text)
        if len(text) >= SEGMENT_BYTES or attempt.outcome == "completed":
            self._cache(last_path, columns)
        return [*earlier, _to_segment(columns)]

    def _cache_full_segments(self, paths: list[str]) -> None:
        """Read and cache segments that are complete. From a bucket, several are read at once."""
        with ThreadPoolExecutor(16) as pool:
            read_all = map if self._store.is_local else pool.map
            for path, columns in zip(paths, read_all(self._read_columns, paths), strict=True):
                self._cache(path, columns)

    def _read_columns(self, path: str) -> bytes:
        """Return a full segment in its columnar form: the stored copy if that is intact, or else one made from JSON."""
        with suppress(FileNotFoundError, ValueError):
            columns = self._store.read(columns_path(path))
            from_columns(columns)  # This raises ValueError if the copy is damaged.
            return columns
        return to_columns(self._store.read(path))

    def _cache(self, path: str, columns: bytes) -> None:
        self._cached_segments[path] = _to_segment(columns)
        self.cached_bytes += len(columns)


def downsample(series: Series, start: float, end: float, buckets: int, harmonic: bool = False) -> Json:
    """Return the points of a series from step `start` to `end`, and one beyond each so that lines reach the edges.

    A series with more than two points to a bucket is reduced to each bucket's extremes. Steps whose value is NaN are
    left out, and listed under `not_finite`. `harmonic` asks for harmonic means, which are the right ones for a speed.
    """
    if np.isnan(series.values).any():
        finite_points = downsample(_without_nan(series), start, end, buckets, harmonic)
        return finite_points | {"not_finite": _nan_steps(series, start, end, buckets)}
    first = np.searchsorted(series.steps, start)
    last = np.searchsorted(series.steps, end, side="right")
    window = slice(max(first - 1, 0), last + 1)
    visible = Series(series.steps[window], series.values[window])
    if len(visible.steps) <= 2 * buckets:
        return {"steps": visible.steps.astype(int).tolist(), "values": visible.values.tolist()}
    return _bucket_extremes(visible, buckets, harmonic)


def _nan_steps(series: Series, start: float, end: float, buckets: int) -> list[int]:
    """Return the steps from `start` to `end` whose value is NaN, but only the first such step of each bucket."""
    steps = series.steps
    nan_steps = steps[np.isnan(series.values) & (start <= steps) & (steps <= end)]
    steps_per_bucket = (min(end, steps[-1]) - max(start, steps[0]) + 1) / buckets
    _, first_of_each_bucket = np.unique(nan_steps // steps_per_bucket, return_index=True)
    return nan_steps[first_of_each_bucket].astype(int).tolist()


def _bucket_extremes(series: Series, buckets: int, harmonic: bool) -> Json:
    """Return the first and last points of a series, and each bucket's lowest and highest point at their own steps.

    `means` has the mean of the bucket that each of those points came from.
    """
    steps, values = series
    bucket_size = math.ceil(len(steps) / buckets)
    bucket_starts = np.arange(0, len(steps), bucket_size)
    padding = len(bucket_starts) * bucket_size - len(values)
    values_by_bucket = np.pad(values, (0, padding), mode="edge").reshape(-1, bucket_size)
    lowest = bucket_starts + values_by_bucket.argmin(axis=1)
    highest = bucket_starts + values_by_bucket.argmax(axis=1)
    kept = np.unique([0, len(steps) - 1, *lowest, *highest])
    counts = np.diff(bucket_starts, append=len(values))
    with np.errstate(all="ignore"):
        if harmonic:
            means = 1 / (np.add.reduceat(1 / values, bucket_starts) / counts)
        else:
            means = np.add.reduceat(values, bucket_starts) / counts
    return {
        "steps": steps[kept].astype(int).tolist(),
        "values": values[kept].tolist(),
        "means": means[kept // bucket_size].tolist(),
    }


def _without_nan(series: Series) -> Series:
    is_number = ~np.isnan(series.values)
    return Series(series.steps[is_number], series.values[is_number])


def _to_segment(columns: bytes) -> Segment:
    """Return the series in a segment's columnar form, as arrays that share its memory."""
    return {
        name: Series(np.frombuffer(steps, DOUBLE), np.frombuffer(values, DOUBLE))
        for name, (steps, values) in from_columns(columns).items()
    }


def _concatenate(pieces: Sequence[Series]) -> Series:
    if not pieces:
        return Series(np.empty(0), np.empty(0))
    if len(pieces) == 1:
        return pieces[0]
    steps = np.concatenate([piece.steps for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    return Series(steps, values)


def _attempt_series(attempt: Attempt, attempt_segments: Sequence[Segment], name: str) -> Series:
    """Return one metric over all of an attempt's segments, without the steps that a later restart discarded."""
    pieces = [segment[name] for segment in attempt_segments if name in segment]
    for index in range(len(pieces) - 1):
        piece = pieces[index]
        next_piece = pieces[index + 1]
        # Two reports of one step can fall in two segments, and the later report counts.
        if len(next_piece.steps) and piece.steps[-1] == next_piece.steps[0]:
            pieces[index] = Series(piece.steps[:-1], piece.values[:-1])
    series = _concatenate(pieces)
    if attempt.void_after is None:
        return series
    valid_count = np.searchsorted(series.steps, attempt.void_after, side="right")
    return Series(series.steps[:valid_count], series.values[:valid_count])


def _attempt_speed(attempt: Attempt, attempt_segments: Sequence[Segment], in_tokens: bool) -> Series:
    """Return an attempt's speed between each two reports, in tokens a second or else in steps a second."""
    timed_steps, times = _attempt_series(attempt, attempt_segments, "time")
    if in_tokens:
        steps, running_totals = _without_nan(_attempt_series(attempt, attempt_segments, "tokens"))
    else:
        steps = running_totals = timed_steps
    if len(steps) != len(timed_steps) and len(timed_steps):
        times = np.interp(steps, timed_steps, times)
    seconds = np.diff(times)
    took_time = seconds > 0
    with np.errstate(over="ignore"):
        return Series(steps[1:][took_time], np.diff(running_totals)[took_time] / seconds[took_time])
