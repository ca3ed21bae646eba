"""`Decoder`: what a backend must do to generate, which is to run a model over a KV cache with a slot for each token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel


class Span(NamedTuple):
    """Tokens that one pass adds to the end of a sequence."""

    tokens: Sequence[int]
    slots: np.ndarray
    """The cache slot of each position of the sequence, up to the last of these tokens. Sequences may share slots."""
    logit_count: int = 1
    """How many of the last tokens get logits."""

    @property
    def positions(self) -> range:
        return range(len(self.slots) - len(self.tokens), len(self.slots))


def logit_indices(spans: Sequence[Span]) -> np.ndarray:
    """Return the indices of the tokens that get logits, among the spans' tokens laid end to end."""
    ends = np.cumsum([len(span.tokens) for span in spans])
    return np.concatenate([np.arange(end - span.logit_count, end) for span, end in zip(spans, ends, strict=True)])


class KvCache:
    """The keys and values of `slots` tokens. Models of one shape can share a cache, each in slots of its own."""

    def __init__(self, slots: int, is_resident: bool = False) -> None:
        """Unless `is_resident`, main memory is taken only as slots are written."""
        self.slots = slots
        self._allocate = torch.zeros if is_resident else torch.empty
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, index: int, heads: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [heads, slots, width], with the dtype and device of `like`."""
        if index not in self._layers:
            keys, values = self._allocate((2, heads, self.slots, width), dtype=like.dtype, device=like.device)
            self._layers[index] = (keys, values)
        return self._layers[index]


class Decoder(Protocol):
    """Computes next-token logits for one model, whose weights must not change while the decoder is in use."""

    def logits(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        """Put the spans' keys and values into the cache, and return the fp32 logits that they ask for, in order.

        A span may read slots that another span of the same pass writes.
        """


def generation_autocast(model: PreTrainedModel, dtype: torch.dtype) -> torch.autocast:
    """Return a context in which a model's own layers multiply in `dtype`, where that is coarser than its weights."""
    return torch.autocast(model.device.type, dtype, enabled=dtype not in (torch.float32, model.dtype))
