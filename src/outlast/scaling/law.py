"""Fitting L = E + A / N^alpha + B / D^beta, as Hoffmann et al. (2022) did: a Huber loss on the logarithm, from a grid.

N is a model's parameters and D its training tokens. A budget is a group of runs with about the same FLOPs.
The Huber loss must be summed and each fit must converge, or the intervals are far too narrow (Besiroglu et al. 2024).
"""

from itertools import product
from typing import NamedTuple, NotRequired, TypedDict, TypeVar

import numpy as np
from scipy.optimize import minimize

from outlast.errors import InputError

FEWEST_RUNS = 8
RESAMPLES = 400
CONFIDENCE = 0.95
_HUBER_DELTA = 1e-3
_SAME_RATIO = 1.05
"""Budgets or sizes within this ratio count as equal, because a run ends on a whole step."""

Numbers = TypeVar("Numbers", float, np.ndarray)
Intervals = dict[str, list[float]]
"""For each estimate's name, the low and the high end of its bootstrap interval."""


class Forecast(TypedDict):
    """The run with the lowest loss that the law expects of `flops`."""

    flops: float
    parameters: float
    tokens: float
    loss: float
    intervals: Intervals


class IsoflopMinimum(TypedDict):
    """The best size for one budget. `parameters` and `loss` are None if that size lies outside the budget's runs."""

    flops: float
    parameters: float | None
    loss: float | None


class HeldOutError(TypedDict):
    """The relative error in the loss of the largest runs, of a law that was fitted without them."""

    runs: int
    mean_error: float
    largest_error: float


class ScalingReport(TypedDict):
    """A fitted law, as `outlast scaling --json` prints it."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    intervals: Intervals
    optimal: NotRequired[Forecast]
    runs: int
    isoflop: list[IsoflopMinimum]
    left_out: HeldOutError | None


class Runs(NamedTuple):
    """The runs to fit, as four arrays with one element for each run."""

    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray

    def only(self, chosen: np.ndarray) -> "Runs":
        """Return the runs that an array of indices, or a boolean mask, selects."""
        return Runs(*(column[chosen] for column in self))

    def flops_per_parameter_token(self) -> float:
        """Return the median of FLOPs / (parameters x tokens), which is about 6 for a large model."""
        return np.median(self.flops / self.parameters / self.tokens)


class Law(NamedTuple):
    """The five constants of L = E + A / N^alpha + B / D^beta."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Numbers, tokens: Numbers) -> Numbers:
        """Return the loss that the law expects of a model of that size after that many tokens."""
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def optimal(self, parameters_times_tokens: Numbers) -> dict[str, Numbers]:
        """Return the `parameters`, `tokens` and `loss` of the best run whose parameters x tokens has this value."""
        log_ratio = np.log(self.alpha * self.A / (self.beta * self.B))
        numerator = log_ratio + self.beta * np.log(parameters_times_tokens)
        parameters = np.exp(numerator / (self.alpha + self.beta))
        tokens = parameters_times_tokens / parameters
        return {"parameters": parameters, "tokens": tokens, "loss": self.loss(parameters, tokens)}


def fit_and_forecast(runs: Runs, flops: float | None = None, resamples: int = RESAMPLES) -> ScalingReport:
    """Fit the law to the runs, with bootstrap intervals, and forecast the best run for `flops` if that is given.

    Raises `InputError` if the runs cannot determine the law's constants.
    """
    if reason := _why_underdetermined(runs):
        raise InputError(f"These runs cannot fix the law. {reason}")
    law = fit(runs)
    if min(law.alpha, law.beta) < 0.01:
        flat_in = "parameters" if law.alpha < law.beta else "tokens"
        raise InputError(
            f"In these runs the loss does not fall with more {flat_in}. "
            "Add longer runs, and leave out any that diverged or whose train.lr was far off."
        )
    with np.errstate(all="ignore"):  # A resample may lack the runs that determine a constant.
        resampled_laws = _bootstrap(runs, law, resamples)
        intervals = _intervals([resampled._asdict() for resampled in resampled_laws])
        forecast = _forecast(runs, law, resampled_laws, flops) if flops else None
    report: ScalingReport = {
        "E": float(law.E),
        "A": float(law.A),
        "B": float(law.B),
        "alpha": float(law.alpha),
        "beta": float(law.beta),
        "intervals": intervals,
        "runs": len(runs.loss),
        "isoflop": _isoflop_minima(runs),
        "left_out": _held_out_error(runs),
    }
    if forecast:
        report["optimal"] = forecast
    return report


def fit(runs: Runs, start: Law | None = None) -> Law:
    """Return the law with the lowest Huber loss on the runs, searching from `start`, or else from a grid of starts.

    The search is over a point of five numbers: the logarithms of the law's three terms at the runs' geometric mean
    size and tokens, then alpha and beta. Without that centring, a coefficient and its exponent would be nearly one
    direction.
    """
    log_inputs = np.log([runs.parameters, runs.tokens])
    log_losses = np.log(runs.loss)
    centre = log_inputs.mean(1)
    centred = log_inputs - centre[:, None]

    def huber_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_terms = np.vstack([np.full_like(log_losses, point[0]), point[1:3, None] - point[3:, None] * centred])
        predicted = np.logaddexp.reduce(log_terms)
        residuals = predicted - log_losses
        slopes = np.clip(residuals / _HUBER_DELTA, -1, 1)
        term_gradients = np.exp(log_terms - predicted) * slopes
        exponent_gradients = -(term_gradients[1:] * centred).sum(1)
        loss = slopes @ (residuals - _HUBER_DELTA * slopes / 2)
        return loss, np.append(term_gradients.sum(1), exponent_gradients)

    if start:
        log_terms_at_centre = np.log(start[:3]) - [0, *centre * start[3:]]
        starts = [np.concatenate([log_terms_at_centre, start[3:]])]
    else:
        starts = _grid_of_starts(log_losses.mean())
    searches = (minimize(huber_loss_and_gradient, point, jac=True, method="BFGS") for point in starts)
    best = min(searches, key=lambda search: search.fun).x
    exponents = best[3:]
    log_coefficients = best[:3] + np.append(0, centre * exponents)
    return Law(*np.exp(np.clip(log_coefficients, -200, 200)), *exponents)


