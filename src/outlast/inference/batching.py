"""Continuous batching: a finished sequence gives its place in the cache to a waiting one, and a prefix is held once."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from outlast.inference.sampling import Sampling
from outlast.kernels.cpu.decoder import Decoder, Tokens

MOST_SEQUENCES = 64
_CACHE_BYTES = 2 << 30
_PREFILL_TOKENS = 480


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    draws: np.ndarray
    """A uniform number for each token that it may get."""
    new: list[int] = field(default_factory=list)
    entropy: float = 0
    """Summed over `new`."""
    is_over: bool = False


Add = Callable[[Sequence, int, float], None]
"""Gives a sequence its next token and that step's entropy, and decides whether it is over."""


@dataclass(eq=False)
class _Running:
    sequence: Sequence
    prompt: np.ndarray
    slots: np.ndarray
    cached: int
    """How many of its tokens are in the cache, or will be put there by a sequence that came before it."""


def run(decoder: Decoder, sequences: list[Sequence], sampling: Sampling, add: Add, at_once: int) -> None:
    # In this order, those with a common beginning are neighbours.
    waiting, running = deque(sorted(sequences, key=lambda each: each.prompt)), list[_Running]()
    needs = sorted((len(each.prompt) + len(each.draws) for each in sequences), reverse=True)
    users = np.zeros(max(2 * needs[0], min(sum(needs[: at_once + 1]), _CACHE_BYTES // decoder.slot_bytes)), np.int32)
    decoder.reserve(len(users))
    last: _Running | None = None
    while waiting or running:
        while waiting and len(running) < at_once and (admitted := _admit(waiting[0], last, users)):
            waiting.popleft()
            running.append(admitted)
            # The last one's prompt is held beyond its end, for the next to share.
            users[admitted.slots[: len(admitted.prompt)]] += 1
            if last:
                users[last.slots[: len(last.prompt)]] -= 1
            last = admitted
        tokens, answered = _next_pass(running)
        logits = decoder.logits(tokens)
        draws = [each.sequence.draws[len(each.sequence.new)] for each in answered]
        for each, token, entropy in zip(answered, *sampling.choose(logits, draws), strict=True):
            add(each.sequence, token, entropy)
            if each.sequence.is_over:
                users[each.slots] -= 1
                running.remove(each)


def _admit(sequence: Sequence, last: _Running | None, users: np.ndarray) -> _Running | None:
    """None while the cache has no room for all that it may generate."""
    prompt, shared = np.array(sequence.prompt), np.empty(0, np.int32)
    if last:
        most = min(len(prompt) - 1, len(last.prompt))  # its own last token gives its first logits
        shared = last.slots[: np.append(np.flatnonzero(prompt[:most] != last.prompt[:most]), most)[0]]
    if len(free := np.flatnonzero(users == 0)) < (own := len(prompt) + len(sequence.draws) - len(shared)):
        return None
    slots = np.concatenate([shared, free[:own]]).astype(np.int32)
    users[slots] += 1
    return _Running(sequence, prompt, slots, len(shared))


def _next_pass(running: list[_Running]) -> tuple[Tokens, list[_Running]]:
    """A token of each that has begun to answer; then prompts, in order, so that no shared slot is read unwritten."""
    ids, positions, starts, last, answered = list[int](), list[int](), list[int](), list[int](), []
    start = 0
    for each in running:
        sequence, room = each.sequence, len(running) + _PREFILL_TOKENS - len(ids)
        given = sequence.new[-1:] or sequence.prompt[each.cached : each.cached + max(room, 0)]
        ids += given
        positions += range(each.cached, each.cached + len(given))
        starts += [start] * len(given)
        each.cached, start = each.cached + len(given), start + len(each.slots)
        if each.cached < len(sequence.prompt):
            break
        last.append(len(ids) - 1)
        answered.append(each)
    slots = torch.from_numpy(np.concatenate([each.slots for each in running]))
    columns = (torch.tensor(column, dtype=torch.int64) for column in (ids, positions, starts))
    return Tokens(*columns, slots, torch.tensor(last, dtype=torch.int64)), answered  # type: ignore[call-arg]
