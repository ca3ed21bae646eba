"""From a model with adapters to a model that keeps their update: merged, or with them applied beside its layers.

In 16 bits a small update is lost wherever it is added to a number that has already been rounded. peft's merge adds it
to such a weight, and peft's layers add it to such an output.
"""

from functools import partial

import torch
from peft import PeftModel
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from outlast.models.configs import is_quantized
from outlast.models.loading.adapters import name_without_adapters
from outlast.models.rounding import round_keeping_update


@torch.no_grad()
def for_inference(adapted: PeftModel) -> PreTrainedModel:
    """Unwrap a peft model, in place, into a model to score and generate with that keeps all that its adapters learned.

    In fp32 the adapters are merged. In 16 bits, plain LoRA on linear layers stays beside its layer and all other
    adapters are merged. Over 4-bit weights nothing is merged.
    """
    model = adapted.get_base_model()
    if is_quantized(model.config):  # The rounding of 4-bit weights would swallow any adapter.
        del model.peft_config
        return model
    if model.dtype == torch.float32:
        return merged(adapted)

    _untie_adapted_embeddings(adapted)  # Tying weights again, as the harness does, fails on a layer with an adapter.
    unmerged = {path: layer for path, layer in _adapter_layers(model).items() if _can_stay_unmerged(layer)}
    # These layers are taken out of the model while the others are merged, and then put back.
    for path, layer in unmerged.items():
        model.set_submodule(path, layer.get_base_layer())
    model = merged(adapted)
    for path, layer in unmerged.items():
        model.set_submodule(path, layer)
        _add_adapter_before_rounding(layer)
    return model


@torch.no_grad()
def with_adapters_beside(adapted: PeftModel) -> PreTrainedModel:
    """Unwrap a peft model as `for_inference` does, but merge nothing, so that its base weights stay as they are."""
    model = adapted.get_base_model()
    del model.peft_config
    if model.dtype != torch.float32 and not is_quantized(model.config):
        for layer in filter(_can_stay_unmerged, _adapter_layers(model).values()):
            _add_adapter_before_rounding(layer)
    return model


def _add_adapter_before_rounding(layer: LoraLayer) -> None:
    if layer.weight.is_meta:  # An offloaded weight is fetched only by its own layer's forward pass.
        return
    lora_a = layer.lora_A["default"].weight.to(layer.weight.dtype)
    lora_b = (layer.lora_B["default"].weight * layer.scaling["default"]).to(layer.weight.dtype)
    layer.forward = partial(_linear_with_adapter, layer.base_layer, lora_a, lora_b)


@torch.no_grad()
def merged(adapted: PeftModel) -> PreTrainedModel:
    """Merge all adapters into their layers, in place, and return the stock model in the dtype that it had.

    Each weight is merged in fp32, and then rounded as an export's weights are, so that a small update survives.
    """
    _untie_adapted_embeddings(adapted)
    model = adapted.get_base_model()
    # The adapters of one layer's several weights wrap each other, and the innermost must go first.
    for path, layer in reversed(_adapter_layers(model).items()):
        base_layer = layer.get_base_layer()
        weight_name = adapted_weight_name(layer)
        weight = getattr(base_layer, weight_name, None)
        if weight is None or weight.is_meta:
            continue
        dtype = weight.dtype
        weight.data = weight.data.float()
        layer.merge()
        merged_weight = getattr(base_layer, weight_name)
        merged_weight.data = round_keeping_update(
            f"{name_without_adapters(path)}.{weight_name}", merged_weight.data, dtype
        )
        model.set_submodule(path, base_layer)
    return adapted.merge_and_unload()


def adapted_weight_name(layer: LoraLayer) -> str:
    """Return the name of the weight that a LoRA layer adapts in its base layer: `weight`, or a stack of experts."""
    return getattr(layer, "parameter_name", "weight")


def _adapter_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, LoraLayer)}


def _can_stay_unmerged(layer: LoraLayer) -> bool:
    """Return whether the layer is plain LoRA on an `nn.Linear`, or a linear layer whose weight is offloaded."""
    if type(layer) is not LoraLinear:
        return False
    is_plain = type(layer.base_layer) is nn.Linear and not layer.lora_variant and not layer.lora_bias["default"]
    return is_plain or layer.weight.is_meta


def _linear_with_adapter(base_layer: nn.Linear, lora_a: Tensor, lora_b: Tensor, x: Tensor) -> Tensor:
    """Apply a linear layer and its LoRA adapter, whose scale is already in `lora_b`.

    `addmm` adds the adapter's output to the layer's sums while those are still in fp32, as the fused kernels do.
    """
    rows = x.reshape(-1, x.shape[-1]).to(base_layer.weight.device)
    adapter_output = functional.linear(functional.linear(rows, lora_a), lora_b)
    y = torch.addmm(adapter_output, rows, base_layer.weight.T)
    if base_layer.bias is not None:
        y = y + base_layer.bias
    return y.view(*x.shape[:-1], base_layer.out_features)


def _untie_adapted_embeddings(adapted: PeftModel) -> None:
    """Give the output layer a weight of its own if it shares one with the embeddings and either has an adapter.

    Merged into a shared matrix, the adapter of either layer would change the other layer too.
    """
    embeddings = adapted.get_input_embeddings()
    output_layer = adapted.get_output_embeddings()
    has_adapter = isinstance(embeddings, LoraLayer) or isinstance(output_layer, LoraLayer)
    if embeddings.weight is output_layer.weight and has_adapter:
        base_layer = getattr(output_layer, "base_layer", output_layer)
        base_layer.weight = nn.Parameter(base_layer.weight.clone(), requires_grad=False)
        adapted.config.tie_word_embeddings = False
        adapted.config.get_text_config().tie_word_embeddings = False
        adapted.get_base_model().all_tied_weights_keys = {}
