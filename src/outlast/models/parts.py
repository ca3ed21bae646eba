"""Finding the parts of a model that training treats differently: blocks, towers, routers, experts and Mamba mixers.

They are recognized by the names and shapes that transformers gives them in every family.
"""

import re
from collections import Counter
from types import UnionType

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

LINEAR = nn.Linear | Conv1D
"""The classes of linear layers. GPT-2's `Conv1D` is a linear layer with its weight transposed."""
_TOWER = re.compile(r"(^|[._])(vision|visual|image|audio|multi_modal|mm_projector|vqmodel)[._]")
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return a transformer's blocks, which are the members of its outermost module lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


def tower_weights(model: PreTrainedModel) -> set[str]:
    """Return the names of the weights that no text passes through, such as those of a vision or audio tower."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    named_as_tower = {name for name in weights if _TOWER.search(name)}
    if model.config.get_text_config() is model.config or model.get_decoder() is model:
        return named_as_tower
    text_weights = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return named_as_tower | {name for name, weight in weights.items() if weight not in text_weights}


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return, by name, the 3-D weights of a mixture of experts. Each is a stack with one matrix for each expert."""
    return {name: weight for name, weight in model.named_parameters() if weight.ndim == 3 and ".experts." in name}


def text_layers(model: PreTrainedModel, classes: type | UnionType = LINEAR) -> dict[str, nn.Module]:
    """Return, by name, the layers of those classes that text passes through."""
    tower = tower_weights(model)
    layers: dict[str, nn.Module] = dict(model.named_modules())
    names = [name for name in layers if isinstance(layers[name], classes) and f"{name}.weight" not in tower]
    return {name: layers[name] for name in names}


def inner_linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return, by name, the linear layers that are the default targets of both LoRA and quantizing.

    The output layer, the routers of a mixture of experts, and any vision or audio tower are left out.
    """
    output_layer = model.get_output_embeddings()
    layers = adaptable(model, text_layers(model))
    return {name: layer for name, layer in layers.items() if layer is not output_layer and not _ROUTER.search(name)}


def adaptable(model: PreTrainedModel, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return those of `layers` on which a LoRA adapter works.

    Left out are layers that share a weight (Zamba uses one block at several depths), grouped layers, which are no plain
    matmul, and layers whose weight the model reads directly.
    """
    embeddings = model.get_input_embeddings(), model.get_output_embeddings()
    uses_of_weight = Counter(layer.weight for layer in layers.values() if layer not in embeddings)

    def is_adaptable(name: str, layer: nn.Module) -> bool:
        is_shared = uses_of_weight[layer.weight] > 1
        return not (is_shared or "Grouped" in type(layer).__name__ or is_read_directly(model, name))

    return {name: layer for name, layer in layers.items() if is_adaptable(name, layer)}


def is_read_directly(model: nn.Module, layer_name: str) -> bool:
    """Return whether Mamba's kernels read that layer's weight without calling it, and so would skip its adapter."""
    parent_name, _, attribute = layer_name.rpartition(".")
    parent = model.get_submodule(parent_name)
    is_mamba = hasattr(parent, "A_log") and bool(re.search("Mamba|Mixer", type(parent).__name__))
    return is_mamba and attribute in ("out_proj", "x_proj", "dt_proj")
