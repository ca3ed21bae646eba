"""Rows laid end to end for the fused path, with the tokens that rows begin with in common held once.

A token's state depends only on the tokens before it. So a system prompt, a list of tools or the prompt of a preference
pair is the same work in every row that starts with it, and its gradient is the sum of theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from outlast.models.sample import Sample


@dataclass(frozen=True)
class SharedPack:
    tokens: Tensor
    """One for each slot."""
    positions: Tensor
    predicting: Tensor
    """For each learned token, in the order of the rows as given, the slot that predicts it."""
    longest: int
    starts: Tensor
    """Where each row starts in `slots` and `apart`, and where the last one ends."""
    borrowed: Tensor
    """How many of each row's first tokens are in another row's slots."""
    slots: Tensor
    apart: Tensor
    """Like `slots`, but each borrowed token has a place of its own, after all the slots."""
    lenders: Tensor
    """The slot of each of those places."""
    slots_as_given: Tensor
    """The slot of each token of each row, in the order of the rows as given and without the filler."""

    @classmethod
    def of(cls, rows: Sequence[Sample], multiple: int) -> Self:
        """A row of filler brings the slots to a `multiple`. Nothing attends to it, or learns from it."""
        tokens: list[np.ndarray] = []
        slots: dict[int, np.ndarray] = {}
        borrowed, count = [], 0
        previous = previous_slots = np.zeros(0, np.int64)
        # In sorted order, no earlier row has more in common with a row than the one before it.
        for index in sorted(range(len(rows)), key=lambda index: rows[index].tokens.tobytes()):
            row = rows[index].tokens
            common = int(np.cumprod(row[: len(previous)] == previous[: len(row)]).sum())
            slots[index] = np.concatenate([previous_slots[:common], count + np.arange(len(row) - common)])
            tokens.append(row[common:])
            borrowed.append(common)
            previous, previous_slots, count = row, slots[index], count + len(row) - common
        predicting = [slots[index][:-1][row.loss_mask[1:]] for index, row in enumerate(rows)]
        filler = -count % multiple
        laid = [*slots.values(), count + np.arange(filler)]
        borrowed.append(0)

        every = np.concatenate(laid)
        is_borrowed = np.concatenate([np.arange(len(row)) < common for row, common in zip(laid, borrowed, strict=True)])
        return cls(
            tokens=_tensor(np.concatenate([*tokens, np.zeros(filler, np.int64)])),
            positions=_tensor(np.concatenate([np.arange(len(row)) for row in laid])[~is_borrowed]),
            predicting=_tensor(np.concatenate(predicting)),
            longest=max(map(len, laid)),
            starts=_tensor(np.cumsum([0, *map(len, laid)])),
            borrowed=torch.tensor(borrowed),
            slots=_tensor(every),
            apart=_tensor(np.where(is_borrowed, count + filler + is_borrowed.cumsum() - 1, every)),
            lenders=_tensor(every[is_borrowed]),
            slots_as_given=_tensor(np.concatenate([slots[index] for index in range(len(rows))])),
        )


def _tensor(numbers: np.ndarray) -> Tensor:
    return torch.from_numpy(numbers.astype(np.int64))
