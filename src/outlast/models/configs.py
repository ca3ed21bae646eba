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
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Model
from outlast.models.families import make_causal
from outlast.models.hub.origins import origin_of
from outlast.models.stored_quantization import check_can_dequantize
from outlast.text import did_you_mean

BAD_CONFIG_ERRORS = (
    ValueError,
    TypeError,
    KeyError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
    StrictDataclassError,
)
"""The errors that transformers raises for settings that make no model."""
_OLDER_SPELLINGS = {"torch_dtype", "rope_theta", "rope_scaling", "partial_rotary_factor"}
"""Keys that no config declares any more, but that every config still takes."""
_VOCABULARY_KEYS = ("vocab_size", "vocab_size_per_layer_input")
_SIZE_KEYS = {"hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"}
_HEAD_WIDTH = 64
"""The width of an attention head in a model whose sizes follow from `depth`."""


def load_config(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> PretrainedConfig:
    """Return the config of the model as the job holds it in memory, which can differ from the stored config.

    A pretrained model that is trained, gets new tokens or has an adapter is held unquantized, and its embeddings have a
    row for every token of the tokenizer. Any other model must already have those rows.
    """
    if spec.architecture is not None:
        config = _config_from_architecture(spec.architecture, tokenizer)
    else:
        config = read_stored_config(spec, "model.pretrained")
    if spec.trains:
        make_causal(config)
    if spec.pretrained and (spec.trains or spec.add_tokens or origin_of(spec).adapter):
        _remove_quantization(config, spec.pretrained)
        _grow_vocabulary(config.get_text_config(), _tokens_in_use(tokenizer))
    elif spec.tokenizer or spec.architecture:
        _check_vocabulary(spec, config.get_text_config().vocab_size, len(tokenizer))
    return config


def _remove_quantization(config: PretrainedConfig, model_name: str) -> None:
    """Make `config` describe the model with plain weights. Raise InputError if they cannot be had from its files."""
    if is_quantized(config):
        check_can_dequantize(model_name, config.quantization_config)
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)


def _grow_vocabulary(text_config: PretrainedConfig, token_count: int) -> None:
    """Raise the config's vocabulary sizes to `token_count`, if they are smaller."""
    stored_size = text_config.vocab_size
    if token_count > stored_size:
        keys = [key for key in _VOCABULARY_KEYS if getattr(text_config, key, None) == stored_size]
        text_config.update(dict.fromkeys(keys, token_count))


def _check_vocabulary(spec: ModelSpec, vocab_size: int, token_count: int) -> None:
    if token_count <= vocab_size:
        return
    cause = f"the tokenizer has {token_count} tokens, but the model's vocab_size is {vocab_size}"
    if spec.architecture:
        raise InputError(f"{cause}. Raise it, or leave it out.", "model.architecture.vocab_size")
    raise InputError(f"{cause}. Use the model's own tokenizer.", "model.tokenizer")


