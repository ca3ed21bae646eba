"""The list of runs: one short row each."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TextIO

from outlast.errors import OutlastError
from outlast.runs import layout
from outlast.runs.views.reader import Run, journal_of
from outlast.runs.views.spreadsheets import write_csv
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read

MOST_ROWS = 10_000
_COPIED = ("name", "state", "step", "steps", "used_seconds", "created", "updated")
_MORE = ("reached_step", "saved_step", "message")
_COLUMNS = ("id", *_COPIED, "model", "attempts", "loss", "score_metric", "score", "tokens_per_second", *_MORE)


class Listing:
    def __init__(self) -> None:
        self._ended: dict[str, tuple[bytes, int, Json]] = {}
        """By location: the run's identity, the length of its journal, and its row."""

    def rows(self, runs: Sequence[tuple[str, str]]) -> list[Json]:
        locations = [location for _, location in runs]
        with ThreadPoolExecutor(16) as pool:
            rows = (pool.map if any("://" in location for location in locations) else map)(self._row, locations)
            return [{"id": id, "name": id} | row for (id, _), row in zip(runs, rows, strict=True)]

    def _row(self, location: str) -> Json:
        try:
            store = open_to_read(location)
            identity, known = identity_of(store), self._ended.get(location)
            if known and known[0] == identity and not store.exists(layout.entry(known[1] + 1)):
                return known[2]
            run = Run(store)
            state = journal_of(run).state
            entries, ended, row = state.entries, state.ended, _row_of(run.status())
        except FileNotFoundError:
            return {"state": "not_started"}
        except OutlastError as error:
            return {"state": "unreadable", "message": str(error)}
        if ended:
            if len(self._ended) > 2 * MOST_ROWS:
                self._ended.clear()
            self._ended[location] = identity, entries, row
        return row


def identity_of(store: Store) -> bytes:
    """Tells a run from one that was deleted and started again in its folder. With no run, FileNotFoundError."""
    return store.read(layout.entry(1), 0, 64)  # the entry's checksum


def write_rows(rows: Sequence[Json], file: TextIO) -> None:
    write_csv(_COLUMNS, ([row.get(name) for name in _COLUMNS] for row in rows), file)


def _row_of(status: Json) -> Json:
    model = status["settings"]["model"] or {}
    source = model.get("pretrained") or (model.get("architecture") or {}).get("model_type")
    metric, score = _score(status)
    return {key: status[key] for key in (*_COPIED, *_MORE)} | {
        "model": (source or status["settings"]["entrypoint"] or "").rpartition("/")[2],
        "attempts": len(status["attempts"]),
        "loss": "NaN" if status["latest"].get("loss", 0) is None else status["latest"].get("loss"),
        "score_metric": metric,
        "score": score,
        "tokens_per_second": status["speed"]["tokens_per_second"],
    }


def _score(status: Json) -> tuple[str | None, float | None]:
    """The best value; where no best is named, the latest of the first eval's first metric."""
    if status["best"]:
        return status["best"]["metric"], status["best"]["value"]
    for name in status["settings"]["evals"]:
        for result in reversed(status["evals"]):
            if result["name"] == name and result["metrics"]:
                metric, value = next(iter(result["metrics"].items()))
                return f"{name}/{metric}", value
    return None, None
