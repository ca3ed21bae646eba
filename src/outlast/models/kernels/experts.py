"""A stack of experts with its adapters, as grouped matmuls.

peft adds each adapter to its whole stack in every pass, and so must also make the whole stack's gradient. Here the
adapters are two narrow matmuls beside the stack's own.
"""

from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import _grouped_mm

_STACKS = ("gate_up_proj", "down_proj")
_ALIGNMENT = 8  # of a grouped matmul's rows, in values


def adapted_experts(model: nn.Module) -> list[nn.Module]:
    """The outermost wrappers of those that `experts_forward` covers."""
    wrappers = [layer for layer in model.modules() if isinstance(layer, ParamWrapper)]
    inner = {wrapper.base_layer for wrapper in wrappers}
    return [wrapper for wrapper in wrappers if wrapper not in inner and _is_usual(wrapper.get_base_layer())]


def _is_usual(experts: Any) -> bool:
    is_gated = getattr(experts, "has_gate", False) and not getattr(experts, "has_post_expert_norm", False)
    return is_gated and not any(size % _ALIGNMENT for name in _STACKS for size in getattr(experts, name).shape[1:])


def experts_forward(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` are [tokens, experts for each token]."""
    adapters = {}
    while isinstance(experts, ParamWrapper):
        if not (experts.disable_adapters or experts.merged):
            adapters[experts.parameter_name] = experts
        experts = experts.base_layer
    numbers, order = chosen.flatten().sort(stable=True)
    every = torch.arange(len(experts.down_proj), device=x.device)
    ends = torch.searchsorted(numbers, every, right=True, out_int32=True)

    def projected(name: str, rows: Tensor) -> Tensor:
        stack = getattr(experts, name)
        y = _grouped_mm(rows, stack if experts.is_transposed else stack.mT, ends)
        if name in adapters:
            y = y + _adapter(adapters[name], rows, ends, stack)
        return y + getattr(experts, f"{name}_bias").index_select(0, numbers) if experts.has_bias else y

    rows = x.index_select(0, order // chosen.shape[1])
    rows = projected("down_proj", experts._apply_gate(projected("gate_up_proj", rows)))
    by_token = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def _adapter(wrapper: Any, rows: Tensor, ends: Tensor, stack: Tensor) -> Tensor:
    down = wrapper.lora_A["default"].weight.unflatten(0, (len(stack), -1))  # [experts, rank, in]
    up = wrapper.lora_B["default"].weight.unflatten(1, (-1, len(stack))).permute(2, 1, 0)  # [experts, rank, out]
    padding = 0, 0, 0, -down.shape[1] % _ALIGNMENT
    down, up = (
        functional.pad(it.to(stack.dtype), padding).contiguous() for it in (down, up * wrapper.scaling["default"])
    )
    return _grouped_mm(_grouped_mm(rows, down.mT, ends), up, ends)
