"""Which path a model takes."""

from typing import Any

import torch
from transformers import PretrainedConfig

from outlast.devices.hardware import DTYPES, choose_precision
from outlast.job.resolved import ModelSpec
from outlast.kernels.cpu.native import NotCompiled, library
from outlast.models.configs import is_quantized
from outlast.models.families import family_of


def choose_path(config: PretrainedConfig, spec: ModelSpec) -> tuple[str, str]:
    """The fastest path that covers this model, and the reason for it."""
    if spec.kernels == "plain":
        return "plain", "train.kernels is plain"
    if reason := why_not_packed(config):
        return "plain", reason
    if spec.is_sharded:
        return "packed", "sharding needs the model's own layers"
    if torch.cuda.is_available():
        return "packed", "the fused kernels are for CPUs"
    if reason := why_not_fused(config, DTYPES[choose_precision(spec.precision, "cpu")]):
        return "packed", reason
    return "fused", f"{config.model_type} has fused CPU kernels"


def path_of(model: Any, spec: ModelSpec) -> str:
    """For a model that was loaded to be scored."""
    # The tuned kernels read weights directly. They would leave out a format's rounding of activations, and the hooks
    # that carry tensors between devices.
    is_spread = len({weight.device for weight in model.parameters()}) > 1
    return "plain" if is_quantized(model.config) or is_spread else choose_path(model.config, spec)[0]


def why_not_packed(config: PretrainedConfig) -> str | None:
    if type(config).__module__.startswith("transformers.models.") and not family_of(config).packs:
        return f"{config.model_type} has no gradient test"
    return why_padding_matters(config)


def why_padding_matters(config: PretrainedConfig) -> str | None:
    """Why a row's loss may depend on the tokens that come after it."""
    if not type(config).__module__.startswith("transformers.models."):
        return "the model runs code of its own"
    text, family = config.get_text_config(), family_of(config)
    if not getattr(text, "is_causal", True):
        return "the config turns is_causal off"
    settings = ["use_bidirectional_attention", "add_cross_attention"]
    for setting in settings + ["is_heterogeneous"] * (not family.varies_by_layer):
        if any(getattr(each, setting, None) not in (None, False, "vision") for each in (config, text)):
            return f"the config sets {setting}"
    return None


def why_not_fused(config: PretrainedConfig, dtype: torch.dtype) -> str | None:
    if not family_of(config).fuses:
        return f"{config.model_type} has a gradient test, but no fused kernels"
    if dtype == torch.float16:
        return "the fused kernels have no fp16"
    if config.hidden_act != "silu":
        return f"the fused kernels have no {config.hidden_act}"
    for setting in ("attention_dropout", "resid_pdrop"):
        if getattr(config, setting, 0):
            return f"the fused kernels have no {setting}"
    try:
        library(dtype)
    except NotCompiled as error:
        return str(error)
    return None
