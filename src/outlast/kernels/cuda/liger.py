"""Liger's Triton kernels for RMSNorm, SwiGLU, rotary positions and cross-entropy. None of them uses atomics.

Liger's own patching is not used. It replaces classes in transformers' modules for good, so a teacher that is loaded
later would be built of Liger's layers, whose MLP has no biases.
"""

import sys
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from outlast.kernels.patches import Patch
from outlast.models.families import family_of
from outlast.models.parts import blocks_of

_NO_TOKEN = -100


def patches(model: PreTrainedModel) -> list[Patch]:
    """Return the patches that make a dense Llama-like model use Liger's norms, MLPs and rotary positions."""
    mlp = _joined_mlp if family_of(model.config).joins_projections else _mlp
    blocks = blocks_of(model)
    norms = [layer for layer in model.modules() if type(layer).__name__.endswith("RMSNorm")]
    attention_source = sys.modules[type(blocks[0].self_attn).__module__]
    return [
        *(Patch(norm, "forward", partial(_norm, norm)) for norm in norms),
        *(Patch(block.mlp, "forward", partial(mlp, block.mlp)) for block in blocks),
        Patch(attention_source, "apply_rotary_pos_emb", rotated),
    ]


def _norm(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(x, layer.weight, layer.variance_epsilon)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(swiglu(layer.gate_proj(x), layer.up_proj(x)))


def _joined_mlp(layer: Any, x: Tensor) -> Tensor:
    return layer.down_proj(swiglu(*layer.gate_up_proj(x).chunk(2, dim=-1)))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    offset = 0.0
    overwrites_gradient = False
    return LigerRMSNormFunction.apply(x, weight, eps, offset, "llama", overwrites_gradient)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate) * up`. The backward pass overwrites both inputs."""
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rotary embedding to [1, heads, tokens, width], over the width of `cos`. It may overwrite both."""
    from liger_kernel.ops.rope import LigerRopeFunction

    return LigerRopeFunction.apply(query, key, cos, sin)


def cross_entropy(logits: Tensor, targets: Tensor, gradient_scale: float | None) -> tuple[Tensor, Tensor | None]:
    """Compute one chunk's losses as a `ChunkCrossEntropy`, and overwrite its logits with their gradient.

    This is the kernel inside Liger's fused linear cross-entropy. That function itself makes the host wait twice, and
    computes the logits again for any loss that is not a plain sum.
    """
    from liger_kernel.ops.backends._triton.cross_entropy import cross_entropy_loss_and_grad_triton

    # The kernel's only scaling is a mean, which divides both results by the count that it is given.
    divisor = 1 / (gradient_scale or 1)
    losses, *_, d_logits = cross_entropy_loss_and_grad_triton(
        logits,
        targets,
        ce_weight=None,
        ignore_index=_NO_TOKEN,
        lse_square_scale=0.0,
        label_smoothing=0.0,
        reduction="mean",
        softcap=None,
        n_non_ignore=divisor,
        sum_non_ignore_weight=divisor,
        weight_sum=0.0,
        return_z_loss=False,
        return_token_accuracy=False,
        return_predicted_tokens=False,
        has_gradients=gradient_scale is not None,
    )
    return losses * divisor, None if gradient_scale is None else d_logits
