"""On a GPU, the kernels that exist stand in for our own: Liger's where it is installed, and torch's compiler."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from outlast.models.families import family_of


def use_liger(model: Any) -> bool:
    """Whether the model now has Liger's norms and activations."""
    suits = family_of(model.config).fuses and model.config.hidden_act == "silu" and is_liger_kernel_available()
    if suits:
        layers = {"rms_norm": True, "swiglu": True, "rope": False, "fused_linear_cross_entropy": False}
        apply_liger_kernel(model, layers)
    return suits


def should_compile(model: Any) -> bool:
    """Compiling pays only over many steps. It picks kernels by timing them, so two processes may sum differently."""
    has_triton = bool(importlib.util.find_spec("triton"))
    return model.training and has_triton and not torch.are_deterministic_algorithms_enabled()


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
        if type(module).__name__.endswith(kinds):
            module.forward = compiled(module.forward)
