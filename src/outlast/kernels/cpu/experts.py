"""The experts of a mixture, with their adapters, as grouped matmuls.

A "stack" is a 3-D weight with one matrix for each expert. peft adds each adapter to its whole stack in every pass, and
so must also compute the whole stack's gradient. Here an adapter is two narrow matmuls beside the stack's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional
from transformers.integrations.moe import _grouped_mm

from outlast.kernels.cpu.matmul import grouped_gradient, grouped_kernel_suits, grouped_matmul

Experts = Any
"""transformers' module that holds a block's stacks. Each family has a class of its own for it."""
_STACK_NAMES = ("gate_up_proj", "down_proj")
_ROW_MULTIPLE = 8
"""torch's grouped matmul needs the rows of its operands to be a multiple of this many numbers long."""


def experts_forwards(
    model: nn.Module, kernel_dtype: torch.dtype | None, torch_dtype: torch.dtype | None = None
) -> dict[nn.Module, Callable[..., Tensor]]:
    """Return a faster function to call in place of each module of experts in `model` that can have one.

    Those are the modules with adapters and, if `kernel_dtype` is given, those that our C kernel suits in that dtype.
    If `torch_dtype` is given, stacks in another dtype are converted to it: autocast leaves grouped matmuls alone.
    """
    wrapped = {layer.base_layer for layer in model.modules() if isinstance(layer, ParamWrapper)}
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for layer in model.modules():
        has_adapters = isinstance(layer, ParamWrapper)
        experts = layer.get_base_layer() if isinstance(layer, ParamWrapper) else layer
        if layer in wrapped or not _are_usual_experts(experts):
            continue
        if kernel_dtype and all(grouped_kernel_suits(shape, kernel_dtype) for shape in _matrix_shapes(experts)):
            forwards[layer] = partial(_run_experts, layer, kernel_dtype, None)
        elif has_adapters or torch_dtype not in (None, experts.down_proj.dtype):
            forwards[layer] = partial(_run_experts, layer, None, torch_dtype)
    return forwards


def _are_usual_experts(module: nn.Module) -> bool:
    """Return whether the module holds experts that are gated MLPs with no norm, in sizes that grouped matmuls take."""
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return False
    return all(size % _ROW_MULTIPLE == 0 for shape in _matrix_shapes(module) for size in shape)


def _matrix_shapes(experts: Experts) -> list[torch.Size]:
    return [getattr(experts, name).shape[1:] for name in _STACK_NAMES]


def _run_experts(
    layer: nn.Module,
    kernel_dtype: torch.dtype | None,
    torch_dtype: torch.dtype | None,
    x: Tensor,
    chosen: Tensor,
    routing_weights: Tensor,
) -> Tensor:
    """Send each token of `x` through its chosen experts, and return the weighted sum of their outputs.

    `chosen` and `routing_weights` are [tokens, experts for each token]. With a `kernel_dtype` the matmuls are by our C
    kernel in that dtype, and otherwise by torch, in `torch_dtype` or else in that of the stacks.
    """
    experts, adapters = _unwrap(layer)
    all_experts = torch.arange(len(experts.down_proj), device=x.device)

    # There is one row for each pair of a token and a chosen expert. Sorted by expert, the rows form one group for each.
    expert_of_row = chosen.flatten()
    if kernel_dtype:
        # Our kernel needs groups of even size. So each odd group gets one more row, whose result is dropped.
        is_odd = expert_of_row.bincount(minlength=len(all_experts)) % 2 == 1
        expert_of_row = torch.cat([expert_of_row, all_experts[is_odd]])
    expert_of_row, order = expert_of_row.sort(stable=True)
    group_ends = torch.searchsorted(expert_of_row, all_experts, right=True, out_int32=True)

    def project(stack_name: str, rows: Tensor) -> Tensor:
        stack = getattr(experts, stack_name)
        stack = stack.to(torch_dtype or stack.dtype)
        if not experts.is_transposed:
            stack = stack.mT
        adapter = _adapter_stacks(adapters[stack_name], len(stack), stack.dtype) if stack_name in adapters else ()
        if kernel_dtype:
            y = _GroupedLinear.apply(rows.to(kernel_dtype), group_ends, stack, *adapter)
        else:
            y = _grouped_linear_in_torch(rows, group_ends, stack, *adapter)
        if experts.has_bias:
            y = y + getattr(experts, f"{stack_name}_bias").index_select(0, expert_of_row)
        return y

    token_of_row = order // chosen.shape[1] % len(x)  # The remainder gives the added rows some token too.
    rows = x.index_select(0, token_of_row)
    rows = project("down_proj", experts._apply_gate(project("gate_up_proj", rows)))
    unsorted_order = order.argsort()[: chosen.numel()]
    outputs_by_token = rows.index_select(0, unsorted_order).unflatten(0, chosen.shape)
    return (outputs_by_token * routing_weights[..., None]).sum(1).to(x.dtype)


