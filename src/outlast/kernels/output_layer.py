"""From hidden states to logits and losses with torch's own operations, a chunk of tokens at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from outlast.devices.hardware import is_gpu
from outlast.kernels.cpu.losses import chunk_size
from outlast.kernels.cuda.compiler import compiled
from outlast.kernels.fused_loss import ChunkCrossEntropy, FusedLoss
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
        self._raw_logits_losses: Callable[[OutputLayer, Tensor, Tensor, float], Tensor] = _raw_logits_losses
        self.cross_entropy_kernel: ChunkCrossEntropy | None = None
        """If set, `fused_losses` uses it in place of torch's operations at a temperature of 1."""

    def compile(self) -> None:
        """Make `losses` and `fused_losses` use `torch.compile` from now on."""
        self._chunk_losses = compiled(_chunk_losses)
        self._raw_logits_losses = compiled(_raw_logits_losses)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return fp32 logits, with the model's scaling and soft-capping."""
        with self._settings.autocast():
            return self.adjusted(self._model.get_output_embeddings()(hidden_states))

    def adjusted(self, raw_logits: Tensor) -> Tensor:
        """Turn the result of the output layer's matmul into fp32 logits."""
        return self._adjust_logits(raw_logits.float(), self._config)

    def can_fuse_loss(self, summed: bool) -> bool:
        """Return whether `fused_losses` can compute this layer's losses, as one sum or for each token.

        A trained weight's gradient is a sum over tokens. It can be made early only if all tokens count the same.
        """
        layer = self._model.get_output_embeddings()
        if type(layer) is not nn.Linear or layer.bias is not None:
            return False
        return summed or not (layer.weight.requires_grad and torch.is_grad_enabled())

    def fused_losses(self, hidden_states: Tensor, targets: Tensor, summed: bool, temperature: float) -> Tensor:
        """Return the cross-entropy of each target token, or with `summed` the total. Logits are computed only once."""
        cross_entropy = self.cross_entropy_kernel
        if not cross_entropy or temperature != 1:
            cross_entropy = partial(self._cross_entropy, temperature)
        weight = self._model.get_output_embeddings().weight
        states = hidden_states.to(self._settings.dtype)
        return FusedLoss.apply(states, weight, targets, summed, torch.is_grad_enabled(), cross_entropy)

    def _cross_entropy(
        self, temperature: float, raw_logits: Tensor, targets: Tensor, gradient_scale: float | None
    ) -> tuple[Tensor, Tensor | None]:
        """Compute one chunk's losses as a `ChunkCrossEntropy`, with torch's operations."""
        if gradient_scale is None:
            return self._raw_logits_losses(self, raw_logits, targets, temperature), None
        with torch.enable_grad():
            losses = self._raw_logits_losses(self, raw_logits.requires_grad_(), targets, temperature)
        (d_logits,) = torch.autograd.grad(losses, raw_logits, torch.full_like(losses, gradient_scale))
        return losses.detach(), d_logits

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


def _raw_logits_losses(layer: OutputLayer, raw_logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return token_losses(layer.adjusted(raw_logits), targets, temperature)
