"""A Llama-like model's forward pass over a cache, on the CPU, for generating."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outlast.kernels.cpu.matmul import linear
from outlast.kernels.cpu.model import Block, apart
from outlast.kernels.cpu.native import Recording, call


class Tokens(NamedTuple):
    """Those of one pass, from any number of sequences."""

    ids: Tensor
    positions: Tensor
    starts: Tensor
    """Where each one's sequence begins in `slots`."""
    slots: Tensor
    """Every sequence's places in the cache, end to end."""
    last: Tensor
    """Which of them end their sequence so far. Only these get logits."""


class Decoder:
    """For weights that do not change while it lives. Adapters are applied beside their layers, and not merged."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._body, self._head, self._dtype = model.model, model.lm_head, dtype
        self._blocks = [Block(layer, dtype) for layer in self._body.layers]
        self._head_copy = self._head.weight.detach().to(dtype) if type(self._head) is nn.Linear else None
        config, self._width = model.config, self._body.layers[0].self_attn.head_dim
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.slot_bytes = 2 * len(self._blocks) * self._heads[1] * self._width * dtype.itemsize
        self._inputs: tuple[Tensor, ...] = ()
        self._recording = Recording()

    def reserve(self, slots: int) -> None:
        """The system gives memory only to the slots that are written."""
        shape = (self._heads[1], slots, self._width)
        self._cache = [[torch.empty(shape, dtype=self._dtype) for _ in range(2)] for _ in self._blocks]

    def logits(self, tokens: Tokens) -> Tensor:
        stream = self._body.embed_tokens(tokens.ids).to(self._dtype)
        cos, sin = (table[0] for table in self._body.rotary_emb(torch.empty(0), tokens.positions[None]))
        x = self._replayed(stream, cos, sin, *tokens[1:])
        if not len(x):
            return torch.empty(0, 1)
        if self._head_copy is not None and self._head.bias is None:
            return linear(x, self._head_copy).float()
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return self._head(x).float()

    def _replayed(self, *inputs: Tensor) -> Tensor:
        """A pass of a few last tokens is kernels alone, and Python would take up to a quarter of its time."""
        if [each.shape for each in inputs] == [each.shape for each in self._inputs]:
            for kept, new in zip(self._inputs, inputs, strict=True):
                kept.copy_(new)
            self._recording.replay()
        elif len(inputs[0]) == len(inputs[-1]) and self._can_be_recorded(len(inputs[0])):
            self._inputs, self._recording = inputs, Recording()
            with self._recording:
                self._output = self._hidden(*inputs)
        else:
            return self._hidden(*inputs)
        return self._output

    def _can_be_recorded(self, tokens: int) -> bool:
        # torch would copy the outputs of Phi-3's joined layers apart.
        are_apart = tokens == 1 or not hasattr(self._body.layers[0].self_attn, "qkv_proj")
        return are_apart and all(each.can_be_recorded(tokens) for block in self._blocks for each in block.projections)

    def _hidden(
        self, stream: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, starts: Tensor, slots: Tensor, last: Tensor
    ) -> Tensor:
        branch, longest, everyone = None, len(slots), torch.arange(len(stream))
        last, scratch = everyone if len(last) == len(stream) else last, torch.empty(torch.get_num_threads(), longest)
        for block, (keys, values) in zip(self._blocks, self._cache, strict=True):
            layer, (qkv, output, gate_up, down) = block.layer, block.projections
            attention, asking = layer.self_attn, last if block is self._blocks[-1] else everyone
            q, k, v = apart(qkv.apply(_norm(layer.input_layernorm, stream, branch)), self._heads)
            if block.family.norms_heads:
                q, k = _norm(attention.q_norm, q), _norm(attention.k_norm, k)
            x = q.new_empty(len(asking), q.shape[1])
            sizes = len(q), *self._heads[:2], self._width, cos.shape[1], block.window or longest, keys.shape[1], longest
            places = positions, starts, slots, cos, sin
            given = q, k, v, keys, values, len(asking), asking, scratch
            call("cached_attention", self._dtype, *sizes, float(attention.scaling), *places, *given, x)
            if not len(x):
                return x
            stream = stream if asking is everyone else stream[asking]
            gate, up = apart(gate_up.apply(_norm(layer.post_attention_layernorm, stream, output.apply(x)[0])), [1, 1])
            call("swiglu_forward", self._dtype, *gate.shape, gate, up, gate)
            [branch] = down.apply(gate)
        return _norm(self._body.norm, stream, branch)


def _norm(norm: Any, x: Tensor, branch: Tensor | None = None) -> Tensor:
    """The branch is first added to `x`, in place."""
    y, weight = torch.empty_like(x), norm.weight.float()
    sizes = x.numel() // len(weight), len(weight), float(norm.variance_epsilon)
    call("norm_forward", x.dtype, *sizes, x, branch, weight, x, y)
    return y
