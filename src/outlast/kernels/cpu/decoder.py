"""A Llama-like model's forward pass over a KV cache, on the CPU, for generating."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from outlast.kernels.cpu.matmul import linear
from outlast.kernels.cpu.model import Block, RmsNorm, rotary_tables, split_joined
from outlast.kernels.cpu.native import Recording, call
from outlast.kernels.decoding import KvCache, Span, logit_indices


class _PassInputs(NamedTuple):
    """All the tensors that the blocks read in one pass, over the tokens of any number of sequences."""

    embeddings: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor
    """Each token's position in its sequence."""
    starts: Tensor
    """For each token, the index in `slots` at which its sequence begins."""
    slots: Tensor
    """The cache slot of each position of each sequence, with the sequences end to end."""
    last: Tensor
    """The indices of the tokens that get logits."""


class FusedDecoder:
    """The `Decoder` of the fused backend. Adapters are applied beside their layers, and are not merged."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        self._body = model.model
        self._output_layer = model.lm_head
        self._dtype = dtype
        self._blocks = [Block(layer, dtype) for layer in self._body.layers]
        is_plain_linear = type(self._output_layer) is nn.Linear and self._output_layer.bias is None
        self._output_weight = self._output_layer.weight.detach().to(dtype) if is_plain_linear else None
        self._heads = model.config.num_attention_heads
        self._key_heads = model.config.num_key_value_heads
        self._head_width = self._body.layers[0].self_attn.head_dim
        self.slot_bytes = 2 * len(self._blocks) * self._key_heads * self._head_width * dtype.itemsize
        """The memory that one token's keys and values take in the cache."""
        self._cache = KvCache(0)
        self._recording = Recording()
        self._recorded_inputs: tuple[Tensor, ...] = ()
        self._recorded_output = torch.empty(0)

    def logits(self, spans: Sequence[Span], cache: KvCache) -> Tensor:
        if cache is not self._cache:
            self._cache = cache
            self._recorded_inputs = ()
        states = self._run_or_replay(self._inputs_of(spans))
        if not len(states):
            return torch.empty(0, 1)
        if self._output_weight is not None:
            return linear(states, self._output_weight).float()
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._output_layer(states).float()

    def _inputs_of(self, spans: Sequence[Span]) -> _PassInputs:
        ids = torch.tensor([token for span in spans for token in span.tokens])
        positions = torch.tensor([position for span in spans for position in span.positions])
        lengths = np.array([len(span.slots) for span in spans])
        starts = np.repeat(lengths.cumsum() - lengths, [len(span.tokens) for span in spans])
        # Padded to a power of two, the slots keep their shape from pass to pass, and a recording can be replayed.
        slots = np.zeros(1 << int(lengths.sum()).bit_length(), np.int32)
        slots[: lengths.sum()] = np.concatenate([span.slots for span in spans])
        embeddings = self._body.embed_tokens(ids).to(self._dtype)
        cos, sin = rotary_tables(self._body, positions)
        indices = map(torch.from_numpy, (starts, slots, logit_indices(spans)))
        return _PassInputs(embeddings, cos, sin, positions, *indices)

    def _run_or_replay(self, inputs: _PassInputs) -> Tensor:
        """Return `_hidden_states(inputs)`, by replaying the kernels of an earlier pass if it had the same shapes.

        A pass that adds one token to each of a few sequences consists of kernels alone, so it can be recorded. The
        Python between its kernels would take up to a quarter of its time.
        """
        if [tensor.shape for tensor in inputs] == [tensor.shape for tensor in self._recorded_inputs]:
            for recorded, new in zip(self._recorded_inputs, inputs, strict=True):
                recorded.copy_(new)
            self._recording.replay()
            return self._recorded_output
        token_count = len(inputs.embeddings)
        if token_count != len(inputs.last) or not self._can_be_recorded(token_count):
            return self._hidden_states(inputs)
        self._recorded_inputs = inputs
        self._recording = Recording()
        with self._recording:
            self._recorded_output = self._hidden_states(inputs)
        return self._recorded_output

    def _can_be_recorded(self, token_count: int) -> bool:
        """Return whether a pass of that many tokens computes nothing in torch."""
        # For more than one token, torch must copy the parts of Phi-3's joined outputs to make them contiguous.
        if token_count != 1 and self._blocks[0].family.joins_projections:
            return False
        if any(block.has_experts for block in self._blocks):
            return False
        return all(group.can_be_recorded(token_count) for block in self._blocks for group in block.projections)

    def _hidden_states(self, inputs: _PassInputs) -> Tensor:
        """Run all blocks, and return the final, normed state of each token in `inputs.last`."""
        residual = inputs.embeddings
        branch = None
        all_tokens = torch.arange(len(residual))
        last_tokens = all_tokens if len(inputs.last) == len(residual) else inputs.last
        scores_scratch = torch.empty(torch.get_num_threads(), len(inputs.slots))
        for index, block in enumerate(self._blocks):
            # The last block must cache every token's key and value, but needs outputs only where logits are wanted.
            query_tokens = last_tokens if block is self._blocks[-1] else all_tokens
            x = _add_in_place_and_norm(block.layer.input_layernorm, residual, branch)
            x = self._attend(index, x, inputs, query_tokens, scores_scratch)
            if not len(x):
                return x
            if query_tokens is not all_tokens:
                residual = residual[query_tokens]

            (branch,) = block.attention_output.infer(x)
            x = _add_in_place_and_norm(block.layer.post_attention_layernorm, residual, branch)
            branch = block.mixture_of_experts(x) if block.has_experts else self._mlp(block, x)
        return _add_in_place_and_norm(self._body.norm, residual, branch)

    def _mlp(self, block: Block, x: Tensor) -> Tensor:
        gate, up = split_joined(block.gate_up.infer(x), [1, 1])
        call("swiglu_forward", self._dtype, *gate.shape, gate, up, gate)  # The result replaces `gate`.
        (output,) = block.down.infer(gate)
        return output

    def _attend(self, index: int, x: Tensor, inputs: _PassInputs, query_tokens: Tensor, scratch: Tensor) -> Tensor:
        """Cache the keys and values of all of `x` for block `index`, and return the attention of `query_tokens`."""
        block = self._blocks[index]
        attention = block.layer.self_attn
        q, k, v = split_joined(block.qkv.infer(x), block.qkv_heads)
        if block.family.norms_heads:
            q = _add_in_place_and_norm(attention.q_norm, q)
            k = _add_in_place_and_norm(attention.k_norm, k)
        key_cache, value_cache = self._cache.layer(index, self._key_heads, self._head_width, like=k)
        max_length = len(inputs.slots)
        out = q.new_empty(len(query_tokens), q.shape[1])
        call(
            "cached_attention",
            self._dtype,
            *(len(q), self._heads, self._key_heads, self._head_width, inputs.cos.shape[1]),
            *(block.window or max_length, key_cache.shape[1], max_length, float(attention.scaling)),
            *(inputs.positions, inputs.starts, inputs.slots, inputs.cos, inputs.sin),
            *(q, k, v, key_cache, value_cache),
            *(len(query_tokens), query_tokens, scratch, out),
        )
        return out


def _add_in_place_and_norm(norm: RmsNorm, x: Tensor, branch: Tensor | None = None) -> Tensor:
    """Add any `branch` to `x` in place, and return the RMSNorm of the result."""
    y = torch.empty_like(x)
    weight = norm.weight.float()
    width = len(weight)
    call("norm_forward", x.dtype, x.numel() // width, width, float(norm.variance_epsilon), x, branch, weight, x, y)
    return y
