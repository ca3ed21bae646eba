"""Turning a model's probabilities into a confidence: the chance that a label is right, as the validation rows tell it.

A model is unsure in two ways. It may waver between labels, and Platt scaling of the label's odds says how often it is
then right. Or the input may fit no label. No validation row is like that, but such an input shows in how much
probability strays to answers that are no label: many times as much as on the validation rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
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
# is the distance from their median to their 90th percentile.
_UNFAMILIAR_SPREADS = 2.0
_MIN_SPREAD = 0.9
_MIN_STRAY_LIMIT = math.log(0.005)
_STEEPNESS = 4.0


class Evidence(NamedTuple):
    """What a model's probabilities say about its label for one row."""

    log_odds: float
    """Of this label against the other labels."""
    stray_log_odds: float
    """Of an answer that is no label, against a label."""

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

    @classmethod
    def fit(cls, evidence: Sequence[Evidence], correct: Sequence[bool]) -> Self:
        """Return the calibration for a model that had this evidence on some rows, and was right on the `correct`."""
        if not evidence:
            return cls()
        log_odds, stray_log_odds = np.array(evidence).T
        slope, intercept = _platt_scaling(log_odds, np.array(correct))
        median, high = np.quantile(stray_log_odds, [0.5, 0.9])
        stray_limit = median + _UNFAMILIAR_SPREADS * max(high - median, _MIN_SPREAD)
        return cls(len(evidence), slope, intercept, max(float(stray_limit), _MIN_STRAY_LIMIT))

    def confidence(self, evidence: Evidence) -> float:
        """Return the chance that the label is right, but no more than the chance that the input is a familiar one."""
        is_right = _sigmoid(self.slope * evidence.log_odds + self.intercept)
        is_familiar = _sigmoid(_STEEPNESS * (self.stray_limit - evidence.stray_log_odds))
        return round(min(is_right, is_familiar), CONFIDENCE_DIGITS)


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


def _sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2
