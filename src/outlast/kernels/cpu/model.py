"""A Llama-like model's forward pass on the CPU, from its own weights and the fused operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from outlast.kernels.cpu.experts import experts_forwards
from outlast.kernels.cpu.losses import TOKEN_MULTIPLE, HeadLoss
from outlast.kernels.cpu.matmul import OWN, MatmulLibraries
from outlast.kernels.cpu.operations import AddAndNorm, Attention, Swiglu
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.cpu.projections import Projections
from outlast.models.families import family_of
from outlast.system.memory import keep_freed_memory


class Block:
    def __init__(self, layer: Any, dtype: torch.dtype, by: MatmulLibraries = OWN) -> None:
        self.layer, attention, mlp = layer, layer.self_attn, layer.mlp
        self.family = family_of(attention.config)
        windowed = attention.config if self.family.windows_every_layer else attention
        self.window = getattr(windowed, "sliding_window", None)
        joins, self._dtype = self.family.joins_projections, dtype
        qkv = [attention.qkv_proj] if joins else [attention.q_proj, attention.k_proj, attention.v_proj]
        groups = [qkv, [attention.o_proj]]
        if hasattr(mlp, "experts"):
            self._experts = experts_forwards(mlp, dtype).get(mlp.experts, mlp.experts)
        else:
            groups += [[mlp.gate_up_proj] if joins else [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
        self.projections = [Projections(group, dtype, by) for group in groups]

    def __call__(
        self, stream: Tensor, branch: Tensor | None, cos: Tensor, sin: Tensor, pack: SharedPack, kept: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual stream, and the branch that the next norm adds to it. With `kept`, only for those tokens."""
        attention, config = self.layer.self_attn, self.layer.self_attn.config
        first_norm, second_norm = self.layer.input_layernorm, self.layer.post_attention_layernorm
        qkv, output, *mlp = self.projections

        stream, x = _add_and_norm(stream, branch, first_norm)
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        parts = apart(qkv(x, partial(_norm, first_norm), stream), heads)
        q, k, v = (part.unflatten(1, (-1, attention.head_dim)) for part in parts)
        if self.family.norms_heads:
            q, k = _norm(attention.q_norm, q), _norm(attention.k_norm, k)
        x = Attention.apply(q, k, v, cos, sin, pack, attention.scaling, self.window).flatten(1)
        if kept is not None:
            stream, x = stream.index_select(0, kept), x.index_select(0, kept)

        stream, x = _add_and_norm(stream, output(x)[0], second_norm)
        if not mlp:
            return stream, self._mixture(x)
        gate_up, down = mlp
        gate, up = apart(gate_up(x, partial(_norm, second_norm), stream), [1, 1])
        return stream, down(Swiglu.apply(gate, up), Swiglu.apply, gate, up)[0]

    def _mixture(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            _, shares, chosen = self.layer.mlp.gate(x)
            return self._experts(x, chosen, shares).to(self._dtype).contiguous()


def _embedded(table: nn.Module, tokens: Tensor) -> Tensor:
    """Where the table has a gradient to add to, only the tokens' own rows are touched."""
    if type(table) is not nn.Embedding or table.weight.grad is None:
        return table(tokens)
    return functional.embedding(tokens, table.weight, table.padding_idx, sparse=True)


def _norm(norm: nn.Module, x: Tensor) -> Tensor:
    return _add_and_norm(x, None, norm)[1]


def _add_and_norm(x: Tensor, branch: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    total, normed = AddAndNorm.apply(x, branch, norm.weight, norm.variance_epsilon)
    return x if total is None else total, normed


def apart(outputs: Any, shares: list[int]) -> list[Tensor]:
    """Phi-3 has one layer where the others have several."""
    if len(outputs) == len(shares):
        return outputs
    unit = outputs[0].shape[1] // sum(shares)
    return [part.contiguous() for part in outputs[0].split([share * unit for share in shares], 1)]


class FusedModel:
    def __init__(self, model: Any, dtype: torch.dtype, activation_checkpointing: bool, by: MatmulLibraries) -> None:
        self._body, self._head, self._dtype, self._by = model.model, model.lm_head, dtype, by
        self._blocks = [Block(layer, dtype, by) for layer in self._body.layers]
        self._checkpointing = activation_checkpointing
        self._head_copy: Tensor | None = None
        # Blocks over 32 MB leave holes when they are kept. Only a trained output layer makes enough of them to pay.
        keep_freed_memory(of_any_size=model.training and self._head.weight.requires_grad)

    def hidden_states(self, pack: SharedPack, routes_every_token: bool = False) -> Tensor:
        stream, branch = _embedded(self._body.embed_tokens, pack.tokens).to(self._dtype), None
        cos, sin = (table[0] for table in self._body.rotary_emb(torch.empty(0), pack.positions[None]))
        # After the last attention, a token matters only if the next one is learned, or if a balancing loss counts it.
        kept = functional.pad(pack.predicting, (0, -len(pack.predicting) % TOKEN_MULTIPLE))
        for block in self._blocks:
            drops_tokens = block is self._blocks[-1] and not routes_every_token
            inputs = stream, branch, cos, sin, pack, kept if drops_tokens else None
            stream, branch = checkpoint(block, *inputs, use_reentrant=False) if self._checkpointing else block(*inputs)
        states = _add_and_norm(stream, branch, self._body.norm)[1]
        return states.index_select(0, pack.predicting) if routes_every_token else states[: len(pack.predicting)]

    def can_fuse_loss(self, summed: bool) -> bool:
        trained = torch.is_grad_enabled() and self._head.weight.requires_grad
        return type(self._head) is nn.Linear and (summed or not trained)

    def loss(self, states: Tensor, targets: Tensor, summed: bool) -> Tensor:
        if self._head_copy is None:
            self._head_copy = self._head.weight.detach().to(self._dtype)
        learn = torch.is_grad_enabled()
        return HeadLoss.apply(states, self._head.weight, self._head_copy, targets, summed, learn, self._by)

    def weights_changed(self) -> None:
        self._head_copy = None
        for block in self._blocks:
            for projections in block.projections:
                projections.weights_changed()
