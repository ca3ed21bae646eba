"""What is true of each family of models, by `model_type`. Tests hold each row to the model's own forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PretrainedConfig

from outlast.errors import InputError


def _unchanged(logits: Tensor, config: PretrainedConfig) -> Tensor:
    return logits


@dataclass(frozen=True)
class Family:
    """What the tuned backends and the evals may assume about the models of one `model_type`."""

    packs: bool = True
    """Whether samples can be laid end to end, with our attention in place of the model's own."""
    shares_prefixes: bool = True
    """Whether the model takes positions from `position_ids` alone and obeys a 4-D mask, so evals can score a tree."""
    adjust_logits: Callable[[Tensor, PretrainedConfig], Tensor] = _unchanged
    """Does to the output layer's result what the model does, such as scaling or soft-capping it."""
    recurrent_layer: str = ""
    """The name of the layers that carry a state from token to token, and so must take samples one at a time."""
    varies_by_layer: bool = False
    """Whether the config may give each layer its own sizes. The family's tests then cover that."""
    fuses: bool = False
    """Whether the blocks are Llama's, but for the traits below. Our CPU kernels and Liger's then fit."""
    norms_heads: bool = False
    """Whether attention applies an RMSNorm to each head's queries and keys."""
    has_experts: bool = False
    """Whether a block's MLP may be a router with experts. Liger's MLP then does not fit."""
    joins_projections: bool = False
    """Whether a block has `qkv_proj` and `gate_up_proj` where Llama has five separate layers."""
    windows_every_layer: bool = False
    """Whether the config's sliding window holds for all layers. Otherwise each attention layer has its own."""

    @property
    def adjusts_logits(self) -> bool:
        """Whether the model's logits may be more than the result of its output layer."""
        return self.adjust_logits is not _unchanged


def _soft_capped(logits: Tensor, config: PretrainedConfig) -> Tensor:
    cap = config.final_logit_softcapping
    return torch.tanh(logits / cap) * cap if cap else logits


FAMILIES = {
    "cohere": Family(adjust_logits=lambda logits, config: logits * config.logit_scale),
    "gemma": Family(shares_prefixes=False),
    "gemma2": Family(adjust_logits=_soft_capped),
    "gemma3_text": Family(adjust_logits=_soft_capped),
    "gemma4_text": Family(shares_prefixes=False, adjust_logits=_soft_capped, varies_by_layer=True),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "gpt_oss": Family(shares_prefixes=False),
    "granite": Family(adjust_logits=lambda logits, config: logits / config.logits_scaling),
    "llama": Family(fuses=True),
    "mistral": Family(fuses=True, windows_every_layer=True),
    "mixtral": Family(),
    "olmo2": Family(),
    "phi3": Family(fuses=True, joins_projections=True, windows_every_layer=True),
    "qwen2": Family(fuses=True),
    "qwen3": Family(fuses=True, norms_heads=True),
    "qwen3_5_moe_text": Family(shares_prefixes=False, recurrent_layer="linear_attn"),
    "qwen3_5_text": Family(shares_prefixes=False, recurrent_layer="linear_attn"),
    "qwen3_moe": Family(fuses=True, norms_heads=True, has_experts=True, windows_every_layer=True),
    "smollm3": Family(),
}
WITH_TOWERS = {
    "gemma3": Family(shares_prefixes=False),  # Unlike `gemma3_text`, it does not cap its logits.
    "gemma4": FAMILIES["gemma4_text"],
    "qwen3_5": FAMILIES["qwen3_5_text"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"],
}
"""Families that also have a vision or audio tower. On text, each is just its language model and an output layer."""
_UNKNOWN = Family(packs=False, shares_prefixes=False)


def family_of(config: PretrainedConfig) -> Family:
    """Return the row for the config's `model_type`. A model with no row runs only as transformers runs it."""
    return FAMILIES.get(config.model_type) or WITH_TOWERS.get(config.model_type, _UNKNOWN)


def runs_own_code(config: PretrainedConfig) -> bool:
    """Return whether the model's code came with the model, as under `trust_remote_code`, and not with transformers."""
    return not type(config).__module__.startswith("transformers.models.")


def why_not_strictly_causal(config: PretrainedConfig) -> str | None:
    """Return why a sample's loss may depend on the padding or the samples that follow it, or None if it cannot."""
    if runs_own_code(config):
        return "the model runs code of its own"
    text_config = config.get_text_config()
    if not getattr(text_config, "is_causal", True):
        return "the config turns is_causal off"
    settings = ["use_bidirectional_attention", "add_cross_attention"]
    if not family_of(config).varies_by_layer:
        settings.append("is_heterogeneous")
    for setting in settings:
        values = getattr(config, setting, None), getattr(text_config, setting, None)
        # "vision" turns the setting on only for the tokens of images.
        if any(value not in (None, False, "vision") for value in values):
            return f"the config sets {setting}"
    return None


def make_causal(config: PretrainedConfig) -> None:
    """Change an encoder's config so that no token sees those that follow it, or raise InputError if it cannot.

    transformers lets some encoders, such as BERT, predict the next token, but leaves them bidirectional by default.
    """
    if config.model_type in ("cpmant", "xlnet"):
        cause = f"a {config.model_type} model sees the tokens that it is to predict, unless each row has a mask"
        raise InputError(f"{cause} of its own. Give a causal language model.", "model")
    if config.model_type == "xlm":
        config.causal = True
    elif hasattr(config, "is_decoder") and (type(config) in MODEL_FOR_MASKED_LM_MAPPING or "bert" in config.model_type):
        config.is_decoder = True