def _tokens_in_use(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return how many of the tokenizer's tokens need an embedding.

    The tokenizers of some text models, such as Gemma 3 1B, end with a placeholder for images that only their larger
    siblings have a row for.
    """
    last_token = len(tokenizer) - 1
    if getattr(tokenizer, "image_token_id", None) == last_token:
        return len(tokenizer) - 1
    return len(tokenizer)


def new_tokens(spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, config: PretrainedConfig) -> list[int]:
    """Return the ids of the tokens whose embeddings must be trained even when the rest of the model is frozen.

    They are those that the stored model has no row for, and those in `model.add_tokens` and `model.lora.tokens`.
    """
    stored_size = read_stored_config(spec, "model.pretrained").get_text_config().vocab_size
    named = list(spec.add_tokens)
    if spec.lora and spec.lora.tokens:
        named += spec.lora.tokens
    if unknown := [token for token in named if token not in tokenizer.get_added_vocab()]:
        cause = f"{unknown[0]} is none of the tokenizer's added tokens."
        raise InputError(f"{cause} To add it, name it in model.add_tokens.", "model.lora.tokens")
    without_stored_row = range(stored_size, config.get_text_config().vocab_size)
    return sorted({*without_stored_row, *tokenizer.convert_tokens_to_ids(named)})


def auto_class(config: PretrainedConfig, model: Model) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """Return the class of transformers that loads the model.

    A pretrained model with a vision tower is kept whole, unless `model.text_only` is set. AutoModelForCausalLM would
    refuse it, or drop the tower.
    """
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config
    if has_tower and not config.is_encoder_decoder and model.pretrained and not model.text_only:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def is_quantized(config: PretrainedConfig) -> bool:
    return bool(getattr(config, "quantization_config", None))


def first_line(error: Exception) -> str:
    """Return the first line of the error's message, or of its cause's, with no full stop, to quote in our own."""
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")


def read_stored_config(model: Model, key: str) -> PretrainedConfig:
    """Return a pretrained model's config as it is stored. `key` is the job's setting that an InputError points to."""
    origin = origin_of(model, key=key)
    name = origin.name
    if not (origin.folder / "config.json").exists():
        raise InputError(f"{name} has no config.json. Give a transformers model or a peft adapter, not GGUF.", key)
    try:
        config = AutoConfig.from_pretrained(origin.folder, trust_remote_code=model.trust_remote_code)
    except (OSError, *BAD_CONFIG_ERRORS) as error:
        if "trust_remote_code" in str(error):
            fix = "Read the code, and if you trust it set model.trust_remote_code=true."
            raise InputError(f"{name} runs Python code of its own. {fix}", key) from error
        raise InputError(f"{name}: cannot use its config.json: {first_line(error)}.", key) from error
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_causal and auto_class(config, model) is AutoModelForCausalLM:
        raise InputError(f"{name} is a {config.model_type} model. Give a causal language model.", key)
    return config


def _config_from_architecture(architecture: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> PretrainedConfig:
    """Return the config that `model.architecture` describes, or raise InputError for the setting that is wrong."""
    settings = dict(architecture)
    config_class = _config_class(str(settings.pop("model_type")))
    settings = _with_depth_expanded(config_class, settings)
    _check_settings(config_class, settings)
    try:
        config = config_class(**(_default_settings(config_class, settings, tokenizer) | settings))
    except BAD_CONFIG_ERRORS as error:
        raise InputError(f"model.architecture: {first_line(error)}.", "model.architecture") from error
    key_heads = getattr(config, "num_key_value_heads", None)
    if isinstance(key_heads, int) and (key_heads < 1 or config.num_attention_heads % key_heads):
        message = f"num_key_value_heads ({key_heads}) must divide num_attention_heads ({config.num_attention_heads})."
        raise InputError(message, "model.architecture.num_key_value_heads")
    return config


def _config_class(model_type: str) -> type[PretrainedConfig]:
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = did_you_mean(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or " Try qwen3 or llama."
        message = f"transformers has no causal language model of type {model_type}.{hint}"
        raise InputError(message, "model.architecture.model_type")
    return CONFIG_MAPPING[model_type]


def _default_settings(
    config_class: type[PretrainedConfig], settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase
) -> dict[str, int | None]:
    """Return the defaults that follow from the tokenizer and from the given `settings`, in place of the class's own."""
    defaults = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        # The padding token's embedding is never trained, so it must not be a token that the text uses.
        "pad_token_id": None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id,
    }
    heads = settings.get("num_attention_heads")
    usual_key_heads = getattr(config_class, "num_key_value_heads", None)
    if isinstance(heads, int) and usual_key_heads and heads % usual_key_heads:
        defaults["num_key_value_heads"] = heads
    return defaults


def _with_depth_expanded(config_class: type[PretrainedConfig], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings with our shorthand `depth` replaced by the sizes that follow from it.

    `depth` is the number of layers, and each layer adds one attention head to the width. Sizes that are given stay.
    """
    fields = {field.name for field in dataclasses.fields(config_class)}
    if "depth" not in settings or "depth" in fields:
        return settings
    settings = dict(settings)
    depth = settings.pop("depth")
    key = "model.architecture.depth"
    if type(depth) is not int or not 0 < depth <= 1000:
        raise InputError(f"{key} must be a whole number from 1 to 1,000.", key)

    width = settings["hidden_size"] if type(settings.get("hidden_size")) is int else _HEAD_WIDTH * depth
    heads = settings.get("num_attention_heads", max(width // _HEAD_WIDTH, 1))
    sizes = {
        "num_hidden_layers": depth,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
    }
    if missing := sizes.keys() - fields:
        raise InputError(f"{config_class.model_type} has no {min(missing)}. Give its own sizes in place of depth.", key)
    optional_sizes = {"num_key_value_heads": heads, "head_dim": _HEAD_WIDTH, "moe_intermediate_size": width // 2}
    sizes |= {name: size for name, size in optional_sizes.items() if name in fields}
    return sizes | settings


def _check_settings(config_class: type[PretrainedConfig], settings: dict[str, Any]) -> None:
    """Raise InputError for a setting that the model never reads, or a size below 1.

    A config keeps any key, so a misspelt size would silently leave the default, which makes billions of parameters.
    """
    fields = {field.name for field in dataclasses.fields(config_class)}
    declared = fields | set(config_class.attribute_map) | _OLDER_SPELLINGS
    for name, value in settings.items():
        key = f"model.architecture.{name}"
        if name not in declared and name not in _undeclared_settings(config_class):
            hint = did_you_mean(name, declared) or f" See {config_class.__name__} in transformers."
            raise InputError(f"{config_class.model_type} has no setting {name}.{hint}", key)
        if name in _SIZE_KEYS and isinstance(value, int) and value < 1:
            raise InputError(f"{key} must be at least 1.", key)


def _undeclared_settings(config_class: type[PretrainedConfig]) -> list[str]:
    """Return the optional settings that the model's code reads though its config may not declare them.

    Qwen2's `head_dim` is an example.
    """
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    code = inspect.getsource(sys.modules[model_class.__module__])
    return re.findall(r'getattr\((?:self\.)?config, "(\w+)"', code)
