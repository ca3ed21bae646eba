"""One optimizer step, however it is divided into ranks and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from outlast.data.sampling.batches import Batch, split_step
from outlast.kernels.forward import Forward
from outlast.kernels.packing import send
from outlast.training.objectives.base import Objective, Values
from outlast.training.optim.optimizer import Optimizer, layer_norms, squared_norms
from outlast.training.parallel.strategies import ParallelStrategy
from outlast.training.planning.execution import ExecutionPlan

Guard = Callable[[list[Tensor], Values], bool]


@dataclass(frozen=True)
class Learner:
    """Each method is a collective: every rank calls it with the same batch."""

    layout: ParallelStrategy
    forward: Forward
    objective: Objective
    tuning: ExecutionPlan
    device: torch.device
    seed: int
    reports_layer_norms: bool = False

    @property
    def strategy(self) -> ParallelStrategy:
        return self.layout

    def step(self, number: int, batch: Batch, optimizer: Optimizer, lr: float, admits: Guard | None = None) -> Values:
        """Train on `batch`, unless `admits` objects to its gradients and metrics. The metrics stay on the device."""
        self._seed_dropout(number)
        scale = optimizer.loss_scale.scale.clone() if optimizer.loss_scale else None
        gradients, metrics = self.gradients(batch, scale)
        squares = self.layout.over_shards(squared_norms(gradients))
        if scale is not None:
            squares, metrics["loss_scale"] = squares / scale.square(), scale
        metrics["grad_norm"] = squares.sum().sqrt()
        if not admits or admits(gradients, metrics):
            optimizer.step(gradients, metrics["grad_norm"], metrics["loss"], lr)
            self.forward.weights_changed()
        else:
            optimizer.skipped += 1
        if self.reports_layer_norms:
            metrics |= layer_norms(self.layout.weights, squares)
        return metrics | {"skipped": optimizer.skipped.clone()}

    def gradients(self, batch: Batch, scale: Tensor | None = None) -> tuple[list[Tensor], Values]:
        """The gradients of the batch's mean loss, times `scale`; and the means of the objective's metrics.

        A mixture of experts also learns from its balancing loss, which is reported apart from `loss`.
        """
        balancing = self.forward.balancing
        names = (*self.objective.metrics, "balancing_loss") if balancing else self.objective.metrics
        weight = max(batch.weight or sum(map(self.objective.weight, batch.examples)), 1)
        means = torch.zeros(len(names), device=self.device)
        self.layout.zero_gradients()
        share = self.share(batch)
        for count, part in enumerate(share, 1):
            shares = self.layout.call(partial(self._sums, part)) * (part.counts / weight)
            loss = shares[0] + balancing.coefficient * shares[-1] if balancing else shares[0]
            self.layout.backward(loss if scale is None else loss * scale, last=count == len(share))
            means += shares.detach()
        # The gradients first: some of their sums may have begun, and all ranks must keep one order.
        gradients = self.layout.gradients()
        return gradients, dict(zip(names, self.over_ranks(means).unbind(), strict=True))

    def over_ranks(self, values: Tensor) -> Tensor:
        if self.layout.ranks > 1:
            dist.all_reduce(values)
        return values

    def _sums(self, batch: Batch) -> Tensor:
        with self.forward.balancing_losses() as passes:
            values = self.objective.measure(self.forward, batch)
        sums = [values[name].sum() for name in self.objective.metrics]
        if passes:
            weights = torch.tensor([self.objective.row_weight(row) for rows, _ in passes for row in rows])
            sums.append((torch.cat([losses for _, losses in passes]) * send(weights, self.device)).sum())
        return torch.stack(sums)

    def share(self, batch: Batch) -> list[Batch]:
        split = split_step(batch, self.layout.ranks, self.tuning.micro_batch_tokens, self.tuning.kernels)
        return self.layout.share(split)

    def _seed_dropout(self, step: int) -> None:
        """Masks follow from the step alone, so nothing that runs between steps can change them."""
        seed = int(np.random.SeedSequence([self.seed, step, self.layout.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
