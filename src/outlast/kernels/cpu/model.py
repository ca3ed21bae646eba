"""A Llama-like model's forward pass on the CPU, from the model's own weights and our fused operations.

Each block adds two branches to the residual stream: attention, and then the MLP. Here a branch is not added at once but
handed on, so that the next norm can add it in the same pass over memory.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from outlast.kernels.cpu.experts import experts_forwards
from outlast.kernels.cpu.losses import TOKEN_MULTIPLE, LinearCrossEntropy
from outlast.kernels.cpu.matmul import ALL_OWN, MatmulLibraries
from outlast.kernels.cpu.operations import AddAndNorm, Attention, Swiglu
from outlast.kernels.cpu.prefixes import SharedPack
from outlast.kernels.cpu.projections import Projections
from outlast.models.families import family_of
from outlast.system.memory import keep_freed_memory

DecoderLayer = Any
"""One block of a transformers model. Each family has a class of its own for it."""
RmsNorm = Any
"""transformers' RMSNorm layer, with its `weight` and `variance_epsilon`. Each family has a class of its own for it."""


class FusedModel:
    """Computes a model's hidden states and loss for training and scoring, without calling the model's blocks."""

    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, activation_checkpointing: bool, libraries: MatmulLibraries
    ) -> None:
        self._body = model.model
        self._output_layer = model.lm_head
        self._dtype = dtype
        self._libraries = libraries
        self._activation_checkpointing = activation_checkpointing
        self._blocks = [Block(layer, dtype, libraries) for layer in self._body.layers]
        self._output_weight_copy: Tensor | None = None
        # Freed memory in pieces over 32 MB leaves holes if it is kept. Only a trained output layer makes that pay.
        keep_freed_memory(of_any_size=model.training and self._output_layer.weight.requires_grad)

    def hidden_states(self, pack: SharedPack, routes_every_token: bool = False) -> Tensor:
        """Return the final, normed state of each slot in `pack.predicting`.

        After the last attention no other slot affects the loss, so the last MLP skips them. Pass `routes_every_token`
        if a balancing loss needs the last block's router to see them all.
        """
        residual = _embed(self._body.embed_tokens, pack.tokens).to(self._dtype)
        branch = None
        cos, sin = rotary_tables(self._body, pack.positions)
        padded_predicting = functional.pad(pack.predicting, (0, -len(pack.predicting) % TOKEN_MULTIPLE))
        for block in self._blocks:
            drops_slots = block is self._blocks[-1] and not routes_every_token
            inputs = (residual, branch, cos, sin, pack, padded_predicting if drops_slots else None)
            if self._activation_checkpointing:
                residual, branch = checkpoint(block, *inputs, use_reentrant=False)
            else:
                residual, branch = block(*inputs)
        _, states = _add_and_norm(residual, branch, self._body.norm)
        if routes_every_token:
            return states.index_select(0, pack.predicting)
        return states[: len(pack.predicting)]

    def can_fuse_loss(self, summed: bool) -> bool:
        """Return whether `loss` works: the output layer has no adapter, and is frozen unless the loss is summed."""
        is_trained = torch.is_grad_enabled() and self._output_layer.weight.requires_grad
        return type(self._output_layer) is nn.Linear and (summed or not is_trained)

    def loss(self, states: Tensor, targets: Tensor, summed: bool) -> Tensor:
        """Return the cross-entropy of each target token, or with `summed` the total."""
        weight = self._output_layer.weight
        if self._output_weight_copy is None:
            self._output_weight_copy = weight.detach().to(self._dtype)
        wants_gradients = torch.is_grad_enabled()
        return LinearCrossEntropy.apply(
            states, weight, self._output_weight_copy, targets, summed, wants_gradients, self._libraries
        )

    def weights_changed(self) -> None:
        """Drop the copies of weights that were made for the matmuls."""
        self._output_weight_copy = None
        for block in self._blocks:
            for projections in block.projections:
                projections.weights_changed()


