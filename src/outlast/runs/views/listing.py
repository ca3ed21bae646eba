"""The list of runs, with one short row for each."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TextIO

from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.state import RunState
from outlast.runs.set_up import SETTING_UP, live_set_up
from outlast.runs.views.reader import RunReader
from outlast.runs.views.spreadsheets import write_csv
from outlast.runs.views.status import status_of
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read

MAX_ROWS = 10_000
# Keys that a row takes from the run's status as they are. The CSV has one group near its start and one at its end.
_FIRST_KEYS = ("name", "state", "step", "steps", "used_seconds", "created", "updated")
_LAST_KEYS = ("reached_step", "saved_step", "message")
_COLUMNS = ("id", *_FIRST_KEYS, "model", "attempts", "loss", "score_metric", "score", "tokens_per_second", *_LAST_KEYS)
_SCORE_COLUMNS = ("score_step",)
_TEAM_COLUMNS = ("user", "position", "waiting")
_SEARCHED_KEYS = ("id", "name", "state", "model", "user")


class _CachedRow(NamedTuple):
    """The row of an ended run. It stays right for as long as the run is the same, and its journal no longer."""

    identity: bytes
    entries: int
    row: Json


class _Headline(NamedTuple):
    """The one score that the list shows for a run. Every field is None if the run has none."""

    metric: str | None = None
    value: float | None = None
    step: int | None = None


class Listing:
    """Makes the rows for lists of runs. It remembers those of ended runs, so that listing them again is quick."""

    def __init__(self) -> None:
        self._ended: dict[str, _CachedRow] = {}

    def rows(self, runs: Sequence[tuple[str, str]]) -> list[Json]:
        """Return a row for each run, given as its id and its location. Runs in buckets are read in parallel."""
        locations = [location for _, location in runs]
        if any("://" in location for location in locations):
            with ThreadPoolExecutor(16) as pool:
                rows = list(pool.map(self._row, locations))
        else:
            rows = [self._row(location) for location in locations]
        return [{"id": run_id, "name": run_id} | row for (run_id, _), row in zip(runs, rows, strict=True)]

    def _row(self, location: str) -> Json:
        """Return one run's row. A run that is missing or cannot be read gets a row whose `state` says so."""
        try:
            store = open_to_read(location)
            if live_set_up(store):
                self._ended.pop(location, None)
                if status := status_before_journal(store):
                    return _row_of(status)
            identity = identity_of(store)
            cached = self._ended.get(location)
            if cached and cached.identity == identity and not store.exists(layout.entry(cached.entries + 1)):
                return cached.row
            reader = RunReader(store)
            state = reader.read_state()
            # Note these before `status` reads on, so that a row is never cached as newer than it is.
            entries = state.entries
            has_ended = state.ended is not None
            row = _row_of(as_shown(reader.status()))
        except FileNotFoundError:
            return {"state": "not_started"}
        except OutlastError as error:
            return {"state": "unreadable", "message": str(error)}
        if has_ended and row["state"] != "setting_up":
            if len(self._ended) > 2 * MAX_ROWS:
                self._ended.clear()
            self._ended[location] = _CachedRow(identity, entries, row)
        return row


def identity_of(store: Store) -> bytes:
    """Return bytes that tell a run from another that later takes its folder: the checksum of its first entry.

    Raises FileNotFoundError if the folder has no run.
    """
    return store.read(layout.entry(1), 0, 64)


def status_before_journal(store: Store) -> Json | None:
    """Return the status of a new run that is being set up, made from its job. For any other folder, return None."""
    notice = None if store.exists(layout.entry(1)) else live_set_up(store)
    if not notice:
        return None
    state = RunState(job=notice.job, created=notice.began, updated=notice.began)
    return as_shown(status_of(store, state, Progress(), supervised=False) | {"waiting": SETTING_UP})


def as_shown(status: Json) -> Json:
    """Return a status as lists and pages show it. During set-up, that takes the place of how the run last ended."""
    if status["waiting"] != SETTING_UP:
        return status
    return status | {"state": "setting_up", "message": ""}


def matching_rows(rows: Sequence[Json], text: str) -> list[Json]:
    """Return the rows that have every word of `text`, in any case, in their id, name, state, model or owner."""
    words = text.lower().split()
    matching = []
    for row in rows:
        searched = " ".join(row.get(key) or "" for key in _SEARCHED_KEYS) + " " + row["state"].replace("_", " ")
        if all(word in searched.lower() for word in words):
            matching.append(row)
    return matching


def sorted_rows(rows: Sequence[Json], key: str, rising: bool) -> list[Json]:
    """Return the rows in order of one key. Those with no value there come last, whichever the direction."""
    with_value = [row for row in rows if row.get(key) is not None]
    with_value.sort(key=lambda row: _natural_order(row[key]), reverse=not rising)
    return with_value + [row for row in rows if row.get(key) is None]


def _natural_order(value: object) -> tuple[float, list[str]]:
    """Return a sort key that puts numbers before texts, and `run-9` before `run-10`."""
    if isinstance(value, int | float):
        return value, []
    parts = re.split(r"(\d+)", str(value).casefold())
    return float("inf"), [part.zfill(40) if part.isdecimal() else part for part in parts]


def write_rows(rows: Sequence[Json], file: TextIO) -> None:
    """Write the rows of a `Listing` as CSV, with a header. A team's rows also have their owner and queue place."""
    columns = [*_COLUMNS, *_SCORE_COLUMNS]
    if any("user" in row for row in rows):
        columns += _TEAM_COLUMNS
    write_csv(columns, ([row.get(name) for name in columns] for row in rows), file)


def _row_of(status: Json) -> Json:
    """Return the short row that sums up a run's status."""
    score = _headline_score(status)
    loss = status["latest"].get("loss")
    if loss is None and "loss" in status["latest"]:
        loss = "NaN"  # NaN is stored as null.
    return {key: status[key] for key in (*_FIRST_KEYS, *_LAST_KEYS)} | {
        "model": _model_name(status["settings"]),
        "attempts": len(status["attempts"]),
        "loss": loss,
        "score_metric": score.metric,
        "score": score.value,
        "score_step": score.step,
        "tokens_per_second": status["speed"]["tokens_per_second"],
    }


def _model_name(settings: Json) -> str:
    """Return the last part of the name of a job's pretrained model, its architecture, or its own loop."""
    model = settings["model"] or {}
    architecture = model.get("architecture") or {}
    name = model.get("pretrained") or architecture.get("model_type") or settings["entrypoint"] or ""
    return name.rpartition("/")[2]


def _headline_score(status: Json) -> _Headline:
    """Return the best score, or else the quoted accuracy or reward, or else the first eval's latest first metric.

    The starting model's score, at step 0, counts only in a run that never trains.
    """
    if best := status["best"]:
        return _Headline(best["metric"], best["value"], best["step"])
    quoted = status["quoted"]
    if quoted and quoted["metric"] != "loss":
        return _Headline(f"{quoted['eval']}/{quoted['metric']}", quoted["value"], quoted["step"])
    settings = status["settings"]
    trains = bool(settings["entrypoint"] or settings["data"]["train"])
    for name in settings["evals"]:
        for result in reversed(status["evals"]):
            if result["name"] == name and result["metrics"] and (result["step"] or not trains):
                metric, value = next(iter(result["metrics"].items()))
                return _Headline(f"{name}/{metric}", value, result["step"])
    return _Headline()
