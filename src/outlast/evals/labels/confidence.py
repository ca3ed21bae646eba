"""Turning a model's probabilities into a confidence: the chance that a label is right, as the validation rows tell it.

A model is unsure in two ways. It may waver between labels, and Platt scaling of the label's odds says how often it is
then right. Or the input may fit no label. No validation row is like that, but such an input stands out from
them: more probability strays to answers that are no label, and the model's state is far from any that it had there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

CONFIDENCE_DIGITS = 4
_MAX_LOG_ODDS = 12.0
_FOLDS = 10
# A normal prior keeps a fit on a few rows near the model's own odds, which fine-tuning leaves somewhat too extreme.
_PRIOR_SLOPE = 0.8
_SLOPE_DEVIATION = 0.15
_INTERCEPT_DEVIATION = 0.4
_MIN_SLOPE = 0.1
# An input is unfamiliar if its log-odds of straying are this many spreads above the validation rows' median. A spread
# is the distance from their median to their 90th percentile. A distant state adds its own spreads, and the sum of the
# two must then be so many times as large.
_BOTH_SIGNS = 1.5
_UNFAMILIAR_SPREADS = 2.0
_MIN_SPREAD = 0.9
_MIN_STRAY_LIMIT = math.log(0.005)
_MIN_DISTANCE_SPREAD = 0.3
_MIN_DISTANCE = 0.05
_STATES_PER_LABEL = 8
_MIN_STATES = 10
_MAX_MEASURED_STATES = 200
_STEEPNESS = 3.6


class Evidence(NamedTuple):
    """What a model's probabilities say about its label for one row."""

    log_odds: float
    """Of this label against the other labels."""
    stray_log_odds: float
    """Of an answer that is no label, against a label."""
    label: str = ""
    state: tuple[float, ...] = ()
    """The fingerprint of the model's state, less its mean. It is empty if that is unknown."""

    def seen_as(self, label: str, fingerprint: Sequence[float]) -> Self:
        """Return the evidence with its label, and with the state in which the model began to answer."""
        mean = sum(fingerprint) / max(len(fingerprint), 1)
        state = tuple(round(value - mean, 2) for value in fingerprint) if math.isfinite(mean) else ()
        return self._replace(label=label, state=state)

    @classmethod
    def of(cls, own: Sequence[float], rivals: Sequence[float]) -> Self:
        """Take the log-probabilities of the answers that give the label, and of those that lead to other labels."""
        of_label = float(np.logaddexp.reduce(own))
        if not math.isfinite(of_label):
            return cls(-_MAX_LOG_ODDS, 0.0)
        of_rivals = float(np.logaddexp.reduce([*rivals, of_label - _MAX_LOG_ODDS]))
        of_any_label = float(np.logaddexp(of_label, of_rivals))
        of_strays = math.log(max(-math.expm1(of_any_label), math.exp(-_MAX_LOG_ODDS)))
        return cls(max(of_label - of_rivals, -_MAX_LOG_ODDS), of_strays - of_any_label)


