"""Which layers and experts get adapters."""

from typing import Any

from torch import nn

from outlast.errors import InputError
from outlast.job.settings.training import Lora
from outlast.models.parts import LINEAR, adaptable, expert_weights, hidden_layers, is_read_directly, text_layers
from outlast.text import did_you_mean

_KEY = "model.lora.targets"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3")}
_FUSED |= {"down_proj": ("w2",)}


def targets_of(model: Any, lora: Lora) -> tuple[list[str], list[str]]:
    """As peft's `target_modules` and `target_parameters`."""
    if lora.layers:
        return lora.layers, []
    experts = [] if lora.dora else list(expert_weights(model))
    if not lora.targets:
        return _short(model, list(hidden_layers(model))), experts
    layers = adaptable(model, text_layers(model, LINEAR | nn.Embedding))
    modules, parameters = dict[str, None](), dict[str, None]()
    for target in lora.targets:
        found = [name for name in layers if _ends(name, target)]
        stacks = [name for name in experts if _ends(name, target) or target in _FUSED.get(_last(name), ())]
        if not found and not stacks:
            raise _no_match(model, target, [*layers, *experts], lora.dora)
        modules |= dict.fromkeys(found)
        parameters |= dict.fromkeys(stacks)
    return _short(model, list(modules)), list(parameters)


def _no_match(model: Any, target: str, names: list[str], dora: bool) -> InputError:
    endings = sorted(set(map(_last, names)))
    fused = [name for name in endings if target in _FUSED.get(name, ())]
    hint = f" It is part of {fused[0]} here." if fused else did_you_mean(target, endings)
    if any(_ends(name, target) and is_read_directly(model, name) for name in text_layers(model)):
        hint = " Mamba's kernels would go around its adapter."
    elif dora and expert_weights(model):
        hint += " DoRA cannot reach experts."
    cause = f"LoRA target {target} matches no linear layer of this {model.config.model_type} model."
    return InputError(f"{cause}{hint} Choose from {', '.join(endings)}.", _KEY)


def _short(model: nn.Module, names: list[str]) -> list[str]:
    """Short names make a readable adapter_config.json, but peft also matches them against other layers and experts."""
    endings, others = set(map(_last, names)), {name for name, _ in model.named_modules()} - set(names)
    return sorted(names if expert_weights(model) or endings & set(map(_last, others)) else endings)


def _ends(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _last(name: str) -> str:
    return name.rpartition(".")[2]
