"""From hidden states to logits and losses with torch's own operations, a chunk of tokens at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from outlast.devices.hardware import is_gpu
from outlast.kernels.cpu.losses import chunk_size
from outlast.kernels.cuda.compiler import compiled
from outlast.kernels.runner import RunnerSettings
from outlast.models.families import family_of


class OutputLayer:
    """A model's output layer, for the backends that run the model's body without it."""

    def __init__(self, model: PreTrainedModel, settings: RunnerSettings) -> None:
        self._model = model
        self._settings = settings
        self._config = model.config.get_text_config()
        self._adjust_logits = family_of(model.config).adjust_logits
        self._chunk_losses: Callable[[OutputLayer, Tensor, Tensor, float], Tensor] = _chunk_losses

    def compile(self) -> None:
        """Make `losses` use `torch.compile` from now on."""
        self._chunk_losses = compiled(_chunk_losses)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return fp32 logits, with the model's scaling and soft-capping."""
        with self._settings.autocast():
            logits = self._model.get_output_embeddings()(hidden_states).float()
        return self._adjust_logits(logits, self._config)

    def losses(self, hidden_states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Return the cross-entropy of each target token.

        Only one chunk's logits exist at a time: the backward pass computes them again.
        """
        size = chunk_size(len(hidden_states), self._config.vocab_size, is_gpu(hidden_states.device))
        if size >= len(hidden_states):
            return self._chunk_losses(self, hidden_states, targets, temperature)
        losses = [
            checkpoint(self._chunk_losses, self, chunk, chunk_targets, temperature, use_reentrant=False)
            for chunk, chunk_targets in zip(hidden_states.split(size), targets.split(size), strict=True)
        ]
        return torch.cat(losses)


def token_losses(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy of each target token under the softmax of `logits / temperature`."""
    if temperature != 1:
        logits = logits / temperature
    return functional.cross_entropy(logits, targets, reduction="none")


def _chunk_losses(layer: OutputLayer, hidden_states: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return token_losses(layer.logits(hidden_states), targets, temperature)
