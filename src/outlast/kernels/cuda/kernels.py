"""On a GPU, the kernels that exist stand in for our own: torch's flash attention and compiler, and Liger's."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from outlast.models.configs import first_line
from outlast.models.families import family_of

FLASH, LIGER, COMPILER = "flash attention", "Liger", "torch.compile"


def working_kernels(model: Any, dtype: torch.dtype, device: torch.device) -> tuple[list[str], list[str]]:
    """Those that suit the model and pass a trial, forward and backward; and a warning for each that fails it."""
    names, warnings = [], []
    for name, trial in _trials(model, dtype, device):
        if failure := failure_of(trial):
            warnings.append(f"Going on without {name}, which failed its trial: {failure}.")
        else:
            names.append(name)
    return names, warnings


def failure_of(trial: Callable[[], Tensor]) -> str | None:
    try:
        with torch.enable_grad():
            (result := trial().float().sum()).backward()
        return None if not result.isnan() else "its result is not a number"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and drivers raise errors of every type.
        return f"{type(error).__name__}: {first_line(error)}"


def _trials(model: Any, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    family, config = family_of(model.config), model.config.get_text_config()
    ones = partial(torch.ones, dtype=dtype, device=device, requires_grad=True)
    if dtype != torch.float32:
        first = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
        width = getattr(first, "head_dim", None) or first.hidden_size // first.num_attention_heads
        starts = torch.arange(0, 24, 8, dtype=torch.int32, device=device)
        yield FLASH, lambda: flash(ones(16, 2, width), ones(16, 1, width), ones(16, 1, width), starts, 8, 1.0, 0, 4)
    if family.fuses and not family.has_experts and config.hidden_act == "silu" and is_liger_kernel_available():
        yield LIGER, lambda: _liger_trial(ones(16, config.hidden_size))
    # Compiling pays only over many steps. It picks kernels by timing them, so two processes may sum differently.
    if model.training and importlib.util.find_spec("triton") and not torch.are_deterministic_algorithms_enabled():
        yield COMPILER, lambda: torch.compile(_compiler_trial)(ones(16, 64))


def _liger_trial(x: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerRMSNorm, functional

    return functional.liger_swiglu(LigerRMSNorm(x.shape[-1]).to(x.device)(x), x.clone())


def _compiler_trial(x: Tensor) -> Tensor:
    return x.float().log_softmax(-1)


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: int,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """Causal attention within each row, on [tokens, heads, width].

    It is the operator under `varlen_attn`, whose own arguments differ in each of torch 2.10, 2.11 and 2.13.
    """
    options = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": 0}
    attend = torch.ops.aten._flash_attention_forward
    return attend(query, key, value, starts, starts, longest, longest, dropout, True, False, **options)[0]


def use_liger(model: Any) -> None:
    apply_liger_kernel(model, {"rms_norm": True, "swiglu": True, "rope": False, "fused_linear_cross_entropy": False})


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For any number of tokens. What cannot be compiled runs as it is."""
    optimized = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **options: Any) -> Any:
        with torch._dynamo.config.patch(suppress_errors=True):
            return optimized(*arguments, **options)

    return call


def compile_norms_and_mlps(model: Any) -> None:
    """Attention is left out, since the compiler would specialize on the rows' lengths. All layers share one graph."""
    kinds = ("RMSNorm",) if getattr(model, "is_loaded_in_4bit", False) else ("RMSNorm", "MLP")
    for module in model.modules():
        # The balancing loss hooks onto routers for each pass, and compiled code would not see a new hook.
        if type(module).__name__.endswith(kinds) and not hasattr(module, "experts"):
            module.forward = compiled(module.forward)
