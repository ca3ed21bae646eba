"""The C kernels as differentiable functions. Each takes and gives [tokens, ...] in one dtype, bf16 or fp32."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from outlast.devices.allocator import like, scratch
from outlast.kernels.cpu.native import call
from outlast.kernels.cpu.prefixes import SharedPack


class AddAndNorm(Function):
    """`x + branch`, and its RMSNorm over the last dimension. Without a branch, the norm alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor | None, Tensor]:
        total, y, weight = x if branch is None else like(x), like(x), weight.float()
        ctx.sizes = x.numel() // len(weight), len(weight), float(eps)
        call("norm_forward", x.dtype, *ctx.sizes, x, branch, weight, total, y)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        return None if branch is None else total, y

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_y: Tensor) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        _, to_branch, to_weight, _ = ctx.needs_input_grad
        d_x = like(total)
        d_weight = torch.zeros(torch.get_num_threads(), len(weight)) if to_weight else None
        call("norm_backward", total.dtype, *ctx.sizes, total, weight, d_y.contiguous(), d_total, d_x, d_weight)
        return d_x, d_x if to_branch else None, None if d_weight is None else d_weight.sum(0), None


class Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = like(gate)
        call("swiglu_forward", gate.dtype, *gate.shape, gate, up, y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate, d_up = like(gate), like(up)
        call("swiglu_backward", gate.dtype, *gate.shape, gate, up, d_y.contiguous(), d_gate, d_up)
        return d_gate, d_up


class Attention(Function):
    """Rotary positions and causal attention within each row, on [tokens, heads, width]. `cos` and `sin` are fp32."""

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
        (_, heads, width), room = q.shape, -(-pack.longest // 32) * 32 * -(-q.shape[2] // 32) * 32
        sizes = len(pack.borrowed), heads, k.shape[1], width, cos.shape[1], window or pack.longest + 32, room
        ctx.room, ctx.pack = room, pack
        ctx.settings = *sizes, float(scale), pack.starts, pack.borrowed, pack.slots, cos, sin
        out, totals = like(q), torch.empty(q.shape[:2])
        call("attention_forward", q.dtype, *ctx.settings, q, k, v, scratch(4 * room), out, totals)
        ctx.save_for_backward(q, k, v, out, totals)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, totals), pack = ctx.saved_tensors, ctx.pack
        (tokens, heads, width), key_heads = q.shape, k.shape[1]
        # One task for all the heads that share their keys is less work, unless that leaves threads idle.
        groups = key_heads if len(pack.borrowed) * key_heads >= 4 * torch.get_num_threads() else heads
        d_q, (d_k, d_v) = like(q), q.new_empty(2, len(pack.slots), groups, width)
        given = q, k, v, scratch(7 * ctx.room), out, totals, d_out.contiguous(), heads // groups, pack.apart
        call("attention_backward", q.dtype, *ctx.settings, *given, d_q, d_k, d_v)

        def summed(parts: Tensor) -> Tensor:
            parts = parts if groups == key_heads else parts.unflatten(1, (key_heads, -1)).sum(2)
            return parts[:tokens].index_add_(0, pack.lenders, parts[tokens:])

        return d_q, summed(d_k), summed(d_v), None, None, None, None, None
