"""Taking a run's steps once each, in order."""

import math
from collections.abc import Iterator

from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, by_step, renamed, rows_in, segments


class Steps:
    def __init__(self, store: Store, after: int = -1) -> None:
        self._store, self.after = store, after
        self._passed: set[str] = set()

    def take(self, state: RunState, through: float) -> Iterator[Json]:
        """One row a step, from the last one taken. Every report of the step `through` must have been stored."""
        scores = {f"{result.work.name}/{name}" for result in state.results.values() for name in result.metrics}
        for row in by_step(self._reports(state, self.after, through)):
            self.after = row["step"]
            yield renamed(row, scores)

    def _reports(self, state: RunState, after: int, through: float) -> Iterator[Json]:
        for attempt in state.attempts:
            last = min(through, math.inf if attempt.void_after is None else attempt.void_after)
            if last <= after or last < attempt.resumes:
                continue
            for path in segments(self._store, layout.metrics(attempt.number)):
                if path in self._passed:
                    continue
                data = self._store.read(path)
                rows = list(rows_in(data))
                yield from (row for row in rows if after < row["step"] <= last)
                if rows and rows[-1]["step"] > last:
                    break
                if len(data) >= SEGMENT_BYTES:
                    self._passed.add(path)
