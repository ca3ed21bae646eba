"""A sweep's runs as a table, ranked by a score that they share."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from outlast.api.sweep.grid import Point
from outlast.api.sweep.standings import Standings, spread_of, standings_of
from outlast.runs.journal.messages import STOPPED
from outlast.runs.views.comparison import ComparedRun, Comparison, Figure
from outlast.runs.views.reader import RunReader
from outlast.runs.views.verdict import quoted_verdict, with_verdicts
from outlast.storage.records import Json

FIRST_COLUMNS = ["rank", "run"]
LAST_COLUMNS = ["state", "steps", "parameters", "tokens", "flops", "metric", "score"]
INTERVAL_COLUMNS = ["low", "high", "tied"]
"""These follow `LAST_COLUMNS`, in all tables but those of earlier releases."""


class SweepTable(list[Json]):
    """A list with one flat dict for each run of a sweep: the best first, and then the runs that have no rank.

    A dict has `rank`, `run`, each key that varies, `state`, `steps`, `parameters`, `tokens`, `flops`, `metric`,
    `score`, its interval's `low` and `high`, and `tied`. `run` is the run's name, or its id on a server.
    """

    def __init__(
        self, points: Sequence[Point], statuses: Mapping[str, Json], readers: Mapping[str, RunReader] | None = None
    ) -> None:
        """`statuses` holds the status of each run that began, by its name, with the run's work keys under `keys`.

        `readers` holds the runs whose predictions can be read, which makes the test for ties a paired one.
        """
        all_statuses = [statuses.get(point.job.name, {"state": "not run"}) for point in points]
        entrants = [
            ComparedRun(status, status.get("keys", {}), point.job.model_dump(mode="json")["evals"])
            for point, status in zip(points, all_statuses, strict=True)
        ]
        run_readers = [(readers or {}).get(point.job.name) for point in points]
        standings = standings_of(entrants, run_readers)
        super().__init__(_ranked_rows(points, all_statuses, standings))
        self.notes = _notes_on_ranking(self, standings.comparison)
        """Sentences on ties, on why runs have no rank or are ranked by another metric than their own, and on how the
        leader stands against its best baseline."""
        if standings.order:
            leader = standings.order[0]
            self.notes += _notes_on_leader(self, all_statuses[leader], run_readers[leader], standings)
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


def _ranked_rows(points: Sequence[Point], statuses: Sequence[Json], standings: Standings) -> list[Json]:
    """Return the rows of the runs that share a score, best first, and then the others in the grid's order."""
    rows = list(map(_row, points, statuses, standings.comparison.figures))
    for rank, index in enumerate(standings.order, 1):
        rows[index] |= {"rank": rank, "tied": standings.tied[index]}
    return sorted(rows, key=lambda row: row["rank"] or len(rows) + 1)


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
        "low": spread_of(figure).get("low"),
        "high": spread_of(figure).get("high"),
        "tied": None,
    }


def _notes_on_leader(rows: Sequence[Json], status: Json, reader: RunReader | None, standings: Standings) -> list[str]:
    """Return the verdict of the best run's own summary, if it has one. A server sends that with the run's status."""
    verdict = quoted_verdict(with_verdicts(reader, status) if reader else status)
    if not verdict:
        return []
    note = f"The leader is {rows[0]['run']}. {verdict['sentence']}"
    if len(standings.order) > 1 and status["quoted"]["split"] != "test":
        note += " The leader was also chosen by its score, so that may be too good. For one to quote, set data.test."
    return [note]


def _notes_on_ranking(rows: Sequence[Json], comparison: Comparison) -> list[str]:
    """Return sentences that say why the runs' own scores do not compare, and which runs are tied or have no score."""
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
    if tied := sum(bool(row["tied"]) for row in rows):
        notes.append(f"{tied} runs are tied for the lead: the rows cannot tell them apart, so their order may be luck.")
    unscored = [row["run"] for row in rows if row["state"] == "completed" and row["score"] is None]
    if unscored and metrics:
        notes.append(f"No finite score, as after training has diverged: {', '.join(unscored)}.")
    return notes
