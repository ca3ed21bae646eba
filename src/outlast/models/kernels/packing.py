"""Rows laid end to end as one sequence, and attention that stays within each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PretrainedConfig

from outlast.models.kernels.cuda import flash
from outlast.models.rows import Row


@dataclass(frozen=True)
class Pack:
    tokens: Tensor
    positions: Tensor
    """Each token's place in its own row."""
    lengths: list[int]
    starts: Tensor
    """Where each row starts, and where the last one ends."""
    predicting: Tensor
    """The places whose next token is learned."""
    has_flash: bool

    @classmethod
    def of(cls, rows: Sequence[Row], device: torch.device, has_flash: bool = False) -> Self:
        lengths = [len(row.tokens) for row in rows]
        return cls(
            tokens=to_device(np.concatenate([row.tokens for row in rows]), device),
            positions=to_device(np.concatenate([np.arange(length) for length in lengths]), device),
            lengths=lengths,
            starts=to_device(np.cumsum([0, *lengths]), device).int(),
            predicting=to_device(np.flatnonzero(np.concatenate([row.learned for row in rows])) - 1, device),
            has_flash=has_flash,
        )


def to_device(numbers: np.ndarray, device: torch.device) -> Tensor:
    return send(torch.from_numpy(numbers.astype(np.int64)), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory on CUDA, so that the host does not wait for the copy."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@contextmanager
def attention_within_rows(config: PretrainedConfig) -> Iterator[None]:
    """While it lasts, the model builds no mask and expects a `pack` keyword. Afterwards it is a stock model again."""
    AttentionInterface.register("outlast_packed", _attend)
    stock, config._attn_implementation = config._attn_implementation, "outlast_packed"
    try:
        yield
    finally:
        config._attn_implementation = stock


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Pack,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width], as transformers' own functions do."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    if pack.has_flash and not softcap:
        query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
        return flash(query, key, value, pack.starts, max(pack.lengths), scaling, dropout, sliding_window)[None], None
    # On a CPU the backward pass of attention takes twice as long in bf16 as in fp32.
    parts = [part.to(dtype if query.is_cuda else torch.float32).split(pack.lengths, 2) for part in (query, key, value)]
    with torch.autocast(device, enabled=False):
        rows = [_one_row(q, k, v, scaling, dropout, sliding_window, softcap) for q, k, v in zip(*parts, strict=True)]
    return torch.cat([row.transpose(1, 2) for row in rows], 1).to(dtype), None


def _one_row(
    query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None, softcap: float | None
) -> Tensor:
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    visible = None
    if softcap or (window and window < length):
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if softcap or query.is_cuda:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if softcap and visible is not None:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
        return functional.dropout(shares, dropout) @ value
    return functional.scaled_dot_product_attention(
        query, key, value, visible, dropout, is_causal=visible is None, scale=scale, enable_gqa=not query.is_cuda
    )
