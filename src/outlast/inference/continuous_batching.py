"""Generating with our CPU decoder, by continuous batching.

A sequence that finishes gives its place in the batch to a waiting one at once. The KV cache is a pool of slots, one for
each token, and prompts that begin alike share the slots of their common prefix.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from outlast.inference.pending import PendingCompletion
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import choose_tokens
from outlast.kernels.cpu.decoder import Decoder, DecoderInputs

DEFAULT_BATCH_SIZE = 64
_PREFILL_TOKENS = 480
"""How many prompt tokens a forward pass takes, beyond one token for each running sequence."""


@dataclass(eq=False)
class _Sequence:
    """A pending completion that has been given its slots in the KV cache."""

    completion: PendingCompletion
    prompt: np.ndarray
    slots: np.ndarray
    """The cache slot of each position, for the prompt and for every token that may follow it."""
    cached_tokens: int
    """How many of its tokens are in the cache, or will be put there by an earlier sequence that shares them."""


def generate_continuously(
    decoder: Decoder, completions: list[PendingCompletion], batch_size: int, cache_bytes: int
) -> None:
    """Generate tokens until all the completions have finished, with at most `batch_size` of them running at a time.

    The completions must have the same sampling, and all or none must want log-probabilities.
    """
    request = completions[0].request
    slot_count = _cache_size(completions, batch_size, cache_bytes // decoder.slot_bytes)
    decoder.reserve(slot_count)
    cache = _CacheSlots(slot_count)
    # Sorting makes neighbours of the prompts that begin alike.
    waiting = deque(sorted(completions, key=lambda completion: completion.request.prompt))
    running: list[_Sequence] = []
    while waiting or running:
        while waiting and len(running) < batch_size:
            admitted = cache.admit(waiting[0])
            if admitted is None:
                break
            waiting.popleft()
            running.append(admitted)
        inputs, predicting = _next_pass(running)
        random_numbers = [sequence.completion.next_random_number() for sequence in predicting]
        chosen_tokens = choose_tokens(decoder.logits(inputs), request.sampling, random_numbers, request.with_log_probs)
        for sequence, chosen in zip(predicting, chosen_tokens, strict=True):
            sequence.completion.append(chosen)
            if sequence.completion.is_finished:
                cache.release(sequence)
                running.remove(sequence)


def _longest_length(request: CompletionRequest) -> int:
    return len(request.prompt) + request.max_new_tokens


def _cache_size(completions: list[PendingCompletion], batch_size: int, max_slots: int) -> int:
    """Return how many slots the KV cache gets: enough for a full batch, as far as `max_slots` allows.

    The cache also holds the prompt of the sequence admitted last, so it never has less room than for two sequences.
    """
    lengths = sorted((_longest_length(completion.request) for completion in completions), reverse=True)
    for_full_batch = sum(lengths[: batch_size + 1])
    return max(2 * lengths[0], min(for_full_batch, max_slots))


class _CacheSlots:
    """Hands out the slots of the KV cache. A slot is free when no sequence refers to it."""

    def __init__(self, count: int) -> None:
        self._reference_counts = np.zeros(count, np.int32)
        self._last_admitted: _Sequence | None = None

    def admit(self, completion: PendingCompletion) -> _Sequence | None:
        """Reserve slots for a prompt and all that may follow it. Returns None while too few slots are free."""
        prompt = np.array(completion.request.prompt)
        shared = self._shared_slots(prompt)
        needed = _longest_length(completion.request) - len(shared)
        free = np.flatnonzero(self._reference_counts == 0)
        if len(free) < needed:
            return None
        slots = np.concatenate([shared, free[:needed]]).astype(np.int32)
        self._reference_counts[slots] += 1
        sequence = _Sequence(completion, prompt, slots, cached_tokens=len(shared))
        self._keep_prompt_of(sequence)
        return sequence

    def release(self, sequence: _Sequence) -> None:
        self._reference_counts[sequence.slots] -= 1

    def _shared_slots(self, prompt: np.ndarray) -> np.ndarray:
        """Return the slots of the prefix that `prompt` has in common with the prompt that was admitted last."""
        previous = self._last_admitted
        if previous is None:
            return np.empty(0, np.int32)
        # A prompt's last token is never shared, because computing it gives the logits of the first new token.
        length = min(len(prompt) - 1, len(previous.prompt))
        differences = np.flatnonzero(prompt[:length] != previous.prompt[:length])
        if len(differences):
            length = differences[0]
        return previous.slots[:length]

    def _keep_prompt_of(self, sequence: _Sequence) -> None:
        """Keep this sequence's prompt cached until the next sequence is admitted, even if this one finishes first."""
        self._reference_counts[sequence.slots[: len(sequence.prompt)]] += 1
        previous = self._last_admitted
        if previous is not None:
            self._reference_counts[previous.slots[: len(previous.prompt)]] -= 1
        self._last_admitted = sequence


def _next_pass(running: list[_Sequence]) -> tuple[DecoderInputs, list[_Sequence]]:
    """Return the inputs of the next forward pass, and the sequences whose next token that pass will predict.

    A sequence that is already generating contributes its latest token. Prompts fill the rest of the pass, strictly in
    the order of admission, so that a shared slot is always written before it is read. The tokens taken count as cached.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    slot_offsets: list[int] = []
    last_token_indices: list[int] = []
    predicting: list[_Sequence] = []
    slot_offset = 0
    for sequence in running:
        start = sequence.cached_tokens
        if sequence.completion.tokens:
            tokens = sequence.completion.tokens[-1:]
        else:
            room = max(len(running) + _PREFILL_TOKENS - len(token_ids), 0)
            tokens = sequence.completion.request.prompt[start : start + room]
        token_ids += tokens
        positions += range(start, start + len(tokens))
        slot_offsets += [slot_offset] * len(tokens)
        slot_offset += len(sequence.slots)
        sequence.cached_tokens += len(tokens)
        if sequence.cached_tokens < len(sequence.prompt):
            break
        last_token_indices.append(len(token_ids) - 1)
        predicting.append(sequence)
    inputs = DecoderInputs(
        torch.tensor(token_ids, dtype=torch.int64),
        torch.tensor(positions, dtype=torch.int64),
        torch.tensor(slot_offsets, dtype=torch.int64),
        torch.from_numpy(np.concatenate([sequence.slots for sequence in running])),
        torch.tensor(last_token_indices, dtype=torch.int64),
    )
    return inputs, predicting
