"""torch's two CUDA kernels for causal attention within each of several samples that are laid end to end.

Both are called through private operators, so a run uses one only after its trial in `trials.py`. Queries, keys, values
and outputs are [tokens, heads, width], and there may be fewer key heads than query heads.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from outlast.devices.transfers import indices_to_device

_WIDEST_FLASH_HEAD = 256
_CAUSAL_FROM_TOP_LEFT = 1
_WORKSPACE_TOKEN_MULTIPLE = 64
_MOST_WORKSPACE_PER_TOKEN = 4


@dataclass(frozen=True)
class Span:
    """Consecutive samples of a pack, which a kernel takes in one call."""

    tokens: int
    longest: int
    starts: Tensor
    """The index within the span at which each sample starts, followed by the index at which the last one ends."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> Self:
        starts = indices_to_device(np.cumsum([0, *lengths]), device).int()
        return cls(sum(lengths), max(lengths), starts)


class AttentionKernel(ABC):
    """One kernel for attention over packed samples. In torch's strict deterministic mode, each repeats its bits."""

    @abstractmethod
    def suits(self, head_width: int, dropout: float) -> bool:
        """Return whether the kernel can compute a layer with such heads and such dropout."""

    @abstractmethod
    def spans(self, lengths: Sequence[int], device: torch.device) -> list[Span]:
        """Divide samples of these lengths among as few calls as the kernel can afford."""

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, span: Span, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """Compute attention in one span. Each token sees `window` tokens, itself included, or with None all."""


class FlashAttention(AttentionKernel):
    """Flash attention, for bf16 and fp16 on Ampere and later."""

    def suits(self, head_width: int, dropout: float) -> bool:
        return head_width <= _WIDEST_FLASH_HEAD

    def spans(self, lengths: Sequence[int], device: torch.device) -> list[Span]:
        return [Span.of(lengths, device)]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, span: Span, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        # This is the operator under torch's `varlen_attn`, whose own arguments differ in torch 2.10, 2.11 and 2.13.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=span.starts,
            cum_seq_k=span.starts,
            max_q=span.longest,
            max_k=span.longest,
            dropout_p=dropout,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0,
        )
        return output


class EfficientAttention(AttentionKernel):
    """torch's memory-efficient attention, which also runs in fp32, and on GPUs before Ampere such as the T4."""

    def suits(self, head_width: int, dropout: float) -> bool:
        # On packed samples, the operator's forward and backward pass draw their dropout masks from different offsets.
        return head_width % 8 == 0 and not dropout

    def spans(self, lengths: Sequence[int], device: torch.device) -> list[Span]:
        """Keep a long sample apart from many short ones.

        The backward pass allocates fp32 sums for every sample of a call as if it were as long as the call's longest.
        """
        affordable = _MOST_WORKSPACE_PER_TOKEN * sum(lengths)
        groups: list[list[int]] = [[]]
        longest = 0
        for length in lengths:
            padded = math.ceil(length / _WORKSPACE_TOKEN_MULTIPLE) * _WORKSPACE_TOKEN_MULTIPLE
            longest = max(longest, padded)
            if groups[-1] and (len(groups[-1]) + 1) * longest > affordable:
                groups.append([])
                longest = padded
            groups[-1].append(length)
        return [Span.of(group, device) for group in groups]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, span: Span, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        if window and window >= span.longest:
            window = None
        return _EfficientAttention.apply(query[None], key[None], value[None], span, scale, window).squeeze(0)


class _EfficientAttention(Function):
    """Calls both of the memory-efficient operators, on [1, tokens, heads, width].

    torch's own derivative of the forward operator leaves out the window, and so gives wrong gradients with no error.
    The operators also need a key head for each query head. Those copies are made twice so that they need not be kept.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, span: Span, scale: float, window: int | None
    ) -> Tensor:
        heads = query.shape[2]
        output, log_totals, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            query,
            _repeated(key, heads),
            _repeated(value, heads),
            bias=None,
            cu_seqlens_q=span.starts,
            cu_seqlens_k=span.starts,
            max_seqlen_q=span.longest,
            max_seqlen_k=span.longest,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL_FROM_TOP_LEFT,
            compute_log_sumexp=True,
            scale=scale,
            window_size=window,
        )
        ctx.save_for_backward(query, key, value, output, log_totals, seed, offset)
        ctx.settings = (span, scale, window)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_totals, seed, offset = ctx.saved_tensors
        span, scale, window = ctx.settings
        heads = query.shape[2]
        d_query, d_key, d_value, _ = torch.ops.aten._efficient_attention_backward(
            d_output,
            query,
            _repeated(key, heads),
            _repeated(value, heads),
            bias=None,
            out=output,
            cu_seqlens_q=span.starts,
            cu_seqlens_k=span.starts,
            max_seqlen_q=span.longest,
            max_seqlen_k=span.longest,
            logsumexp=log_totals,
            dropout_p=0.0,
            philox_seed=seed,
            philox_offset=offset,
            custom_mask_type=_CAUSAL_FROM_TOP_LEFT,
            bias_requires_grad=False,
            scale=scale,
            window_size=window,
        )
        key_heads = key.shape[2]
        return d_query, _summed(d_key, key_heads), _summed(d_value, key_heads), None, None, None


def _repeated(shared: Tensor, heads: int) -> Tensor:
    """Repeat each of the heads of [1, tokens, fewer heads, width] for the neighbouring query heads that share it."""
    copies = heads // shared.shape[2]
    return shared if copies == 1 else shared.repeat_interleave(copies, dim=2)


def _summed(d_repeated: Tensor, shared_heads: int) -> Tensor:
    """Return the gradient of the input of `_repeated`, given that of its result."""
    if d_repeated.shape[2] == shared_heads:
        return d_repeated
    return d_repeated.unflatten(2, (shared_heads, -1)).sum(3)
