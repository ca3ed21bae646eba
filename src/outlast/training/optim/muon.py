"""Muon (Jordan et al. 2024): a hidden matrix moves along its orthogonalized momentum.

torch's own cannot be used: it orthogonalizes only in bf16, takes no shards or stacks of experts, and cannot skip a step
without waiting for the host.
"""

import re
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from outlast.training.parallel.strategies import local

MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The size of AdamW's usual update, so that one rate and one weight decay serve both (Liu et al. 2025).
_UPDATE_RMS = 0.2


def is_hidden(name: str, weight: Tensor) -> bool:
    """A matrix, or a stack of them, that multiplies the activations within a block."""
    is_other = re.search(r"conv1?d?\.weight|embed|A_log|bias", name)
    return weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1 and bool(re.search(r"\.\d+\.", name)) and not is_other


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """By Newton-Schulz iterations, which bring the singular values near 1."""
    (a, b, c), is_tall = _QUINTIC, matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if is_tall else matrices).to(dtype)
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)).reshape(-1, *x.shape[-2:])
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(matrices.shape).contiguous()


def step(
    rows: list[tuple[Tensor, Tensor, Tensor]],
    lr: float,
    decay: float,
    scale: Tensor | None,
    skip: Tensor,
    dtype: torch.dtype,
) -> None:
    """A collective. Each row is a weight, this rank's gradient of it times `scale`, and its momentum."""
    rate, share = lr * ~skip, (1 - MOMENTUM) * ~skip
    for _, gradient, momentum in rows:
        (gradient if scale is None else gradient.div_(scale)).masked_fill_(skip, 0)
        gradient.lerp_(local(momentum).lerp_(gradient, share), MOMENTUM)  # Nesterov's
    # Ranks work at once on matrices of like size.
    by_size = sorted(((weight, gradient) for weight, gradient, _ in rows), key=lambda row: row[0].numel())
    for weight, update in _shared_out(by_size, dtype):
        local(weight).mul_(1 - rate * decay).addcmul_(update, rate, value=-_UPDATE_RMS * max(weight.shape[-2:]) ** 0.5)


def _shared_out(rows: list[tuple[Tensor, Tensor]], dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Each weight with this rank's part of its update. One rank orthogonalizes it, and sends it to the others."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for start in range(0, len(rows), ranks):
        turn, own = rows[start : start + ranks], torch.empty(0)
        for owner, (weight, part) in enumerate(turn):
            whole = _whole(weight, part.to(dtype))
            own = whole if owner == rank else own
        own = orthogonalized(own, dtype) if rank < len(turn) else own
        for owner, (weight, part) in enumerate(turn):
            update = own if owner == rank else part.new_empty(weight.shape, dtype=dtype)
            if ranks > 1:
                dist.broadcast(update, owner)
            if isinstance(weight, DTensor):
                update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
            yield weight, update


def _whole(weight: Tensor, part: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return part
    mesh, placements = weight.device_mesh, weight.placements
    return DTensor.from_local(part, mesh, placements, shape=weight.shape, stride=weight.stride()).full_tensor()
