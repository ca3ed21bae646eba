"""Choosing the next token from logits, greedily or by temperature, top-k and top-p, on the device that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outlast.devices.transfers import to_device

# Probabilities are summed as whole multiples of 2^-50. A sum of floats depends on the order of its additions, which a
# GPU chooses by the number of rows. Sums of integers do not, and torch's deterministic mode allows them in any release.
_WEIGHT_OF_CERTAINTY = 2.0**50
_TOP_LOG_PROBS = 20
_FINGERPRINT_TOKENS = 64
_USUAL_NUCLEUS = 1024


@dataclass(frozen=True)
class Sampling:
    """The settings by which tokens are chosen. A temperature of 0 always takes the likeliest token."""

    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None


GREEDY = Sampling()


@dataclass(frozen=True)
class Penalties:
    """What is taken from a token's logit, or added to it, before a token is chosen. The definitions are OpenAI's."""

    frequency: float = 0
    """Taken once for each time that the completion has the token."""
    presence: float = 0
    """Taken once if the completion has the token."""
    bias: tuple[tuple[int, float], ...] = ()
    """Tokens, each with what is added."""

    def offsets(self, tokens: Sequence[int], vocab_size: int) -> np.ndarray:
        """Return what to add to each logit after a completion's `tokens` so far."""
        counts = np.bincount(np.array(tokens, np.int64), minlength=vocab_size)
        offsets = -(self.frequency * counts + self.presence * (counts > 0)).astype(np.float32)
        for token, bias in self.bias:
            offsets[token] += bias
        return offsets


NO_PENALTIES = Penalties()


class ScoredToken(NamedTuple):
    """A token with the model's own log-probabilities at its position: at temperature 1, with no grammar or penalty."""

    token: int
    log_prob: float
    alternatives: dict[int, float]
    """The likeliest tokens, in falling order."""


class Distribution(NamedTuple):
    """A summary of the probabilities from which a greedy token was chosen."""

    top_log_probs: dict[int, float]
    """The 20 likeliest tokens, with their log-probabilities."""
    fingerprint: list[float]
    """The log-probabilities of 64 tokens at even intervals in the vocabulary. Like states give like fingerprints."""


class ChosenToken(NamedTuple):
    """A token, its log-probability if that was computed, and the entropy of what it was sampled from (0 if greedy)."""

    token: int
    log_prob: float | None = None
    entropy: float = 0.0
    distribution: Distribution | None = None
    """Only a greedy token whose log-probability was computed has this."""


class BatchTokens(NamedTuple):
    """The next token of each row of a batch, still on the device. Each field has one value for each row."""

    tokens: Tensor
    log_probs: Tensor
    entropies: Tensor

    def read(self) -> list[ChosenToken]:
        """Bring all three values of every row to the host in one copy. float64 holds each of them exactly."""
        rows = torch.stack([values.double() for values in self], 1).tolist()
        return [ChosenToken(int(token), log_prob, entropy) for token, log_prob, entropy in rows]


def greedy_tokens(logits: Tensor) -> Tensor:
    """Return the likeliest token of each row, without waiting for their device."""
    if logits.is_cpu:
        return torch.from_numpy(logits.numpy().argmax(1))  # NumPy's argmax is ten times as fast as torch's.
    return logits.argmax(1)


def score_tokens(logits: Tensor, tokens: Tensor, alternatives: int) -> list[ScoredToken]:
    """Score each row's token by that row's logits, and bring the results to the host."""
    log_probs = logits.log_softmax(1, dtype=torch.float32)
    columns = torch.cat([tokens[:, None], log_probs.topk(min(alternatives, logits.shape[1])).indices], 1)
    width = columns.shape[1]
    scored = []
    for row in torch.cat([columns.double(), log_probs.gather(1, columns).double()], 1).tolist():
        (token, log_prob), *top = zip(map(int, row[:width]), row[width:], strict=True)
        scored.append(ScoredToken(token, log_prob, dict(top)))
    return scored


