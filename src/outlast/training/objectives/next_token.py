"""Cross-entropy on the tokens under the loss mask: pretraining, and supervised fine-tuning."""

from outlast.data.sampling.batches import Batch
from outlast.job.settings.training import NextTokenSettings
from outlast.kernels.forward import Forward
from outlast.training.frozen_model import FrozenModel
from outlast.training.objectives.base import Metrics, Objective, Reported


class NextToken(Objective[NextTokenSettings]):
    """Learns to predict each token from those before it."""

    settings_class = NextTokenSettings
    reported = Reported(log_perplexity="loss")

    def compute_loss(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        """Return the cross-entropy of the whole micro-batch as one sum, which the fused kernel computes fastest."""
        return {"loss": forward.summed_loss(batch.samples)}

    def example_losses(self, forward: Forward, batch: Batch, frozen: FrozenModel | None) -> Metrics:
        return {"loss": -forward.log_probs(batch.samples)}
