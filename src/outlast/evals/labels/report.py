"""What judged rows say about a classifier: its confusions, its accuracy against coverage, and its calibration error."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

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


def coverage_curve(rows: list[Json]) -> list[Json]:
    """Return the accuracy of the surest 5% of rows, of the surest 10%, and so on.

    A point has all the rows that reach its `min_confidence`, so `predict --min-confidence` keeps the same rows.
    """
    confidences = sorted((row["confidence"] for row in rows), reverse=True)
    counts = [math.ceil(step * len(rows) / _COVERAGE_STEPS) for step in range(1, _COVERAGE_STEPS + 1)]
    points = []
    for threshold in dict.fromkeys(confidences[count - 1] for count in counts):
        accuracy = intervals.mean([row["correct"] for row in rows if row["confidence"] >= threshold])
        point = {"coverage": accuracy.rows / len(rows), "rows": accuracy.rows, "min_confidence": threshold}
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
    error = intervals.bootstrap(lambda indices: float(np.abs(gaps_by_bin(indices)).sum()), len(rows))
    chance = intervals.bootstrap(lambda indices: float(np.abs(gaps_by_bin(indices) - observed).sum()), len(rows))
    accuracy = intervals.share(sum(bool(row["correct"]) for row in rows), len(rows))
    if error.high is None or chance.high is None or accuracy.low is None or accuracy.high is None:
        return error
    # Resampling cannot see how unsure the accuracy is where all rows are right, or all wrong.
    reach = max(chance.high, accuracy.high - accuracy.value, accuracy.value - accuracy.low)
    widest_gap = max(abs(float(confidences.mean()) - bound) for bound in (accuracy.low, accuracy.high))
    return replace(error, low=max(0.0, error.value - reach), high=max(error.high, widest_gap))
