"""Direct preference optimization (DPO)."""

import numpy as np
import torch
import torch.nn.functional as F

from outlast.data.sampling.batches import Batch
from outlast.devices.transfers import to_device
from outlast.job.settings.training import DpoSettings
from outlast.kernels.forward import Forward
from outlast.training.frozen_model import FrozenModel
from outlast.training.objectives.base import Defaults, Metrics, Objective, Reference, Reported


class Dpo(Objective[DpoSettings]):
    """Makes each pair's chosen answer likelier, and its rejected answer less likely, than under the starting model."""

    settings_class = DpoSettings
    reported = Reported(
        names=("loss", "reward_margin", "reward_accuracy", "reward_chosen", "reward_rejected"),
        lower_is_better=("loss", "reward_rejected"),
    )
    defaults = Defaults(full_lr=3e-6, lora_lr=1e-4, max_epochs=1)
    averages_over = "examples"
    takes_pairs = True
    reference = Reference.STARTING_LOG_PROBS

    def compute_loss(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return each pair's loss and rewards. An answer's reward is beta times its gain in log-probability."""
        policy = forward.log_probs(batch.samples).view(-1, 2)
        starting = np.array([sample.summed_log_prob for sample in batch.samples], np.float32)
        reference = to_device(torch.from_numpy(starting).view(-1, 2), policy.device)
        chosen, rejected = (self.settings.beta * (policy - reference)).unbind(1)
        margin = chosen - rejected
        smoothing = self.settings.label_smoothing
        return {
            "loss": -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin),
            "reward_margin": margin,
            "reward_accuracy": (margin > 0).float(),
            "reward_chosen": chosen,
            "reward_rejected": rejected,
        }
