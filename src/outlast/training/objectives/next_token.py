"""Cross-entropy on the learned tokens."""

from outlast.data.sampling.batches import Batch
from outlast.job.settings.training import Train
from outlast.kernels.forward import Forward
from outlast.training.objectives.base import Objective, Values


class NextToken(Objective):
    @staticmethod
    def suits(train: Train, has_pairs: bool) -> bool:
        return True

    def measure(self, forward: Forward, batch: Batch) -> Values:
        return {"loss": forward.summed_loss(batch.first_rows)}

    def measure_each(self, forward: Forward, batch: Batch) -> Values:
        return {"loss": -forward.log_probs(batch.first_rows)}
