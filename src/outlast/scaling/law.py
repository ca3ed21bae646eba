"""Fitting L = E + A / N^alpha + B / D^beta, as Hoffmann et al. (2022) did: a Huber loss on the logarithm, from a grid.

The loss must be summed and each fit must converge, or the intervals are far too narrow (Besiroglu et al. 2024).
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from outlast.errors import InputError

FEWEST_RUNS, RESAMPLES, LEVEL = 8, 400, 0.95
_DELTA = 1e-3
_SAME = 1.05
"""Budgets and sizes within this ratio are one: a run ends on a whole step."""


class Runs(NamedTuple):
    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray

    def only(self, chosen: np.ndarray) -> "Runs":
        return Runs(*(column[chosen] for column in self))


class Law(NamedTuple):
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def optimal(self, product: float) -> dict[str, float]:
        """Among the runs whose parameters times tokens are that product."""
        logarithm = np.log(self.alpha * self.A / (self.beta * self.B)) + self.beta * np.log(product)
        parameters = np.exp(logarithm / (self.alpha + self.beta))
        return {
            "parameters": parameters,
            "tokens": product / parameters,
            "loss": self.loss(parameters, product / parameters),
        }


def analyse(runs: Runs, flops: float | None = None, resamples: int = RESAMPLES) -> dict[str, Any]:
    """What `outlast scaling --json` prints."""
    if lack := _lacking(runs):
        raise InputError(f"These runs cannot fix the law. {lack}")
    law, draw = fit(runs), np.random.default_rng(0)
    if min(law.alpha, law.beta) < 0.01:
        raise InputError(
            f"In these runs the loss does not fall with more {'parameters' if law.alpha < law.beta else 'tokens'}. "
            "Add longer runs, and leave out any that diverged or whose train.lr was far off."
        )
    with np.errstate(all="ignore"):  # a resample may lack what fixes a constant
        others = [fit(runs.only(draw.choice(len(runs.loss), len(runs.loss))), law) for _ in range(resamples)]
        report = _with_intervals(law._asdict(), [each._asdict() for each in others])
        if flops:
            size = flops / np.median(runs.flops / runs.parameters / runs.tokens)
            report["optimal"] = {"flops": flops} | _with_intervals(
                law.optimal(size), [it.optimal(size) for it in others]
            )
    return report | {"runs": len(runs.loss), "isoflop": _minima(runs), "left_out": _left_out(runs)}


def fit(runs: Runs, start: Law | None = None) -> Law:
    logs, target = np.log([runs.parameters, runs.tokens]), np.log(runs.loss)
    middle = logs.mean(1)
    centred = logs - middle[:, None]  # or a coefficient and its exponent would be nearly one direction

    def huber(x: np.ndarray) -> tuple[float, np.ndarray]:
        terms = np.vstack([np.full_like(target, x[0]), x[1:3, None] - x[3:, None] * centred])
        residuals = (predicted := np.logaddexp.reduce(terms)) - target
        slopes = np.clip(residuals / _DELTA, -1, 1)
        parts = np.exp(terms - predicted) * slopes
        return slopes @ (residuals - _DELTA * slopes / 2), np.append(parts.sum(1), -(parts[1:] * centred).sum(1))

    if start:
        starts = [np.concatenate([np.log(start[:3]) - [0, *middle * start[3:]], start[3:]])]
    else:
        grid = product((0.1, 0.5, 0.9), (0.2, 0.8), (0.1, 0.5, 1), (0.1, 0.5, 1))
        shares = (([e, (1 - e) * a, (1 - e) * (1 - a)], exponents) for e, a, *exponents in grid)
        starts = [np.concatenate([np.log(share) + target.mean(), exponents]) for share, exponents in shares]
    x = min((minimize(huber, each, jac=True, method="BFGS") for each in starts), key=lambda found: found.fun).x
    return Law(*np.exp(np.clip(x[:3] + np.append(0, middle * x[3:]), -200, 200)), *x[3:])


def _with_intervals(values: dict[str, float], others: list[dict[str, float]]) -> dict[str, Any]:
    ends = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
    columns = {key: np.array([each[key] for each in others]) for key in values}
    intervals = {key: np.quantile(column[np.isfinite(column)], ends).tolist() for key, column in columns.items()}
    return {key: float(value) for key, value in values.items()} | {"intervals": intervals}


def groups(values: np.ndarray) -> list[np.ndarray]:
    """The places of those that are about equal, from the smallest up."""
    found: list[list[int]] = []
    for place in np.argsort(values):
        if not found or values[place] > _SAME * values[found[-1][0]]:
            found.append([])
        found[-1].append(place)
    return [np.array(each) for each in found]


def _lacking(runs: Runs) -> str | None:
    if (count := len(runs.loss)) < FEWEST_RUNS:
        return f"There are {count}, and five constants need {FEWEST_RUNS}. Try four sizes at each of three budgets."
    for name, values in (("parameters", runs.parameters), ("tokens", runs.tokens)):
        if len(groups(values)) < 3 or values.max() < 4 * values.min():
            low, high = values.min() / 2, values.max() * 2
            return f"They need three numbers of {name} over a range of 4x. Add runs with {low:,.0f} and {high:,.0f}."
    logs = np.log(runs.parameters), np.log(runs.tokens)
    if np.std(logs[1] - np.polyval(np.polyfit(*logs, 1), logs[0])) < 0.1:
        return "Their tokens follow from their sizes. Add runs of the same sizes with 4x the tokens, or a quarter."
    return None


def _minima(runs: Runs) -> list[dict[str, Any]]:
    """Of a parabola through each budget's runs. It has none unless a run on either side of it shows that."""
    found = []
    for budget in (runs.only(places) for places in groups(runs.flops)):
        if len(groups(budget.parameters)) >= 3:
            curve = np.polyfit(sizes := np.log(budget.parameters), budget.loss, 2)
            is_inside = curve[0] > 0 and sizes.min() < (lowest := -curve[1] / (2 * curve[0])) < sizes.max()
            best = (float(np.exp(lowest)), float(np.polyval(curve, lowest))) if is_inside else (None, None)
            found.append({"flops": float(np.median(budget.flops)), "parameters": best[0], "loss": best[1]})
    return found


def _left_out(runs: Runs) -> dict[str, Any] | None:
    """How well the others forecast the largest runs: whole budgets, and at least a fifth of the runs."""
    budgets, largest = groups(runs.flops), np.zeros(len(runs.loss), bool)
    while largest.mean() < 0.2:
        largest[budgets.pop()] = True
    if _lacking(runs.only(~largest)):
        return None
    errors = abs(fit(runs.only(~largest)).loss(runs.parameters, runs.tokens) / runs.loss - 1)[largest]
    return {"runs": len(errors), "mean_error": float(errors.mean()), "largest_error": float(errors.max())}
