"""One fused update that also clips, and skips a step that is not finite, without waiting for the host."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from outlast.devices.hardware import is_gpu
from outlast.devices.transfers import PendingRead
from outlast.job.settings.training import Train
from outlast.training.optim import muon
from outlast.training.parallel.tensors import local_part


class _Slot(NamedTuple):
    """This rank's part of one weight, with its gradient and its optimizer state."""

    weight: Tensor
    gradient: Tensor
    update_count: Tensor
    buffers: list[Tensor]


@dataclass(frozen=True)
class UpdateRule:
    """One value of `train.optimizer`."""

    update: Callable[..., None]
    """Updates weights in place. It takes `train` and the weights' slots, then keywords of torch's fused optimizers."""
    buffer_names: Callable[[Train], tuple[str, ...]]
    """Returns the names of the running averages that it keeps for each weight. Checkpoints use these names."""
    settings: tuple[str, ...]
    """The keys of `train` that only this optimizer reads."""
    lr_scale: float = 1
    """Its default learning rate, as a multiple of AdamW's."""
    uses_muon: bool = False
    """Whether Muon takes the hidden matrices, with only the first of their buffers, and leaves `update` the rest."""


def _adamw_update(train: Train, slots: Sequence[_Slot], **fused_options: Any) -> None:
    beta1, beta2 = train.betas
    adamw(
        [slot.weight for slot in slots],
        [slot.gradient for slot in slots],
        [slot.buffers[0] for slot in slots],
        [slot.buffers[1] for slot in slots],
        [],
        [slot.update_count for slot in slots],
        beta1=beta1,
        beta2=beta2,
        eps=train.eps,
        amsgrad=False,
        **fused_options,
    )


def _adamw_buffers(train: Train) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq")


def _sgd_update(train: Train, slots: Sequence[_Slot], **fused_options: Any) -> None:
    sgd(
        [slot.weight for slot in slots],
        [slot.gradient for slot in slots],
        [slot.buffers[0] if slot.buffers else None for slot in slots],
        momentum=train.momentum,
        dampening=0,
        nesterov=False,
        **fused_options,
    )


def _sgd_buffers(train: Train) -> tuple[str, ...]:
    return ("momentum",) if train.momentum else ()


OPTIMIZERS = {
    "adamw": UpdateRule(_adamw_update, _adamw_buffers, ("betas", "eps")),
    "muon": UpdateRule(_adamw_update, _adamw_buffers, ("betas", "eps"), lr_scale=3, uses_muon=True),
    # AdamW moves each weight by about lr; a clipped SGD step shares lr among all of them.
    "sgd": UpdateRule(_sgd_update, _sgd_buffers, ("momentum",), lr_scale=100),
}


class LossScale:
    """fp16 would round small gradients to zero, so the loss is multiplied by as much as does not overflow."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), 2.0**16, device=device)
        self.state = {"scale": self.scale, "good_steps": torch.zeros((), dtype=torch.int32, device=device)}

    def update(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow, down to 1, and double it after 2,000 steps without one."""
        torch._amp_update_scale_(self.scale, self.state["good_steps"], overflowed.float(), 2.0, 0.5, 2000)
        self.scale.clamp_(min=1)


