"""On a GPU, existing kernels take the place of our own: torch's flash attention and compiler, and Liger's kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from outlast.kernels.cuda.compiler import COMPILER, is_compiler_available, try_compiler
from outlast.kernels.failures import failure_of
from outlast.models.families import family_of

# Runs record these names.
FLASH = "flash attention"
LIGER = "Liger"

WIDEST_FLASH_HEAD = 256


def working_kernels(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> tuple[list[str], list[str]]:
    """Try each kernel that suits the model. Return the names of those that work, and a warning for each other."""
    names = []
    warnings = []
    for name, trial in _suitable_kernels(model, dtype).items():
        if failure := failure_of(partial(trial, dtype, device)):
            warnings.append(f"Going on without {name}, which failed its trial: {failure}.")
        else:
            names.append(name)
    return names, warnings


def _suitable_kernels(
    model: PreTrainedModel, dtype: torch.dtype
) -> dict[str, Callable[[torch.dtype, torch.device], Tensor]]:
    """Return the kernels that the model could use and that are installed, each with a function that tries it."""
    family = family_of(model.config)
    config = model.config.get_text_config()
    trials: dict[str, Callable[[torch.dtype, torch.device], Tensor]] = {}
    if dtype != torch.float32:
        trials[FLASH] = partial(_try_flash_attention, _head_width(config))
    if family.fuses and not family.has_experts and config.hidden_act == "silu" and is_liger_kernel_available():
        trials[LIGER] = partial(_try_liger, config.hidden_size)
    if model.training and is_compiler_available():  # Compiling pays only over many steps.
        trials[COMPILER] = try_compiler
    return trials


def _head_width(config: PretrainedConfig) -> int:
    """Return the width of an attention head in the model's first layer."""
    layer_config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    return getattr(layer_config, "head_dim", None) or layer_config.hidden_size // layer_config.num_attention_heads


def _try_flash_attention(head_width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Run flash attention on two samples of 8 tokens, with a sliding window and two query heads for one key head."""
    query, key, value = (
        torch.ones(16, heads, head_width, dtype=dtype, device=device, requires_grad=True) for heads in (2, 1, 1)
    )
    starts = torch.arange(0, 24, 8, dtype=torch.int32, device=device)
    return flash_attention(query, key, value, starts, longest=8, scale=1.0, dropout=0, window=4)


def _try_liger(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    from liger_kernel.transformers import LigerRMSNorm, functional

    x = torch.ones(16, width, dtype=dtype, device=device, requires_grad=True)
    return functional.liger_swiglu(LigerRMSNorm(width).to(device)(x), x.clone())


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    longest: int,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """Compute causal attention within each of the samples that begin at `starts`, on [tokens, heads, width].

    It calls the operator under torch's `varlen_attn`, whose own arguments differ in each of torch 2.10, 2.11 and 2.13.
    """
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=starts,
        cum_seq_k=starts,
        max_q=longest,
        max_k=longest,
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window else -1,
        window_size_right=0,
    )
    return output


def use_liger(model: PreTrainedModel) -> None:
    """Replace the model's RMSNorm and SwiGLU layers with Liger's."""
    apply_liger_kernel(model, {"rms_norm": True, "swiglu": True, "rope": False, "fused_linear_cross_entropy": False})
