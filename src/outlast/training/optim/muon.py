"""Muon (Jordan et al. 2024): a hidden matrix moves along its orthogonalized momentum.

torch's own Muon cannot be used: it orthogonalizes only in bf16, takes no shards or stacks of experts, and cannot skip
a step without waiting for the host.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from outlast.training.parallel.tensors import local_part

MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The size of AdamW's usual update, so that one rate and one weight decay serve both (Liu et al. 2025).
_UPDATE_RMS = 0.2


class Matrix(NamedTuple):
    """A weight that Muon updates, with this rank's part of its gradient, and its momentum."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


def is_hidden_matrix(name: str, weight: Tensor) -> bool:
    """Return whether a weight is a matrix, or a stack of matrices, that multiplies the activations within a block."""
    is_matrix = weight.ndim in (2, 3) and min(weight.shape[-2:]) > 1
    is_in_block = re.search(r"\.\d+\.", name) is not None
    has_other_use = re.search(r"conv1?d?\.weight|embed|A_log|bias", name) is not None
    return is_matrix and is_in_block and not has_other_use


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrices` with their singular values brought near 1, by Newton-Schulz iterations in `dtype`."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    # The Gram matrix of the wide form is the smaller one.
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if is_tall else matrices).to(dtype)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x = x.reshape(-1, *x.shape[-2:])
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return (x.mT if is_tall else x).reshape(matrices.shape).contiguous()


def step(
    matrices: list[Matrix],
    lr: float,
    weight_decay: float,
    gradient_scale: Tensor | None,
    skip: Tensor,
    dtype: torch.dtype,
) -> None:
    """Apply one Muon update to each matrix, in place. Every rank must call this.

    The gradients are first divided by `gradient_scale`, and are overwritten. If the boolean tensor `skip` is true, no
    weight or momentum changes; it is used as a factor so that the host never has to read it.
    """
    rate = lr * ~skip
    gradient_share = (1 - MOMENTUM) * ~skip
    for _, gradient, momentum in matrices:
        if gradient_scale is not None:
            gradient.div_(gradient_scale)
        gradient.masked_fill_(skip, 0)
        updated_momentum = local_part(momentum).lerp_(gradient, gradient_share)
        gradient.lerp_(updated_momentum, MOMENTUM)  # Nesterov momentum
    # Ranks work at once on matrices of like size.
    by_size = sorted(matrices, key=lambda matrix: matrix.weight.numel())
    for weight, update in _orthogonalize_over_ranks(by_size, dtype):
        update_scale = _UPDATE_RMS * max(weight.shape[-2:]) ** 0.5
        local_part(weight).mul_(1 - rate * weight_decay).addcmul_(update, rate, value=-update_scale)


def _orthogonalize_over_ranks(matrices: list[Matrix], dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each weight with this rank's part of its orthogonalized gradient.

    In each round every rank orthogonalizes one whole matrix, and then broadcasts the result to the others.
    """
    rank = dist.get_rank() if dist.is_initialized() else 0
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    for start in range(0, len(matrices), ranks):
        this_round = matrices[start : start + ranks]
        assigned = torch.empty(0)
        for owner, (weight, gradient, _) in enumerate(this_round):
            whole = _gather(weight, gradient.to(dtype))
            if owner == rank:
                assigned = whole
        if rank < len(this_round):
            assigned = orthogonalized(assigned, dtype)
        for owner, (weight, gradient, _) in enumerate(this_round):
            update = assigned if owner == rank else gradient.new_empty(weight.shape, dtype=dtype)
            if ranks > 1:
                dist.broadcast(update, owner)
            if isinstance(weight, DTensor):
                update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
            yield weight, update


def _gather(weight: Tensor, part: Tensor) -> Tensor:
    """Return the whole tensor from each rank's `part`, which is sharded as `weight` is. Every rank must call this."""
    if not isinstance(weight, DTensor):
        return part
    sharded = DTensor.from_local(
        part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
    return sharded.full_tensor()
