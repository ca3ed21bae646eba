"""A score with its 95% interval: of a share, a mean, a ratio of sums, or any statistic of the rows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_TAIL = 0.025
Z = statistics.NormalDist().inv_cdf(1 - _TAIL)
"""How many standard errors a 95% interval of a normal variable reaches to either side."""
_RESAMPLES = 400
_MAX_EXPONENT = 700  # `math.exp` overflows a little above this

Groups = Sequence[Hashable]
"""A name for each row, which is equal for rows that are no independent evidence, such as rows with the same prompt."""


@dataclass(frozen=True)
class Estimate:
    """A score that was measured on `rows` rows, and the 95% interval of that score on all rows like them.

    `low`, `high` and `stderr` are None where the rows cannot tell, as for a mean of one row.
    """

    value: float
    rows: int
    low: float | None = None
    high: float | None = None
    stderr: float | None = None

    def map(self, rising: Callable[[float], float]) -> "Estimate":
        """Return the estimate of a rising function of this score, as perplexity is of the loss."""
        value = rising(self.value)
        if self.low is None or self.high is None or self.stderr is None:
            return Estimate(value, self.rows)
        low = rising(self.low)
        high = rising(self.high)
        stderr = (rising(self.value + self.stderr) - rising(self.value - self.stderr)) / 2
        if not all(map(math.isfinite, (low, high, stderr))):
            return Estimate(value, self.rows)
        return Estimate(value, self.rows, low, high, stderr)


def share(successes: int, rows: int) -> Estimate:
    """Return the share of rows that succeeded, with Wilson's interval. The share of no rows is 0, with no interval."""
    if not rows:
        return Estimate(0.0, 0)
    return _wilson_estimate(successes / rows, rows, rows)


def mean(values: Sequence[float], groups: Groups | None = None) -> Estimate:
    """Return the mean of one value for each row. If every value is 0 or 1, the mean is a `share`.

    Every row counts in the mean, but the rows of one of the `groups` narrow its interval no more than one row would.
    """
    rows = len(values)
    if are_verdicts(values):
        if groups:
            return _wilson_estimate(sum(values) / rows, rows, independent_rows(groups))
        return share(int(sum(values)), rows)
    if min(values) >= 0 and max(values) <= 1:
        return share_of_parts(values, [1] * rows, groups)
    return ratio(values, [1] * rows, groups)


def share_of_parts(hits: Sequence[float], parts: Sequence[float], groups: Groups | None = None) -> Estimate:
    """Return the `ratio` of rows that each have some hits among their parts, such as tokens. It cannot exceed 1."""
    estimate = ratio(hits, parts, groups)
    if estimate.high is None:
        return estimate
    return replace(estimate, high=min(estimate.high, 1.0))


def ratio(sums: Sequence[float], weights: Sequence[float], groups: Groups | None = None) -> Estimate:
    """Return `sum(sums) / sum(weights)`, with an interval that allows for skew.

    Each row gives one sum and one weight, such as its total loss and its number of tokens. Rows are the unit of
    sampling, because the tokens within a row are not independent. With `groups`, each group is one such unit.
    """
    rows = len(sums)
    if groups:
        members = members_of(groups)
        group_sums = [sum(sums[row] for row in group) for group in members]
        group_weights = [sum(weights[row] for row in group) for group in members]
        return replace(ratio(group_sums, group_weights), rows=rows)
    value, influences = ratio_influences(sums, weights)
    stderr = standard_error(influences)
    if stderr is None:
        return Estimate(value, rows)
    if not stderr:
        return Estimate(value, rows, value, value, stderr)
    lean = sum((influence / stderr) ** 3 for influence in influences) / 6
    reach = student_quantile(rows)
    low = value - stderr * _skewed_quantile(reach, lean)
    high = value - stderr * _skewed_quantile(-reach, lean)
    if min(sums) >= 0:
        low = max(low, 0.0)
    return Estimate(value, rows, low, high, stderr)


def normal(value: float, stderr: float | None, rows: int) -> Estimate:
    """Return the estimate of a score of which only the standard error is known."""
    if stderr is None or not math.isfinite(value + stderr):
        return Estimate(value, rows)
    return Estimate(value, rows, value - Z * stderr, value + Z * stderr, stderr)


def from_stderr(value: float, stderr: float | None, rows: int) -> Estimate:
    """Return what `normal` does, or a `share` if the value and its standard error are those of a share."""
    if rows and 0 <= value <= 1:
        as_share = share(round(value * rows), rows)
        if math.isclose(as_share.value, value) and math.isclose(as_share.stderr or 0, stderr or 0, abs_tol=1e-9):
            return replace(as_share, value=value)
    return normal(value, stderr, rows)


