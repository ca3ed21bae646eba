"""`Sample`: one token sequence, as a forward pass and an objective take it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence of token ids, with what a loss needs to know about them. Files and rollouts both yield samples."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    """For each token, whether the loss includes predicting it from the tokens before it. False for the first token."""
    advantages: np.ndarray | None = None
    """In reinforcement learning, the advantage of each token that `loss_mask` selects."""
    log_probs: np.ndarray | None = None
    """Log-probabilities that another model, such as a reference or a teacher, gave the tokens that `loss_mask` selects.

    There is one for each such token. For an objective that needs only their sum, as DPO does, it may be the only value.
    """
    model_inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further keyword arguments of the model, such as `pixel_values`. A forward pass uses them or refuses them."""

    @property
    def summed_log_prob(self) -> float:
        """The sum of `log_probs`: the other model's log-probability of all the tokens that `loss_mask` selects."""
        assert self.log_probs is not None, "this sample was given no log-probabilities"
        return float(self.log_probs.sum())
