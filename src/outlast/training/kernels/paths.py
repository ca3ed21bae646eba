"""Which path a model takes. A type is listed here only with a gradient test, and the tests read these lists."""

from transformers import PretrainedConfig

from outlast.job.settings import Job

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
    return "packed", f"{config.model_type} has a gradient test"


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
