"""Macro F1 with its 95% interval, for one model and for the difference of two.

F1 is no mean over rows, so its variance comes from the jackknife: the score with each row left out in turn.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean

from outlast.stats.intervals import Estimate, Groups, Z, independent_rows, standard_error, wilson_bounds
from outlast.stats.paired import Difference, count_wins_and_losses, tango_bounds

Labels = Sequence[Hashable]


def macro_f1(true: Labels, predicted: Labels, groups: Groups | None = None) -> Estimate:
    """Return the mean F1 score of the labels that occur in `true`. Any other prediction is simply wrong.

    The interval is Wilson's, for as many rows as would give a share the same variance. Rows that share one of the
    `groups` widen it as they do a share's.
    """
    rows = len(true)
    value, left_out = _jackknife(true, predicted)
    stderr = standard_error(_influences(left_out))
    if stderr is None:
        return Estimate(value, rows)
    effective_rows = independent_rows(groups) if groups else rows
    stderr *= math.sqrt(rows / effective_rows)
    if stderr and 0 < value < 1:
        effective_rows = min(value * (1 - value) / stderr**2, effective_rows)
    low, high = wilson_bounds(value, effective_rows)
    return Estimate(value, rows, low, high, stderr)


def paired_macro_f1(true: Labels, predicted_a: Labels, predicted_b: Labels) -> Difference:
    """Compare two models' macro F1 on the same rows. A win is a row that only B has right."""
    rows = len(true)
    a, left_out_a = _jackknife(true, predicted_a)
    b, left_out_b = _jackknife(true, predicted_b)
    right_a = [label == prediction for label, prediction in zip(true, predicted_a, strict=True)]
    right_b = [label == prediction for label, prediction in zip(true, predicted_b, strict=True)]
    wins, losses = count_wins_and_losses(right_a, right_b)
    stderr = standard_error(_influences([of_b - of_a for of_a, of_b in zip(left_out_a, left_out_b, strict=True)]))
    if stderr is None:
        return Difference(a, b, b - a, None, None, rows, wins, losses)
    # Where the models differ on few rows, the jackknife sees too little variance. So the interval reaches at least as
    # far to each side as the interval of the difference in accuracy does.
    accuracy_low, accuracy_high = tango_bounds(wins, losses, rows)
    accuracy_difference = (wins - losses) / rows
    low = b - a - max(Z * stderr, accuracy_difference - accuracy_low)
    high = b - a + max(Z * stderr, accuracy_high - accuracy_difference)
    return Difference(a, b, b - a, max(low, -1.0), min(high, 1.0), rows, wins, losses)


def _jackknife(true: Labels, predicted: Labels) -> tuple[float, list[float]]:
    """Return macro F1 on all rows, and on all rows but each one."""
    cells = Counter(zip(true, predicted, strict=True))
    true_counts = Counter(true)
    predicted_counts = Counter(predicted)

    def f1(label: Hashable, without: tuple[Hashable, Hashable] | None = None) -> float:
        correct = cells[label, label] - (without == (label, label))
        mentions = true_counts[label] + predicted_counts[label] - (without.count(label) if without else 0)
        return 2 * correct / mentions if correct else 0.0

    total = math.fsum(f1(label) for label in true_counts)
    left_out = {}
    for cell in cells:
        # Leaving out a row changes the F1 of its true and its predicted label, and of no other.
        change = sum(f1(label, cell) - f1(label) for label in set(cell))
        labels_left = len(true_counts) - (true_counts[cell[0]] == 1)
        left_out[cell] = (total + change) / max(labels_left, 1)
    return total / len(true_counts), [left_out[cell] for cell in zip(true, predicted, strict=True)]


def _influences(left_out: Sequence[float]) -> list[float]:
    """Return how far each row moves a score, from the scores that leave each row out."""
    centre = fmean(left_out)
    return [(centre - score) * (len(left_out) - 1) / len(left_out) for score in left_out]
