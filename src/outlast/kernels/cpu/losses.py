"""The output layer and cross-entropy as one step, which never holds more than a chunk of logits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from outlast.devices.allocator import scratch
from outlast.kernels.cpu.matmul import MatmulLibraries, matmul, weight_gradient
from outlast.kernels.cpu.native import call

LOGITS_AT_ONCE = 2**24
"""About how many fp32 logits a chunk has on a CPU. A GPU takes eight times as many."""
TOKEN_MULTIPLE = 16
"""Counts of tokens are rounded up to a multiple of this.

oneDNN, which takes the matmuls that our kernel does not, generates and keeps code for each shape that it meets.
"""
_SMALLEST_CHUNK_LIMIT = 256


def chunk_size(tokens: int, vocab_size: int, on_gpu: bool = False, itemsize: int = 4) -> int:
    """Return how many tokens to compute logits for at a time, so that the chunks are about equal and fit in memory.

    Each chunk reads the whole output layer, so even a very large vocabulary does not make the chunks tiny.
    """
    fp32_logits = 8 * LOGITS_AT_ONCE if on_gpu else LOGITS_AT_ONCE
    limit = max(_SMALLEST_CHUNK_LIMIT, fp32_logits * 4 // itemsize // vocab_size)
    chunks = max(1, math.ceil(tokens / limit))
    return max(1, math.ceil(tokens / (chunks * TOKEN_MULTIPLE))) * TOKEN_MULTIPLE


class LinearCrossEntropy(Function):
    """Applies the output layer to hidden states, and returns each token's cross-entropy or, if `summed`, their sum.

    `weight_copy` is `weight` in the dtype of `states`. If `wants_gradients`, the gradients are computed in the forward
    pass, while the logits are at hand, and the backward pass only scales them. The weight's gradient is then already a
    sum over tokens, so a weight that is trained needs `summed`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        weight_copy: Tensor,
        targets: Tensor,
        summed: bool,
        wants_gradients: bool,
        libraries: MatmulLibraries,
    ) -> Tensor:
        tokens = len(states)
        vocab_size = len(weight_copy)
        if tokens and int(targets.max()) >= vocab_size:
            raise IndexError(f"token {int(targets.max())} is outside the model's vocabulary of {vocab_size}")
        wants_weight_gradient = wants_gradients and weight.requires_grad
        assert summed or not wants_weight_gradient

        size = chunk_size(tokens, vocab_size, itemsize=weight_copy.itemsize)
        states = functional.pad(states, (0, 0, 0, -tokens % size))
        losses = torch.empty(tokens)
        d_states = torch.empty_like(states)
        d_weight = None
        for start in range(0, tokens, size):
            chunk = states[start : start + size]
            logits = matmul(chunk, weight_copy.T, library=libraries.forward)
            unpadded = min(size, tokens - start)
            # If gradients are wanted, the kernel replaces the logits with their gradient.
            tensors = (logits, targets[start:], losses[start:], scratch(vocab_size))
            call("cross_entropy", logits.dtype, unpadded, vocab_size, wants_gradients, *tensors)
            if wants_gradients:
                d_states[start : start + size] = matmul(logits, weight_copy, library=libraries.input_gradient)
            if wants_weight_gradient:
                d_weight = weight_gradient(logits, chunk, d_weight, libraries.weight_gradient)
            del logits, tensors  # The next chunk's logits can then take their memory.
        ctx.save_for_backward(d_states[:tokens], d_weight)
        return losses.sum() if summed else losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_weight = ctx.saved_tensors
        if d_weight is not None:
            d_weight.mul_(d_losses)
        return d_states.float().mul(d_losses.reshape(-1, 1)), d_weight, None, None, None, None, None
