"""The result of scoring a model: metrics with their 95% intervals, and what the model did on each row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast.runs.views.stored_results import prompt_of_each_question
from outlast.stats import intervals
from outlast.stats.intervals import Estimate, Groups
from outlast.storage.records import Json


@dataclass
class EvalResult:
    """The metrics, per-row predictions and notes of one eval on one model. The fields are stored under these names."""

    metrics: dict[str, float] = field(default_factory=dict)
    spread: dict[str, Json] = field(default_factory=dict)
    """Each metric's number of `rows`, its `stderr`, and the `low` and `high` of its 95% interval, which are None where
    the rows cannot tell. It also has `lower_is_better` where that is true."""
    rows: list[Json] = field(default_factory=list)
    """Each row's prediction, under an `id` that is the same for every model."""
    notes: list[str] = field(default_factory=list)
    details: Json = field(default_factory=dict)
    """Findings that are no metric, such as the confusions of labels. They are stored beside the rows."""

    def add(self, metric: str, estimate: Estimate, lower_is_better: bool = False) -> None:
        """Record a metric's value, with its number of rows and its interval."""
        self.metrics[metric] = estimate.value
        spread: Json = {"rows": estimate.rows, "stderr": estimate.stderr, "low": estimate.low, "high": estimate.high}
        if lower_is_better:
            spread["lower_is_better"] = True
        self.spread[metric] = spread

    def add_mean(
        self, metric: str, values: Sequence[float], lower_is_better: bool = False, rows: Sequence[Json] | None = None
    ) -> None:
        """Record the mean of one value for each question. `rows` are those that gave the values, if not all did."""
        groups = prompt_groups(self.rows if rows is None else rows)
        assert groups is None or len(groups) == len(values)
        self.add(metric, intervals.mean(values, groups), lower_is_better)

    def estimate(self, metric: str) -> Estimate:
        """Return a metric as it was added."""
        spread = self.spread[metric]
        return Estimate(self.metrics[metric], spread["rows"], spread["low"], spread["high"], spread["stderr"])

    def include(self, prefix: str, part: "EvalResult") -> None:
        """Add another result to this result, with `prefix` before each of its metric names, row ids and notes."""
        self.metrics |= {f"{prefix}/{metric}": value for metric, value in part.metrics.items()}
        self.spread |= {f"{prefix}/{metric}": spread for metric, spread in part.spread.items()}
        self.rows += [row | {"id": f"{prefix}/{row['id']}"} for row in part.rows]
        self.notes += [f"{prefix}: {note}" for note in part.notes]
        if part.details:
            self.details[prefix] = part.details


def prompt_groups(rows: Sequence[Json]) -> Groups | None:
    """Return the questions' groups by prompt, or None if no row `repeats` another."""
    return prompt_of_each_question(rows) if any("repeats" in row for row in rows) else None
