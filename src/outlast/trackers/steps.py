"""Taking a run's steps once each, in order."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.state import RunState
from outlast.runs.store import Store
from outlast.runs.streams import SEGMENT_BYTES, segments


class Steps:
    def __init__(self, store: Store, after: int = -1) -> None:
        self._store, self.after = store, after
        self._passed: set[str] = set()

    def take(self, state: RunState, through: float) -> Iterator[Json]:
        """One row a step, from the last one taken. Every report of the step `through` must have been stored."""
        for step, reports in groupby(self._reports(state, self.after, through), key=lambda row: row["step"]):
            self.after = step
            yield {name: value for report in reports for name, value in report.items()}

    def _reports(self, state: RunState, after: int, through: float) -> Iterator[Json]:
        for attempt in state.attempts:
            last = min(through, math.inf if attempt.void_after is None else attempt.void_after)
            if last <= after or last < attempt.resumes:
                continue
            for path in segments(self._store, layout.metrics(attempt.number)):
                if path in self._passed:
                    continue
                data = self._store.read(path)
                rows = []
                for line in data.splitlines():
                    with suppress(ValueError):
                        rows.append(json.loads(line))
                yield from (row for row in rows if after < row["step"] <= last)
                if rows and rows[-1]["step"] > last:
                    break
                if len(data) >= SEGMENT_BYTES:
                    self._passed.add(path)


def open_progress(store: Store, state: RunState) -> Json:
    """The open attempt's progress, or nothing."""
    attempt = state.attempt
    return (attempt and store.read_json(f"{layout.attempt(attempt.number)}/{layout.PROGRESS}")) or {}