def _unwrap(layer: nn.Module) -> tuple[Experts, dict[str, ParamWrapper]]:
    """Return the experts inside peft's wrappers, and the wrapper of each stack whose adapter is active, by its name."""
    adapters = {}
    while isinstance(layer, ParamWrapper):
        if not (layer.disable_adapters or layer.merged):
            adapters[layer.parameter_name] = layer
        layer = layer.base_layer
    return layer, adapters


def _adapter_stacks(wrapper: ParamWrapper, expert_count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return an adapter's A as [experts, inputs, rank] and its scaled B as [experts, rank, outputs], in `dtype`.

    The rank is padded with zeros to a length that grouped matmuls take.
    """
    lora_a = wrapper.lora_A["default"].weight.unflatten(0, (expert_count, -1))  # [experts, rank, inputs]
    lora_b = wrapper.lora_B["default"].weight.unflatten(1, (-1, expert_count)).permute(2, 1, 0)
    scaled_b = lora_b * wrapper.scaling["default"]
    padding = (0, 0, 0, -lora_a.shape[1] % _ROW_MULTIPLE)
    padded_a = functional.pad(lora_a.to(dtype), padding).contiguous()
    padded_b = functional.pad(scaled_b.to(dtype), padding).contiguous()
    return padded_a.mT, padded_b


def _grouped_linear_in_torch(rows: Tensor, group_ends: Tensor, stack: Tensor, *adapter: Tensor) -> Tensor:
    """Multiply each group of rows by its matrix of `stack`, and add the output of the adapter's (A, B) if given."""
    y = _grouped_mm(rows, stack, group_ends)
    if not adapter:
        return y
    lora_a, lora_b = adapter
    return y + _grouped_mm(_grouped_mm(rows, lora_a, group_ends), lora_b, group_ends)


class _GroupedLinear(Function):
    """Computes the same as `_grouped_linear_in_torch`, with our C kernel.

    In bf16 on a CPU, torch would generate code anew for each number of rows that an expert gets.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group_ends: Tensor, stack: Tensor, *adapter: Tensor) -> Tensor:
        rows = rows.contiguous()
        stack = stack.to(rows.dtype)
        if not adapter:
            ctx.save_for_backward(rows, group_ends, stack)
            return grouped_matmul(group_ends, (rows, stack))
        lora_a, lora_b = (weight.to(rows.dtype) for weight in adapter)
        low_rank = grouped_matmul(group_ends, (rows, lora_a))
        ctx.save_for_backward(rows, group_ends, stack, lora_a, low_rank, lora_b)
        return grouped_matmul(group_ends, (rows, stack), (low_rank, lora_b))

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        rows, group_ends, stack, *adapter = ctx.saved_tensors
        d_y = d_y.contiguous()
        d_stack = grouped_gradient(group_ends, rows, d_y) if ctx.needs_input_grad[2] else None
        if not adapter:
            return grouped_matmul(group_ends, (d_y, stack.mT)), None, d_stack
        lora_a, low_rank, lora_b = adapter
        d_low_rank = grouped_matmul(group_ends, (d_y, lora_b.mT))
        d_rows = grouped_matmul(group_ends, (d_y, stack.mT), (d_low_rank, lora_a.mT))
        d_a = grouped_gradient(group_ends, rows, d_low_rank)
        d_b = grouped_gradient(group_ends, low_rank, d_y)
        return d_rows, None, d_stack, d_a, d_b