def bootstrap(statistic: "Callable[[np.ndarray], float]", rows: int, groups: Groups | None = None) -> Estimate:
    """Return any statistic of the rows, with its percentile interval from a seeded bootstrap.

    `statistic` takes the indices of the rows to use, some of them repeated. The rows of a group are drawn together.
    """
    import numpy as np

    value = float(statistic(np.arange(rows)))
    members = members_of(groups) if groups else []
    units = len(members) or rows
    if units < 2:
        return Estimate(value, rows)
    random = np.random.default_rng(0)
    resampled = []
    for _ in range(_RESAMPLES):
        drawn = random.integers(units, size=units)
        if units < rows:
            drawn = np.array([row for unit in drawn for row in members[unit]])
        resampled.append(statistic(drawn))
    if not np.isfinite([value, *resampled]).all():
        return Estimate(value, rows)
    low, high = np.quantile(resampled, [_TAIL, 1 - _TAIL], method="weibull").tolist()
    return Estimate(value, rows, min(low, value), max(high, value), float(np.std(resampled, ddof=1)))


def perplexity_of(loss: float) -> float:
    """Return the exponential of a loss, or infinity if that would overflow."""
    return math.inf if loss > _MAX_EXPONENT else math.exp(loss)


def are_verdicts(values: Sequence[float]) -> bool:
    """Return whether every value is 0 or 1, as where each row is right or wrong."""
    return all(value in (0, 1) for value in values)


def members_of(groups: Groups) -> list[list[int]]:
    """Return the indices of each group's rows, in the order in which the groups first come."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    return list(members.values())


def independent_rows(groups: Groups) -> float:
    """Return how many independent rows would give as sure a mean as these do, if each group's rows always agree.

    This is Kish's effective sample size. It is the number of groups if they are equally large, and otherwise less.
    """
    return len(groups) ** 2 / sum(len(group) ** 2 for group in members_of(groups))


def wilson_bounds(value: float, rows: float) -> tuple[float, float]:
    """Return Wilson's interval of a share. `rows` may be an effective number of rows, which need not be whole."""
    pull = Z**2 / rows
    centre = (value + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    low = centre - reach if value > 0 else 0.0
    high = centre + reach if value < 1 else 1.0
    return low, high


def ratio_influences(sums: Sequence[float], weights: Sequence[float]) -> tuple[float, list[float]]:
    """Return `sum(sums) / sum(weights)`, and how far each row moves that ratio.

    A heavy row pulls the ratio towards itself and so hides part of its distance. As in the jackknife, each row is
    therefore weighed against the other rows alone.
    """
    rows = len(sums)
    total_weight = float(sum(weights))
    value = float(sum(sums)) / total_weight
    influences = []
    for row_sum, weight in zip(sums, weights, strict=True):
        other_weight = total_weight - float(weight)
        residual = float(row_sum) - value * float(weight)
        influences.append(residual / other_weight * (rows - 1) / rows if other_weight else math.nan)
    return value, influences


def standard_error(influences: Sequence[float]) -> float | None:
    """Return a score's standard error from how far each row moves it, or None for one row or a score not finite."""
    rows = len(influences)
    if rows < 2:
        return None
    stderr = math.hypot(*influences) * math.sqrt(rows / (rows - 1))
    return stderr if math.isfinite(stderr) else None


def student_quantile(rows: int) -> float:
    """Return how many standard errors a 95% interval reaches, where the standard error comes from so many rows."""
    from scipy.special import stdtrit

    return float(stdtrit(rows - 1, 1 - _TAIL))


def _wilson_estimate(value: float, rows: int, effective_rows: float) -> Estimate:
    low, high = wilson_bounds(value, effective_rows)
    stderr = math.sqrt(value * (1 - value) / (effective_rows - 1)) if effective_rows > 1 else None
    return Estimate(value, rows, low, high, stderr)


def _skewed_quantile(quantile: float, lean: float) -> float:
    """Return a quantile of the t statistic of skewed rows, from the quantile for symmetric rows.

    This is Hall's transformation. `lean` is a sixth of the skewness of the mean. A few rows make most of a loss, so a
    symmetric interval would too often end below the truth.
    """
    root = math.cbrt(1 + 6 * lean * (quantile - lean))
    # This equals (root - 1) / (2 * lean), and needs no division by a lean near 0.
    return 3 * (quantile - lean) / (root**2 + root + 1)
