"""What judged rows say about a classifier: its confusions, its accuracy against coverage, and its calibration error."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from outlast.grading.results import prompt_groups
from outlast.stats import intervals
from outlast.storage.records import Json

_BINS = 10
_COVERAGE_STEPS = 20


def confusions(rows: list[Json]) -> list[Json]:
    """Return the number of rows for each pair of a right answer and a prediction that occurs, the commonest first."""
    counts = Counter((row["answer"], row["prediction"]) for row in rows)
    return [
        {"answer": answer, "prediction": prediction, "rows": count}
        for (answer, prediction), count in counts.most_common()
    ]


def coverage_curve(rows: list[Json], validation: Collection[float] = ()) -> list[Json]:
    """Return the accuracy of the surest 5% of rows, of the surest 10%, and so on.

    A point has all the rows that reach its `min_confidence`, so `predict --min-confidence` keeps the same rows.
    Given the confidences of the `validation` rows, those alone choose the thresholds, and `rows` only show what comes
    of each. A point then also has the share of the validation rows that it keeps, as `validation_coverage`.
    """
    confidences = sorted(validation or (row["confidence"] for row in rows), reverse=True)
    counts = [math.ceil(step * len(confidences) / _COVERAGE_STEPS) for step in range(1, _COVERAGE_STEPS + 1)]
    thresholds = list(dict.fromkeys(confidences[count - 1] for count in counts))
    if validation:
        thresholds[-1] = 0.0  # The curve ends with all rows, also those that are less sure than any validation row.
    points = []
    for threshold in thresholds:
        kept = [row for row in rows if row["confidence"] >= threshold]
        if not kept:
            continue
        accuracy = intervals.mean([row["correct"] for row in kept], prompt_groups(kept))
        point = {"coverage": accuracy.rows / len(rows), "rows": accuracy.rows, "min_confidence": threshold}
        if validation:
            point["validation_coverage"] = sum(confidence >= threshold for confidence in validation) / len(validation)
        points.append(point | {"accuracy": accuracy.value, "low": accuracy.low, "high": accuracy.high})
    return points


def calibration_error(rows: list[Json]) -> intervals.Estimate:
    """Return the expected calibration error: the mean gap between confidence and accuracy, in ten bins of one width.

    Chance opens a gap in every bin, and resampling only adds more, so a bootstrap's own lower bound is too high. The
    lower bound here is the error less the most that chance moves all the bins' gaps together.
    """
    confidences = np.array([row["confidence"] for row in rows])
    gaps = confidences - np.array([row["correct"] for row in rows])
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)

    def gaps_by_bin(indices: np.ndarray) -> np.ndarray:
        return np.bincount(bins[indices], gaps[indices], minlength=_BINS) / len(indices)

    observed = gaps_by_bin(np.arange(len(rows)))
    groups = prompt_groups(rows)
    error = intervals.bootstrap(lambda drawn: float(np.abs(gaps_by_bin(drawn)).sum()), len(rows), groups)
    chance = intervals.bootstrap(lambda drawn: float(np.abs(gaps_by_bin(drawn) - observed).sum()), len(rows), groups)
    accuracy = intervals.mean([bool(row["correct"]) for row in rows], groups)
    if error.high is None or chance.high is None or accuracy.low is None or accuracy.high is None:
        return error
    # Resampling cannot see how unsure the accuracy is where all rows are right, or all wrong.
    reach = max(chance.high, accuracy.high - accuracy.value, accuracy.value - accuracy.low)
    widest_gap = max(abs(float(confidences.mean()) - bound) for bound in (accuracy.low, accuracy.high))
    return replace(error, low=max(0.0, error.value - reach), high=max(error.high, widest_gap))
