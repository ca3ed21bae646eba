"""The rows of the job's files, with the starting model's log-probability on each sample."""

from functools import partial

import torch
from torch import Tensor

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import TrainingData
from outlast.job.resolved import ModelSpec
from outlast.training.batch_source import StepSamples
from outlast.training.data_position import resumes_on_same_examples
from outlast.training.learner import Learner
from outlast.training.reference_log_probs import ReferenceLogProbs, sample_log_probs


class ReferenceSource:
    """The `BatchSource` of objectives such as DPO. It scores the rows with the learner's model before that trains."""

    def __init__(self, ctx: Context, spec: ModelSpec, data: TrainingData, learner: Learner) -> None:
        self._ctx = ctx
        self._data = data
        self._learner = learner
        self._reference = ReferenceLogProbs(spec, data.train)

    def prepare(self, positions: range) -> dict[str, Tensor]:
        """Score the examples at `positions`, unless the checkpoint has their scores, and return the table of scores.

        Checkpoints carry the table, so that an attempt on another machine does not compute it again.
        """
        if not resumes_on_same_examples(self._ctx.checkpoint, self._data):
            with self._ctx.phase("reference"):
                self._score(positions)
        return {"reference": self._reference.table}

    def draw(self, step: int, rows: Batch) -> StepSamples:
        return StepSamples(self._reference.attach(rows), rows.tokens)

    def _score(self, positions: range) -> None:
        """Fill the table for the examples at these places in the data's order, or for all if the run is long."""
        data = self._data
        learner = self._learner
        if len(positions) >= 2 * data.epoch:
            indices = list(range(data.epoch))
        else:
            indices = sorted(set(data.indices(positions.start, positions.stop)))
        conditions = [learner.plan.exactness, learner.device.type, learner.strategy.ranks]
        self._reference.fill(indices, self._log_probs_over_ranks, conditions, self._is_true_on_all_ranks)

    def _log_probs_over_ranks(self, batch: Batch) -> Tensor:
        """Share a batch of distinct examples among the ranks, and return all their log-probabilities on every rank."""
        learner = self._learner
        table = torch.zeros(len(batch.indices), len(batch.examples[0]), device=learner.device)
        for micro_batch in learner.own_micro_batches(batch):
            values = learner.strategy.call(partial(sample_log_probs, learner.forward, micro_batch))
            if not micro_batch.is_filler:
                table[[batch.indices.index(index) for index in micro_batch.indices]] = values
        return learner.sum_over_ranks(table)

    def _is_true_on_all_ranks(self, is_true: bool) -> bool:
        is_false = torch.tensor(float(not is_true), device=self._learner.device)
        return not self._learner.sum_over_ranks(is_false)
