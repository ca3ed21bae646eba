"""A model's sizes and costs, found without loading its weights."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from outlast.job.resolved import ModelSpec
from outlast.models.configs import load_config, read_stored_config
from outlast.models.hub.origins import PRETRAINED_KEY, origin_of
from outlast.models.loading import nf4
from outlast.models.loading.adapters import load_adapter
from outlast.models.loading.loader import choose_trained_weights, trained_weights
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import expert_weights, tower_weights

_SETTINGS_THAT_KEEP_SCORES = ("attn_logit_softcapping", "attention_dropout", "attn_pdrop")


@dataclass(frozen=True)
class ModelSizes:
    """The numbers from which a model's memory and speed in training are estimated."""

    model_type: str
    parameters: int
    """The parameters of the model itself, without adapters."""
    trained_parameters: int
    flops_per_token: int
    """The FLOPs of the matmuls with weights in one token's forward and backward pass. Attention is left out."""
    layers: int
    width: int
    heads_with_scores: int
    """The attention heads whose every score is kept for the backward pass, as under soft-capping or dropout."""
    vocab_size: int
    embedding_parameters: int
    """The parameters of the embeddings and the output layer, which are never quantized."""
    layer_outputs: int
    """How many values the linear layers of one block produce for a token."""
    nf4_parameters: int = 0
    """The parameters that `model.quantize` holds in 4 bits."""
    expert_parameters: int = 0
    """The parameters in stacks of experts, which are never held in 4 bits."""
    adapted_expert_parameters: int = 0
    """The parameters in stacks of experts that have adapters. On the plain backend, each pass copies them."""
    scan_values: int = 0
    """How many fp32 values the scans of state-space and linear-attention layers keep for a token, in the mean block."""


def model_sizes(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> ModelSizes:
    """Build the job's model without its weights, and return its sizes.

    Raise InputError for whatever in `spec` would make the real model fail to build.
    """
    if spec.quantize:
        nf4.check_nf4(spec)
    config = load_config(spec, tokenizer)
    text_config = config.get_text_config()
    with torch.random.fork_rng(devices=[]):
        _check_adapter_fits(spec, config)
        model = empty_model(spec, config, torch.float32)
        # These are counted first, because adding adapters changes the model in place.
        parameters = model.num_parameters()
        output_weight = model.get_output_embeddings().weight
        embeddings = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)} | {output_weight}
        experts = set(expert_weights(model).values())
        matrices = _hidden_matrices(model, embeddings)
        parameters_in_4_bits = _parameters_in_4_bits(model, spec)
        model = choose_trained_weights(spec, model, tokenizer)
    trained = sum(weight.numel() for weight in trained_weights(model).values())

    def parameters_used(weight: Tensor) -> float:
        """Return how many of a weight's parameters one token is multiplied by. It meets only some of the experts."""
        if weight not in experts:
            return weight.numel()
        experts_per_token = getattr(text_config, "num_experts_per_tok", None) or len(weight)
        return weight.numel() * min(1, experts_per_token / len(weight))

    multiplied = output_weight.numel() + sum(map(parameters_used, matrices))
    # Each matmul costs 2 FLOPs a parameter: once forward, once for its input's gradient, and once for its weight's.
    flops_per_token = 4 * multiplied + 6 * trained if spec.lora else 6 * multiplied
    outputs_per_token = sum(parameters_used(weight) / weight.shape[-1] for weight in matrices)
    layers = getattr(text_config, "num_hidden_layers", 1)
    vocab_size, width = output_weight.shape
    return ModelSizes(
        model_type=config.model_type,
        parameters=parameters,
        trained_parameters=trained,
        flops_per_token=int(flops_per_token),
        layers=layers,
        width=width,
        heads_with_scores=_heads_with_scores(config),
        vocab_size=vocab_size,
        embedding_parameters=sum(weight.numel() for weight in embeddings),
        layer_outputs=int(outputs_per_token / layers),
        nf4_parameters=parameters_in_4_bits,
        expert_parameters=sum(weight.numel() for weight in experts),
        adapted_expert_parameters=sum(
            layer.get_param().numel() for layer in model.modules() if hasattr(layer, "get_param")
        ),
        scan_values=sum(_scan_values(mixer) for mixer in model.modules() if hasattr(mixer, "A_log")) // layers,
    )


def _check_adapter_fits(spec: ModelSpec, config: PretrainedConfig) -> None:
    """If `model.pretrained` names an adapter, raise InputError unless the adapter fits its base model."""
    adapter = origin_of(spec).adapter if spec.pretrained else None
    if adapter:
        load_adapter(empty_model(spec, deepcopy(config), torch.float32), adapter)


def _hidden_matrices(model: PreTrainedModel, embeddings: set[Tensor]) -> list[Tensor]:
    """Return the weights that text is multiplied by between the embeddings and the output layer."""
    left_out = embeddings | {model.get_parameter(name) for name in tower_weights(model)}
    return [weight for weight in model.parameters() if weight.ndim > 1 and weight not in left_out]


def _parameters_in_4_bits(model: PreTrainedModel, spec: ModelSpec) -> int:
    if not spec.quantize:
        return 0
    layer_names = nf4.nf4_layers(model, spec, read_stored_config(spec, PRETRAINED_KEY))
    return sum(model.get_parameter(f"{name}.weight").numel() for name in layer_names)


def _heads_with_scores(config: PretrainedConfig) -> int:
    """Return how many attention heads of a layer keep all their scores for the backward pass: all of them, or none."""
    text_config = config.get_text_config()
    is_eager = config._attn_implementation == "eager"
    if is_eager or any(getattr(text_config, setting, 0) for setting in _SETTINGS_THAT_KEEP_SCORES):
        return getattr(text_config, "num_attention_heads", 0)
    return 0


def _scan_values(mixer: Any) -> int:
    """Return how many values a state-space or linear-attention layer keeps for each token, without fused kernels."""
    if mixer.A_log.ndim == 2:  # Mamba 1 keeps its whole state for each token.
        return int(3 * mixer.A_log.numel())
    # Later designs work in chunks, and `A_log` has one value for each head.
    state_size = getattr(mixer, "ssm_state_size", None) or 3 * getattr(mixer, "head_k_dim", 128)
    return int(4 * mixer.A_log.numel() * (getattr(mixer, "chunk_size", 64) + state_size))
