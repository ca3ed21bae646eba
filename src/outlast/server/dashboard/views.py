"""What the dashboard's page is told of one run. A view keeps what it has read, so a poll reads only what is new."""

import threading
from bisect import bisect_right
from collections import OrderedDict, deque
from dataclasses import replace
from itertools import chain, count
from typing import TextIO

from outlast.errors import DamagedError
from outlast.job.identity import rows_key
from outlast.runs import layout
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.views.audits import read_audit
from outlast.runs.views.listing import as_shown, identity_of
from outlast.runs.views.reader import RunReader
from outlast.runs.views.spreadsheets import write_csv
from outlast.runs.views.status import scores_by_step, with_scores
from outlast.server.dashboard.curves import Curves
from outlast.server.dashboard.results import results_of
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read
from outlast.storage.streams import rows_in, segments

MAX_VIEWS = 32
MAX_CURVE_BYTES = 1 << 30
KEPT_LOG_LINES = 100_000
SHOWN_LOG_LINES = 2000
ANSWERS_PER_PAGE = 50
SHOWN_AUDIT_ROWS = 200


class RunView:
    """One run's status, curves, events, logs and answers, for any number of threads."""

    def __init__(self, store: Store, identity: bytes) -> None:
        self.identity = identity
        """This changes if the run is deleted, and another is made in the same folder."""
        self.curves = Curves(store)
        self._store = store
        self._reader = RunReader(store)
        self._lock = threading.Lock()
        # Curves have a lock of their own, so that a long read of metrics holds up nothing else.
        self._curves_lock = threading.Lock()
        self._event_cursor = RunState()
        self._events: list[Json] = []
        self._log_cursor: dict[str, int] = {}
        self._log: deque[Json] = deque(maxlen=KEPT_LOG_LINES)
        self._line_numbers = count()
        self._rollout_steps: dict[int, dict[str, set[int]]] = {}
        """For each attempt's number, the steps that each file of its rollouts holds."""
        self._stored_rollouts: dict[int, bool] = {}
        """Whether an attempt has stored any rollouts, for each attempt's number for which that is settled."""

    def status(self) -> Json:
        with self._lock:
            return as_shown(self._reader.status())

    def eval_hashes(self) -> dict[str, str]:
        """Return a hash of each eval's settings and of the tokens that it scores, by the eval's name."""
        with self._lock:
            state = self._reader.read_state()
            return {name: rows_key(key) for name in state.job["evals"] if (key := state.keys.get(f"eval/{name}"))}

    def has_rollouts(self) -> bool:
        """Return whether any attempt has stored rollouts. An attempt that has ended is looked at only once."""
        with self._lock:
            for attempt in self._copy_attempts():
                if attempt.number not in self._stored_rollouts:
                    has_any = bool(segments(self._store, layout.rollouts(attempt.number)))
                    if has_any or attempt.ended:
                        self._stored_rollouts[attempt.number] = has_any
            return any(self._stored_rollouts.values())

    def series(self, start: int, end: int, buckets: int) -> Json:
        """Return every metric between two steps, downsampled for drawing."""
        with self._lock:
            attempts = self._copy_attempts()
        with self._curves_lock:
            return self.curves.downsampled(attempts, start, end, buckets)

    def events(self, after: int) -> list[Json]:
        """Return the journal's events but the first `after`. Of an entry's fields, only `step` and `outcome` stay."""
        with self._lock:
            for event in self._reader.events_after(self._event_cursor):
                fields = event.pop("fields")
                self._events.append(event | {key: fields[key] for key in ("step", "outcome") if key in fields})
            return self._events[after:]

    def logs(self) -> list[Json]:
        """Return the newest `KEPT_LOG_LINES` log lines. Each has a `number`, by which the page knows it again."""
        with self._lock:
            for line in self._reader.logs_after(self._log_cursor):
                self._log.append(line | {"number": next(self._line_numbers)})
            return list(self._log)

    def answers(self, eval_name: str, step: int, offset: int, wrong_only: bool, labels: dict[str, str]) -> Json:
        """Return a page of an eval's stored rows at one step. `judged` says whether they are marked right or wrong."""
        with self._lock:
            rows = self._reader.predictions(eval_name, step)
        is_judged = any(row.get("correct") is not None for row in rows)
        rows = [row for row in rows if all(row.get(column) == label for column, label in labels.items())]
        if wrong_only:
            rows = [row for row in rows if row.get("correct") in (False, 0)]
        page = rows[offset : offset + ANSWERS_PER_PAGE]
        return {"rows": page, "total": len(rows), "page": ANSWERS_PER_PAGE, "judged": is_judged}

    def results(self) -> Json:
        """Return what the stored rows say about the model that the run ships. If they are damaged, say only that."""
        try:
            return results_of(self.new_reader())
        except DamagedError as error:
            return {"verdicts": [], "classifiers": [], "drift": [], "problem": str(error)}

    def has_audit(self) -> bool:
        return self._store.exists(layout.LATEST_AUDIT)

    def audit(self) -> Json:
        """Return the run's latest audit with only its first suspects and conflicts, and how many there are of each."""
        audit = read_audit(self._store)
        if not audit:
            return {}
        for key in ("suspects", "conflicts"):
            audit |= {f"all_{key}": len(audit[key]), key: audit[key][:SHOWN_AUDIT_ROWS]}
        return audit

    def new_reader(self) -> RunReader:
        """Return a reader for one caller alone, so that a long read does not hold the view's lock."""
        return RunReader(self._store)

    def rollouts(self, step: int | None) -> Json:
        """Return the rollouts of the last step up to `step` that has any, and which other steps have some.

        With no `step`, the newest rollouts are returned. If `step` is before all rollouts, the earliest are.
        """
        with self._lock:
            paths_by_step = self._index_rollouts()
        if not paths_by_step:
            return {"rows": []}
        steps = sorted(paths_by_step)
        place = len(steps) - 1 if step is None else max(bisect_right(steps, step) - 1, 0)
        shown_step = steps[place]
        rows = []
        for path in paths_by_step[shown_step]:
            for record in rows_in(self._store.read(path)):
                if record["step"] == shown_step:
                    rows += record["rows"]
        return {
            "step": shown_step,
            "first": steps[0],
            "previous": steps[place - 1] if place > 0 else None,
            "next": steps[place + 1] if place + 1 < len(steps) else None,
            "last": steps[-1],
            "rows": rows,
        }

    def write_metrics(self, file: TextIO) -> None:
        """Write the run's metrics as CSV: one row for each step, with evals' scores at their own steps."""
        reader = self.new_reader()
        scores = scores_by_step(reader.status())
        # The metrics are read twice, first for the columns' names, so that they never have to fit in memory.
        columns = {"step": None}
        for row in chain(with_scores(reader.metrics(), scores), scores.values()):
            columns.update(dict.fromkeys(row))
        baseline_rows: list[Json] = [{"step": 0}] if 0 in scores else []
        rows = with_scores(chain(baseline_rows, reader.metrics()), scores)
        write_csv(list(columns), ([row.get(name) for name in columns] for row in rows), file)

    def _copy_attempts(self) -> list[Attempt]:
        """Return copies of the run's attempts, which stay as they are when another thread reads the journal on."""
        return [replace(attempt) for attempt in self._reader.read_state().attempts]

    def _index_rollouts(self) -> dict[int, list[str]]:
        """Return the paths of the files that hold each step's rollouts, leaving out steps that a restart discarded."""
        paths_by_step: dict[int, list[str]] = {}
        for attempt in self._copy_attempts():
            steps_by_path = self._rollout_steps.setdefault(attempt.number, {})
            # The last file that was read may have grown since.
            first_unread = max(len(steps_by_path) - 1, 0)
            for path in segments(self._store, layout.rollouts(attempt.number))[first_unread:]:
                steps_by_path[path] = {record["step"] for record in rows_in(self._store.read(path)) if record["rows"]}
            for path, steps in steps_by_path.items():
                for step in steps:
                    if attempt.void_after is None or step <= attempt.void_after:
                        paths_by_step.setdefault(step, []).append(path)
        return paths_by_step


