"""LoRA and DoRA adapters, over a frozen model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Lora
from outlast.models.configs import BAD_VALUES, first_line
from outlast.models.hub.files import model_folder
from outlast.models.hub.origins import origin_of
from outlast.models.loading.lora_targets import targets_of
from outlast.models.parts import text_layers

_KEY = "model.lora"
# peft warns of tied embeddings, which merging unties, of GPT-2's layout, which it corrects itself, that it changes
# the base model's name in a config, and of the layers that hold experts.
_HARMLESS = ".*(tie_word_embeddings|fan_in_fan_out|base_model_name_or_path|Unsupported layer)"


def add_adapters(
    model: PreTrainedModel, lora: Lora, tokens: Sequence[int] = (), folder: Path | None = None
) -> PeftModel:
    """New ones, or those in `folder`. The embeddings of `tokens` are trained too."""
    if folder:
        adapted = load_adapter(model, folder)
    else:
        modules, parameters = targets_of(model, lora)
        if tokens and any(name.rpartition(".")[2] in ("embed_tokens", "lm_head") for name in modules):
            cause = "peft cannot both adapt the embeddings or the output layer and train the rows of new tokens."
            raise InputError(f"{cause} Leave those out of model.lora.targets.", f"{_KEY}.targets")
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha,
            use_dora=lora.dora,
            target_modules=modules,
            target_parameters=parameters or None,
            trainable_token_indices={name: list(tokens) for name in _token_tables(model)} if tokens else None,
        )
        adapted = _adapted(model, config)
    _set_dropout(adapted, lora.dropout)
    return adapted


def continued_adapter(spec: ModelSpec) -> Path | None:
    """The adapter of `model.pretrained`, if it is trained further. If not, it is merged into the starting model."""
    folder = origin_of(spec).adapter if spec.pretrained and spec.lora and not spec.add_tokens else None
    if not (folder and spec.lora):
        return None
    config, default = _config_in(folder), Lora()
    agrees = all(getattr(spec.lora, key) in (own, getattr(default, key)) for key, own in settings_in(folder).items())
    agrees &= not spec.lora.targets or set(spec.lora.targets) == config.target_modules
    # Other kinds of start change the model's own weights, and so do whole layers in the file.
    is_plain = config.init_lora_weights in (True, False, "gaussian") and not config.lora_bias
    is_plain &= all(".lora_" in key or ".trainable_tokens" in key for key in load_peft_weights(str(folder), "cpu"))
    return folder if agrees and is_plain else None


def settings_in(folder: Path) -> dict[str, Any]:
    config = _config_in(folder)
    return {"rank": config.r, "alpha": float(config.lora_alpha), "dora": config.use_dora}


def load_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """peft's own loader passes over weights that fit no layer, and only warns."""
    config, saved = _config_in(folder), load_peft_weights(str(folder), "cpu")
    config.inference_mode, config.task_type, config.lora_dropout = False, "CAUSAL_LM", 0.0
    adapted = _adapted(model, config)
    # It may have been trained on the text model alone, or on the one with a tower.
    ours = {
        key.replace(".language_model.", "."): key
        for key in get_peft_model_state_dict(adapted, save_embedding_layers=False)
    }
    saved = {ours.get(key.replace(".language_model.", "."), key): value for key, value in saved.items()}
    cause = f"{folder}: the adapter does not fit this {model.config.model_type} model"
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*meta parameter")
            unplaced = set_peft_model_state_dict(adapted, saved).unexpected_keys
    except (RuntimeError, KeyError) as error:
        unplaced = [str(error).strip().splitlines()[-1].strip()[:200]]
    if unplaced:
        raise InputError(f"{cause} ({unplaced[0]}). Check its base_model_name_or_path.", "model.pretrained")
    return adapted


def _config_in(folder: Path) -> LoraConfig:
    model_folder(str(folder), weights=True, key="model.pretrained")
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except BAD_VALUES as error:
        raise InputError(f"{folder}: peft cannot read the adapter: {first_line(error)}.", "model.pretrained") from error
    if not isinstance(config, LoraConfig):
        cause = f"{folder} holds a {type(config).__name__.removesuffix('Config')} adapter, and only LoRA is read."
        raise InputError(f"{cause} Give a whole model.", "model.pretrained")
    return config


def _adapted(model: PreTrainedModel, config: LoraConfig) -> PeftModel:
    is_empty = all(weight.is_meta for weight in model.parameters())
    with warnings.catch_warnings(), bitsandbytes_only_if_quantized(model):
        warnings.filterwarnings("ignore", _HARMLESS)
        try:
            named, adapted = config.target_modules, get_peft_model(model, config, low_cpu_mem_usage=is_empty)
        except (ValueError, TypeError, AttributeError) as error:
            cause = f"peft cannot adapt this {model.config.model_type} model: {first_line(error)[:200]}."
            raise InputError(f"{cause} Name other model.lora.targets, or remove model.lora.", _KEY) from error
    if config.target_parameters:
        # peft has shortened them, and on loading would take `gate_proj` and `up_proj` for experts of twice the rank.
        adapted.peft_config["default"].target_modules = named
    return adapted


def _set_dropout(adapted: PeftModel, share: float) -> None:
    """Not through the config: peft refuses any beside experts, which are adapted in their weights and have none."""
    config = adapted.peft_config["default"]
    config.lora_dropout = 0.0 if config.target_parameters else share
    for layer in adapted.modules() if share else ():
        if isinstance(layer, LoraLayer) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout["default"] = nn.Dropout(share)


def _token_tables(model: PreTrainedModel) -> list[str]:
    """The layers that have a row for each token. An output layer that is tied follows the embeddings."""
    ends, tables = (model.get_input_embeddings(), model.get_output_embeddings()), dict[Any, str]()
    for name, layer in text_layers(model, nn.Embedding | nn.Linear).items():
        if layer in ends or (
            name.endswith("embed_tokens_per_layer") and layer.num_embeddings == ends[0].num_embeddings
        ):
            tables.setdefault(layer.weight, name)
    return list(tables.values())


def bitsandbytes_only_if_quantized(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """peft imports it wherever it is installed, which would add two seconds and a call to the hub to every start."""
    quantized = getattr(model, "is_loaded_in_4bit", False)
    checks: dict[str, Any] = dict.fromkeys(("is_bnb_available", "is_bnb_4bit_available"), lambda: quantized)
    return patch.multiple("peft.tuners.lora.model", create=True, **checks)


def name_in_adapter_file(name: str) -> str:
    return name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector").replace(".default", "")


def own_name(path: str) -> str:
    """Of a layer in a model with adapters, its name without them."""
    return path.removeprefix("base_model.model.").replace(".base_layer", "").removesuffix(".token_adapter")


def token_rows(adapted: nn.Module) -> dict[str, str]:
    """For each weight of which some tokens' rows are trained, the path of the layer that holds those."""
    layers = {path: layer for path, layer in adapted.named_modules() if path.endswith(".token_adapter")}
    return {f"{own_name(path)}.weight": path for path, layer in layers.items() if not layer.tied_adapter}


def magnitudes(model: nn.Module) -> Iterator[tuple[Any, Any, int]]:
    """Each of DoRA's, with the weight and the dimension over whose norms it begins."""
    for layer in model.modules():
        if vectors := getattr(layer, "lora_magnitude_vector", None):
            base: Any = layer.base_layer
            yield vectors["default"].weight, base.weight, int(isinstance(base, nn.Linear))