@dataclass(frozen=True)
class Calibration:
    """Maps evidence to a confidence. The defaults, for a job without validation rows, trust the model's own odds."""

    rows: int = 0
    """The number of validation rows that it was fitted on."""
    slope: float = 1.0
    intercept: float = 0.0
    stray_limit: float = math.log(0.1)
    """The log-odds of straying above which a confidence is less than a half."""
    stray_spread: float = _MIN_SPREAD
    states: dict[str, list[Sequence[float]]] = field(default_factory=dict)
    """The model's states on a few validation rows, by the label that it gave them."""
    distance_median: float = 0.0
    """The median of the log of the distance from such a state to the nearest other."""
    distance_spread: float = _MIN_DISTANCE_SPREAD

    @classmethod
    def fit(cls, evidence: Sequence[Evidence], correct: Sequence[bool]) -> Self:
        """Return the calibration for a model that had this evidence on some rows, and was right on the `correct`."""
        if not evidence:
            return cls()
        slope, intercept = _platt_scaling(np.array([row.log_odds for row in evidence]), np.array(correct))
        stray_median, stray_spread = _median_and_spread([row.stray_log_odds for row in evidence], _MIN_SPREAD)
        stray_limit = max(stray_median + _UNFAMILIAR_SPREADS * stray_spread, _MIN_STRAY_LIMIT)
        fitted = cls(len(evidence), slope, intercept, stray_limit, stray_spread)

        states: dict[str, list[Sequence[float]]] = {}
        for row in evidence:
            if row.state and len(states.get(row.label, [])) < _STATES_PER_LABEL:
                states.setdefault(row.label, []).append(row.state)
        all_states = np.array([state for of_label in states.values() for state in of_label])
        if len(all_states) < _MIN_STATES:
            return fitted
        measured = all_states[:: math.ceil(len(all_states) / _MAX_MEASURED_STATES)]
        distances = [np.partition(_log_distances(state, all_states), 1)[1] for state in measured]
        median, spread = _median_and_spread(distances, _MIN_DISTANCE_SPREAD)
        return replace(fitted, states=states, distance_median=median, distance_spread=spread)

    def confidence(self, evidence: Evidence) -> float:
        """Return the chance that the label is right, but no more than the chance that the input is a familiar one."""
        is_right = _sigmoid(self.slope * evidence.log_odds + self.intercept)
        spreads = _UNFAMILIAR_SPREADS + (evidence.stray_log_odds - self.stray_limit) / self.stray_spread
        # The state for a label that no validation row got is distant, however familiar the input.
        if evidence.state and evidence.label in self.states:
            distance = _log_distances(evidence.state, self._all_states).min()
            spreads = max(spreads, (spreads + (distance - self.distance_median) / self.distance_spread) / _BOTH_SIGNS)
        is_familiar = _sigmoid(_STEEPNESS * (_UNFAMILIAR_SPREADS - spreads))
        return round(min(is_right, is_familiar), CONFIDENCE_DIGITS)

    @cached_property
    def _all_states(self) -> np.ndarray:
        return np.array([state for of_label in self.states.values() for state in of_label])


def held_out_confidences(evidence: Sequence[Evidence], correct: Sequence[bool]) -> list[float]:
    """Return each row's confidence under a calibration that was fitted without that row, so that none is flattered."""
    calibrations = []
    for fold in range(min(_FOLDS, len(evidence))):
        others = [index for index in range(len(evidence)) if index % _FOLDS != fold]
        calibrations.append(Calibration.fit([evidence[i] for i in others], [correct[i] for i in others]))
    return [calibrations[index % _FOLDS].confidence(of_row) for index, of_row in enumerate(evidence)]


def _platt_scaling(log_odds: np.ndarray, correct: np.ndarray) -> tuple[float, float]:
    """Return the likeliest slope and intercept of a logistic curve from log-odds to being right, under the prior.

    scikit-learn's own takes no prior, and cannot be fitted on rows that are all right.
    """
    from scipy.optimize import minimize

    # By the rule of succession, rows that are all right do not prove certainty.
    targets = np.where(correct, (len(correct) + 1) / (len(correct) + 2), 1 / (len(correct) + 2))

    def cost(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        scaled = slope * log_odds + intercept
        prior = ((slope - _PRIOR_SLOPE) / _SLOPE_DEVIATION) ** 2 + (intercept / _INTERCEPT_DEVIATION) ** 2
        return float(np.sum(np.logaddexp(0, scaled) - targets * scaled) + prior / 2)

    slope, intercept = minimize(cost, [_PRIOR_SLOPE, 0.0], bounds=[(_MIN_SLOPE, None), (None, None)]).x
    return float(slope), float(intercept)


def _median_and_spread(values: Sequence[float], min_spread: float) -> tuple[float, float]:
    median, high = np.quantile(values, [0.5, 0.9]).tolist()
    return median, max(high - median, min_spread)


def _log_distances(state: Sequence[float], states: np.ndarray) -> np.ndarray:
    """Return the log of the root mean square difference between a state and each of `states`."""
    return np.log(np.maximum(np.sqrt(np.square(states - state).mean(1)), _MIN_DISTANCE))


def _sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2
