"""Choosing the kernels that take the place of our own on a GPU: torch's attention and compiler, and Liger's."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from transformers import PretrainedConfig, PreTrainedModel

from outlast.kernels.cuda import trials
from outlast.kernels.cuda.attention import AttentionKernel, EfficientAttention, FlashAttention
from outlast.kernels.cuda.compiler import COMPILER, is_compiler_available, try_compiler
from outlast.kernels.failures import failure_of
from outlast.models.families import family_of

# Runs record these names.
FLASH = "flash attention"
EFFICIENT = "memory-efficient attention"
LIGER = "Liger"
LIGER_LOSS = "Liger's cross-entropy"

ATTENTION_KERNELS: dict[str, AttentionKernel] = {FLASH: FlashAttention(), EFFICIENT: EfficientAttention()}
"""The faster comes first. A run uses only the first that works."""
_AMPERE = (8, 0)


def working_kernels(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> tuple[list[str], list[str]]:
    """Try each kernel that suits the model. Return the names of those that work, and a warning for each other."""
    names: list[str] = []
    warnings = []
    for name, trial in _suitable_kernels(model, dtype, device).items():
        if name in ATTENTION_KERNELS and attention_kernel(names):
            continue
        if failure := trial(dtype, device):
            warnings.append(f"Going on without {name}, which failed its trial: {failure}.")
        else:
            names.append(name)
    return names, warnings


def attention_kernel(names: list[str]) -> AttentionKernel | None:
    """Return the kernel for packed attention that is among the kernels with these names, if one is."""
    return next((ATTENTION_KERNELS[name] for name in names if name in ATTENTION_KERNELS), None)


def _suitable_kernels(
    model: PreTrainedModel, dtype: torch.dtype, device: torch.device
) -> dict[str, Callable[[torch.dtype, torch.device], str | None]]:
    """Return the kernels that the model could use and that are installed, each with a function that tries it."""
    family = family_of(model.config)
    config = model.config.get_text_config()
    head_width = _head_width(config)
    has_flash = dtype != torch.float32 and torch.cuda.get_device_capability(device) >= _AMPERE
    suitable: dict[str, Callable[[torch.dtype, torch.device], str | None]] = {}
    for name, kernel in ATTENTION_KERNELS.items():
        if kernel.suits(head_width, dropout=0) and (has_flash or name != FLASH):
            suitable[name] = partial(trials.try_attention, kernel, head_width)
    if importlib.util.find_spec("liger_kernel"):
        if family.fuses and not family.has_experts and config.hidden_act == "silu":
            suitable[LIGER] = partial(trials.try_liger_layers, config.hidden_size, head_width)
        if not family.adjusts_logits:
            suitable[LIGER_LOSS] = partial(trials.try_liger_cross_entropy, config.vocab_size)
    if model.training and is_compiler_available():  # Compiling pays only over many steps.
        suitable[COMPILER] = lambda dtype, device: failure_of(partial(try_compiler, dtype, device))
    return suitable


def _head_width(config: PretrainedConfig) -> int:
    """Return the width of an attention head in the model's first layer."""
    layer_config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    return getattr(layer_config, "head_dim", None) or layer_config.hidden_size // layer_config.num_attention_heads
