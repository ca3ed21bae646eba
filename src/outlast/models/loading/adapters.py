"""LoRA and DoRA adapters, over a frozen model."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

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
from torch import Tensor, nn
from transformers import PreTrainedModel

from outlast.errors import InputError
from outlast.job.resolved import ModelSpec
from outlast.job.settings.training import Lora
from outlast.models.configs import BAD_CONFIG_ERRORS, first_line
from outlast.models.hub.files import model_folder
from outlast.models.hub.origins import origin_of
from outlast.models.loading.lora_targets import lora_targets_of
from outlast.models.loading.nf4 import without_importing_bitsandbytes
from outlast.models.parts import text_layers

# peft warns of four things that need no action: tied embeddings, which merging unties; GPT-2's transposed weights,
# which it handles itself; that it changes the base model's name in a config; and the layers that hold experts.
_HARMLESS_WARNINGS = ".*(tie_word_embeddings|fan_in_fan_out|base_model_name_or_path|Unsupported layer)"


def add_adapters(
    model: PreTrainedModel, lora: Lora, tokens: Sequence[int] = (), folder: Path | None = None
) -> PeftModel:
    """Freeze the model and add adapters to it: those saved in `folder`, or else new ones.

    With new adapters, the embeddings of the token ids in `tokens` are trained too.
    """
    adapted = load_adapter(model, folder) if folder else _wrap(model, _new_config(model, lora, tokens))
    _set_dropout(adapted, lora.dropout)
    return adapted


def _new_config(model: PreTrainedModel, lora: Lora, tokens: Sequence[int]) -> LoraConfig:
    """Return peft's config for the job's `model.lora`, under which the embeddings of `tokens` are trained too."""
    layers, experts = lora_targets_of(model, lora)
    if tokens and any(name.rpartition(".")[2] in ("embed_tokens", "lm_head") for name in layers):
        cause = "peft cannot both adapt the embeddings or the output layer and train the rows of new tokens."
        raise InputError(f"{cause} Leave those out of model.lora.targets.", "model.lora.targets")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        use_dora=lora.dora,
        target_modules=layers,
        target_parameters=experts or None,
        trainable_token_indices={name: list(tokens) for name in _token_tables(model)} if tokens else None,
    )


def continued_adapter(spec: ModelSpec) -> Path | None:
    """Return the folder of the adapter that `model.pretrained` names, if the job trains that same adapter further.

    It does so if its `model.lora` asks for nothing else, it adds no tokens, and the adapter is plain LoRA or DoRA.
    Any other adapter is merged into the starting model, and the result is None.
    """
    if not (spec.pretrained and spec.lora) or spec.add_tokens:
        return None
    folder = origin_of(spec).adapter
    if folder and _agrees_with_job(folder, spec.lora) and leaves_base_model_alone(folder):
        return folder
    return None


def _agrees_with_job(folder: Path, lora: Lora) -> bool:
    """Return whether each of the job's LoRA settings is either the saved adapter's own or left at its default."""
    defaults = Lora()
    for name, saved_value in saved_lora_settings(folder).items():
        if getattr(lora, name) not in (saved_value, getattr(defaults, name)):
            return False
    return not lora.targets or set(lora.targets) == _read_config(folder).target_modules


def leaves_base_model_alone(folder: Path) -> bool:
    """Return whether the saved adapter changes none of the base model's own weights.

    Initializations such as PiSSA change them, and so do whole layers that are saved in the adapter's file.
    """
    config = _read_config(folder)
    if config.init_lora_weights not in (True, False, "gaussian") or config.lora_bias:
        return False
    return all(".lora_" in key or ".trainable_tokens" in key for key in load_peft_weights(str(folder), "cpu"))


def saved_lora_settings(folder: Path) -> dict[str, Any]:
    """Return a saved adapter's rank, alpha and use of DoRA, under the names of the job's `model.lora`."""
    config = _read_config(folder)
    return {"rank": config.r, "alpha": float(config.lora_alpha), "dora": config.use_dora}


def load_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """Add the adapter that is saved in `folder` to the model, ready to be trained.

    Raise InputError if any of its weights fits no layer, where peft's own loader would skip the weight and only warn.
    """
    config = _read_config(folder)
    saved = load_peft_weights(str(folder), "cpu")
    config.inference_mode = False
    config.task_type = "CAUSAL_LM"
    config.lora_dropout = 0.0
    adapted = _wrap(model, config)
    saved = _renamed_for(adapted, saved)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*meta parameter")
            misfits = set_peft_model_state_dict(adapted, saved).unexpected_keys
    except (RuntimeError, KeyError) as error:
        last_line = str(error).strip().splitlines()[-1].strip()
        misfits = [last_line[:200]]
    if misfits:
        cause = f"{folder}: the adapter does not fit this {model.config.model_type} model"
        raise InputError(f"{cause} ({misfits[0]}). Check its base_model_name_or_path.", "model.pretrained")
    return adapted


def _renamed_for(adapted: PeftModel, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return an adapter's saved weights under the names that they have in `adapted`.

    An adapter may have been trained on a text model alone and now meet the same model with a tower, or the reverse.
    """

    def text_only_name(key: str) -> str:
        return key.replace(".language_model.", ".")

    keys = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    key_in_model = {text_only_name(key): key for key in keys}
    return {key_in_model.get(text_only_name(key), key): weight for key, weight in saved.items()}


