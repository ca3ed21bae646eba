"""A model's config, read from its files or made from `model.architecture`."""

import dataclasses
import inspect
import re
import sys
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Model
from outlast.models.families import make_causal
from outlast.models.hub.origins import origin_of
from outlast.models.loading.dequantize import check_unpackable
from outlast.text import did_you_mean

# What transformers raises for values that make no model.
BAD_VALUES = (ValueError, TypeError, KeyError, ArithmeticError, AssertionError, RuntimeError, StrictDataclassError)
# Older spellings, which every config still takes.
OLDER_KEYS = {"torch_dtype", "rope_theta", "rope_scaling", "partial_rotary_factor"}
_VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input")
SIZES = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"}


def load_config(spec: ModelSpec, tokenizer: Any) -> PretrainedConfig:
    """Of the model as it is held. For training that is unquantized, with a row for every token."""
    if spec.architecture is not None:
        config = _from_architecture(spec.architecture, tokenizer)
    else:
        config = read_config(spec, "model.pretrained")
    text = config.get_text_config()
    if spec.trains:
        make_causal(config)
    if spec.pretrained and (spec.trains or spec.add_tokens or origin_of(spec).adapter):
        if is_quantized(config):
            check_unpackable(spec.pretrained, config.quantization_config)
            for each in (config, text):
                vars(each).pop("quantization_config", None)
        if (size := _tokens_in_use(tokenizer)) > (stored := text.vocab_size):
            text.update({key: size for key in _VOCABULARIES if getattr(text, key, None) == stored})
    elif (spec.tokenizer or spec.architecture) and len(tokenizer) > text.vocab_size:
        cause = f"the tokenizer has {len(tokenizer)} tokens, but the model's vocab_size is {text.vocab_size}"
        if spec.architecture:
            raise InputError(f"{cause}. Raise it, or leave it out.", "model.architecture.vocab_size")
        raise InputError(f"{cause}. Use the model's own tokenizer.", "model.tokenizer")
    return config


def _tokens_in_use(tokenizer: Any) -> int:
    """The tokenizers of some text models, such as Gemma 3 1B, end with their siblings' placeholder for images."""
    return len(tokenizer) - (getattr(tokenizer, "image_token_id", None) == len(tokenizer) - 1)


def new_tokens(spec: ModelSpec, tokenizer: Any, config: PretrainedConfig) -> list[int]:
    """Those whose embeddings must be trained, whatever else is frozen."""
    stored, size = (each.get_text_config().vocab_size for each in (read_config(spec, "model.pretrained"), config))
    named = [*spec.add_tokens, *((spec.lora and spec.lora.tokens) or ())]
    if unknown := [token for token in named if token not in tokenizer.get_added_vocab()]:
        cause = f"{unknown[0]} is none of the tokenizer's added tokens."
        raise InputError(f"{cause} To add it, name it in model.add_tokens.", "model.lora.tokens")
    return sorted({*range(stored, size), *tokenizer.convert_tokens_to_ids(named)})


def auto_class(config: PretrainedConfig, model: Model) -> Any:
    """A checkpoint with a vision tower stays whole. AutoModelForCausalLM would refuse it, or drop the tower."""
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    is_whole = has_tower and not config.is_encoder_decoder and model.pretrained and not model.text_only
    return AutoModelForImageTextToText if is_whole else AutoModelForCausalLM


def is_quantized(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None))


def first_line(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")


def read_config(model: Model, key: str) -> PretrainedConfig:
    """As it is stored."""
    origin = origin_of(model, key=key)
    name, folder = origin.name, origin.folder
    if not (folder / "config.json").exists():
        raise InputError(f"{name} has no config.json. Give a transformers model or a peft adapter, not GGUF.", key)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (OSError, *BAD_VALUES) as error:
        if "trust_remote_code" in str(error):
            fix = "Read the code, and if you trust it set model.trust_remote_code=true."
            raise InputError(f"{name} runs Python code of its own. {fix}", key) from error
        raise InputError(f"{name}: cannot use its config.json: {first_line(error)}.", key) from error
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_causal and auto_class(config, model) is AutoModelForCausalLM:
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
    given = _from_depth(config_class, given)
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


def _from_depth(config_class: type[PretrainedConfig], given: dict[str, Any]) -> dict[str, Any]:
    """Each layer adds a head of 64 to the width. Sizes that are given stay."""
    fields = {field.name for field in dataclasses.fields(config_class)}
    if "depth" not in given or "depth" in fields:
        return given
    depth, place = given["depth"], "model.architecture.depth"
    if type(depth) is not int or not 0 < depth <= 1000:
        raise InputError(f"{place} must be a whole number from 1 to 1,000.", place)
    width = given["hidden_size"] if type(given.get("hidden_size")) is int else 64 * depth
    heads = given.get("num_attention_heads", max(width // 64, 1))
    sizes = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": 3 * width}
    sizes["num_attention_heads"] = heads
    if missing := sizes.keys() - fields:
        raise InputError(
            f"{config_class.model_type} has no {min(missing)}. Give its own sizes in place of depth.", place
        )
    further = {"num_key_value_heads": heads, "head_dim": 64, "moe_intermediate_size": width // 2}
    sizes |= {key: value for key, value in further.items() if key in fields}
    return sizes | {key: value for key, value in given.items() if key != "depth"}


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
