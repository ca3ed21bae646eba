"""What is true of each family of models, by `model_type`. Tests hold each row to the model's own forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING

from outlast.errors import InputError


@dataclass(frozen=True)
class Family:
    packs: bool = True
    """Whether rows can be laid end to end, with our attention in place of its own."""
    shares_prefixes: bool = True
    """Whether it takes position from `position_ids` alone and obeys a 4-D mask, so that evals can score a tree."""
    logits: Callable[[Tensor, Any], Tensor] = lambda logits, config: logits
    """What it does after its output layer."""
    by_row: str = ""
    """The name of its layers that carry a state from token to token, and so take the rows one at a time."""
    varies_by_layer: bool = False
    """Its config has sizes that differ by layer, which is tested."""
    fuses: bool = False
    """Whether its blocks are Llama's, but for the traits below. The CPU's kernels and Liger's then fit."""
    norms_heads: bool = False
    has_experts: bool = False
    """A block's MLP may be a router with experts. Our decoder and Liger's MLP then do not fit."""
    joins_projections: bool = False
    """It has `qkv_proj` and `gate_up_proj`."""
    windows_every_layer: bool = False
    """The sliding window is the config's, and not each layer's own."""


def _soft_capped(logits: Tensor, config: Any) -> Tensor:
    return torch.tanh(logits / cap) * cap if (cap := config.final_logit_softcapping) else logits


FAMILIES = {
    "cohere": Family(logits=lambda logits, config: logits * config.logit_scale),
    "gemma": Family(shares_prefixes=False),
    "gemma2": Family(logits=_soft_capped),
    "gemma3_text": Family(logits=_soft_capped),
    "gemma4_text": Family(shares_prefixes=False, logits=_soft_capped, varies_by_layer=True),
    "gpt2": Family(),
    "gpt_neox": Family(),
    "gpt_oss": Family(shares_prefixes=False),
    "granite": Family(logits=lambda logits, config: logits / config.logits_scaling),
    "llama": Family(fuses=True),
    "mistral": Family(fuses=True, windows_every_layer=True),
    "mixtral": Family(),
    "olmo2": Family(),
    "phi3": Family(fuses=True, joins_projections=True, windows_every_layer=True),
    "qwen2": Family(fuses=True),
    "qwen3": Family(fuses=True, norms_heads=True),
    "qwen3_5_moe_text": Family(shares_prefixes=False, by_row="linear_attn"),
    "qwen3_5_text": Family(shares_prefixes=False, by_row="linear_attn"),
    "qwen3_moe": Family(fuses=True, norms_heads=True, has_experts=True, windows_every_layer=True),
    "smollm3": Family(),
}
# On text, these are their language models and an output layer. Gemma 3's does not cap its logits.
WITH_TOWERS = {
    "gemma3": Family(shares_prefixes=False),
    **{name: FAMILIES[f"{name}_text"] for name in ("gemma4", "qwen3_5", "qwen3_5_moe")},
}


def family_of(config: Any) -> Family:
    """One with no row runs as transformers has it."""
    return (FAMILIES | WITH_TOWERS).get(config.model_type) or Family(packs=False, shares_prefixes=False)


def make_causal(config: Any) -> None:
    """Some encoders can also predict the next token, but unless told so, each token sees those that follow it."""
    if config.model_type in ("cpmant", "xlnet"):
        cause = f"a {config.model_type} model sees the tokens that it is to predict, unless each row has a mask"
        raise InputError(f"{cause} of its own. Give a causal language model.", "model")
    if config.model_type == "xlm":
        config.causal = True
    elif hasattr(config, "is_decoder") and (type(config) in MODEL_FOR_MASKED_LM_MAPPING or "bert" in config.model_type):
        config.is_decoder = True