def filter_log(lines: list[Json], contains: str) -> Json:
    """Return the last `SHOWN_LOG_LINES` lines whose source or text contains `contains`, and how many do in all."""
    if contains:
        wanted = contains.lower()
        lines = [line for line in lines if wanted in f"{line['source']} {line['text']}".lower()]
    return {"lines": sorted(lines[-SHOWN_LOG_LINES:], key=lambda line: line["time"]), "total": len(lines)}


class RunViewCache:
    """Keeps the views that were used last, within `MAX_VIEWS` views and `MAX_CURVE_BYTES` of metrics."""

    def __init__(self) -> None:
        self._view_by_location: OrderedDict[str, RunView] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, location: str) -> RunView | None:
        """Return the view of the run at this path or URL, or None if there is no journal there."""
        store = open_to_read(location)
        try:
            identity = identity_of(store)
        except FileNotFoundError:
            return None
        view = self._view_by_location.get(location)
        if not view or view.identity != identity:
            view = RunView(store, identity)
        with self._lock:
            self._view_by_location[location] = view
            self._view_by_location.move_to_end(location)
            while len(self._view_by_location) > MAX_VIEWS or self._curve_bytes_besides(view) > MAX_CURVE_BYTES:
                self._view_by_location.popitem(last=False)
        return view

    def _curve_bytes_besides(self, view: RunView) -> int:
        """Return the memory that the other views' metrics take. The view in use is kept, however large it is."""
        return sum(other.curves.cached_bytes for other in self._view_by_location.values() if other is not view)
