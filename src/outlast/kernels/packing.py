"""Rows laid end to end as one sequence, and attention that stays within each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from outlast.kernels.cpu.experts import experts_forwards
from outlast.kernels.cpu.native import NotCompiled, library
from outlast.kernels.cuda.kernels import flash
from outlast.models.families import family_of
from outlast.models.sample import Sample

_WIDEST_FLASH = 256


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
    def of(cls, rows: Sequence[Sample], device: torch.device, has_flash: bool = False) -> Self:
        lengths = [len(row.tokens) for row in rows]
        return cls(
            tokens=to_device(np.concatenate([row.tokens for row in rows]), device),
            positions=to_device(np.concatenate([np.arange(length) for length in lengths]), device),
            lengths=lengths,
            starts=to_device(np.cumsum([0, *lengths]), device).int(),
            predicting=to_device(np.flatnonzero(np.concatenate([row.loss_mask for row in rows])) - 1, device),
            has_flash=has_flash,
        )


def to_device(numbers: np.ndarray, device: torch.device) -> Tensor:
    return send(torch.from_numpy(numbers.astype(np.int64)), device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory on CUDA, so that the host does not wait for the copy."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class WithinRows:
    """Puts a model's layers into the packed path's ways for a time. Afterwards it is a stock model again."""

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._config, by_row = model.config.get_text_config(), family_of(model.config).by_row
        self._forwards = experts_forwards(model, None)
        if (dtype, device.type) == (torch.bfloat16, "cpu") and (own := experts_forwards(model, dtype)):
            with suppress(NotCompiled):
                library(dtype)
                self._forwards = own
        mixers = (layer for name, layer in model.named_modules() if by_row and name.endswith(f".{by_row}"))
        self._forwards |= {layer: partial(_row_by_row, layer.forward) for layer in mixers}

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """While it lasts, the model builds no mask and expects a `pack` keyword."""
        AttentionInterface.register("outlast_packed", _attend)
        stock, self._config._attn_implementation = self._config._attn_implementation, "outlast_packed"
        with ExitStack() as undoing:
            undoing.callback(setattr, self._config, "_attn_implementation", stock)
            for layer, forward in self._forwards.items():
                undoing.enter_context(patch.dict(vars(layer), forward=forward))
            yield


def _row_by_row(forward: Callable[..., Tensor], hidden_states: Tensor, *, pack: Pack, **_: Any) -> Tensor:
    return torch.cat([forward(row) for row in hidden_states.split(pack.lengths, 1)], 1)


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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and gives [1, tokens, heads, width], as transformers' own functions do."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    if pack.has_flash and not softcap and s_aux is None and query.shape[-1] <= _WIDEST_FLASH:
        query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
        return flash(query, key, value, pack.starts, max(pack.lengths), scaling, dropout, sliding_window)[None], None
    # On a CPU the backward pass of attention takes twice as long in bf16 as in fp32.
    parts = [part.to(dtype if query.is_cuda else torch.float32).split(pack.lengths, 2) for part in (query, key, value)]
    with torch.autocast(device, enabled=False):
        rows = [
            _one_row(q, k, v, scaling, dropout, sliding_window, softcap, s_aux) for q, k, v in zip(*parts, strict=True)
        ]
    return torch.cat([row.transpose(1, 2) for row in rows], 1).to(dtype), None


def _one_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    dropout: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A head's sink is one more score, which takes its share and gives nothing."""
    length, group = query.shape[2], query.shape[1] // key.shape[1]
    visible, by_hand = None, softcap or sinks is not None
    if by_hand or (window and window < length):
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if by_hand or query.is_cuda:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if by_hand and visible is not None:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap if softcap else query @ key.mT * scale
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, length, 1)], -1)
        shares = scores.softmax(-1, dtype=torch.float32)[..., :length].to(value.dtype)
        return functional.dropout(shares, dropout) @ value
    return functional.scaled_dot_product_attention(
        query, key, value, visible, dropout, is_causal=visible is None, scale=scale, enable_gqa=not query.is_cuda
    )
