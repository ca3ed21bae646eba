"""`Runner`: what each backend must do to take a model from samples to losses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from outlast.kernels.patches import patched, uncast_adapter_inputs
from outlast.models.balancing import Balancing, Routing
from outlast.models.sample import Sample


@dataclass(frozen=True)
class RunnerSettings:
    """How a runner is to compute."""

    dtype: torch.dtype
    """The dtype of the matmuls. Weights that are trained stay in fp32."""
    device: torch.device
    activation_checkpointing: bool = False
    matmuls: str = ""
    """For the fused backend, the library that makes each kind of matmul, as a run records it."""

    def autocast(self) -> torch.autocast:
        """Return a context in which torch's matmuls use `dtype`."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)


@dataclass(frozen=True)
class RoutedStates:
    """The result of a pass through a mixture of experts, with what its balancing loss needs."""

    hidden_states: Tensor
    token_indices: Tensor
    """For each token of each sample, in order, its index among the tokens that the routers saw."""
    routings: list[Routing] = field(default_factory=list)
    """What the routers did, if it had to be read from the model's output because no hook could record it."""


class Runner(ABC):
    """Runs one model on one backend. Between calls the model is a stock model, which can generate or be saved."""

    def __init__(self, model: PreTrainedModel, settings: RunnerSettings) -> None:
        self.model = model
        self.settings = settings
        self.gpu_kernels: list[str] = []
        """The names of the optional GPU kernels that are in use."""
        self.warnings: list[str] = []
        """A warning for each optional kernel that failed its trial."""
        self._patches = uncast_adapter_inputs(model) if settings.dtype != torch.float32 else []

    @abstractmethod
    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        """Return a row for each token that the samples' loss masks select: the state that predicts that token."""

    @abstractmethod
    def routed_states(self, samples: Sequence[Sample], balancing: Balancing) -> RoutedStates:
        """Do the same as `hidden_states`, and make sure that the routers of every layer see every token."""

    @abstractmethod
    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return the fp32 logits for any rows of `hidden_states`, with the model's scaling and soft-capping."""

    @abstractmethod
    def losses(self, hidden_states: Tensor, targets: Tensor, summed: bool, temperature: float) -> Tensor:
        """Return the cross-entropy of each target token, or with `summed` the total."""

    def weights_changed(self) -> None:  # noqa: B027
        """Drop any copies of the model's weights that the runner has made."""

    def _in_pass(self) -> AbstractContextManager[None]:
        """Return the context in which the model's own layers are called, or are run again for their gradients."""
        return patched(self._patches)

    def _enable_activation_checkpointing(self) -> None:
        """Turn transformers' activation checkpointing on, if the settings ask for it and the model supports it."""
        if self.settings.activation_checkpointing and self.model.supports_gradient_checkpointing:
            options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), self._in_pass())}
            self.model.activation_checkpointing_enable(options)
