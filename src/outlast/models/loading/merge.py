"""From a model with adapters to one that keeps their update: merged, or with them applied beside its layers.

In 16 bits a small update is lost wherever it is added to a number that has already been rounded. peft's merge adds it
to such a weight, and peft's layers add it to such an output.
"""

from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from outlast.models.configs import is_quantized
from outlast.models.loading.adapters import own_name
from outlast.models.rounding import narrowed


@torch.no_grad()
def as_trained(adapted: PeftModel) -> PreTrainedModel:
    """To score and generate with. In 16 bits, LoRA on linear layers stays apart; all other adapters are merged."""
    model = adapted.get_base_model()
    if is_quantized(model.config):  # The rounding of 4-bit weights would swallow any adapter.
        del model.peft_config
        return model
    if model.dtype == torch.float32:
        return merged(adapted)
    _untie_adapted_ends(adapted)  # Tying weights again, as the harness does, fails on a layer with an adapter.
    apart = {path: layer for path, layer in _adapter_layers(model).items() if _can_stay_apart(layer)}
    for path, layer in apart.items():
        model.set_submodule(path, layer.get_base_layer())
    model = merged(adapted)
    for path, layer in apart.items():
        model.set_submodule(path, layer)
        if not layer.weight.is_meta:  # An offloaded weight is fetched only by its own layer's forward pass.
            down = layer.lora_A["default"].weight.to(layer.weight.dtype)
            up = (layer.lora_B["default"].weight * layer.scaling["default"]).to(layer.weight.dtype)
            layer.forward = partial(_added_before_rounding, layer.base_layer, down, up)
    return model


@torch.no_grad()
def merged(adapted: PeftModel) -> PreTrainedModel:
    """A stock model in the same type. Each weight is merged in fp32, and rounded as an export's is."""
    _untie_adapted_ends(adapted)
    model = adapted.get_base_model()
    # The adapters of one layer's several weights wrap each other, and the innermost must go first.
    for path, layer in reversed(_adapter_layers(model).items()):
        base, key = layer.get_base_layer(), weight_key(layer)
        weight = getattr(base, key, None)
        if weight is not None and not weight.is_meta:
            dtype = weight.dtype
            weight.data = weight.data.float()
            layer.merge()
            weight = getattr(base, key)
            weight.data = narrowed(f"{own_name(path)}.{key}", weight.data, dtype)
            model.set_submodule(path, base)
    return adapted.merge_and_unload()


def weight_key(layer: LoraLayer) -> str:
    """The name, in its base layer, of the weight that it adapts."""
    return getattr(layer, "parameter_name", "weight")


def _adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def _can_stay_apart(layer: Any) -> bool:
    if type(layer) is not LoraLinear:
        return False
    is_plain = type(layer.base_layer) is nn.Linear and not layer.lora_variant and not layer.lora_bias["default"]
    return is_plain or layer.weight.is_meta


def _added_before_rounding(base: nn.Linear, down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    """`addmm` adds the adapter's output to the layer's sums while those are still in fp32, as the fused kernels do."""
    rows = x.reshape(-1, x.shape[-1]).to(base.weight.device)
    y = torch.addmm(functional.linear(functional.linear(rows, down), up), rows, base.weight.T)
    y = y if base.bias is None else y + base.bias
    return y.view(*x.shape[:-1], base.out_features)


def _untie_adapted_ends(adapted: PeftModel) -> None:
    """Merged into a shared matrix, the adapter of one end would change the other too."""
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(isinstance(end, LoraLayer) for end in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        adapted.config.tie_word_embeddings = adapted.config.get_text_config().tie_word_embeddings = False
        adapted.get_base_model().all_tied_weights_keys = {}
