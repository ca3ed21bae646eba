"""Samples laid end to end for the fused backend, with the tokens that they begin with in common held only once.

A token's state depends only on the tokens before it. So a system prompt, a list of tools or the prompt of a preference
pair is the same work in every sample that starts with it, and its gradient is the sum of theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from outlast.models.sample import Sample


@dataclass(frozen=True)
class SharedPack:
    """The samples of one micro-batch, in which a shared prefix is computed once.

    A "slot" is a row of the model's tensors, and holds one token. A sample "borrows" the slots of the prefix that it
    shares with the sample before it, and has new slots for the rest. For the samples [7, 8, 1] and [7, 8, 2], `tokens`
    is [7, 8, 1, 2], `slots` is [0, 1, 2, 0, 1, 3] and `borrowed` is [0, 2, 0], where the last is for the filler.
    """

    tokens: Tensor
    """The token in each slot."""
    positions: Tensor
    """The position of each slot's token in its samples."""
    slots: Tensor
    """The slot of each token of each sample. Here the samples are sorted, and end with a sample of filler."""
    starts: Tensor
    """The index in `slots` at which each sample starts, followed by the index at which the last one ends."""
    borrowed: Tensor
    """How many of each sample's first tokens are in borrowed slots."""
    longest: int
    """The number of tokens in the longest sample."""
    gradient_rows: Tensor
    """Like `slots`, but each borrowed token has an extra row of its own, after all the slots, for its gradient."""
    slots_of_extra_rows: Tensor
    """For each of those extra rows, the slot that its gradient must be added to."""
    predicting: Tensor
    """For each token that a loss mask selects, in the order of the samples as given, the slot that predicts it."""
    slots_as_given: Tensor
    """The slot of each token of each sample, in the order of the samples as given and without the filler."""

    @classmethod
    def of(cls, samples: Sequence[Sample], multiple: int) -> Self:
        """Pack the samples, with filler that brings the slots to a `multiple` and has no part in any loss."""
        # In sorted order, no earlier sample has a longer prefix in common with a sample than the one just before it.
        order = sorted(range(len(samples)), key=lambda index: samples[index].tokens.tobytes())
        placed = _assign_slots([samples[index].tokens for index in order])

        placed_by_index = dict(zip(order, placed, strict=True))
        slots_as_given = [placed_by_index[index].slots for index in range(len(samples))]
        predicting = [slots[:-1][sample.loss_mask[1:]] for slots, sample in zip(slots_as_given, samples, strict=True)]

        used_slots = sum(len(sample.tokens) - sample.borrowed for sample in placed)
        filler = -used_slots % multiple
        placed.append(_PlacedSample(np.zeros(filler, np.int64), used_slots + np.arange(filler), borrowed=0))

        # These four have one entry for each token of each sample, whether or not it is borrowed.
        tokens = np.concatenate([sample.tokens for sample in placed])
        slots = np.concatenate([sample.slots for sample in placed])
        positions = np.concatenate([np.arange(len(sample.tokens)) for sample in placed])
        is_borrowed = np.concatenate([np.arange(len(sample.tokens)) < sample.borrowed for sample in placed])

        lengths = [len(sample.tokens) for sample in placed]
        extra_rows = used_slots + filler + is_borrowed.cumsum() - 1
        return cls(
            tokens=_int64_tensor(tokens[~is_borrowed]),
            positions=_int64_tensor(positions[~is_borrowed]),
            slots=_int64_tensor(slots),
            starts=_int64_tensor(np.cumsum([0, *lengths])),
            borrowed=torch.tensor([sample.borrowed for sample in placed]),
            longest=max(lengths),
            gradient_rows=_int64_tensor(np.where(is_borrowed, extra_rows, slots)),
            slots_of_extra_rows=_int64_tensor(slots[is_borrowed]),
            predicting=_int64_tensor(np.concatenate(predicting)),
            slots_as_given=_int64_tensor(np.concatenate(slots_as_given)),
        )


class _PlacedSample(NamedTuple):
    """One sample's tokens, the slot of each, and how many of the first slots are borrowed."""

    tokens: np.ndarray
    slots: np.ndarray
    borrowed: int


def _assign_slots(sequences: list[np.ndarray]) -> list[_PlacedSample]:
    """Give each sequence of tokens the slots of the prefix that it shares with the one before, and then new slots."""
    placed = []
    previous = _PlacedSample(np.zeros(0, np.int64), np.zeros(0, np.int64), borrowed=0)
    next_slot = 0
    for tokens in sequences:
        borrowed = _common_prefix_length(tokens, previous.tokens)
        new_slots = next_slot + np.arange(len(tokens) - borrowed)
        next_slot += len(new_slots)
        previous = _PlacedSample(tokens, np.concatenate([previous.slots[:borrowed], new_slots]), borrowed)
        placed.append(previous)
    return placed


def _common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _int64_tensor(numbers: np.ndarray) -> Tensor:
    return torch.from_numpy(numbers.astype(np.int64))
