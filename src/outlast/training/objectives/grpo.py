"""Group relative policy optimization (GRPO). `training/rl/` generates its samples and their advantages."""

import numpy as np
import torch

from outlast.data.sampling.batches import Batch
from outlast.devices.transfers import to_device
from outlast.job.settings.training import GrpoSettings
from outlast.kernels.forward import Forward
from outlast.training.frozen_model import FrozenModel
from outlast.training.objectives.base import Defaults, Metrics, Objective, Reference, Reported


class Grpo(Objective[GrpoSettings]):
    """Makes answers with a positive advantage likelier. With `beta`, a KL term holds the model near its start."""

    settings_class = GrpoSettings
    defaults = Defaults(full_lr=1e-6, lora_lr=1e-5, max_epochs=1, max_batch_size=8)
    on_policy = True

    def __init__(self, settings: GrpoSettings) -> None:
        super().__init__(settings)
        if settings.beta:
            self.reported = Reported(names=("loss", "kl"))
            self.reference = Reference.STARTING_MODEL

    def compute_loss(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return the policy-gradient loss of each generated token, and with `beta` its KL from the starting model."""
        samples = batch.samples
        policy = forward.token_log_probs(samples, self.settings.temperature)
        token_advantages = np.concatenate([np.asarray(sample.advantages, np.float32) for sample in samples])
        advantages = to_device(torch.from_numpy(token_advantages), policy.device)
        # A step learns once from answers that the present weights have just given, so the ratio of new to old
        # probabilities is 1 and is never clipped. It is here for its gradient.
        ratio = (policy - policy.detach()).exp()
        loss = -advantages * ratio
        if not self.settings.beta:
            return {"loss": loss}
        assert frozen
        reference = frozen.token_log_probs(samples, self.settings.temperature)
        kl = (reference - policy).exp() - (reference - policy) - 1
        # Without the ratio, this estimate of the KL would not have the KL's gradient.
        return {"loss": loss + self.settings.beta * kl * ratio, "kl": kl}
