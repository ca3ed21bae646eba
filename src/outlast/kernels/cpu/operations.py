"""The C kernels as differentiable functions. Each takes and gives [tokens, ...] in one dtype, bf16 or fp32."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from outlast.devices.allocator import empty_activations_like, scratch
from outlast.kernels.cpu.native import call
from outlast.kernels.cpu.prefixes import SharedPack


class AddAndNorm(Function):
    """Returns `x + branch`, and the RMSNorm of that sum over the last dimension. With no branch, the sum is None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor | None, Tensor]:
        total = x if branch is None else empty_activations_like(x)
        y = empty_activations_like(x)
        weight = weight.float()
        width = len(weight)
        ctx.settings = (x.numel() // width, width, float(eps))
        call("norm_forward", x.dtype, *ctx.settings, x, branch, weight, total, y)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return (None, y) if branch is None else (total, y)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_y: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        _, branch_needs_gradient, weight_needs_gradient, _ = ctx.needs_input_grad
        d_x = empty_activations_like(total)
        d_weight_by_thread = torch.zeros(torch.get_num_threads(), len(weight)) if weight_needs_gradient else None
        d_y = d_y.contiguous()
        call("norm_backward", total.dtype, *ctx.settings, total, weight, d_y, d_total, d_x, d_weight_by_thread)
        d_branch = d_x if branch_needs_gradient else None
        d_weight = None if d_weight_by_thread is None else d_weight_by_thread.sum(0)
        return d_x, d_branch, d_weight, None


class Swiglu(Function):
    """Returns `silu(gate) * up`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = empty_activations_like(gate)
        call("swiglu_forward", gate.dtype, *gate.shape, gate, up, y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = empty_activations_like(gate)
        d_up = empty_activations_like(up)
        call("swiglu_backward", gate.dtype, *gate.shape, gate, up, d_y.contiguous(), d_gate, d_up)
        return d_gate, d_up


class Attention(Function):
    """Applies the rotary embedding to q and k, and returns causal attention within each sample of a pack.

    q, k, v and the result are [slots, heads, width]. `cos` and `sin` are [slots, rotary width], in fp32.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        pack: SharedPack,
        scale: float,
        window: int | None,
    ) -> Tensor:
        slots, heads, width = q.shape
        key_heads = k.shape[1]
        # The kernel works in buffers that each hold one head of one sample, padded in both directions.
        buffer_size = _round_up(pack.longest, 32) * _round_up(width, 32)
        window = window or pack.longest + 32  # Without a window, use one that is longer than any padded sample.
        sizes = (len(pack.borrowed), heads, key_heads, width, cos.shape[1], window, buffer_size)
        ctx.settings = (*sizes, float(scale), pack.starts, pack.borrowed, pack.slots, cos, sin)
        ctx.buffer_size = buffer_size
        ctx.pack = pack
        out = empty_activations_like(q)
        log_totals = torch.empty(slots, heads)
        call("attention_forward", q.dtype, *ctx.settings, q, k, v, scratch(4 * buffer_size), out, log_totals)
        ctx.save_for_backward(q, k, v, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_totals = ctx.saved_tensors
        pack: SharedPack = ctx.pack
        slots, heads, width = q.shape
        key_heads = k.shape[1]
        # One task for all the query heads that share a key head is less work, unless that leaves threads idle.
        has_enough_tasks = len(pack.borrowed) * key_heads >= 4 * torch.get_num_threads()
        tasks_per_sample = key_heads if has_enough_tasks else heads
        d_q = empty_activations_like(q)
        d_k_parts, d_v_parts = q.new_empty(2, len(pack.slots), tasks_per_sample, width)
        inputs = (q, k, v, scratch(7 * ctx.buffer_size), out, log_totals, d_out.contiguous())
        division = (heads // tasks_per_sample, pack.gradient_rows)
        call("attention_backward", q.dtype, *ctx.settings, *inputs, *division, d_q, d_k_parts, d_v_parts)

        def add_up(parts: Tensor) -> Tensor:
            """Sum the parts of a gradient that different tasks wrote: over query heads, then over borrowers."""
            if tasks_per_sample != key_heads:
                parts = parts.unflatten(1, (key_heads, -1)).sum(2)
            return parts[:slots].index_add_(0, pack.slots_of_extra_rows, parts[slots:])

        return d_q, add_up(d_k_parts), add_up(d_v_parts), None, None, None, None, None


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
