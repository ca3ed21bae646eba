"""Whether a step's loss or gradient is far outside the range of the steps before it."""

import math

import numpy as np
import torch

_STEPS, _FEWEST_STEPS, _LEVEL_STEPS, _DEVIATIONS = 32, 16, 8, 8
# However quiet the last steps were, a spike is at least this many times their level.
_LEAST_FACTORS = {"loss": 1.3, "gradient's norm": 4}


class RecentRange:
    """It works on logarithms, and takes the noise from successive differences, so a falling loss is not noise."""

    def __init__(self, watches_loss: bool) -> None:
        self._watches_loss = watches_loss
        self.state = torch.full((2, _STEPS), math.nan, dtype=torch.float64, device="cpu")

    def add(self, loss: float, norm: float) -> None:
        for row, value in zip(self.state.numpy(), (loss, norm), strict=True):
            if 0 < value < math.inf:
                row[:] = [*row[1:], math.log(value)]

    def forget(self) -> None:
        self.state.fill_(math.nan)

    def excess(self, loss: float, norm: float) -> str:
        """In words, or empty if there is none."""
        for (name, factor), row, value in zip(_LEAST_FACTORS.items(), self.state.numpy(), (loss, norm), strict=True):
            if not math.isfinite(value):
                return f"the {name} was {value}"
            if len(logs := row[~np.isnan(row)]) < _FEWEST_STEPS or (name == "loss" and not self._watches_loss):
                continue
            level, noise = np.median(logs[-_LEVEL_STEPS:]), np.abs(np.diff(logs)).mean() * math.sqrt(math.pi) / 2
            if value > max(math.exp(level + _DEVIATIONS * noise), factor * math.exp(level), 1.1 * math.exp(logs.max())):
                return f"the {name} was {value:.3g}, against {math.exp(level):.3g} lately"
        return ""
