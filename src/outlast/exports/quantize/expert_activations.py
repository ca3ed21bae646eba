"""Rounding the activations that enter a model's experts, as a runtime does and transformers does not.

compressed-tensors rounds the inputs of linear layers. transformers joins the experts into stacks, which are none.
"""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import PreTrainedModel

from outlast.models.parts import expert_weights
from outlast.storage.records import Json


def round_expert_activations(model: PreTrainedModel, settings: Json, ignored: list[str]) -> None:
    """Make the model round the inputs of both matmuls of each expert, by a config's `input_activations`.

    Experts that are among the config's `ignored` layers are not quantized, and stay as they are.
    """
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    arguments = QuantizationArgs(**settings)

    def rounded(values: Tensor) -> Tensor:
        scale, zero_point = compute_dynamic_scales_and_zp(value=values, args=arguments, module=model)
        result: Tensor = fake_quantize(values, scale, zero_point, arguments)
        return result

    for path in {name.rpartition(".")[0] for name in expert_weights(model)}:
        if path not in ignored:
            _round_inputs(model.get_submodule(path), rounded)


def _round_inputs(experts: nn.Module, rounded: Callable[[Tensor], Tensor]) -> None:
    """Round what enters one block's experts, and what leaves their activation for the last matmul."""
    experts.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
    if not getattr(experts, "has_gate", True):
        experts.get_submodule("act_fn").register_forward_hook(lambda _, _inputs, output: rounded(output))
    elif apply_gate := getattr(experts, "_apply_gate", None):
        vars(experts)["_apply_gate"] = lambda gate_and_up: rounded(apply_gate(gate_and_up))
