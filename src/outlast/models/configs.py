"""A model's config, read from its files or made from `model.architecture`."""

import dataclasses
import inspect
import re
import sys
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PretrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.training_settings import Model
from outlast.models.hub import model_folder
from outlast.text import did_you_mean

# What transformers raises for values that make no model.
BAD_VALUES = (ValueError, TypeError, KeyError, ArithmeticError, AssertionError, RuntimeError, StrictDataclassError)
# Older spellings, which every config still takes.
OLDER_KEYS = {"torch_dtype", "rope_theta", "rope_scaling", "partial_rotary_factor"}
SIZES = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"}


def load_config(spec: ModelSpec, tokenizer: Any) -> PretrainedConfig:
    if spec.architecture is not None:
        config = _from_architecture(spec.architecture, tokenizer)
    else:
        config = read_config(spec, "model.pretrained")
    # Some published tokenizers list more tokens than their own model has, and never produce them.
    size = config.get_text_config().vocab_size
    if (spec.tokenizer or spec.architecture) and len(tokenizer) > size:
        cause = f"the tokenizer has {len(tokenizer)} tokens, but the model's vocab_size is {size}"
        if spec.architecture:
            raise InputError(f"{cause}. Raise it, or leave it out.", "model.architecture.vocab_size")
        raise InputError(f"{cause}. Use the model's own tokenizer.", "model.tokenizer")
    return config


def is_quantized(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None))


def first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")


def read_config(model: Model, key: str) -> PretrainedConfig:
    name = model.pretrained
    assert name
    folder, _ = model_folder(name, model.revision, weights=False, key=key)
    if not (folder / "config.json").exists():
        raise InputError(f"{name} has no config.json. Give a whole transformers model, not an adapter or GGUF.", key)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (OSError, *BAD_VALUES) as error:
        if "trust_remote_code" in str(error):
            fix = "Read the code, and if you trust it set model.trust_remote_code=true."
            raise InputError(f"{name} runs Python code of its own. {fix}", key) from error
        raise InputError(f"{name}: cannot use its config.json: {first_line(error)}.", key) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in getattr(
        config, "auto_map", {}
    ):
        raise InputError(f"{name} is a {config.model_type} model. Give a causal language model.", key)
    return config


def _from_architecture(architecture: dict[str, Any], tokenizer: Any) -> PretrainedConfig:
    given = dict(architecture)
    model_type = str(given.pop("model_type"))
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = did_you_mean(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or " Try qwen3 or llama."
        message = f"transformers has no causal language model of type {model_type}.{hint}"
        raise InputError(message, "model.architecture.model_type")
    config_class = CONFIG_MAPPING[model_type]
    _check_keys(config_class, given)
    defaults = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        # The padding token's embedding is never trained, so it must not be one that the text uses.
        "pad_token_id": None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id,
    }
    heads, shared = given.get("num_attention_heads"), getattr(config_class, "num_key_value_heads", None)
    if isinstance(heads, int) and shared and heads % shared:
        defaults["num_key_value_heads"] = heads
    try:
        config = config_class(**{**defaults, **given})
    except BAD_VALUES as error:
        raise InputError(f"model.architecture: {first_line(error)}.", "model.architecture") from error
    shared = getattr(config, "num_key_value_heads", None)
    if isinstance(shared, int) and (shared < 1 or config.num_attention_heads % shared):
        message = f"num_key_value_heads ({shared}) must divide num_attention_heads ({config.num_attention_heads})."
        raise InputError(message, "model.architecture.num_key_value_heads")
    return config


def _check_keys(config_class: type[PretrainedConfig], given: dict[str, Any]) -> None:
    """A config keeps any key, so a misspelt one would silently leave the default, which is a model of billions."""
    known = {field.name for field in dataclasses.fields(config_class)} | set(config_class.attribute_map) | OLDER_KEYS
    for key, value in given.items():
        place = f"model.architecture.{key}"
        if key not in known:
            # Models also read optional keys that their config does not declare, such as Qwen2's head_dim.
            code = inspect.getsource(sys.modules[MODEL_FOR_CAUSAL_LM_MAPPING[config_class].__module__])
            if key not in re.findall(r'getattr\((?:self\.)?config, "(\w+)"', code):
                hint = did_you_mean(key, known) or f" See {config_class.__name__} in transformers."
                raise InputError(f"{config_class.model_type} has no setting {key}.{hint}", place)
        if key in SIZES and isinstance(value, int) and value < 1:
            raise InputError(f"{place} must be at least 1.", place)
