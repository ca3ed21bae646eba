"""A sweep's runs as a table, ranked by a score that they share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from outlast.api.sweep.grid import Point
from outlast.runs.journal.messages import STOPPED
from outlast.runs.views.comparison import ComparedRun, Comparison, Figure, compare
from outlast.storage.records import Json

FIRST_COLUMNS = ["rank", "run"]
LAST_COLUMNS = ["state", "steps", "parameters", "tokens", "flops", "metric", "score"]


class SweepTable(list[Json]):
    """A list with one flat dict for each run of a sweep: the best first, and then the runs that have no rank.

    A dict has `rank`, `run`, each key that varies, `state`, `steps`, `parameters`, `tokens`, `flops`, `metric` and
    `score`. `run` is the run's name, or its id on a server.
    """

    def __init__(self, points: Sequence[Point], statuses: Mapping[str, Json]) -> None:
        """`statuses` holds the status of each run that began, by its name, with the run's work keys under `keys`."""
        all_statuses = [statuses.get(point.job.name, {"state": "not run"}) for point in points]
        entrants = [
            ComparedRun(status, status.get("keys", {}), point.job.model_dump(mode="json")["evals"])
            for point, status in zip(points, all_statuses, strict=True)
        ]
        comparison = compare(entrants)
        super().__init__(_ranked_rows(points, all_statuses, comparison))
        self.notes = _notes_on_ranking(self, comparison)
        """Sentences on why runs have no rank, or are ranked by another metric than their own."""
        self.messages = {
            name: status["message"]
            for name, status in statuses.items()
            if status["state"] != "completed" and status["message"]
        }
        """Why each run that did not complete ended, by the run's name."""
        self.csv: Path | None = None
        """The file that the table was written to, if any."""

    def _repr_html_(self) -> str:
        from outlast.api.display.notebook import rows_html

        return rows_html([], self)

    @property
    def exit_status(self) -> int:
        """What `outlast sweep` exits with: 0 if every run completed, 1 if any failed, and otherwise 75."""
        states = {row["state"] for row in self}
        if "failed" in states:
            return 1
        return 0 if states == {"completed"} else STOPPED


def as_number(text: str) -> int | float | str:
    """Return a text as the number that it spells, or unchanged. A spreadsheet then gets -1 as a number, not as text."""
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return text


def _ranked_rows(points: Sequence[Point], statuses: Sequence[Json], comparison: Comparison) -> list[Json]:
    """Return the rows of the runs that share a score, best first, and then the others in the grid's order."""
    ranked: list[tuple[float, Json]] = []
    unranked: list[Json] = []
    for point, status, figure in zip(points, statuses, comparison.figures, strict=True):
        row = _row(point, status, figure)
        if figure and comparison.is_shared:
            ranked.append((figure.value if figure.lower_is_better else -figure.value, row))
        else:
            unranked.append(row)
    ranked.sort(key=lambda pair: pair[0])
    return [row | {"rank": rank} for rank, (_, row) in enumerate(ranked, 1)] + unranked


def _row(point: Point, status: Json, figure: Figure | None) -> Json:
    """Return one run's row, without a rank. `figure` is the score that the run is compared by, if it has one."""
    metadata = status.get("facts", {})
    tokens = status.get("latest", {}).get("tokens")
    flops_per_token = metadata.get("flops_per_token")
    return {
        "rank": None,
        "run": status.get("run", point.job.name),
        **{key: as_number(value) for key, value in point.values.items()},
        "state": status["state"],
        "steps": status.get("step"),
        "parameters": metadata.get("parameters"),
        "tokens": tokens,
        "flops": tokens * flops_per_token if tokens and flops_per_token else None,
        "metric": figure.metric if figure else None,
        "score": figure.value if figure else None,
    }


def _notes_on_ranking(rows: Sequence[Json], comparison: Comparison) -> list[str]:
    """Return sentences that say why the runs' own scores do not compare, and which completed runs have no score."""
    metrics = " and ".join(sorted({row["metric"] for row in rows if row["metric"]}))
    differing = ", ".join(comparison.differing)
    notes = []
    if differing and comparison.is_shared:
        notes.append(f"The runs are ranked by {metrics}, since their losses do not compare. These differ: {differing}.")
    elif differing:
        notes.append(
            f"The runs are not ranked, since their {metrics} does not compare. These differ: {differing}.\n"
            "To rank them, give data.validation or an eval a file of its own, and name in best.metric a score of it "
            "that these do not decide, such as accuracy or bits_per_byte."
        )
    unscored = [row["run"] for row in rows if row["state"] == "completed" and row["score"] is None]
    if unscored and metrics:
        notes.append(f"No finite score, as after training has diverged: {', '.join(unscored)}.")
    return notes
