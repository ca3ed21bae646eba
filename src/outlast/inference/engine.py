"""`Engine`: something that generates for whatever requests it has been given so far, a step at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from transformers import PreTrainedModel

from outlast.inference.pending import PendingCompletion


@dataclass(frozen=True)
class EngineSettings:
    """How an engine computes, and how much it may take on at once."""

    backend: str
    """The job's `train.kernels`, or the name of a backend. `plain` rules out our decoders."""
    dtype: torch.dtype
    """The precision of the matmuls."""
    batch_bytes: int
    """The memory for the KV cache and the passes, beside the weights."""
    batch_size: int | None = None
    """The most sequences that are generated at once. By default that follows from the device and `batch_bytes`."""
    max_batch_size: int | None = None
    """A limit that only ever lowers the number of sequences, as after memory has run out."""
    generation_options: Mapping[str, object] = field(default_factory=dict)
    """Settings of transformers' `GenerationConfig`, such as a repetition penalty. Only transformers can honour them."""

    def sequences_at_once(self, default: int) -> int:
        wanted = self.batch_size or default
        return min(wanted, self.max_batch_size or wanted)


class Engine(Protocol):
    """Generates with one model, or with several of one shape, such as a base model with different adapters.

    One thread at a time may use an engine. Its models must be in eval mode, and must not be trained meanwhile.
    """

    context_limit: int
    """The most tokens that a prompt and its completion may have together, in the models and in the cache."""
    batch_size: int
    """The most sequences that a step takes. It may be lowered."""

    @property
    def is_idle(self) -> bool: ...

    def add_model(self, adapter: str, model: PreTrainedModel) -> None:
        """Have this model answer the requests that name `adapter`."""

    def remove_model(self, adapter: str) -> None:
        """Let go of a model for which there are no more requests."""

    def add(self, completion: PendingCompletion) -> None:
        """Put a request at the end of the queue. It leaves when it finishes or is cancelled."""

    def step(self) -> None:
        """Generate some tokens. If this raises, call `reset` before the next step."""

    def reset(self) -> list[PendingCompletion]:
        """Drop the requests that were being generated, and return them. Those that were waiting go on."""
