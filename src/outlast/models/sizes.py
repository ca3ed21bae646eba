"""A model's sizes and costs, found without loading its weights."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.kernels.backends import choose_path
from outlast.models.configs import load_config, read_config
from outlast.models.hub.origins import KEY, origin_of
from outlast.models.loading import nf4
from outlast.models.loading.adapters import load_adapter
from outlast.models.loading.loader import trained_weights, with_what_is_trained
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import expert_weights, tower_weights

SCORE_SETTINGS = ("attn_logit_softcapping", "attention_dropout", "attn_pdrop")


@dataclass(frozen=True)
class ModelSizes:
    model_type: str
    parameters: int
    """Of the model itself, without adapters."""
    trained_parameters: int
    flops_per_token: int
    """Of the matmuls with weights in one token's forward and backward pass. Attention is left out."""
    kernels: str
    kernels_reason: str
    layers: int
    width: int
    heads_with_scores: int
    """Attention heads whose every score is kept for the backward pass, as under soft-capping or dropout."""
    vocab_size: int
    embedding_parameters: int
    """Of the embeddings and the output layer, which are never quantized."""
    layer_outputs: int
    """How many values the linear layers of one block produce for a token."""
    rounded_parameters: int = 0
    """Of the layers that `model.quantize` holds in 4 bits."""
    expert_parameters: int = 0
    """Of the stacks of experts, which are never held in 4 bits."""
    adapted_experts: int = 0
    """Of those that have adapters. On the plain path, each pass makes a copy of them with the adapters added."""
    scan_values: int = 0
    """The fp32 values that state-space and linear-attention scans keep for a token, in the mean block."""


def describe(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSizes:
    """Loads no weights, and raises InputError for whatever in `spec` would fail later."""
    if spec.quantize:
        nf4.check_nf4(spec)
    config = load_config(spec, tokenizer)
    text = config.get_text_config()
    with torch.random.fork_rng(devices=[]):
        if spec.pretrained and (adapter := origin_of(spec).adapter):
            load_adapter(empty_model(spec, deepcopy(config), torch.float32), adapter)
        model = empty_model(spec, config, torch.float32)
        parameters = model.num_parameters()
        head = model.get_output_embeddings().weight
        ends = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} | {head}
        apart = ends | set(map(model.get_parameter, tower_weights(model)))
        matrices = [weight for weight in model.parameters() if weight.ndim > 1 and weight not in apart]
        experts = set(expert_weights(model).values())
        in_4_bits = nf4.nf4_layers(model, spec, spec.quantize and read_config(spec, KEY))
        rounded = sum(model.get_parameter(f"{name}.weight").numel() for name in in_4_bits)
        model = with_what_is_trained(spec, model, tokenizer)
    trained = sum(weight.numel() for weight in trained_weights(model).values())

    def used(weight: Tensor) -> float:
        """A token passes through only some of a stack of experts."""
        chosen = getattr(text, "num_experts_per_tok", None) or len(weight)
        return min(1, chosen / len(weight)) if weight in experts else 1

    multiplied = head.numel() + sum(weight.numel() * used(weight) for weight in matrices)
    layers, width = getattr(text, "num_hidden_layers", 1), head.shape[1]
    outputs = sum(weight.numel() * used(weight) / weight.shape[-1] for weight in matrices)
    keeps_scores = config._attn_implementation == "eager" or any(getattr(text, key, 0) for key in SCORE_SETTINGS)
    kernels, reason = choose_path(config, spec)
    return ModelSizes(
        model_type=config.model_type,
        parameters=parameters,
        trained_parameters=trained,
        flops_per_token=int(4 * multiplied + 6 * trained if spec.lora else 6 * multiplied),
        kernels=kernels,
        kernels_reason=reason,
        layers=layers,
        width=width,
        heads_with_scores=getattr(text, "num_attention_heads", 0) if keeps_scores else 0,
        vocab_size=len(head),
        embedding_parameters=sum(weight.numel() for weight in ends),
        layer_outputs=int(outputs / layers),
        rounded_parameters=rounded,
        expert_parameters=sum(weight.numel() for weight in experts),
        adapted_experts=sum(layer.get_param().numel() for layer in model.modules() if hasattr(layer, "get_param")),
        scan_values=sum(_scan_values(mixer) for mixer in model.modules() if hasattr(mixer, "A_log")) // layers,
    )


def _scan_values(mixer: Any) -> int:
    """Without fused kernels: the whole state for each token in Mamba 1, and since then each head's chunk."""
    if mixer.A_log.ndim == 2:
        return int(3 * mixer.A_log.numel())
    state = getattr(mixer, "ssm_state_size", None) or 3 * getattr(mixer, "head_k_dim", 128)
    return int(4 * mixer.A_log.numel() * (getattr(mixer, "chunk_size", 64) + state))
