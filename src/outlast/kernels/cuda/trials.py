"""Trying each optional GPU kernel on a small input, and comparing its values and gradients with plain torch's.

Each function returns why the kernel cannot be used, or None. Whatever a kernel raises is such a reason too.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from outlast.devices.transfers import to_device
from outlast.kernels.cuda import liger
from outlast.kernels.cuda.attention import AttentionKernel, Span
from outlast.kernels.failures import difference_of

# These lengths and this window end within the kernels' tiles of 64 or 128 tokens, and also leave whole tiles unseen.
_LENGTHS = (301, 1, 70)
_WINDOW = 37


def try_attention(kernel: AttentionKernel, head_width: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Try attention on three samples, with and without a sliding window, and two query heads for each key head."""
    inputs = _random([(sum(_LENGTHS), heads, head_width) for heads in (4, 2, 2)], dtype, device)
    span = Span.of(_LENGTHS, device)
    scale = 2 / head_width**0.5
    for window in (None, _WINDOW):
        attend = partial(kernel.attend, span=span, scale=scale, dropout=0.0, window=window)
        if failure := difference_of(attend, partial(_plain_attention, scale=scale, window=window), inputs):
            return failure
    return None


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    squares = [query.new_ones(length, length).tril().triu(1 - (window or length)) for length in _LENGTHS]
    is_hidden = torch.block_diag(*squares) == 0
    key, value = (part.repeat_interleave(2, dim=1) for part in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * scale
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(is_hidden, -torch.inf).softmax(-1), value)


def try_liger_layers(width: int, head_width: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Try Liger's RMSNorm, SwiGLU and rotary embedding, the last on only part of each head."""
    x, up, weight = _random([(8, width), (8, width), (width,)], dtype, device)
    query, key, angles = _random([(1, 4, 8, head_width), (1, 2, 8, head_width), (1, 8, head_width // 4)], dtype, device)
    cos = angles.cos().repeat(1, 1, 2)
    sin = angles.sin().repeat(1, 1, 2)

    def rotate(query: Tensor, key: Tensor) -> Tensor:
        return torch.cat(liger.rotated(query, key, cos, sin), dim=1)

    def rotate_plainly(query: Tensor, key: Tensor) -> Tensor:
        turning, rest = torch.cat([query, key], dim=1).tensor_split([cos.shape[-1]], dim=-1)
        low, high = turning.chunk(2, dim=-1)
        return torch.cat([turning * cos + torch.cat([-high, low], dim=-1) * sin, rest], dim=-1)

    def norm_plainly(x: Tensor, weight: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    return (
        difference_of(partial(liger.rms_norm, eps=1e-5), norm_plainly, [x, weight])
        or difference_of(liger.swiglu, lambda gate, up: functional.silu(gate) * up, [x, up])
        or difference_of(rotate, rotate_plainly, [query, key])
    )


def try_liger_cross_entropy(vocab_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Try Liger's cross-entropy on four tokens, with a scaled gradient."""
    targets = torch.arange(4, device=device) * (vocab_size - 1) // 3
    scale = 4.0

    def losses(logits: Tensor) -> Tensor:
        values, d_logits = liger.cross_entropy(logits.detach().clone(), targets, scale)
        assert d_logits is not None
        # This term adds nothing to the values, and gives them the kernel's gradient.
        linear = (logits.float() * d_logits.float() / scale).sum(-1)
        return values + (linear - linear.detach())

    plain_losses = partial(functional.cross_entropy, target=targets, reduction="none")
    return difference_of(losses, plain_losses, _random([(4, vocab_size)], dtype, device))


def _random(shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Return normal noise of each shape, always the same, and leave torch's own generators as they are."""
    generator = torch.Generator().manual_seed(0)
    return [to_device(torch.randn(shape, generator=generator, dtype=dtype), device) for shape in shapes]
