"""One fused update that also clips, and skips a step that is not finite, without waiting for the host."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from outlast.job.settings.training import Train
from outlast.training.optim import muon
from outlast.training.parallel.strategies import local


class Rule(NamedTuple):
    update: Callable[..., None]
    """Takes `train`, then lists of weights, gradients, counts of updates and each moment, then torch's keywords."""
    moments: Callable[[Train], tuple[str, ...]]
    settings: tuple[str, ...]
    """The keys of `train` that only it reads."""
    lr_scale: float = 1
    """Of its default rate over AdamW's."""
    orthogonalizes: bool = False
    """Whether Muon takes the hidden matrices, with their first moment alone, and leaves `update` the rest."""


def _adamw(train: Train, weights: Any, grads: Any, updates: Any, first: Any, second: Any, **shared: Any) -> None:
    beta1, beta2 = train.betas
    adamw(weights, grads, first, second, [], updates, beta1=beta1, beta2=beta2, eps=train.eps, amsgrad=False, **shared)


def _sgd(train: Train, weights: Any, grads: Any, updates: Any, buffers: Any = None, **shared: Any) -> None:
    buffers = buffers or [None] * len(weights)
    sgd(weights, grads, buffers, momentum=train.momentum, dampening=0, nesterov=False, **shared)


OPTIMIZERS = {
    "adamw": Rule(_adamw, lambda train: ("exp_avg", "exp_avg_sq"), ("betas", "eps")),
    "muon": Rule(_adamw, lambda train: ("exp_avg", "exp_avg_sq"), ("betas", "eps"), lr_scale=3, orthogonalizes=True),
    # AdamW moves each weight by about lr; a clipped SGD step shares lr among all of them.
    "sgd": Rule(_sgd, lambda train: ("momentum",) if train.momentum else (), ("momentum",), lr_scale=100),
}


class LossScale:
    """fp16 would round small gradients to zero, so the loss is multiplied by as much as does not overflow."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self.state = {"scale": self.scale, "good_steps": torch.zeros((), dtype=torch.int32, device=device)}

    def update(self, overflowed: Tensor) -> None:
        """Halves it after an overflow, down to 1, and doubles it after 2,000 steps without one."""
        torch._amp_update_scale_(self.scale, self.state["good_steps"], overflowed.float(), 2.0, 0.5, 2000)
        self.scale.clamp_(min=1)


class Optimizer:
    """State is keyed by the weights' names and shaped like them, so any layout of ranks can load it."""

    def __init__(
        self, weights: Mapping[str, Tensor], train: Train, device: torch.device, precision: str = "fp32"
    ) -> None:
        self.weights, self.train = weights, train
        self.loss_scale = LossScale(device) if precision == "fp16" else None
        rule, self._dtype = OPTIMIZERS[train.optimizer], torch.bfloat16 if precision == "bf16" else torch.float32
        self._hidden = {name for name, it in weights.items() if rule.orthogonalizes and muon.is_hidden(name, it)}
        self.moments = {
            kind: {name: torch.zeros_like(it) for name, it in weights.items() if not (order and name in self._hidden)}
            for order, kind in enumerate(rule.moments(train))
        }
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
        """Apply this rank's `gradients`, in the order of the weights. `norm` and `loss` are over all ranks.

        Only the gradients carry the loss scale.
        """
        train = self.train
        skip = is_fault = ~(norm + loss).isfinite()
        scale = (norm / train.clip_norm).clamp(min=1) if train.clip_norm else None
        if self.loss_scale:
            # Finding the scale takes some overflows, which are no sign of divergence.
            is_fault = skip & (~loss.isfinite() | (self.loss_scale.scale <= 1))
            scale = self.loss_scale.scale * (1 if scale is None else scale)
            self.loss_scale.update(skip)
        shared = {"lr": lr, "fused": True, "maximize": False, "found_inf": skip.float(), "grad_scale": scale}
        hidden, others = [], []
        for (name, weight), gradient, updates in zip(self.weights.items(), gradients, self.updates, strict=True):
            moments = [kind[name] for kind in self.moments.values() if name in kind]
            if name in self._hidden:
                hidden.append((weight, gradient, moments[0]))
            else:
                others.append((local(weight), gradient, updates, *map(local, moments)))
        if hidden:
            muon.step(hidden, lr, train.weight_decay, scale, skip, self._dtype)
        for decays in (True, False):
            rows = [row for row in others if (row[0].ndim > 1) == decays and row[0].numel()]
            if rows:
                shared["weight_decay"] = train.weight_decay if decays else 0.0
                OPTIMIZERS[train.optimizer].update(train, *map(list, zip(*rows, strict=True)), **shared)
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(is_fault)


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
