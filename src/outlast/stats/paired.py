"""The difference between two models that were scored on the same rows, with its 95% interval.

A row that is hard for one model is usually hard for the other. So the difference is known far better than the two
scores' own intervals suggest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from outlast.stats.intervals import Z, are_verdicts, ratio_influences, standard_error, student_quantile

# Equal models agree in sign on all of 6 rows 3% of the time, and on all of 5 rows 6% of the time.
_FEWEST_ROWS_ALIKE = 6
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Difference:
    """The scores of models A and B on the same rows, and `b - a` with its 95% interval."""

    a: float
    b: float
    difference: float
    low: float | None
    """`low` and `high` are None where the rows cannot tell, as for a loss on one row."""
    high: float | None
    rows: int
    wins: int
    """The number of rows on which B's value is higher than A's."""
    losses: int
    """The number of rows on which B's value is lower than A's."""

    @property
    def ties(self) -> int:
        """The number of rows on which the two models have the same value."""
        return self.rows - self.wins - self.losses

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0, so that the rows tell the models apart."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)

    def better(self, lower_is_better: bool = False) -> Literal["a", "b"] | None:
        """Return which model is better, or None if the rows cannot tell."""
        if not self.is_clear:
            return None
        return "b" if (self.difference < 0) == lower_is_better else "a"


def paired_means(values_a: Sequence[float], values_b: Sequence[float]) -> Difference:
    """Compare the means of one value for each row. Rows that are right or wrong get Tango's score interval."""
    rows = len(values_a)
    if not (are_verdicts(values_a) and are_verdicts(values_b)):
        return paired_ratios(values_a, [1] * rows, values_b, [1] * rows)
    wins, losses = count_wins_and_losses(values_a, values_b)
    low, high = tango_bounds(wins, losses, rows)
    a = int(sum(values_a)) / rows
    b = int(sum(values_b)) / rows
    return Difference(a, b, (wins - losses) / rows, low, high, rows, wins, losses)


def paired_ratios(
    sums_a: Sequence[float], weights_a: Sequence[float], sums_b: Sequence[float], weights_b: Sequence[float]
) -> Difference:
    """Compare two ratios of sums, such as losses a token, with Student's interval.

    The interval makes no allowance for skew. The differences of equal models are symmetric, and skew that they show by
    chance would get those models called different too often.
    """
    rows = len(sums_a)
    a, influences_a = ratio_influences(sums_a, weights_a)
    b, influences_b = ratio_influences(sums_b, weights_b)
    wins, losses = count_wins_and_losses(_row_means(sums_a, weights_a), _row_means(sums_b, weights_b))
    stderr = standard_error([of_b - of_a for of_a, of_b in zip(influences_a, influences_b, strict=True)])
    if stderr is None or (stderr < _ROUNDING and rows < _FEWEST_ROWS_ALIKE):
        return Difference(a, b, b - a, None, None, rows, wins, losses)
    reach = student_quantile(rows) * stderr
    return Difference(a, b, b - a, b - a - reach, b - a + reach, rows, wins, losses)


def count_wins_and_losses(values_a: Sequence[float], values_b: Sequence[float]) -> tuple[int, int]:
    """Return on how many rows B's value is higher than A's, and on how many it is lower."""
    pairs = list(zip(values_a, values_b, strict=True))
    return sum(1 for a, b in pairs if b > a), sum(1 for a, b in pairs if b < a)


def tango_bounds(wins: int, losses: int, rows: int) -> tuple[float, float]:
    """Return Tango's interval of `(wins - losses) / rows`. It leaves out 0 exactly where McNemar's test does."""
    return -_tango_high(losses, wins, rows), _tango_high(wins, losses, rows)


def _tango_high(wins: int, losses: int, rows: int) -> float:
    """Return the largest true difference from which the observed one is within `Z` standard errors."""
    from scipy.optimize import brentq

    def excess(difference: float) -> float:
        # The likeliest share of losses, given this true difference, is the root of a quadratic.
        linear = (2 * rows - wins + losses) * difference - wins - losses
        constant = -losses * difference * (1 - difference)
        loss_share = (math.sqrt(max(linear**2 - 8 * rows * constant, 0)) - linear) / (4 * rows)
        variance = rows * (2 * loss_share + difference * (1 - difference))
        return rows * difference - (wins - losses) - Z * math.sqrt(max(variance, 0))

    if wins == rows:
        return 1.0
    # The observed difference is itself a root where its variance is 0, so the search begins a little above it.
    return float(brentq(excess, (wins - losses + 1e-3) / rows, 1.0))


def _row_means(sums: Sequence[float], weights: Sequence[float]) -> list[float]:
    return [row_sum / weight if weight else 0.0 for row_sum, weight in zip(sums, weights, strict=True)]
