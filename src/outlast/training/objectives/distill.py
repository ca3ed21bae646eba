"""Distillation: cross-entropy, mixed with the forward KL from a teacher's distribution."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outlast.data.sampling.batches import Batch
from outlast.devices.transfers import indices_to_device
from outlast.job.settings.training import DistillSettings
from outlast.kernels.forward import Forward
from outlast.training.frozen_model import FrozenModel
from outlast.training.objectives.base import Metrics, Objective, Reference, Reported

CHUNK_LOGITS = 2**23
_MIN_CHUNK_TOKENS = 128


class Distill(Objective[DistillSettings]):
    """Learns both the rows' own tokens and a teacher's distribution over each next token."""

    settings_class = DistillSettings
    reported = Reported(
        names=("loss", "cross_entropy", "kl"),
        lower_is_better=("loss", "cross_entropy", "kl"),
        log_perplexity="cross_entropy",
    )
    reference = Reference.TEACHER

    def compute_loss(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return the loss, the cross-entropy and the KL from the teacher, for each token under the loss mask.

        The logits are made a chunk of tokens at a time, dropped at once, and made again for their gradient.
        """
        assert frozen
        samples = batch.samples
        teacher_states = frozen.hidden_states(samples)
        states = forward.hidden_states(samples)
        target_ids = np.concatenate([sample.tokens[sample.loss_mask] for sample in samples])
        targets = indices_to_device(target_ids, states.device)

        size = max(CHUNK_LOGITS // frozen.shared_vocab_size, _MIN_CHUNK_TOKENS)
        chunks = zip(states.split(size), teacher_states.split(size), targets.split(size), strict=True)
        chunk_losses = [
            checkpoint(self._chunk_losses, forward, frozen, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in chunks
        ]
        cross_entropy, kl = torch.cat(chunk_losses, 1)
        ratio = self.settings.kd_ratio
        # A softer target has gradients smaller by the square of the temperature. This gives them back.
        loss = (1 - ratio) * cross_entropy + ratio * self.settings.temperature**2 * kl
        return {"loss": loss, "cross_entropy": cross_entropy, "kl": kl}

    def _chunk_losses(
        self, student: Forward, teacher: FrozenModel, states: Tensor, teacher_states: Tensor, targets: Tensor
    ) -> Tensor:
        """Return a [2, tokens] tensor with each token's cross-entropy and its KL, from both models' hidden states."""

        def softened_log_probs(logits: Tensor) -> Tensor:
            return (logits[:, : teacher.shared_vocab_size].float() / self.settings.temperature).log_softmax(-1)

        teacher_log_probs = softened_log_probs(teacher.logits(teacher_states)).to(states.device)
        logits = student.logits(states).float()
        kl = F.kl_div(softened_log_probs(logits), teacher_log_probs, reduction="none", log_target=True).sum(-1)
        return torch.stack([F.cross_entropy(logits, targets, reduction="none"), kl])
