"""Choosing the next token. A sample's random numbers follow from its own seed, whatever is generated beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1
    top_k: int | None = None

    def choose(self, logits: Tensor, draws: Sequence[float]) -> tuple[list[int], list[float]]:
        """For each row and its uniform draw: a token, and the entropy before `top_p` and `top_k`, if it samples."""
        if not self.temperature:
            # NumPy's is ten times as fast on a CPU.
            return (logits.numpy() if logits.is_cpu else logits).argmax(1).tolist(), [0.0] * len(logits)
        log_probs = (logits.float() / self.temperature).log_softmax(1)
        probs, tokens = log_probs.exp(), None
        entropies = -(probs * log_probs.clamp_(min=-1e4)).sum(1)
        if self.top_k or self.top_p < 1:
            probs, tokens = probs.topk(min(self.top_k or probs.shape[1], probs.shape[1]))
            before = probs.cumsum(1) - probs
            probs = probs * (before < self.top_p * probs.sum(1, keepdim=True))
        # On the host: CUDA has no cumulative sum that repeats its bits.
        sums = probs.cpu().cumsum(1, dtype=torch.float64)
        places = torch.searchsorted(sums, torch.tensor(draws, dtype=torch.float64)[:, None] * sums[:, -1:], right=True)
        places = places.clamp_(max=sums.shape[1] - 1)  # where the logits are NaN
        return (places if tokens is None else tokens.cpu().gather(1, places))[:, 0].tolist(), entropies.tolist()


def draws_of(seed: Sequence[int], count: int) -> np.ndarray:
    """One for each new token."""
    return np.random.default_rng(list(seed)).random(count)
