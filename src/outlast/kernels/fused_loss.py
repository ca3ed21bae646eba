"""The output layer and cross-entropy as one step, for the packed backend on any device.

The gradients are computed in the forward pass, while each chunk's logits are at hand, so no logits are kept or computed
again. `cpu/losses.py` does the same with our own matmuls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from outlast.devices.hardware import is_gpu
from outlast.kernels.cpu.losses import chunk_size

ChunkCrossEntropy = Callable[[Tensor, Tensor, float | None], tuple[Tensor, Tensor | None]]
"""Takes a chunk's logits, which it may overwrite, its targets, and a scale for the gradient or None for no gradient.

Returns each token's loss in fp32, and the scaled gradient of the sum of the losses in the dtype of the logits.
"""
_FP16_GRADIENT_SCALE = 1024.0
"""The step's loss scale comes only in the backward pass. Without this one, fp16 would lose probabilities below 1e-7."""


class FusedLoss(Function):
    """Multiplies hidden states by the output layer's weight in their dtype, and returns the losses or their sum.

    If the weight is trained, the losses must be `summed`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        targets: Tensor,
        summed: bool,
        is_grad_enabled: bool,
        cross_entropy: ChunkCrossEntropy,
    ) -> Tensor:
        wants_gradients = is_grad_enabled and (states.requires_grad or weight.requires_grad)
        ctx.scale = _FP16_GRADIENT_SCALE if states.dtype == torch.float16 else 1.0
        gradient_scale = ctx.scale if wants_gradients else None
        losses = torch.empty(len(states), device=states.device)
        d_states = torch.empty_like(states) if wants_gradients else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if wants_gradients and weight.requires_grad else None
        assert summed or d_weight is None

        weight = weight.to(states.dtype)
        size = chunk_size(len(states), len(weight), is_gpu(states.device))
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            chunk = states[rows]
            losses[rows], d_logits = cross_entropy(chunk @ weight.T, targets[rows], gradient_scale)
            if d_logits is not None and d_states is not None:
                torch.mm(d_logits, weight, out=d_states[rows])
            if d_logits is not None and d_weight is not None:
                _add_product(d_weight, d_logits.T, chunk)
            del d_logits  # The next chunk's logits can then take its memory.
        ctx.save_for_backward(d_states, d_weight)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_weight = ctx.saved_tensors
        factors = d_losses / ctx.scale
        if d_weight is not None:
            d_weight.mul_(factors)
        return d_states * factors.reshape(-1, 1), d_weight, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to an fp32 `total`. In fp16 the product could overflow, and no loss scale would cure that."""
    if left.dtype == torch.bfloat16:
        total.add_(left @ right)
    elif left.dtype == torch.float16 and is_gpu(left.device):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())
