"""A stack of experts with its adapters, as grouped matmuls.

peft adds each adapter to its whole stack in every pass, and so must also make the whole stack's gradient. Here the
adapters are two narrow matmuls beside the stack's own.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional
from transformers.integrations.moe import _grouped_mm

from outlast.kernels.cpu.matmul import grouped_gradient, grouped_matmul, suits_groups

_STACKS = ("gate_up_proj", "down_proj")
_ALIGNMENT = 8  # of a grouped matmul's rows, in values


def experts_forwards(model: nn.Module, own: torch.dtype | None) -> dict[nn.Module, Callable[..., Tensor]]:
    """What to call in place of each stack that has adapters, or that our kernel suits if it may be used, in `own`."""
    inner = {layer.base_layer for layer in model.modules() if isinstance(layer, ParamWrapper)}
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for layer in model.modules():
        experts = layer.get_base_layer() if isinstance(layer, ParamWrapper) else layer
        if layer not in inner and _is_usual(experts):
            suits = own and all(suits_groups(getattr(experts, name).shape[1:], own) for name in _STACKS)
            if suits or experts is not layer:
                forwards[layer] = partial(_forward, layer, own if suits else None)
    return forwards


def _is_usual(experts: Any) -> bool:
    is_gated = getattr(experts, "has_gate", False) and not getattr(experts, "has_post_expert_norm", False)
    return is_gated and not any(size % _ALIGNMENT for name in _STACKS for size in getattr(experts, name).shape[1:])


def _forward(experts: Any, own: torch.dtype | None, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` are [tokens, experts for each token]."""
    adapters = {}
    while isinstance(experts, ParamWrapper):
        if not (experts.disable_adapters or experts.merged):
            adapters[experts.parameter_name] = experts
        experts = experts.base_layer
    numbers, every = chosen.flatten(), torch.arange(len(experts.down_proj), device=x.device)
    if own:
        # Each expert with an odd number of rows gets one more, whose result is dropped.
        numbers = torch.cat([numbers, every[numbers.bincount(minlength=len(every)) % 2 == 1]])
    numbers, order = numbers.sort(stable=True)
    ends = torch.searchsorted(numbers, every, right=True, out_int32=True)

    def projected(name: str, rows: Tensor) -> Tensor:
        stack = getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT
        adapter = _adapter(adapters[name], len(stack), stack.dtype) if name in adapters else ()
        y = _Grouped.apply(rows.to(own), ends, stack, *adapter) if own else _in_torch(rows, ends, stack, *adapter)
        return y + getattr(experts, f"{name}_bias").index_select(0, numbers) if experts.has_bias else y

    rows = x.index_select(0, order // chosen.shape[1] % len(x))
    rows = projected("down_proj", experts._apply_gate(projected("gate_up_proj", rows)))
    by_token = rows.index_select(0, order.argsort()[: chosen.numel()]).unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def _adapter(wrapper: Any, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    down = wrapper.lora_A["default"].weight.unflatten(0, (count, -1))  # [experts, rank, in]
    up = wrapper.lora_B["default"].weight.unflatten(1, (-1, count)).permute(2, 1, 0)  # [experts, rank, out]
    padding = 0, 0, 0, -down.shape[1] % _ALIGNMENT
    down, up = (functional.pad(it.to(dtype), padding).contiguous() for it in (down, up * wrapper.scaling["default"]))
    return down.mT, up


def _in_torch(rows: Tensor, ends: Tensor, stack: Tensor, *adapter: Tensor) -> Tensor:
    y = _grouped_mm(rows, stack, ends)
    return y + _grouped_mm(_grouped_mm(rows, adapter[0], ends), adapter[1], ends) if adapter else y


class _Grouped(Function):
    """`_in_torch` by our kernel. In bf16 on a CPU, torch generates code anew for each expert's number of rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, stack: Tensor, *adapter: Tensor) -> Tensor:
        rows = rows.contiguous()
        stack, *copies = (weight.to(rows.dtype) for weight in (stack, *adapter))
        beside = [(grouped_matmul(ends, (rows, copies[0])), copies[1])] if adapter else []
        ctx.save_for_backward(rows, ends, stack, *copies[:1], *chain(*beside))
        return grouped_matmul(ends, (rows, stack), *beside)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends, stack, *adapter), d_y = ctx.saved_tensors, d_y.contiguous()
        d_stack = grouped_gradient(ends, rows, d_y) if ctx.needs_input_grad[2] else None
        if not adapter:
            return grouped_matmul(ends, (d_y, stack.mT)), None, d_stack
        down, low, up = adapter
        d_low = grouped_matmul(ends, (d_y, up.mT))
        d_rows = grouped_matmul(ends, (d_y, stack.mT), (d_low, down.mT))
        return d_rows, None, d_stack, grouped_gradient(ends, rows, d_low), grouped_gradient(ends, low, d_y)
