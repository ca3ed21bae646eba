"""What `outlast.diff` returns: each metric's difference, a verdict in one sentence, and the rows that differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypedDict

from outlast.api.display.run_text import aligned
from outlast.runs.views.pairing import RowPair, interval_text
from outlast.runs.views.quoted import main_metric
from outlast.stats.paired import Difference
from outlast.storage.records import Json
from outlast.text import counted, number_text

_COMPARED_FIELDS = ("prediction", "correct", "loss")
_MAX_SHOWN_METRICS = 8


class MetricDiff(TypedDict):
    """One metric of two models on the same rows. None stands for a number that is not finite, or cannot be told."""

    rows: int
    a: float | None
    b: float | None
    difference: float | None
    """B's score minus A's. `low` and `high` are the ends of its 95% interval."""
    low: float | None
    high: float | None
    wins: int
    """The number of rows on which B does better. On `losses` rows it does worse."""
    losses: int
    better: Literal["a", "b"] | None
    """The better model, or None if the rows cannot tell."""


@dataclass(frozen=True)
class EvalDiff:
    """Two models compared by one eval."""

    name: str
    spec: Json
    all_pairs: list[RowPair]
    differences: dict[str, Difference]
    lower_is_better: frozenset[str]

    @property
    def rows(self) -> int:
        """The number of rows that were compared."""
        return len(self.all_pairs)

    @cached_property
    def pairs(self) -> list[RowPair]:
        """The rows that differ, in the eval's order. Those of a `loss` eval are sorted by the size of their change."""
        differing = [
            pair for pair in self.all_pairs if any(pair.a.get(key) != pair.b.get(key) for key in _COMPARED_FIELDS)
        ]
        return sorted(differing, key=lambda pair: -abs(pair.a.get("loss", 0) - pair.b.get("loss", 0)))

    def summary(self, a: str, b: str) -> str:
        """Return how many rows differ between the models `a` and `b`, and how many of them became right or wrong."""
        summary = f"{self.name}: {len(self.pairs)} of {self.rows} rows differ."
        if not any("correct" in pair.a for pair in self.pairs):
            return summary
        verdicts = [(pair.a.get("correct"), pair.b.get("correct")) for pair in self.pairs]
        gained = sum(in_a is False and in_b is True for in_a, in_b in verdicts)
        lost = sum(in_a is True and in_b is False for in_a, in_b in verdicts)
        return f"{summary} Against {a}, {b} gains {gained} and loses {lost}."


class Diff(list[Json]):
    """A list with one flat dict for each row that differs, and the comparison of the two models' scores.

    A dict has `eval`, `id`, `input` and `answer`, and any `file` and `line`. Of `prediction`, `correct`, `loss` and
    `output`, those that the eval stores follow twice, as in `prediction_a` and `prediction_b`.
    """

    def __init__(self, compared: Sequence[EvalDiff], a: str, b: str, labels: tuple[str, str]) -> None:
        """`a` and `b` say which the models are, and `labels` are what a row's two answers are headed by."""
        self.evals = [each for each in compared if each.spec["type"] != "loss"] or list(compared)
        """The evals whose rows are listed. A `loss` eval is so only if it is alone, since nearly every loss differs."""
        super().__init__(_flat_row(each.name, pair) for each in self.evals for pair in each.pairs)
        self.a = a
        self.b = b
        self.labels = labels
        self._compared = compared
        self.metrics: dict[str, MetricDiff] = {
            f"{each.name}/{metric}": _metric_diff(difference, metric in each.lower_is_better)
            for each in compared
            for metric, difference in each.differences.items()
        }
        """The comparison by each metric that the rows give, under names such as `answers/accuracy`."""
        self.verdict = _verdict(compared)
        """A sentence that says which model is better at the task's own metric, or that the rows cannot tell."""

    def lines(self) -> list[str]:
        """Return the two models, a table of their metrics, and the verdict, as lines to print."""
        table = [["", "rows", "A", "B", "B - A (95% interval)", "wins", "losses", "better"]]
        for each in self._compared:
            for metric, difference in list(each.differences.items())[:_MAX_SHOWN_METRICS]:
                found = self.metrics[f"{each.name}/{metric}"]
                scores = [number_text(found["a"]), number_text(found["b"]), interval_text(difference)]
                outcome = [str(found["wins"]), str(found["losses"]), (found["better"] or "").upper()]
                table.append([f"{each.name}/{metric}", str(found["rows"]), *scores, *outcome])
        if hidden := len(self.metrics) - (len(table) - 1):
            table.append([f"and {hidden} more", *[""] * 7])
        heading = aligned([["A:", self.a], ["B:", self.b]])
        return [*heading, "", *(aligned(table) if self.metrics else []), self.verdict]

    def _repr_html_(self) -> str:
        from outlast.api.display.notebook import rows_html

        return rows_html([*self.lines(), "", *(each.summary(*self.labels) for each in self.evals)], self)


def _metric_diff(difference: Difference, lower_is_better: bool) -> MetricDiff:
    return MetricDiff(
        rows=difference.rows,
        a=_if_finite(difference.a),
        b=_if_finite(difference.b),
        difference=_if_finite(difference.difference),
        low=_if_finite(difference.low),
        high=_if_finite(difference.high),
        wins=difference.losses if lower_is_better else difference.wins,
        losses=difference.wins if lower_is_better else difference.losses,
        better=difference.better(lower_is_better),
    )


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _verdict(compared: Sequence[EvalDiff]) -> str:
    """Return the verdict by a single metric, since one of many would look clear by chance."""
    deciding = _deciding_metric(compared)
    if not deciding:
        return "No eval scores these rows, so they cannot say which model is better."
    each, metric = deciding
    difference = each.differences[metric]
    rows = counted(difference.rows, "row")
    change = f"B's {each.name}/{metric} differs from A's by {interval_text(difference)}"
    if better := difference.better(metric in each.lower_is_better):
        return f"{better.upper()} is better: on {rows}, {change}."
    return f"{rows} cannot tell which is better: {change}."


def _deciding_metric(compared: Sequence[EvalDiff]) -> tuple[EvalDiff, str] | None:
    """Return the task's own metric, or else the first, of test rows if there are any. The scores play no part in it."""
    by_name = {each.name: each for each in compared}
    specs = {name: each.spec for name, each in by_name.items()}
    if found := main_metric(specs, {name: each.differences for name, each in by_name.items()}):
        return by_name[found[0]], found[1]
    test_first = sorted(compared, key=lambda each: each.spec.get("split") != "test")
    return next(((each, metric) for each in test_first for metric in each.differences if metric != "finished"), None)


def _flat_row(eval_name: str, pair: RowPair) -> Json:
    row = {"eval": eval_name, "id": pair.a["id"], "input": pair.a.get("input"), "answer": pair.a.get("answer")}
    row |= {key: pair.b[key] for key in ("file", "line") if pair.b.get(key)}
    for key in (*_COMPARED_FIELDS, "output"):
        if key in pair.a or key in pair.b:
            row[f"{key}_a"] = pair.a.get(key)
            row[f"{key}_b"] = pair.b.get(key)
    return row
