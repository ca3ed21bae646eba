"""The result of scoring a model: metrics with their standard errors, and what the model did on each row."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from outlast.storage.records import Json


@dataclass
class EvalResult:
    """The metrics, per-row predictions and notes of one eval on one model. The fields are stored under these names."""

    metrics: dict[str, float] = field(default_factory=dict)
    spread: dict[str, Json] = field(default_factory=dict)
    """Each metric's number of `rows` and its `stderr` (None for one row), and `lower_is_better` where that is true."""
    rows: list[Json] = field(default_factory=list)
    """Each row's prediction, under an `id` that is the same for every model."""
    notes: list[str] = field(default_factory=list)

    def add(self, metric: str, value: float, rows: int, stderr: float | None, lower_is_better: bool = False) -> None:
        """Record a metric that was measured on `rows` rows. A standard error that is not finite is stored as None."""
        if stderr is not None and not math.isfinite(stderr):
            stderr = None
        self.metrics[metric] = value
        self.spread[metric] = {"rows": rows, "stderr": stderr}
        if lower_is_better:
            self.spread[metric]["lower_is_better"] = True

    def add_mean(self, metric: str, values: Sequence[float], lower_is_better: bool = False) -> None:
        """Record the mean of one value for each row as a metric, with its standard error."""
        stderr = ratio_stderr(values, [1] * len(values))
        self.add(metric, statistics.fmean(values), len(values), stderr, lower_is_better)

    def include(self, prefix: str, part: "EvalResult") -> None:
        """Add another result to this result, with `prefix` before each of its metric names, row ids and notes."""
        self.metrics |= {f"{prefix}/{metric}": value for metric, value in part.metrics.items()}
        self.spread |= {f"{prefix}/{metric}": details for metric, details in part.spread.items()}
        self.rows += [row | {"id": f"{prefix}/{row['id']}"} for row in part.rows]
        self.notes += [f"{prefix}: {note}" for note in part.notes]


def ratio_stderr(sums: Sequence[float], weights: Sequence[float]) -> float | None:
    """Return the standard error of `sum(sums) / sum(weights)`, or None if there are fewer than two rows.

    Each row gives one sum and one weight, such as its total loss and its number of tokens. Rows are the unit of
    sampling, because the tokens within a row are not independent.
    """
    count = len(sums)
    if count < 2:
        return None
    total_weight = sum(weights)
    mean = sum(sums) / total_weight
    residuals = [row_sum - mean * weight for row_sum, weight in zip(sums, weights, strict=True)]
    return math.hypot(*residuals) * math.sqrt(count / (count - 1)) / total_weight
