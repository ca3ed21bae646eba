"""One optimizer step, however it is divided into ranks and micro-batches."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outlast.job.settings import Job
from outlast.training.batches import Batch, split_step
from outlast.training.choices import Choices
from outlast.training.forward import Forward
from outlast.training.objectives import Objective, pair_log_probs
from outlast.training.optimizer import Optimizer, layer_norms, squared_norms
from outlast.training.parallel import Layout, Values


@dataclass(frozen=True)
class Learner:
    """Each method is a collective: every rank calls it with the same batch."""

    job: Job
    layout: Layout
    forward: Forward
    objective: Objective
    choices: Choices
    device: torch.device

    def step(self, number: int, batch: Batch, optimizer: Optimizer, lr: float) -> Values:
        """Train on `batch`. The metrics stay on the device."""
        self._seed_dropout(number)
        gradients, metrics = self.gradients(batch)
        squares = self.layout.over_shards(squared_norms(gradients))
        metrics["grad_norm"] = squares.sum().sqrt()
        optimizer.step(gradients, metrics["grad_norm"], metrics["loss"], lr)
        self.forward.weights_changed()
        if self.job.trackers.wandb and self.job.trackers.wandb.layer_grad_norms:
            metrics |= layer_norms(self.layout.weights, squares)
        return metrics | {"skipped": optimizer.skipped.clone()}

    def gradients(self, batch: Batch) -> tuple[list[Tensor], Values]:
        """The gradients of the batch's mean loss, and the means of the objective's metrics."""
        names = self.objective.metrics
        weight = max(sum(map(self.objective.weight, batch.examples)), 1)
        means = torch.zeros(len(names), device=self.device)
        self.layout.zero_gradients()
        share = self._share(batch)
        for count, part in enumerate(share, 1):
            shares = self.layout.call(partial(self._sums, part)) * (part.counts / weight)
            self.layout.backward(shares[0], last=count == len(share))
            means += shares.detach()
        # The gradients first: some of their sums may have begun, and all ranks must keep one order.
        gradients = self.layout.gradients()
        return gradients, dict(zip(names, self.over_ranks(means).unbind(), strict=True))

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> Tensor:
        """The log-probabilities of distinct pairs, on every rank."""
        table = torch.zeros(len(batch.indices), 2, device=self.device)
        for part in self._share(batch):
            values = self.layout.call(partial(pair_log_probs, self.forward, part))
            if part.counts:
                table[[batch.indices.index(index) for index in part.indices]] = values
        return self.over_ranks(table)

    def over_ranks(self, values: Tensor) -> Tensor:
        if self.layout.ranks > 1:
            dist.all_reduce(values)
        return values

    def _sums(self, batch: Batch) -> Tensor:
        values = self.objective.measure(self.forward, batch)
        return torch.stack([values[name].sum() for name in self.objective.metrics])

    def _share(self, batch: Batch) -> list[Batch]:
        split = split_step(batch, self.layout.ranks, self.choices.micro_batch_tokens, self.choices.kernels)
        return self.layout.share(split)

    def _seed_dropout(self, step: int) -> None:
        """Masks follow from the step alone, so nothing that runs between steps can change them."""
        seed = int(np.random.SeedSequence([self.job.seed, step, self.layout.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
