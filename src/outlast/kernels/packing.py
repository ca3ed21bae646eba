"""Samples laid end to end as one sequence, and attention that stays within each sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from outlast.devices.hardware import is_gpu
from outlast.devices.transfers import indices_to_device
from outlast.kernels.cuda.attention import AttentionKernel, Span
from outlast.models.sample import Sample


@dataclass(frozen=True)
class Pack:
    """The samples of one micro-batch, laid end to end."""

    tokens: Tensor
    positions: Tensor
    """Each token's position in its own sample."""
    lengths: list[int]
    """Each sample's number of tokens."""
    predicting: Tensor
    """The index of the token before each token that a loss mask selects."""
    kernel: AttentionKernel | None
    """The kernel that computes attention for many samples at once, if one works on this device."""
    spans: list[Span]
    """The samples of each call of that kernel."""

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device, kernel: AttentionKernel | None = None) -> Self:
        lengths = [len(sample.tokens) for sample in samples]
        tokens = np.concatenate([sample.tokens for sample in samples])
        positions = np.concatenate([np.arange(length) for length in lengths])
        loss_mask = np.concatenate([sample.loss_mask for sample in samples])
        # No loss mask selects a sample's first token, so the token before is always in the same sample.
        predicting = np.flatnonzero(loss_mask) - 1
        return cls(
            tokens=indices_to_device(tokens, device),
            positions=indices_to_device(positions, device),
            lengths=lengths,
            predicting=indices_to_device(predicting, device),
            kernel=kernel,
            spans=kernel.spans(lengths, device) if kernel else [],
        )


@dataclass(frozen=True)
class AttentionSettings:
    """What one layer asks of attention, besides that it is causal."""

    scale: float
    dropout: float
    window: int | None
    """How many tokens each token sees, itself included. None means all."""
    softcap: float | None
    """Scores are squeezed by tanh to within this size."""
    sinks: Tensor | None
    """For each head, one more score, which takes its share of the softmax and adds nothing to the output."""

    @property
    def changes_scores(self) -> bool:
        """Whether the layer does something to its scores that torch's fused attention kernels cannot."""
        return bool(self.softcap) or self.sinks is not None


def packed_attention(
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
    **_: object,
) -> tuple[Tensor, None]:
    """Compute causal attention within each sample of `pack`, with the signature of transformers' `AttentionInterface`.

    The inputs are [1, heads, tokens, width] and the output is [1, tokens, heads, width]. `s_aux` is transformers' name
    for attention sinks.
    """
    settings = AttentionSettings(scaling, dropout, sliding_window, softcap, sinks=s_aux)
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype

    if pack.kernel and not settings.changes_scores and pack.kernel.suits(query.shape[-1], dropout):
        query, key, value = (part.squeeze(0).transpose(0, 1).to(dtype) for part in (query, key, value))
        return _attend_in_spans(pack.kernel, pack.spans, query, key, value, settings)[None], None

    # On a CPU, the backward pass of attention takes twice as long in bf16 as in fp32.
    compute_dtype = dtype if is_gpu(query.device) else torch.float32
    queries, keys, values = (part.to(compute_dtype).split(pack.lengths, dim=2) for part in (query, key, value))
    with torch.autocast(device_type, enabled=False):
        outputs = [_attend_in_sample(q, k, v, settings) for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).to(dtype), None


def _attend_in_spans(
    kernel: AttentionKernel, spans: list[Span], query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
) -> Tensor:
    """Call the kernel on each span of samples. The inputs and the output are [tokens, heads, width]."""
    attend = partial(kernel.attend, scale=settings.scale, dropout=settings.dropout, window=settings.window)
    if len(spans) == 1:  # Splitting and joining would each copy their tensors.
        return attend(query, key, value, spans[0])
    sizes = [span.tokens for span in spans]
    return torch.cat(list(map(attend, query.split(sizes), key.split(sizes), value.split(sizes), spans)))


def _attend_in_sample(query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings) -> Tensor:
    """Compute causal attention over one sample. The inputs and the output are [1, heads, tokens, width]."""
    length = query.shape[2]
    on_gpu = is_gpu(query.device)
    if settings.changes_scores or on_gpu:
        # Only torch's CPU kernel is left to share each key head among several query heads by itself.
        queries_per_key = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(queries_per_key, dim=1)
        value = value.repeat_interleave(queries_per_key, dim=1)
    if settings.changes_scores:
        causal_mask = _causal_mask(length, settings.window, query.device)
        return attend_with_explicit_scores(query, key, value, causal_mask, settings)
    is_windowed = settings.window and settings.window < length
    mask = _causal_mask(length, settings.window, query.device) if is_windowed else None
    return functional.scaled_dot_product_attention(
        query, key, value, mask, settings.dropout, is_causal=mask is None, scale=settings.scale, enable_gqa=not on_gpu
    )


def attend_with_explicit_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: AttentionSettings
) -> Tensor:
    """Compute attention from the whole matrix of scores, which allows soft-capping and sinks.

    The inputs and the output are [samples, heads, tokens, width]. `mask` is true where a query sees a key.
    """
    if settings.softcap:
        scores = torch.tanh(query @ key.mT * (settings.scale / settings.softcap)) * settings.softcap
    else:
        scores = query @ key.mT * settings.scale
    scores = scores.masked_fill(~mask, -torch.inf)
    if settings.sinks is not None:
        sink_scores = settings.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    # A sink takes its share of the softmax and has no value, so its column is dropped afterwards.
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return functional.dropout(weights, settings.dropout) @ value


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    """Return a matrix that is true at [i, j] if token i sees token j: j is i, or before i and within the window."""
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril().triu(1 - (window or length))