def read_greedy_tokens(tokens: Tensor, logits: Tensor | None) -> list[ChosenToken]:
    """Bring tokens that are already chosen to the host, with their log-probabilities if `logits` are given."""
    if logits is None:
        return [ChosenToken(token) for token in tokens.tolist()]
    log_probs = logits.log_softmax(1, dtype=torch.float32)
    top_tokens = log_probs.topk(min(_TOP_LOG_PROBS, logits.shape[1])).indices
    columns = torch.cat([tokens[:, None], top_tokens], 1)
    fingerprints = log_probs[:, :: max(logits.shape[1] // _FINGERPRINT_TOKENS, 1)][:, :_FINGERPRINT_TOKENS]
    width = columns.shape[1]
    chosen = []
    for row in torch.cat([columns.double(), log_probs.gather(1, columns).double(), fingerprints.double()], 1).tolist():
        (token, log_prob), *top = zip(map(int, row[:width]), row[width : 2 * width], strict=True)
        chosen.append(ChosenToken(token, log_prob, 0.0, Distribution(dict(top), row[2 * width :])))
    return chosen


def sample_tokens(logits: Tensor, sampling: Sampling, random_numbers: Sequence[float]) -> BatchTokens:
    """Sample a token for each row of `logits`, without waiting for their device.

    Each row comes with its own uniform random number in [0, 1), so its token does not depend on the other rows.
    Log-probabilities and entropies are taken after the temperature, and before `top_p` and `top_k`.
    """
    log_probs = (logits.float() / sampling.temperature).log_softmax(1)
    probs = log_probs.exp()
    log_probs.clamp_(min=-1e4)  # an impossible token must add 0 to the entropy, and 0 * -inf is NaN
    entropies = -(probs * log_probs).sum(1)
    uniform = to_device(torch.tensor(random_numbers, dtype=torch.float64), logits.device)[:, None]
    if sampling.top_k or sampling.top_p < 1:
        tokens = _sample_among_likeliest(probs, sampling, uniform)
    else:
        cumulative = _cumulative_weights(probs)
        tokens = _column_at(cumulative, uniform * cumulative[:, -1:])
    return BatchTokens(tokens[:, 0], log_probs.gather(1, tokens)[:, 0], entropies)


def _sample_among_likeliest(probs: Tensor, sampling: Sampling, uniform: Tensor) -> Tensor:
    """Sample from the tokens of each row that `top_k` and `top_p` allow, and return their ids as [rows, 1]."""
    vocab_size = probs.shape[1]
    count = min(sampling.top_k or vocab_size, vocab_size)
    if probs.is_cpu and count == vocab_size > _USUAL_NUCLEUS:
        return torch.cat([_sample_nucleus(*row, sampling.top_p) for row in zip(probs, uniform, strict=True)])
    top_probs, top_tokens = _likeliest(probs, count)
    cumulative = _cumulative_weights(top_probs)
    return top_tokens.gather(1, _column_in_nucleus(cumulative, cumulative[:, -1:], sampling.top_p, uniform))


def _sample_nucleus(probs: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    """Sample one row on a CPU, where sorting the whole vocabulary would take longer than the model's pass."""
    total = (probs * _WEIGHT_OF_CERTAINTY).long().sum().view(1, 1)
    for count in (_USUAL_NUCLEUS, len(probs)):
        top_probs, top_tokens = _likeliest(probs[None], count)
        cumulative = _cumulative_weights(top_probs)
        if cumulative[0, -1] >= top_p * total.double():
            break
    return top_tokens.gather(1, _column_in_nucleus(cumulative, total, top_p, uniform[None]))


def _column_in_nucleus(cumulative: Tensor, total: Tensor, top_p: float, uniform: Tensor) -> Tensor:
    # The token with which the sum reaches `top_p` is the last that is allowed.
    last_allowed = _column_at(cumulative, (top_p * total.double()).ceil() - 1)
    return _column_at(cumulative, uniform * cumulative.gather(1, last_allowed))


def _likeliest(probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` largest probabilities of each row in falling order, and their tokens."""
    if probs.is_cpu:
        top_probs, top_tokens = probs.topk(count)
    else:
        # 16-bit logits often tie, and a GPU's `topk` promises no order among equals.
        top_probs, top_tokens = probs.sort(descending=True, stable=True)
    return top_probs[:, :count], top_tokens[:, :count]


def _cumulative_weights(probs: Tensor) -> Tensor:
    """Return the running sums of each row's probabilities as integers. `probs` is overwritten."""
    return probs.mul_(_WEIGHT_OF_CERTAINTY).long().cumsum_(1)


def _column_at(cumulative: Tensor, thresholds: Tensor) -> Tensor:
    """Return the first column of each row whose running sum exceeds that row's threshold, as [rows, 1]."""
    columns = torch.searchsorted(cumulative, thresholds.long(), right=True)
    return columns.clamp_(max=cumulative.shape[1] - 1)  # NaN probabilities would give a column past the end
