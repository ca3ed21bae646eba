"""One optimizer step, however it is divided into ranks and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outlast.data.sampling.batches import Batch, split_step
from outlast.devices.hardware import hardware_of
from outlast.devices.transfers import to_device
from outlast.kernels.backends import BACKENDS
from outlast.kernels.forward import Forward
from outlast.training.frozen_model import FrozenModel
from outlast.training.objectives import AnyObjective
from outlast.training.objectives.base import Metrics
from outlast.training.optim.optimizer import Optimizer, layer_norms, squared_norms
from outlast.training.parallel.strategies import ParallelStrategy
from outlast.training.planning.execution import ExecutionPlan

Guard = Callable[[list[Tensor], Metrics], bool]
"""A function that gets a step's gradients and metrics, and returns whether the update may be applied."""


@dataclass(frozen=True)
class Learner:
    """One rank's model and objective. Each method is a collective: every rank calls it, with the whole step's batch."""

    strategy: ParallelStrategy
    forward: Forward
    objective: AnyObjective
    plan: ExecutionPlan
    device: torch.device
    seed: int
    frozen: FrozenModel | None = None
    """The model that the objective compares with, if it needs one."""
    reports_layer_norms: bool = False

    def step(self, number: int, batch: Batch, optimizer: Optimizer, lr: float, admits: Guard | None = None) -> Metrics:
        """Train on `batch`, unless `admits` objects to the update. Return the metrics, which stay on the device."""
        self._seed_dropout(number)
        loss_scale = optimizer.loss_scale.scale.clone() if optimizer.loss_scale else None
        gradients, metrics = self.gradients(batch, loss_scale)
        squares = self.strategy.sum_over_shards(squared_norms(gradients))
        if loss_scale is not None:
            squares = squares / loss_scale.square()
            metrics["loss_scale"] = loss_scale
        metrics["grad_norm"] = squares.sum().sqrt()
        if admits is None or admits(gradients, metrics):
            optimizer.step(gradients, metrics["grad_norm"], metrics["loss"], lr)
            self.forward.weights_changed()
        else:
            optimizer.skipped += 1
        if self.reports_layer_norms:
            metrics |= layer_norms(self.strategy.weights, squares)
        return metrics | {"skipped": optimizer.skipped.clone()}

    def gradients(self, batch: Batch, loss_scale: Tensor | None = None) -> tuple[list[Tensor], Metrics]:
        """Return the gradients of the batch's mean loss, times `loss_scale`, and the means of the objective's metrics.

        A mixture of experts also learns from its balancing loss, which is reported apart from `loss`.
        """
        balancing = self.forward.balancing
        names = self.objective.reported.names
        if balancing:
            names += ("balancing_loss",)
        total_weight = max(batch.weight or sum(map(self.objective.weight_of, batch.examples)), 1)
        means = torch.zeros(len(names), device=self.device)
        self.strategy.zero_gradients()
        micro_batches = self.own_micro_batches(batch)
        for number, micro_batch in enumerate(micro_batches, 1):
            sums = self.strategy.call(partial(self._summed_metrics, micro_batch))
            parts_of_means = sums * (0.0 if micro_batch.is_filler else 1 / total_weight)
            loss = parts_of_means[0]
            if balancing:
                loss = loss + balancing.coefficient * parts_of_means[-1]
            if loss_scale is not None:
                loss = loss * loss_scale
            self.strategy.backward(loss, last=number == len(micro_batches))
            means += parts_of_means.detach()
        # The gradients come first: some of their sums may have begun, and all ranks must keep one order of collectives.
        gradients = self.strategy.gradients()
        return gradients, dict(zip(names, self.sum_over_ranks(means).unbind(), strict=True))

    def own_micro_batches(self, batch: Batch) -> list[Batch]:
        """Divide a step's batch among the ranks, and return this rank's micro-batches."""
        pads = BACKENDS[self.plan.kernels].pads
        by_rank = split_step(batch, self.strategy.ranks, self.plan.micro_batch_tokens, pads=pads)
        return self.strategy.own_micro_batches(by_rank)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return them."""
        if self.strategy.ranks > 1:
            dist.all_reduce(values)
        return values

    def _summed_metrics(self, micro_batch: Batch) -> Tensor:
        """Run the forward pass, and return the sum of each reported metric, followed by any balancing loss.

        Each sample's balancing loss counts by that sample's weight in the objective.
        """
        with self.forward.balancing_losses() as passes:
            values = self.objective.compute_loss(self.forward, micro_batch, self.frozen)
        sums = [values[name].sum() for name in self.objective.reported.names]
        if passes:
            weights = [self.objective.weight_of_sample(sample) for samples, _ in passes for sample in samples]
            balancing_losses = torch.cat([losses for _, losses in passes])
            sums.append((balancing_losses * to_device(torch.tensor(weights), self.device)).sum())
        return torch.stack(sums)

    def _seed_dropout(self, step: int) -> None:
        """Seed torch by the step and the rank, so that nothing that runs between steps can change dropout's masks."""
        seed = int(np.random.SeedSequence([self.seed, step, self.strategy.rank]).generate_state(1)[0])
        hardware_of(self.device).seed(seed)
