"""`Forward`: one micro-batch's forward pass, from samples to losses, on the backend that was chosen for the model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from outlast.devices.hardware import DTYPES, is_gpu
from outlast.devices.transfers import indices_to_device
from outlast.kernels.backends import BACKENDS, Workload, choose_backend
from outlast.kernels.runner import RunnerSettings
from outlast.models.balancing import Balancing, balancing_of, sample_balancing_losses
from outlast.models.sample import Sample

BalancingLosses = list[tuple[Sequence[Sample], Tensor]]
"""For each pass through the model, its samples and the balancing loss of each."""


class Forward:
    """Computes losses, log-probabilities and logits for a model. Each call takes the samples of one micro-batch.

    Between calls the model is a stock model, which can generate or be saved.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        precision: str,
        backend: str,
        activation_checkpointing: bool = False,
        matmuls: str = "",
    ) -> None:
        """`backend` is the name of a row of `BACKENDS`. If it cannot run here, the next slower one is used.

        So a run that began on the fused backend continues, with a warning, on a machine that has no C compiler.
        """
        self._model = model.get_base_model() if hasattr(model, "peft_config") else model
        self._device = next(model.parameters()).device
        dtype = DTYPES[precision]
        choice = choose_backend(Workload(self._model.config, dtype, is_on_cpu=not is_gpu(self._device)), backend)
        self.backend = choice.backend
        if self.backend is not BACKENDS[backend]:
            warnings.warn(f"Taking the {self.backend.name} backend: {choice.reason}.", stacklevel=2)
        settings = RunnerSettings(dtype, self._device, activation_checkpointing, matmuls)
        self.runner = self.backend.runner(self._model, settings)
        self._balancing_losses: BalancingLosses | None = None

    @property
    def gpu_kernels(self) -> list[str]:
        """The names of the optional GPU kernels that are in use."""
        return self.runner.gpu_kernels

    @property
    def warnings(self) -> list[str]:
        """A warning for each optional kernel that failed its trial."""
        return self.runner.warnings

    @cached_property
    def balancing(self) -> Balancing | None:
        """The model's balancing loss, if it is a mixture of experts whose routers are trained."""
        return balancing_of(self._model)

    @contextmanager
    def balancing_losses(self) -> Iterator[BalancingLosses]:
        """Yield a list, to which each pass within the block adds its balancing losses if the model has any."""
        losses: BalancingLosses = []
        self._balancing_losses = losses
        try:
            yield losses
        finally:
            self._balancing_losses = None

    def summed_loss(self, samples: Sequence[Sample]) -> Tensor:
        """Return the cross-entropy summed over all the tokens that the samples' loss masks select."""
        return self._losses(samples, summed=True)

    def log_probs(self, samples: Sequence[Sample]) -> Tensor:
        """Return one value for each sample: the summed log-probability of the tokens that its loss mask selects."""
        counts = [int(sample.loss_mask.sum()) for sample in samples]
        losses_by_sample = self._losses(samples, summed=False).split(counts)
        return -torch.stack([losses.sum() for losses in losses_by_sample])

    def token_log_probs(self, samples: Sequence[Sample], temperature: float) -> Tensor:
        """Return the log-probability at `temperature` of each token that the samples' loss masks select, in order."""
        return -self._losses(samples, summed=False, temperature=temperature)

    def hidden_states(self, samples: Sequence[Sample]) -> Tensor:
        """Return a row for each token that the samples' loss masks select: the state that predicts that token.

        The width of a row depends on the backend, so the only use of these states is to give slices to `logits`.
        """
        if unsupported := sorted({name for sample in samples for name in sample.model_inputs}):
            raise ValueError(f"The forward pass takes only token ids, and a sample has {', '.join(unsupported)}.")
        if len(samples) > 1 and self._rope_would_differ(samples):
            return torch.cat([self.hidden_states([sample]) for sample in samples])
        if self._balancing_losses is None or not self.balancing:
            return self.runner.hidden_states(samples)

        with self.balancing.recording() as recorded_routings:
            routed = self.runner.routed_states(samples, self.balancing)
        lengths = [len(sample.tokens) for sample in samples]
        losses = sample_balancing_losses(routed.routings + recorded_routings, routed.token_indices, lengths)
        self._balancing_losses.append((samples, losses))
        return routed.hidden_states

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Return the fp32 logits for any rows of `hidden_states`, with the model's scaling and soft-capping."""
        return self.runner.logits(hidden_states)

    def weights_changed(self) -> None:
        """Call this after each update, to drop the copies of weights that a step's micro-batches have shared."""
        self.runner.weights_changed()

    def _losses(self, samples: Sequence[Sample], summed: bool, temperature: float = 1) -> Tensor:
        """Return the cross-entropy of each token that the samples' loss masks select, or with `summed` the total."""
        hidden_states = self.hidden_states(samples)
        targets = np.concatenate([sample.tokens[sample.loss_mask] for sample in samples])
        return self.runner.losses(hidden_states, indices_to_device(targets, self._device), summed, temperature)

    def _rope_would_differ(self, samples: Sequence[Sample]) -> bool:
        """Return whether some of the samples would get other rotary frequencies together than they get alone.

        LongRoPE switches its frequencies for a whole pass when any sample exceeds the model's original context length.
        """
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return False
        # A sharded model cannot take its samples one by one, because every rank must call its layers equally often.
        if any(isinstance(module, FSDPModule) for module in self._model.modules()):
            return False
        are_long = [len(sample.tokens) > rope["original_max_position_embeddings"] for sample in samples]
        return any(are_long) and not all(are_long)
