"""Choosing the next token from logits, greedily or by temperature, top-k and top-p."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """The settings by which tokens are chosen. A temperature of 0 always takes the likeliest token."""

    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None


GREEDY = Sampling()


class ChosenToken(NamedTuple):
    """A token, its log-probability, and the entropy of the distribution that it was sampled from (0 if greedy)."""

    token: int
    log_prob: float
    entropy: float


def choose_tokens(logits: Tensor, sampling: Sampling, random_numbers: Sequence[float]) -> list[ChosenToken]:
    """Choose a token for each row of `logits`.

    Each row comes with its own uniform random number in [0, 1), so its token does not depend on the other rows.
    Log-probabilities and entropies are taken after the temperature, and before `top_p` and `top_k`.
    """
    if not sampling.temperature:
        # On a CPU, NumPy's argmax is ten times as fast as torch's.
        array = logits.numpy() if logits.is_cpu else logits
        return with_log_probs(array.argmax(1).tolist(), logits)
    log_probs = (logits.float() / sampling.temperature).log_softmax(1)
    probs = log_probs.exp()
    log_probs.clamp_(min=-1e4)  # an impossible token must add 0 to the entropy, and 0 * -inf is NaN
    entropies = -(probs * log_probs).sum(1)
    tokens = _sample(probs, sampling, random_numbers)
    return list(map(ChosenToken, tokens, _value_in_each_row(log_probs, tokens), entropies.tolist()))


def with_log_probs(tokens: list[int], logits: Tensor) -> list[ChosenToken]:
    """Pair each token, which is already chosen, with its log-probability under its row of `logits`."""
    log_probs = _value_in_each_row(logits.log_softmax(1, dtype=torch.float32), tokens)
    return [ChosenToken(token, log_prob, 0.0) for token, log_prob in zip(tokens, log_probs, strict=True)]


def _sample(probs: Tensor, sampling: Sampling, random_numbers: Sequence[float]) -> list[int]:
    """Sample a token from each row of probabilities, among the tokens that `top_k` and `top_p` allow."""
    if not sampling.top_k and sampling.top_p >= 1:
        return _sample_columns(probs, random_numbers)[:, 0].tolist()
    vocab_size = probs.shape[1]
    top_probs, top_tokens = probs.topk(min(sampling.top_k or vocab_size, vocab_size))
    mass_before = top_probs.cumsum(1) - top_probs
    is_within_top_p = mass_before < sampling.top_p * top_probs.sum(1, keepdim=True)
    columns = _sample_columns(top_probs * is_within_top_p, random_numbers)
    return top_tokens.cpu().gather(1, columns)[:, 0].tolist()


def _sample_columns(weights: Tensor, random_numbers: Sequence[float]) -> Tensor:
    """Pick a column of each row in proportion to its weight, by inverting the cumulative sum. Returns [rows, 1]."""
    # The sum is taken on the CPU because a GPU's cumulative sum does not give the same bits every time.
    cumulative = weights.cpu().cumsum(1, dtype=torch.float64)
    thresholds = torch.tensor(random_numbers, dtype=torch.float64)[:, None] * cumulative[:, -1:]
    columns = torch.searchsorted(cumulative, thresholds, right=True)
    return columns.clamp_(max=cumulative.shape[1] - 1)  # NaN weights would give a column past the end


def _value_in_each_row(matrix: Tensor, columns: list[int]) -> list[float]:
    indices = torch.tensor(columns, dtype=torch.int64, device=matrix.device)
    return matrix.gather(1, indices[:, None])[:, 0].tolist()
