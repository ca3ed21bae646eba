"""Reading a run's training metrics so that each step comes once, and in order."""

import math
from collections.abc import Iterator

from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, merge_by_step, rename_reserved, rows_in, segments


class StepReader:
    """Reads the metrics of the steps that come after `last_step`, and remembers how far it has read."""

    def __init__(self, store: Store, last_step: int = -1) -> None:
        self._store = store
        self._last_step = last_step
        self._exhausted_segments: set[str] = set()

    def read_through(self, state: RunState, final_step: float) -> Iterator[Json]:
        """Yield one row of metrics for each unread step up to and including `final_step`.

        A step is never read again, so every report of `final_step` must have been stored already.
        """
        score_names = {f"{result.work.name}/{name}" for result in state.results.values() for name in result.metrics}
        for row in merge_by_step(self._reports(state, self._last_step, final_step)):
            self._last_step = row["step"]
            yield rename_reserved(row, score_names)

    def _reports(self, state: RunState, after_step: int, final_step: float) -> Iterator[Json]:
        """Yield the stored reports of a range of steps, leaving out the steps that a restart has discarded."""
        for attempt in state.attempts:
            last_valid_step = math.inf if attempt.void_after is None else attempt.void_after
            last_wanted_step = min(final_step, last_valid_step)
            if last_wanted_step <= after_step or last_wanted_step < attempt.resumes:
                continue
            for path in segments(self._store, layout.metrics(attempt.number)):
                if path in self._exhausted_segments:
                    continue
                data = self._store.read(path)
                rows = list(rows_in(data))
                yield from (row for row in rows if after_step < row["step"] <= last_wanted_step)
                if rows and rows[-1]["step"] > last_wanted_step:
                    break
                is_full = len(data) >= SEGMENT_BYTES
                if is_full:
                    self._exhausted_segments.add(path)
