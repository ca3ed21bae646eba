"""The scores that a sweep's runs are ranked by, and whether the rows tell each run from the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from outlast.errors import OutlastError
from outlast.runs.views.comparison import ComparedRun, Comparison, Figure, compare, objective_basis
from outlast.runs.views.pairing import (
    LOSS_PER_ROW,
    Scored,
    pair_by_content,
    paired_loss_per_row,
    paired_metric,
    summed_loss,
)
from outlast.runs.views.reader import RunReader
from outlast.stats import intervals
from outlast.storage.records import Json

_TIE_BREAKER = "val/loss"


@dataclass(frozen=True)
class Standings:
    """The outcome of a sweep. Its lists have an item for each run, in the grid's order."""

    comparison: Comparison
    order: list[int] = field(default_factory=list)
    """The indices of the runs that have a rank, the best first."""
    tied: dict[int, bool | None] = field(default_factory=dict)
    """For each run with a rank, whether the rows cannot tell it from the best, or None if its score has no interval."""


def standings_of(entrants: Sequence[ComparedRun], readers: Sequence[RunReader | None]) -> Standings:
    """Rank the runs. A run's reader gives its predictions, and a run on a server has none."""
    comparison = compare(entrants)
    if not comparison.is_shared:
        comparison = _by_loss_per_row(comparison, entrants, readers) or comparison
    figures = {index: figure for index, figure in enumerate(comparison.figures) if figure}
    if not comparison.is_shared or not figures:
        return Standings(comparison)
    # Accuracies on few rows are often equal, and the loss then still says which model is the surer.
    losses = compare(entrants, by=_TIE_BREAKER)

    def sort_key(index: int) -> list[float]:
        loss = losses.figures[index] if losses.is_shared else None
        return [_lowest_is_best(figures[index]), _lowest_is_best(loss) if loss else math.inf]

    order = sorted(figures, key=sort_key)
    best = order[0]
    of_best = _scored(figures[best], readers[best])
    tied = {
        index: _is_tied(figures[best], of_best, figures[index], _scored(figures[index], readers[index]))
        for index in order[1:]
    }
    return Standings(comparison, order, tied | {best: any(tied.values()) if spread_of(figures[best]) else None})


def spread_of(figure: Figure | None) -> Json:
    """Return a figure's `rows`, `stderr`, `low` and `high`, or an empty dict if it has no interval."""
    if not figure:
        return {}
    spread: Json = figure.result.get("spread", {}).get(figure.metric.partition("/")[2], {})
    return spread if spread.get("low") is not None else {}


def _lowest_is_best(figure: Figure) -> float:
    return figure.value if figure.lower_is_better else -figure.value


def _scored(figure: Figure, reader: RunReader | None) -> Scored | None:
    """Return the result that a figure is from, with its rows, or None if they cannot be read."""
    if not reader or not figure.result:
        return None
    name = figure.result["name"]
    try:
        rows = reader.predictions(name, figure.result["step"])
    except OutlastError:  # An eval of the user's own stores no rows, and a damaged file must not cost the table.
        return None
    return Scored({"metrics": figure.result["metrics"]}, rows, reader.settings["evals"][name].get("samples", 1))


def _is_tied(best: Figure, of_best: Scored | None, other: Figure, of_other: Scored | None) -> bool | None:
    """Return whether the 95% interval of the two runs' difference holds 0, or None if there is no such interval."""
    metric = best.metric.partition("/")[2]
    if of_best and of_other and (pairs := pair_by_content(of_best.rows, of_other.rows)):
        difference = paired_loss_per_row(pairs) if metric == LOSS_PER_ROW else paired_metric(metric, of_best, pairs)
        if difference:
            return not difference.is_clear
    if not spread_of(best) or not spread_of(other):
        return None
    # Unpaired, each score brings the side of its interval that faces the other. This finds more ties than pairing does.
    lower, higher = sorted((best, other), key=lambda figure: figure.value)
    reach = math.hypot(spread_of(lower)["high"] - lower.value, higher.value - spread_of(higher)["low"])
    return higher.value - lower.value <= reach


def _by_loss_per_row(
    comparison: Comparison, entrants: Sequence[ComparedRun], readers: Sequence[RunReader | None]
) -> Comparison | None:
    """Compare runs by the loss of whole answers, if their losses a token do not compare but are of the same rows."""
    figures: list[Figure | None] = []
    all_rows = set()
    for figure, entrant, reader in zip(comparison.figures, entrants, readers, strict=True):
        figures.append(None)
        if not figure:
            continue
        scored = _scored(figure, reader)
        if not scored or not _has_whole_answers(figure, entrant, scored):
            return None
        all_rows.add(tuple(sorted(row["key"] for row in scored.rows)))
        estimate = intervals.mean([summed_loss(row) for row in scored.rows])
        spread = {"rows": estimate.rows, "stderr": estimate.stderr, "low": estimate.low, "high": estimate.high}
        result = figure.result | {"spread": {LOSS_PER_ROW: spread}}
        figures[-1] = replace(figure, metric=f"{result['name']}/{LOSS_PER_ROW}", value=estimate.value, result=result)
    answer_forms = {_answer_form(entrant) for entrant, figure in zip(entrants, figures, strict=True) if figure}
    if len(all_rows) != 1 or len(answer_forms) != 1:
        return None
    return replace(comparison, figures=figures, is_shared=True)


def _has_whole_answers(figure: Figure, entrant: ComparedRun, scored: Scored) -> bool:
    """Return whether a figure is the plain loss of rows that each have an answer, and not of windows of text."""
    is_plain_loss = figure.metric == f"{figure.result['name']}/loss" and figure.lower_is_better
    is_plain_loss &= objective_basis(entrant.status, with_settings=False)["the objective"] == "next_token"
    return is_plain_loss and all(row.get("line") and "weight" in row for row in scored.rows)


def _answer_form(entrant: ComparedRun) -> str:
    """Return the settings that decide which text is a row's answer, whatever the prompt."""
    data = entrant.status["settings"]["data"]
    formats = {field: pattern for field, pattern in data["format"].items() if field in ("completion", "output")}
    return repr([data["columns"], formats])
