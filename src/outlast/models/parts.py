"""The parts of a model that training treats apart: towers, routers, experts and state-space mixers.

They are known by the names and shapes that transformers gives them in every family.
"""

import re
from collections import Counter
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

LINEAR = nn.Linear | Conv1D
_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|multi_modal|mm_projector|vqmodel)[._]")
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")


def tower_weights(model: Any) -> set[str]:
    """Those that no text reaches."""
    names = dict(model.named_parameters(remove_duplicate=False))
    if model.config.get_text_config() is model.config or model.get_decoder() is model:
        return {name for name in names if _TOWER.search(name)}
    text = {weight for part in (model.get_decoder(), model.get_output_embeddings()) for weight in part.parameters()}
    return {name for name, weight in names.items() if weight not in text or _TOWER.search(name)}


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Stacks of matrices, one for each expert."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name}


def text_layers(model: Any, kinds: Any = LINEAR) -> dict[str, nn.Module]:
    tower = tower_weights(model)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    return {name: layer for name, layer in layers.items() if f"{name}.weight" not in tower}


def hidden_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers that can be wrapped or rounded without harm."""
    layers, head = adaptable(model, text_layers(model)), model.get_output_embeddings()
    return {name: layer for name, layer in layers.items() if layer is not head and not _ROUTER.search(name)}


def adaptable(model: Any, layers: dict[str, Any]) -> dict[str, Any]:
    """Not those of a block that Zamba uses at several depths, nor those that are no plain matrix product."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    uses = Counter(layer.weight for layer in layers.values() if layer not in ends)
    return {
        name: layer
        for name, layer in layers.items()
        if uses[layer.weight] < 2 and "Grouped" not in type(layer).__name__ and not is_read_directly(model, name)
    }


def is_read_directly(model: nn.Module, name: str) -> bool:
    """Mamba's kernels take these layers' weights, and so would go around an adapter."""
    parent, _, own = name.rpartition(".")
    mixer = model.get_submodule(parent)
    is_mamba = hasattr(mixer, "A_log") and re.search("Mamba|Mixer", type(mixer).__name__)
    return bool(is_mamba) and own in ("out_proj", "x_proj", "dt_proj")
