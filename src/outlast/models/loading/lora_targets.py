"""Which layers and experts get LoRA adapters."""

from torch import nn
from transformers import PreTrainedModel

from outlast.errors import InputError
from outlast.job.settings.training import Lora
from outlast.models.parts import LINEAR, adaptable, expert_weights, inner_linear_layers, is_read_directly, text_layers
from outlast.text import did_you_mean

_ALSO_KNOWN_AS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "down_proj": ("w2",),
}
"""For a layer or a stack of experts, the names that it or its parts have in other models and in stored files."""


def lora_targets_of(model: PreTrainedModel, lora: Lora) -> tuple[list[str], list[str]]:
    """Return what `model.lora` adapts, as peft's `target_modules` (layers) and `target_parameters` (experts).

    With no `lora.targets`, that is every hidden linear layer and every stack of experts. Raise InputError for a target
    that matches nothing.
    """
    if lora.layers:
        return lora.layers, []
    experts = [] if lora.dora else list(expert_weights(model))
    if not lora.targets:
        return _shortest_unambiguous(model, list(inner_linear_layers(model))), experts

    layers = list(adaptable(model, text_layers(model, LINEAR | nn.Embedding)))
    chosen_layers: list[str] = []
    chosen_experts: list[str] = []
    for target in lora.targets:
        matching_layers = [name for name in layers if _ends_with(name, target)]
        matching_experts = [name for name in experts if _ends_with(name, target) or _is_known_as(name, target)]
        if not matching_layers and not matching_experts:
            raise _no_match_error(model, target, layers + experts, lora.dora)
        chosen_layers += matching_layers
        chosen_experts += matching_experts
    return _shortest_unambiguous(model, list(set(chosen_layers))), list(dict.fromkeys(chosen_experts))


def _no_match_error(model: PreTrainedModel, target: str, candidates: list[str], uses_dora: bool) -> InputError:
    """Return the error for a target that matches none of `candidates`, with a hint at the likely cause."""
    choices = sorted({_last_part(name) for name in candidates})
    containing = [name for name in choices if _is_known_as(name, target)]
    hint = f" It is part of {containing[0]} here." if containing else did_you_mean(target, choices)
    if any(_ends_with(name, target) and is_read_directly(model, name) for name in text_layers(model)):
        hint = " Mamba's kernels would go around its adapter."
    elif uses_dora and expert_weights(model):
        hint += " DoRA cannot reach experts."
    cause = f"LoRA target {target} matches no linear layer of this {model.config.model_type} model."
    return InputError(f"{cause}{hint} Choose from {', '.join(choices)}.", "model.lora.targets")


def _shortest_unambiguous(model: nn.Module, layer_names: list[str]) -> list[str]:
    """Return the last parts of the layers' names, such as `q_proj`, or the full names if those could match others.

    Short names make a readable adapter_config.json, but peft matches them against all layers, and against experts.
    """
    short_names = {_last_part(name) for name in layer_names}
    other_layers = {name for name, _ in model.named_modules()} - set(layer_names)
    is_ambiguous = any(_last_part(name) in short_names for name in other_layers)
    return sorted(layer_names if is_ambiguous or expert_weights(model) else short_names)


def _is_known_as(name: str, target: str) -> bool:
    return target in _ALSO_KNOWN_AS.get(_last_part(name), ())


def _ends_with(name: str, target: str) -> bool:
    """Return whether the dotted name ends with the whole parts of `target`: `mlp.up_proj` does not end with `proj`."""
    return f".{name}".endswith(f".{target}")


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
