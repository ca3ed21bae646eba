"""The engine for a model that has a decoder. Requests join and leave at any token, and nothing is padded.

The KV cache is a pool of slots, one for each token. Prompts that begin alike share slots, also with requests that have
ended, so a conversation's next turn computes only what is new. A sequence takes slots as it grows. When they run out,
the youngest sequence gives its own back and waits. It keeps its tokens, so its answer does not change.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from outlast.devices.transfers import indices_to_device
from outlast.inference.cache_slots import NO_SLOTS, CacheSlots
from outlast.inference.next_tokens import NextTokens
from outlast.inference.pending import PendingCompletion
from outlast.inference.sampling import score_tokens
from outlast.kernels.decoding import Decoder, KvCache, Span

_SLOTS_AHEAD = 64
"""How many slots a sequence takes at a time for the tokens to come."""
_SCORED_TOKENS = 128
"""How many prompt tokens a pass scores at most, since each needs its logits."""


@dataclass(eq=False)
class _Sequence:
    """A pending completion that holds slots in the KV cache."""

    completion: PendingCompletion
    tokens: list[int]
    """The prompt, and what has been generated."""
    slots: np.ndarray
    """The slot of each token, and of some to come."""
    computed: int = 0
    """How many of its tokens are known to be in the cache."""

    @property
    def adapter(self) -> str:
        return self.completion.request.adapter


class ContinuousEngine:
    """An `Engine` whose step is one forward pass for each model that has requests."""

    def __init__(
        self,
        make_decoder: Callable[[PreTrainedModel], Decoder],
        cache: KvCache,
        context_limit: int,
        batch_size: int,
        prefill_tokens: int,
    ) -> None:
        """A pass takes `prefill_tokens` of prompts, beyond one token for each sequence that is already answering."""
        self.context_limit = min(context_limit, cache.slots)
        self.batch_size = batch_size
        self._make_decoder = make_decoder
        self._cache = cache
        self._prefill_tokens = prefill_tokens
        self._slots = CacheSlots(cache.slots)
        self._decoders: dict[str, Decoder] = {}
        self._waiting: deque[PendingCompletion] = deque()
        self._running: list[_Sequence] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add_model(self, adapter: str, model: PreTrainedModel) -> None:
        self._decoders[adapter] = self._make_decoder(model)

    def remove_model(self, adapter: str) -> None:
        self._drop_finished()
        del self._decoders[adapter]
        self._slots.forget_adapter(adapter)

    def add(self, completion: PendingCompletion) -> None:
        request = completion.request
        if request.adapter not in self._decoders:
            raise ValueError(f"The engine has no adapter {request.adapter!r}.")
        if len(request.prompt) + request.max_new_tokens > self._cache.slots:
            raise ValueError(f"The request needs more than the cache's {self._cache.slots:,} tokens.")
        self._waiting.append(completion)

    @torch.no_grad()
    def step(self) -> None:
        self._drop_finished()
        self._grow_running()
        self._admit_waiting()
        for adapter in dict.fromkeys(sequence.adapter for sequence in self._running):
            self._run_pass(adapter)
        self._drop_finished()

    def reset(self) -> list[PendingCompletion]:
        dropped = [sequence.completion for sequence in self._running]
        self._running = []
        self._slots = CacheSlots(self._cache.slots)  # A pass that failed has not written all that it was meant to.
        return dropped

    def _drop_finished(self) -> None:
        for sequence in [sequence for sequence in self._running if sequence.completion.is_finished]:
            self._vacate(sequence)
        if any(completion.is_finished for completion in self._waiting):
            self._waiting = deque(completion for completion in self._waiting if not completion.is_finished)

    def _vacate(self, sequence: _Sequence) -> None:
        self._slots.remember(sequence.adapter, sequence.tokens[: sequence.computed], sequence.slots)
        self._slots.release(sequence.slots)
        self._running.remove(sequence)

    def _grow_running(self) -> None:
        """Give a slot to each sequence's latest token, if need be by sending the youngest sequences back to wait."""
        for sequence in list(self._running):
            while len(sequence.tokens) > len(sequence.slots) and sequence in self._running:
                more = self._slots.hold(NO_SLOTS, _slots_wanted(sequence.completion) - len(sequence.slots))
                if more is not None:
                    sequence.slots = np.concatenate([sequence.slots, more])
                else:
                    self._waiting.appendleft(self._running[-1].completion)
                    self._vacate(self._running[-1])

    def _admit_waiting(self) -> None:
        while self._waiting and len(self._running) < self.batch_size:
            completion = self._waiting[0]
            adapter = completion.request.adapter
            tokens = completion.request.prompt + completion.tokens
            shared = self._slots.longest_prefix(adapter, tokens[: _first_needing_logits(completion)])
            slots = self._slots.hold(shared, _slots_wanted(completion) - len(shared))
            if slots is None:
                return
            self._slots.remember(adapter, tokens, slots)
            self._running.append(_Sequence(self._waiting.popleft(), tokens, slots))

    def _run_pass(self, adapter: str) -> None:
        spans = self._next_spans(adapter)
        logits = self._decoders[adapter].logits(list(spans.values()), self._cache)
        answering = []
        last_rows = []
        row = 0
        for sequence, span in spans.items():
            if sequence.completion.awaits_prompt_scores:
                _score_prompt(sequence, logits[row : row + span.logit_count])
            row += span.logit_count
            if sequence.computed == len(sequence.tokens):
                answering.append(sequence)
                last_rows.append(row - 1)
        if not answering:
            return
        if len(last_rows) < len(logits):
            logits = logits.index_select(0, indices_to_device(np.array(last_rows), logits.device))
        NextTokens(logits, [sequence.completion for sequence in answering]).append()
        for sequence in answering:
            if not sequence.completion.is_finished:
                sequence.tokens.append(sequence.completion.tokens[-1])

    def _next_spans(self, adapter: str) -> dict[_Sequence, Span]:
        """Return what each of a model's sequences adds in the next pass. From here on, that counts as computed.

        Prompts get their turn in the order of admission. Of the sequences that share a slot, the first to reach it
        writes it, so a request that leaves early takes nothing from the others.
        """
        spans = {}
        room = self._prefill_tokens
        scoring_room = _SCORED_TOKENS
        for sequence in self._running:
            if sequence.adapter != adapter:
                continue
            is_scored = sequence.completion.awaits_prompt_scores
            shareable = sequence.slots[sequence.computed : _first_needing_logits(sequence.completion)]
            unwritten = np.flatnonzero(~self._slots.is_written[shareable])
            start = sequence.computed + int(unwritten[0] if len(unwritten) else len(shareable))
            count = len(sequence.tokens) - start
            if count > 1:
                count = min(count, room, scoring_room) if is_scored else min(count, room)
                room -= count
                scoring_room -= count * is_scored
            if not count:
                continue
            end = start + count
            logit_count = max(end - max(start, _first_needing_logits(sequence.completion)), 0)
            spans[sequence] = Span(sequence.tokens[start:end], sequence.slots[:end], logit_count)
            self._slots.is_written[sequence.slots[start:end]] = True
            sequence.computed = end
        return spans


def _first_needing_logits(completion: PendingCompletion) -> int:
    """Return the position of the first token whose logits are wanted. It must be computed, even if it is cached."""
    if completion.awaits_prompt_scores:
        return len(completion.prompt_scores)
    return len(completion.request.prompt) + len(completion.tokens) - 1


def _slots_wanted(completion: PendingCompletion) -> int:
    request = completion.request
    return len(request.prompt) + min(len(completion.tokens) + _SLOTS_AHEAD, request.max_new_tokens)


def _score_prompt(sequence: _Sequence, logits: Tensor) -> None:
    """Score the prompt's next tokens, given the logits of the tokens before them."""
    completion = sequence.completion
    following = completion.request.prompt[len(completion.prompt_scores) + 1 :][: len(logits)]
    if following:
        targets = indices_to_device(np.array(following), logits.device)
        completion.prompt_scores += score_tokens(
            logits[: len(following)], targets, completion.request.alternatives or 0
        )