class Optimizer:
    """Updates the trained weights by the job's `train.optimizer`.

    Its state is keyed by the weights' names and shaped like them, so any number of ranks, sharded or not, can load it.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], train: Train, device: torch.device, precision: str = "fp32"
    ) -> None:
        self.weights = weights
        self._train = train
        self._rule = OPTIMIZERS[train.optimizer]
        self._muon_dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._muon_names = set()
        if self._rule.uses_muon:
            self._muon_names = {name for name, weight in weights.items() if muon.is_hidden_matrix(name, weight)}
        self.buffers = self._zero_buffers()
        """The running averages, by their kind and then by the weight's name."""
        # The fused kernel wants a count of updates for each weight.
        self.updates = torch.zeros(len(weights), device=device)
        self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self.loss_scale = LossScale(device) if precision == "fp16" else None
        self._earlier_skips: PendingRead | None = None

    @property
    def state(self) -> dict[str, Tensor | dict[str, Tensor]]:
        """The tensors that a checkpoint saves, and loads into in place. The loss scale is saved apart from them."""
        counts = {"updates": self.updates, "skipped": self.skipped, "skipped_in_a_row": self.skipped_in_a_row}
        return {**self.buffers, **counts}

    def is_stuck(self, updates: int, wait: bool) -> bool:
        """Return whether at least the last `updates` updates were all skipped for not being finite.

        Reading the count from a GPU makes the host wait. Unless `wait` is set, it is therefore read only if the count
        that the previous call queued for copying shows a skipped update, and otherwise the answer is False.
        """
        if is_gpu(self.skipped.device) and not wait:
            earlier = self._earlier_skips
            self._earlier_skips = PendingRead(self.skipped_in_a_row)
            if earlier is None or not earlier.wait():
                return False
        return bool(self.skipped_in_a_row >= updates)

    @torch.no_grad()
    def step(self, gradients: list[Tensor], norm: Tensor, loss: Tensor, lr: float) -> None:
        """Clip and apply this rank's `gradients`, which are in the order of the weights. Every rank must call this.

        `norm` and `loss` are over all ranks. If either is not finite, the update is skipped and counted. Under fp16,
        only the gradients carry the loss scale.
        """
        skip = ~(norm + loss).isfinite()
        is_divergence = skip
        clip_norm = self._train.clip_norm
        gradient_scale = (norm / clip_norm).clamp(min=1) if clip_norm else None
        if self.loss_scale:
            # Finding the loss scale takes some overflows, which are no sign of divergence.
            is_divergence = skip & (~loss.isfinite() | (self.loss_scale.scale <= 1))
            gradient_scale = self.loss_scale.scale * (1 if gradient_scale is None else gradient_scale)
            self.loss_scale.update(skip)
        self._update(gradients, lr, gradient_scale, skip)
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(is_divergence)

    def _update(self, gradients: list[Tensor], lr: float, gradient_scale: Tensor | None, skip: Tensor) -> None:
        """Move every weight by its gradient over `gradient_scale`, unless the boolean tensor `skip` is true."""
        muon_matrices = []
        slots = []
        for (name, weight), gradient, count in zip(self.weights.items(), gradients, self.updates, strict=True):
            buffers = [by_name[name] for by_name in self.buffers.values() if name in by_name]
            if name in self._muon_names:
                muon_matrices.append(muon.Matrix(weight, gradient, buffers[0]))
            elif local_part(weight).numel():  # A rank's shard of a small weight may be empty.
                slots.append(_Slot(local_part(weight), gradient, count, [local_part(buffer) for buffer in buffers]))
        if muon_matrices:
            muon.step(muon_matrices, lr, self._train.weight_decay, gradient_scale, skip, self._muon_dtype)

        options = {"lr": lr, "fused": True, "maximize": False, "found_inf": skip.float(), "grad_scale": gradient_scale}
        matrices = [slot for slot in slots if slot.weight.ndim > 1]
        vectors = [slot for slot in slots if slot.weight.ndim <= 1]
        if matrices:
            self._rule.update(self._train, matrices, weight_decay=self._train.weight_decay, **options)
        if vectors:
            self._rule.update(self._train, vectors, weight_decay=0.0, **options)

    def _zero_buffers(self) -> dict[str, dict[str, Tensor]]:
        """Return new running averages for every weight. A matrix that Muon takes gets only the first kind."""
        buffers = {}
        for number, kind in enumerate(self._rule.buffer_names(self._train)):
            names = [name for name in self.weights if number == 0 or name not in self._muon_names]
            buffers[kind] = {name: torch.zeros_like(self.weights[name]) for name in names}
        return buffers


def squared_norms(gradients: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(gradients)).square()


def layer_norms(weights: Mapping[str, Tensor], squares: Tensor) -> dict[str, Tensor]:
    """Return the gradient norm of each layer, as metrics, from `squares`: the squared gradient norm of each weight."""
    squares_by_layer = defaultdict(list)
    for name, square in zip(weights, squares.unbind(), strict=True):
        squares_by_layer[_layer_of(name)].append(square)
    return {f"grad_norm/{layer}": torch.stack(parts).sum().sqrt() for layer, parts in squares_by_layer.items()}


def _layer_of(weight_name: str) -> str:
    """Return the numbered block that a weight is in, such as `layers.3`, or else its module, such as `embed_tokens`."""
    if block := re.search(r"\w+\.\d+(?=\.)", weight_name):
        return block[0]
    module_path = re.sub(r"\.(lora_\w+|weight|bias)\b.*", "", weight_name)
    return module_path.rpartition(".")[2]