class Block:
    """One transformer block, whose linear layers are grouped by the input that they share."""

    def __init__(self, layer: DecoderLayer, dtype: torch.dtype, libraries: MatmulLibraries = ALL_OWN) -> None:
        attention = layer.self_attn
        mlp = layer.mlp
        config = attention.config
        self.layer = layer
        self.family = family_of(config)
        self.window = getattr(config if self.family.windows_every_layer else attention, "sliding_window", None)
        self.qkv_heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._dtype = dtype

        is_joined = self.family.joins_projections
        qkv_layers = [attention.qkv_proj] if is_joined else [attention.q_proj, attention.k_proj, attention.v_proj]
        self.qkv = Projections(qkv_layers, dtype, libraries)
        self.attention_output = Projections([attention.o_proj], dtype, libraries)
        self.projections = [self.qkv, self.attention_output]
        self.has_experts = hasattr(mlp, "experts")
        if self.has_experts:
            self._run_experts = experts_forwards(mlp, dtype).get(mlp.experts, mlp.experts)
        else:
            gate_up_layers = [mlp.gate_up_proj] if is_joined else [mlp.gate_proj, mlp.up_proj]
            self.gate_up = Projections(gate_up_layers, dtype, libraries)
            self.down = Projections([mlp.down_proj], dtype, libraries)
            self.projections += [self.gate_up, self.down]

    def __call__(
        self,
        residual: Tensor,
        branch: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        pack: SharedPack,
        kept_slots: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Take the residual stream and the branch that is still to be added to it, and return both after this block.

        If `kept_slots` is given, all other slots are dropped after attention, and the results have only those rows.
        """
        attention = self.layer.self_attn
        attention_norm = self.layer.input_layernorm
        mlp_norm = self.layer.post_attention_layernorm

        residual, x = _add_and_norm(residual, branch, attention_norm)
        qkv = split_joined(self.qkv(x, partial(_norm, attention_norm), residual), self.qkv_heads)
        q, k, v = (part.unflatten(1, (-1, attention.head_dim)) for part in qkv)
        if self.family.norms_heads:
            q = _norm(attention.q_norm, q)
            k = _norm(attention.k_norm, k)
        x = Attention.apply(q, k, v, cos, sin, pack, attention.scaling, self.window).flatten(1)
        if kept_slots is not None:
            residual = residual.index_select(0, kept_slots)
            x = x.index_select(0, kept_slots)

        residual, x = _add_and_norm(residual, self.attention_output(x)[0], mlp_norm)
        if self.has_experts:
            return residual, self.mixture_of_experts(x)
        gate, up = split_joined(self.gate_up(x, partial(_norm, mlp_norm), residual), [1, 1])
        (mlp_branch,) = self.down(Swiglu.apply(gate, up), Swiglu.apply, gate, up)
        return residual, mlp_branch

    def mixture_of_experts(self, x: Tensor) -> Tensor:
        """Return the MLP's branch of a block that `has_experts`."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            _, routing_weights, chosen = self.layer.mlp.gate(x)
            return self._run_experts(x, chosen, routing_weights).to(self._dtype).contiguous()


def rotary_tables(body: PreTrainedModel, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines of the model's rotary embedding in fp32, with a row for each position."""
    # The module takes only the dtype and the device from its first argument.
    cos, sin = body.rotary_emb(torch.empty(0), positions[None])
    return cos[0], sin[0]


def split_joined(outputs: Sequence[Tensor], proportions: list[int]) -> Sequence[Tensor]:
    """Return one tensor for each of `proportions`, from the outputs of as many layers or of one joined layer.

    Phi-3 has one layer where other families have several. Its output is split by columns, in those proportions.
    """
    if len(outputs) == len(proportions):
        return outputs
    (joined,) = outputs
    unit = joined.shape[1] // sum(proportions)
    return [part.contiguous() for part in joined.split([proportion * unit for proportion in proportions], dim=1)]


def _embed(table: nn.Module, tokens: Tensor) -> Tensor:
    """Look the tokens up. If the table already has a gradient, the backward pass adds to only those tokens' rows."""
    if type(table) is not nn.Embedding or table.weight.grad is None:
        return table(tokens)
    return functional.embedding(tokens, table.weight, table.padding_idx, sparse=True)


def _norm(norm: RmsNorm, x: Tensor) -> Tensor:
    _, normed = _add_and_norm(x, None, norm)
    return normed


def _add_and_norm(residual: Tensor, branch: Tensor | None, norm: RmsNorm) -> tuple[Tensor, Tensor]:
    """Return the residual stream with any `branch` added to it, and the norm of that sum."""
    total, normed = AddAndNorm.apply(residual, branch, norm.weight, norm.variance_epsilon)
    return (residual, normed) if total is None else (total, normed)
