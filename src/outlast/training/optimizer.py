"""One fused update that also clips, and skips a step that is not finite, without waiting for the host."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from outlast.job.training_settings import Train
from outlast.training.parallel import local


class Optimizer:
    """State is keyed by the weights' names and shaped like them, so any layout of ranks can load it."""

    def __init__(self, weights: Mapping[str, Tensor], train: Train, device: torch.device) -> None:
        self.weights, self.train = weights, train
        moments = ("exp_avg", "exp_avg_sq") if train.optimizer == "adamw" else ("momentum",) if train.momentum else ()
        self.moments = {kind: {name: torch.zeros_like(weight) for name, weight in weights.items()} for kind in moments}
        # The fused kernel wants a count of updates for each weight.
        self.updates = torch.zeros(len(weights), device=device)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self._glimpse: tuple[Tensor, torch.cuda.Event] | None = None

    @property
    def state(self) -> dict[str, Any]:
        counts = {"updates": self.updates, "skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}
        return self.moments | counts

    def is_stuck(self, updates: int, wait: bool) -> bool:
        """Whether that many in a row were skipped. A GPU is waited for only if the call before this saw one skipped."""
        if self.skipped.is_cuda and not wait:
            count = self.skipped_in_a_row.to("cpu", non_blocking=True)
            earlier, self._glimpse = self._glimpse, (count, torch.cuda.current_stream().record_event())
            if earlier:
                earlier[1].synchronize()
            if not earlier or not earlier[0]:
                return False
        return bool(self.skipped_in_a_row >= updates)

    @torch.no_grad()
    def step(self, gradients: list[Tensor], norm: Tensor, loss: Tensor, lr: float) -> None:
        """Apply this rank's `gradients`, in the order of the weights. `norm` and `loss` are over all ranks."""
        train = self.train
        skip = ~(norm + loss).isfinite()
        shared: dict[str, Any] = {
            "lr": lr,
            "fused": True,
            "maximize": False,
            "found_inf": skip.float(),
            "grad_scale": (norm / train.clip_norm).clamp(min=1) if train.clip_norm else None,
        }
        weights = [local(weight) for weight in self.weights.values()]
        moments = [[local(moment) for moment in kind.values()] for kind in self.moments.values()]
        columns = [weights, gradients, list(self.updates.unbind()), *moments]
        for decays in (True, False):
            rows = [row for row in zip(*columns, strict=True) if (row[0].ndim > 1) == decays and row[0].numel()]
            if not rows:
                continue
            group, grads, updates, *averages = map(list, zip(*rows, strict=True))
            shared["weight_decay"] = train.weight_decay if decays else 0.0
            if train.optimizer == "adamw":
                (first, second), (beta1, beta2) = averages, train.betas
                shared |= {"beta1": beta1, "beta2": beta2, "eps": train.eps, "amsgrad": False}
                adamw(group, grads, first, second, [], updates, **shared)
            else:
                buffers = averages[0] if averages else [None] * len(group)
                sgd(group, grads, buffers, momentum=train.momentum, dampening=0, nesterov=False, **shared)
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(skip)


def squared_norms(gradients: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(gradients)).square()


def layer_norms(weights: Mapping[str, Tensor], squares: Tensor) -> dict[str, Tensor]:
    """The gradient norm of each numbered block (`layers.3`), and of each module outside one (`embed_tokens`)."""
    layers = defaultdict(list)
    for name, square in zip(weights, squares.unbind(), strict=True):
        block = re.search(r"\w+\.\d+(?=\.)", name)
        module = re.sub(r"\.(lora_\w+|weight|bias)\b.*", "", name).rpartition(".")[2]
        layers[block[0] if block else module].append(square)
    return {f"grad_norm/{layer}": torch.stack(parts).sum().sqrt() for layer, parts in layers.items()}
