"""What the page is told of one run. A view keeps what it has read, so that a poll reads only what is new."""

import threading
from collections import OrderedDict, deque
from dataclasses import replace
from itertools import chain, count
from typing import TextIO

from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.runs.views.listing import identity_of
from outlast.runs.views.reader import Run, events_after, journal_of, logs_after
from outlast.runs.views.spreadsheets import write_csv
from outlast.runs.views.status import scores_by_step, with_scores
from outlast.server.dashboard.curves import Curves
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read
from outlast.storage.streams import rows_in, segments

MOST_VIEWS = 32
MOST_CURVE_BYTES = 1 << 30
KEPT_LOG_LINES = 100_000
SHOWN_LOG_LINES = 2000
SHOWN_ANSWERS = 50


class RunView:
    def __init__(self, store: Store, identity: bytes) -> None:
        self.identity, self.curves = identity, Curves(store)
        self._store, self._run = store, Run(store)
        # A Run is not thread-safe. Curves have their own lock, so that a long read holds up nothing else.
        self._lock, self._curves_lock = threading.Lock(), threading.Lock()
        self._told = RunState()
        self._events: list[Json] = []
        self._log_cursor: dict[str, int] = {}
        self._log: deque[Json] = deque(maxlen=KEPT_LOG_LINES)
        self._lines = count()
        self._sampled: dict[int, dict[str, list[int]]] = {}
        """For each attempt, the steps in each segment of its rollouts."""

    def status(self) -> Json:
        with self._lock:
            return self._run.status()

    def series(self, start: int, end: int, buckets: int) -> Json:
        with self._lock:
            attempts = [replace(attempt) for attempt in journal_of(self._run).state.attempts]
        with self._curves_lock:
            return self.curves.thinned(attempts, start, end, buckets)

    def events(self, after: int) -> list[Json]:
        with self._lock:
            for event in events_after(self._run, self._told):
                fields = event.pop("fields")
                self._events.append(event | {key: fields[key] for key in ("step", "outcome") if key in fields})
            return self._events[after:]

    def logs(self) -> list[Json]:
        """Each has a number of its own, by which the page knows a line again."""
        with self._lock:
            self._log.extend(line | {"number": next(self._lines)} for line in logs_after(self._run, self._log_cursor))
            return list(self._log)

    def answers(self, eval: str, step: int, offset: int, wrong: bool) -> Json:
        with self._lock:
            rows = self._run.predictions(eval, step)
        judged = any(row.get("correct") is not None for row in rows)
        rows = [row for row in rows if row.get("correct") in (False, 0)] if wrong else rows
        page = {"rows": rows[offset : offset + SHOWN_ANSWERS], "total": len(rows), "page": SHOWN_ANSWERS}
        return page | {"judged": judged}

    def rollouts(self, step: int | None) -> Json:
        """Those of the last step up to `step`, and the first and last steps that have any."""
        with self._lock:
            attempts = [replace(attempt) for attempt in journal_of(self._run).state.attempts]
            for attempt in attempts:
                known = self._sampled.setdefault(attempt.number, {})
                # The last one that was read may have grown.
                for path in segments(self._store, layout.rollouts(attempt.number))[max(len(known) - 1, 0) :]:
                    known[path] = [row["step"] for row in rows_in(self._store.read(path))]
            places = {
                each: path
                for attempt in attempts
                for path, steps in self._sampled[attempt.number].items()
                for each in steps
                if attempt.void_after is None or each <= attempt.void_after
            }
        if not places:
            return {"rows": []}
        chosen = max((each for each in places if step is None or each <= step), default=min(places))
        rows = next(row["rows"] for row in rows_in(self._store.read(places[chosen])) if row["step"] == chosen)
        return {"step": chosen, "first": min(places), "last": max(places), "rows": rows}

    def write_metrics(self, file: TextIO) -> None:
        """One row a step, with evals at their own steps."""
        run = Run(self._store)
        scores = scores_by_step(run.status())
        parts = [{"step": 0}], with_scores(run.metrics(), scores), scores.values()
        names = {name: None for rows in parts for row in rows for name in row}
        rows = with_scores(chain([{"step": 0}] * (0 in scores), run.metrics()), scores)
        write_csv(list(names), ([row.get(name) for name in names] for row in rows), file)


def matching(lines: list[Json], contains: str) -> Json:
    wanted = contains.lower()
    found = [line for line in lines if not wanted or wanted in f"{line['source']} {line['text']}".lower()]
    return {"lines": sorted(found[-SHOWN_LOG_LINES:], key=lambda line: line["time"]), "total": len(found)}


class Views:
    """The views that were used last."""

    def __init__(self) -> None:
        self._views: OrderedDict[str, RunView] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, location: str) -> RunView | None:
        store = open_to_read(location)
        try:
            identity, view = identity_of(store), self._views.get(location)
        except FileNotFoundError:
            return None
        if not view or view.identity != identity:
            view = RunView(store, identity)
        with self._lock:
            self._views[location] = view
            self._views.move_to_end(location)
            while len(self._views) > MOST_VIEWS or self._others_bytes(view) > MOST_CURVE_BYTES:
                self._views.popitem(last=False)
        return view

    def _others_bytes(self, view: RunView) -> int:
        return sum(other.curves.size for other in self._views.values() if other is not view)