def _grid_of_starts(mean_log_loss: float) -> list[np.ndarray]:
    """Return starting points for `fit`, which share the mean loss among the law's three terms in several ways."""
    starts = []
    for floor_share, size_share, alpha, beta in product((0.1, 0.5, 0.9), (0.2, 0.8), (0.1, 0.5, 1), (0.1, 0.5, 1)):
        shares = [floor_share, (1 - floor_share) * size_share, (1 - floor_share) * (1 - size_share)]
        starts.append(np.concatenate([np.log(shares) + mean_log_loss, [alpha, beta]]))
    return starts


def _bootstrap(runs: Runs, law: Law, resamples: int) -> list[Law]:
    """Fit the law again to each of `resamples` samples of the runs, drawn with replacement."""
    generator = np.random.default_rng(0)
    count = len(runs.loss)
    return [fit(runs.only(generator.choice(count, count)), law) for _ in range(resamples)]


def _intervals(resampled: list[dict[str, float]]) -> Intervals:
    """Return the percentile interval of each named estimate over the bootstrap's resamples, ignoring infinite ones."""
    quantiles = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    intervals = {}
    for name in resampled[0]:
        values = np.array([estimates[name] for estimates in resampled])
        intervals[name] = np.quantile(values[np.isfinite(values)], quantiles).tolist()
    return intervals


def _forecast(runs: Runs, law: Law, resampled_laws: list[Law], flops: float) -> Forecast:
    """Return the best run for `flops` under the law, with intervals from the bootstrap's laws."""
    parameters_times_tokens = flops / runs.flops_per_parameter_token()
    best = law.optimal(parameters_times_tokens)
    return {
        "flops": flops,
        "parameters": float(best["parameters"]),
        "tokens": float(best["tokens"]),
        "loss": float(best["loss"]),
        "intervals": _intervals([resampled.optimal(parameters_times_tokens) for resampled in resampled_laws]),
    }


def group_near_equal(values: np.ndarray) -> list[np.ndarray]:
    """Group the indices of the values that are about equal. The group of the smallest values comes first."""
    groups: list[list[int]] = []
    for index in np.argsort(values):
        if not groups or values[index] > _SAME_RATIO * values[groups[-1][0]]:
            groups.append([])
        groups[-1].append(index)
    return [np.array(group) for group in groups]


def _why_underdetermined(runs: Runs) -> str | None:
    """Return why the runs cannot determine the law's five constants and which runs to add, or None if they can."""
    count = len(runs.loss)
    if count < FEWEST_RUNS:
        return f"There are {count}, and five constants need {FEWEST_RUNS}. Try four sizes at each of three budgets."
    for name, values in (("parameters", runs.parameters), ("tokens", runs.tokens)):
        if len(group_near_equal(values)) < 3 or values.max() < 4 * values.min():
            low = values.min() / 2
            high = values.max() * 2
            return f"They need three numbers of {name} over a range of 4x. Add runs with {low:,.0f} and {high:,.0f}."
    log_sizes = np.log(runs.parameters)
    log_tokens = np.log(runs.tokens)
    line = np.polyfit(log_sizes, log_tokens, 1)
    if np.std(log_tokens - np.polyval(line, log_sizes)) < 0.1:
        return "Their tokens follow from their sizes. Add runs of the same sizes with 4x the tokens, or a quarter."
    return None


def _isoflop_minima(runs: Runs) -> list[IsoflopMinimum]:
    """Return the best size of each budget that has runs of at least three sizes."""
    budgets = [runs.only(indices) for indices in group_near_equal(runs.flops)]
    return [_isoflop_minimum(budget) for budget in budgets if len(group_near_equal(budget.parameters)) >= 3]


def _isoflop_minimum(budget: Runs) -> IsoflopMinimum:
    """Return the lowest point of a parabola of loss over log size, if the budget has runs on both sides of it."""
    minimum: IsoflopMinimum = {"flops": float(np.median(budget.flops)), "parameters": None, "loss": None}
    log_sizes = np.log(budget.parameters)
    parabola = np.polyfit(log_sizes, budget.loss, 2)
    if parabola[0] > 0:
        best_log_size = -parabola[1] / (2 * parabola[0])
        if log_sizes.min() < best_log_size < log_sizes.max():
            minimum["parameters"] = float(np.exp(best_log_size))
            minimum["loss"] = float(np.polyval(parabola, best_log_size))
    return minimum


def _held_out_error(runs: Runs) -> HeldOutError | None:
    """Fit the law without the largest runs, and return how far it misses their loss. None if too few runs are left.

    Whole budgets are held out, from the largest down, until they are at least a fifth of the runs.
    """
    budgets = group_near_equal(runs.flops)
    is_held_out = np.zeros(len(runs.loss), bool)
    while is_held_out.mean() < 0.2:
        is_held_out[budgets.pop()] = True
    smaller_runs = runs.only(~is_held_out)
    if _why_underdetermined(smaller_runs):
        return None
    predicted = fit(smaller_runs).loss(runs.parameters, runs.tokens)
    errors = abs(predicted / runs.loss - 1)[is_held_out]
    return {"runs": len(errors), "mean_error": float(errors.mean()), "largest_error": float(errors.max())}
