"""The packed backend's decoder: the model's own layers on tokens laid end to end, with attention over a KV cache.

transformers' continuous batching runs a model in the same way. Its manager is not used, because it draws all requests'
tokens from one generator, and sizes its batches by the memory that is free: a request would not repeat its answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from outlast.devices.transfers import indices_to_device
from outlast.kernels.decoding import KvCache, Span, generation_autocast, logit_indices
from outlast.kernels.packing import AttentionSettings, attend_with_explicit_scores
from outlast.kernels.patches import replaced_attention, text_body
from outlast.models.families import family_of

_GATHERED_TOKENS = 1 << 15
"""The most keys that one call of attention copies out of the cache, unless a single sequence has more."""


class PagedDecoder:
    """The `Decoder` for any device, and for any family whose attention we can replace."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype

    def logits(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        model = self._model
        device = model.device
        ids = indices_to_device(np.concatenate([span.tokens for span in spans]), device)
        positions = indices_to_device(np.concatenate([span.positions for span in spans]), device)
        pages = _Pages.of(spans, cache, self._dtype, device)
        with generation_autocast(model, self._dtype), replaced_attention(model, paged_attention):
            output = text_body(model)(input_ids=ids[None], position_ids=positions[None], pages=pages, use_cache=False)
            states = output.last_hidden_state[0].index_select(0, indices_to_device(logit_indices(spans), device))
            raw_logits = model.get_output_embeddings()(states)
        return family_of(model.config).adjust_logits(raw_logits.float(), model.config.get_text_config())


@dataclass(frozen=True)
class _Group:
    """Spans with equally many tokens, in sequences of about one length. One call of attention takes them all."""

    token_indices: Tensor
    """[spans, tokens]: where each span's tokens are in the pass."""
    slots: Tensor
    """[spans, longest]: each sequence's slots. A shorter sequence repeats its last slot, which its mask hides."""
    positions: Tensor
    """[spans, tokens]"""
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> Tensor:
        """Return [spans, 1, tokens, longest], which is true where a token sees a slot. All layers share it."""
        if window not in self.masks:
            longest = self.slots.shape[1]
            key_positions = torch.arange(longest, device=self.slots.device)
            positions = self.positions[:, None, :, None]
            self.masks[window] = (key_positions <= positions) & (key_positions > positions - (window or longest))
        return self.masks[window]


@dataclass(frozen=True)
class _Pages:
    """Where one pass writes to the cache, and what each of its tokens reads."""

    cache: KvCache
    dtype: torch.dtype
    written_slots: Tensor
    groups: list[_Group]
    order: Tensor
    """For each token of the pass, its index among the groups' tokens."""

    @classmethod
    def of(cls, spans: Sequence[Span], cache: KvCache, dtype: torch.dtype, device: torch.device) -> Self:
        on_device = partial(indices_to_device, device=device)
        starts = np.cumsum([0, *(len(span.tokens) for span in spans)])
        groups = []
        grouped_tokens = []
        for members in _grouped(spans):
            longest = len(spans[members[0]].slots)
            token_indices = np.array([range(starts[index], starts[index + 1]) for index in members])
            slots = np.array([spans[index].slots.take(np.arange(longest), mode="clip") for index in members])
            positions = np.array([spans[index].positions for index in members])
            groups.append(_Group(on_device(token_indices), on_device(slots), on_device(positions)))
            grouped_tokens.append(token_indices.ravel())
        written_slots = np.concatenate([span.slots[-len(span.tokens) :] for span in spans])
        order = np.concatenate(grouped_tokens).argsort()
        return cls(cache, dtype, on_device(written_slots), groups, on_device(order))


def _grouped(spans: Sequence[Span]) -> list[list[int]]:
    """Divide the spans' indices into groups, in each of which the first sequence is the longest.

    No sequence of a group is less than half as long as the first, unless that is so short that it does not matter.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(spans)), key=lambda index: (len(spans[index].tokens), -len(spans[index].slots))):
        span = spans[index]
        if groups:
            first = spans[groups[-1][0]]
            is_alike = len(span.tokens) == len(first.tokens) and len(first.slots) <= max(2 * len(span.slots), 128)
            if is_alike and (len(groups[-1]) + 1) * len(first.slots) <= _GATHERED_TOKENS:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pages: _Pages,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Cache a pass's keys and values, and attend to each sequence's, as transformers' `AttentionInterface` asks.

    The inputs are [1, heads, tokens, width] and the output is [1, tokens, heads, width].
    """
    settings = AttentionSettings(scaling, 0.0, sliding_window, softcap, sinks=s_aux)
    query, key, value = (part.squeeze(0).to(pages.dtype) for part in (query, key, value))
    layer_index = module.layer_idx
    assert isinstance(layer_index, int)
    keys, values = pages.cache.layer(layer_index, key.shape[0], key.shape[2], like=key)
    keys.index_copy_(1, pages.written_slots, key)
    values.index_copy_(1, pages.written_slots, value)
    outputs = []
    for group in pages.groups:
        inputs = (_gathered(query, group.token_indices), _gathered(keys, group.slots), _gathered(values, group.slots))
        output = _attend(*inputs, group.mask(sliding_window), settings)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, pages.order)[None], None


def _gathered(heads: Tensor, indices: Tensor) -> Tensor:
    """Take [spans, count] of the tokens in [heads, tokens, width], and return them as [spans, heads, count, width]."""
    return heads.index_select(1, indices.flatten()).unflatten(1, indices.shape).transpose(0, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: AttentionSettings) -> Tensor:
    """Compute attention on [spans, heads, tokens, width], where several query heads may share a key head."""
    spans, heads, tokens, width = query.shape
    queries_per_key = heads // key.shape[1]
    if tokens == 1 and not settings.changes_scores:
        # The heads that share a key head pass as so many tokens of one head, and no key is copied again.
        query = query.reshape(spans, -1, queries_per_key, width)
        output = functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scale)
        return output.reshape(spans, heads, 1, width)
    key = key.repeat_interleave(queries_per_key, dim=1)
    value = value.repeat_interleave(queries_per_key, dim=1)
    if settings.changes_scores:
        return attend_with_explicit_scores(query, key, value, mask, settings)
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scale)