def _read_config(folder: Path) -> LoraConfig:
    """Return the config of the adapter in `folder`, or raise InputError if that is no complete LoRA adapter."""
    model_folder(str(folder), weights=True, key="model.pretrained")
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except BAD_CONFIG_ERRORS as error:
        raise InputError(f"{folder}: peft cannot read the adapter: {first_line(error)}.", "model.pretrained") from error
    if not isinstance(config, LoraConfig):
        cause = f"{folder} holds a {type(config).__name__.removesuffix('Config')} adapter, and only LoRA is read."
        raise InputError(f"{cause} Give a whole model.", "model.pretrained")
    return config


def _wrap(model: PreTrainedModel, config: LoraConfig) -> PeftModel:
    """Have peft add freshly initialized adapters to the model, or raise InputError if it cannot."""
    has_no_weights = all(weight.is_meta for weight in model.parameters())
    full_target_names = config.target_modules
    with warnings.catch_warnings(), without_importing_bitsandbytes():
        warnings.filterwarnings("ignore", _HARMLESS_WARNINGS)
        try:
            adapted = get_peft_model(model, config, low_cpu_mem_usage=has_no_weights)
        except (ValueError, TypeError, AttributeError) as error:
            cause = f"peft cannot adapt this {model.config.model_type} model: {first_line(error)[:200]}."
            raise InputError(f"{cause} Name other model.lora.targets, or remove model.lora.", "model.lora") from error
    if config.target_parameters:
        # peft has shortened the names, and on loading would take `gate_proj` and `up_proj` for experts of twice
        # the rank.
        adapted.peft_config["default"].target_modules = full_target_names
    return adapted


def _set_dropout(adapted: PeftModel, rate: float) -> None:
    """Put dropout before the adapter of each layer. Experts are adapted in their weights, and can have none.

    This is not left to peft's config, because peft refuses any dropout in a model with adapted experts.
    """
    config = adapted.peft_config["default"]
    config.lora_dropout = 0.0 if config.target_parameters else rate
    if not rate:
        return
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout["default"] = nn.Dropout(rate)


def _token_tables(model: PreTrainedModel) -> list[str]:
    """Return the names of the layers that have a row for each token. Of layers with a tied weight, only the first."""
    embeddings = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    name_by_weight: dict[object, str] = {}
    for name, layer in text_layers(model, nn.Embedding | nn.Linear).items():
        is_per_layer_table = (
            name.endswith("embed_tokens_per_layer") and layer.num_embeddings == embeddings.num_embeddings
        )
        if layer in (embeddings, output_layer) or is_per_layer_table:
            name_by_weight.setdefault(layer.weight, name)
    return list(name_by_weight.values())


def name_in_adapter_file(name: str) -> str:
    """Return the key under which peft saves the parameter that has this name in a model with adapters."""
    return name.replace(".lora_magnitude_vector.default.weight", ".lora_magnitude_vector").replace(".default", "")


def name_without_adapters(path: str) -> str:
    """Return the name that a layer or weight of a model with adapters has in the same model without them."""
    return path.removeprefix("base_model.model.").replace(".base_layer", "").removesuffix(".token_adapter")


def trained_token_layers(adapted: nn.Module) -> dict[str, str]:
    """Find the embedding weights of which only some tokens' rows are trained.

    Return, for each such weight's name in the base model, the path of peft's layer that holds the trained rows.
    """
    layers = {path: layer for path, layer in adapted.named_modules() if path.endswith(".token_adapter")}
    return {f"{name_without_adapters(path)}.weight": path for path, layer in layers.items() if not layer.tied_adapter}


def dora_magnitudes(model: nn.Module) -> Iterator[tuple[Any, Any, int]]:
    """Yield each DoRA magnitude vector, its base layer's weight, and the dimension of that weight for the inputs.

    A magnitude vector starts as the norms of the weight along that dimension.
    """
    for layer in model.modules():
        if vectors := getattr(layer, "lora_magnitude_vector", None):
            base_layer: Any = layer.base_layer
            input_dim = 1 if isinstance(base_layer, nn.Linear) else 0
            yield vectors["default"].weight, base_layer.weight, input_dim
