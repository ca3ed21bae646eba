"""The output layer and cross-entropy as one step, which never holds more than a chunk of logits."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from outlast.devices.allocator import scratch
from outlast.kernels.cpu.matmul import OWN, MatmulLibraries, matmul, weight_gradient
from outlast.kernels.cpu.native import call

LOGITS_AT_ONCE = 2**24  # in fp32
# oneDNN, which takes the matmuls that our kernel does not, generates and keeps code for each shape that it meets. So
# counts of tokens are rounded up to a multiple.
TOKEN_MULTIPLE = 16


def chunk_size(tokens: int, vocabulary: int, on_gpu: bool = False, itemsize: int = 4) -> int:
    """Even chunks. Each reads the whole output layer, so a large vocabulary does not make them tiny."""
    chunks = max(1, -(-tokens // max(256, LOGITS_AT_ONCE * (8 if on_gpu else 1) * 4 // itemsize // vocabulary)))
    return max(1, -(-tokens // (chunks * TOKEN_MULTIPLE))) * TOKEN_MULTIPLE


class HeadLoss(Function):
    """Each token's loss, or if `summed` their sum. `copy` is `weight` in the dtype of `states`.

    Gradients are made in the forward pass, while the logits are at hand, and later only scaled. The weight's gradient
    is a sum over tokens, so a trained weight needs `summed`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        copy: Tensor,
        targets: Tensor,
        summed: bool,
        learn: bool,
        by: MatmulLibraries = OWN,
    ) -> Tensor:
        count, size = len(states), chunk_size(len(states), len(copy), itemsize=copy.itemsize)
        if count and int(targets.max()) >= len(copy):
            raise IndexError(f"token {int(targets.max())} is outside the model's vocabulary of {len(copy)}")
        states = functional.pad(states, (0, 0, 0, -count % size))
        losses, d_states = torch.empty(count), torch.empty_like(states)
        d_weight, to_weight = None, learn and weight.requires_grad
        assert summed or not to_weight
        for start in range(0, count, size):
            chunk, real = states[start : start + size], min(size, count - start)
            logits = matmul(chunk, copy.T, by=by.forward)
            given = logits, targets[start:], losses[start:], scratch(len(copy))
            call("cross_entropy", logits.dtype, real, len(copy), learn, *given)
            if learn:
                d_states[start : start + size] = matmul(logits, copy, by=by.to_input)
            if to_weight:
                d_weight = weight_gradient(logits, chunk, d_weight, by.to_weight)
            del logits  # so that the next chunk's take their memory
        ctx.save_for_backward(d_states[:count], d_weight)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_weight = ctx.saved_tensors
        d_weight = None if d_weight is None else d_weight.mul_(d_losses)
        return d_states.float().mul(d_losses.reshape(-1, 1)), d_weight, None, None, None, None, None
