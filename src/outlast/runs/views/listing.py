"""The list of runs, with one short row for each."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TextIO

from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.views.reader import RunReader
from outlast.runs.views.spreadsheets import write_csv
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read

MAX_ROWS = 10_000
# Keys that a row takes from the run's status as they are. The CSV has one group near its start and one at its end.
_FIRST_KEYS = ("name", "state", "step", "steps", "used_seconds", "created", "updated")
_LAST_KEYS = ("reached_step", "saved_step", "message")
_COLUMNS = ("id", *_FIRST_KEYS, "model", "attempts", "loss", "score_metric", "score", "tokens_per_second", *_LAST_KEYS)


class _CachedRow(NamedTuple):
    """The row of an ended run. It stays right for as long as the run is the same, and its journal no longer."""

    identity: bytes
    entries: int
    row: Json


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
            identity = identity_of(store)
            cached = self._ended.get(location)
            if cached and cached.identity == identity and not store.exists(layout.entry(cached.entries + 1)):
                return cached.row
            reader = RunReader(store)
            state = reader.read_state()
            # Note these before `status` reads on, so that a row is never cached as newer than it is.
            entries = state.entries
            has_ended = state.ended is not None
            row = _row_of(reader.status())
        except FileNotFoundError:
            return {"state": "not_started"}
        except OutlastError as error:
            return {"state": "unreadable", "message": str(error)}
        if has_ended:
            if len(self._ended) > 2 * MAX_ROWS:
                self._ended.clear()
            self._ended[location] = _CachedRow(identity, entries, row)
        return row


def identity_of(store: Store) -> bytes:
    """Return bytes that tell a run from another that later takes its folder: the checksum of its first entry.

    Raises FileNotFoundError if the folder has no run.
    """
    return store.read(layout.entry(1), 0, 64)


def write_rows(rows: Sequence[Json], file: TextIO) -> None:
    """Write the rows of a `Listing` as CSV, with a header."""
    cells = ([row.get(name) for name in _COLUMNS] for row in rows)
    write_csv(_COLUMNS, cells, file)


def _row_of(status: Json) -> Json:
    """Return the short row that sums up a run's status."""
    score_metric, score = _headline_score(status)
    loss = status["latest"].get("loss")
    if loss is None and "loss" in status["latest"]:
        loss = "NaN"  # NaN is stored as null.
    return {key: status[key] for key in (*_FIRST_KEYS, *_LAST_KEYS)} | {
        "model": _model_name(status["settings"]),
        "attempts": len(status["attempts"]),
        "loss": loss,
        "score_metric": score_metric,
        "score": score,
        "tokens_per_second": status["speed"]["tokens_per_second"],
    }


def _model_name(settings: Json) -> str:
    """Return the last part of the name of a job's pretrained model, its architecture, or its own loop."""
    model = settings["model"] or {}
    architecture = model.get("architecture") or {}
    name = model.get("pretrained") or architecture.get("model_type") or settings["entrypoint"] or ""
    return name.rpartition("/")[2]


def _headline_score(status: Json) -> tuple[str | None, float | None]:
    """Return the name and value of the best score, or else of the first eval's first metric at its latest step."""
    if status["best"]:
        return status["best"]["metric"], status["best"]["value"]
    for name in status["settings"]["evals"]:
        for result in reversed(status["evals"]):
            if result["name"] == name and result["metrics"]:
                metric, value = next(iter(result["metrics"].items()))
                return f"{name}/{metric}", value
    return None, None
