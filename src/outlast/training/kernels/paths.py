"""Which path a model takes. A type is listed here only with a gradient test, and the tests read these lists."""

import torch
from transformers import PretrainedConfig

from outlast.job.settings import Job
from outlast.training.hardware import DTYPES, choose_precision
from outlast.training.kernels.native import NotCompiled, library

FUSED_TYPES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
PACKED_TYPES = (
    *FUSED_TYPES,
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "mixtral", "olmo2", "qwen3_moe"),
    "smollm3",
)


def choose_path(config: PretrainedConfig, job: Job) -> tuple[str, str]:
    """The fastest path that covers this model and job, and the reason for it."""
    if job.train.kernels == "plain":
        return "plain", "train.kernels is plain"
    if reason := why_not_packed(config):
        return "plain", reason
    if job.compute.parallelism == "fsdp":
        return "packed", "sharding needs the model's own layers"
    if torch.cuda.is_available():
        return "packed", "the fused kernels are for CPUs"
    if reason := why_not_fused(config, DTYPES[choose_precision(job.train.precision, "cpu")]):
        return "packed", reason
    return "fused", f"{config.model_type} has fused CPU kernels"


def why_not_packed(config: PretrainedConfig) -> str | None:
    if not type(config).__module__.startswith("transformers.models."):
        return "the model runs code of its own"
    if config.model_type not in PACKED_TYPES:
        return f"{config.model_type} has no gradient test"
    if not getattr(config, "is_causal", True):
        return "the config turns is_causal off"
    for setting in ("output_router_logits", "use_bidirectional_attention", "add_cross_attention", "is_heterogeneous"):
        if getattr(config, setting, False):
            return f"the config sets {setting}"
    return None


def why_not_fused(config: PretrainedConfig, dtype: torch.dtype) -> str | None:
    if config.model_type not in FUSED_TYPES:
        return f"{config.model_type} has a gradient test, but no fused kernels"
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
