"""What judged rows say about a classifier: its confusions, its accuracy against coverage, and its calibration error."""

import math
from collections import Counter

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
    """Return the expected calibration error: the mean gap between confidence and accuracy, in ten bins of one width."""
    confidences = np.array([row["confidence"] for row in rows])
    gaps = confidences - np.array([row["correct"] for row in rows])
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)

    def error_on(indices: np.ndarray) -> float:
        return float(np.abs(np.bincount(bins[indices], gaps[indices])).sum() / len(indices))

    return intervals.bootstrap(error_on, len(rows))
