"""Choosing the next token of each completion in a batch, each by its own sampling, grammar and penalties."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outlast.devices.transfers import indices_to_device, to_device
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampling import (
    BatchTokens,
    ChosenToken,
    Sampling,
    ScoredToken,
    greedy_tokens,
    read_greedy_tokens,
    sample_tokens,
    score_tokens,
)


class NextTokens:
    """One token for each row of `logits`. They are chosen on the device, and the host waits only in `append`."""

    def __init__(self, logits: Tensor, completions: Sequence[PendingCompletion]) -> None:
        self._logits = logits
        self._completions = completions
        rows_by_settings: dict[tuple[Sampling, bool], list[int]] = defaultdict(list)
        for row, completion in enumerate(completions):
            rows_by_settings[completion.request.sampling, completion.request.with_log_probs].append(row)
        adjusted = _with_offsets(logits, completions)
        self._groups = [_Group(adjusted, completions, rows) for rows in rows_by_settings.values()]
        order = np.concatenate([group.rows for group in self._groups]).argsort()
        self.tokens = _rows_of(torch.cat([group.tokens for group in self._groups]), order.tolist())

    def append(self) -> None:
        """Bring the tokens to the host, and add each to its completion unless that has finished."""
        scores = self._scores()
        for group in self._groups:
            for row, chosen in zip(group.rows, group.read(), strict=True):
                if not self._completions[row].is_finished:
                    self._completions[row].append(chosen, scores.get(row))

    def _scores(self) -> dict[int, ScoredToken]:
        rows_by_count = defaultdict(list)
        for row, completion in enumerate(self._completions):
            if completion.request.alternatives is not None:
                rows_by_count[completion.request.alternatives].append(row)
        scores: dict[int, ScoredToken] = {}
        for count, rows in rows_by_count.items():
            scored = score_tokens(_rows_of(self._logits, rows), _rows_of(self.tokens, rows), count)
            scores.update(zip(rows, scored, strict=True))
        return scores


class _Group:
    """The rows of a batch that are sampled alike, and their tokens."""

    def __init__(self, logits: Tensor, completions: Sequence[PendingCompletion], rows: list[int]) -> None:
        request = completions[rows[0]].request
        logits = _rows_of(logits, rows)
        self.rows = rows
        self._logits = logits if request.with_log_probs else None
        self._sampled: BatchTokens | None = None
        if request.sampling.temperature:
            random_numbers = [completions[row].next_random_number() for row in rows]
            self._sampled = sample_tokens(logits, request.sampling, random_numbers)
        self.tokens = self._sampled.tokens if self._sampled else greedy_tokens(logits)

    def read(self) -> list[ChosenToken]:
        return self._sampled.read() if self._sampled else read_greedy_tokens(self.tokens, self._logits)


def _with_offsets(logits: Tensor, completions: Sequence[PendingCompletion]) -> Tensor:
    """Return the logits with each completion's penalties, and with -inf for the tokens that its grammar forbids."""
    offsets = [completion.logit_offsets(logits.shape[1]) for completion in completions]
    if all(of_row is None for of_row in offsets):
        return logits
    zeros = np.zeros(logits.shape[1], np.float32)
    stacked = np.stack([zeros if of_row is None else of_row for of_row in offsets])
    return to_device(torch.from_numpy(stacked), logits.device).add_(logits)


def _rows_of(values: Tensor, rows: list[int]) -> Tensor:
    if rows == list(range(len(values))):
        return values
    return values.index_select(0, indices_to_device(np.array(rows), values.device))
