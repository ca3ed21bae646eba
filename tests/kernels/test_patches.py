"""Under autocast, peft does not convert an adapter's input to fp32 and back."""

import pytest
import torch
from support.gradients import assert_same_gradients, gradients, random_model, random_rows

from outlast.kernels import runner
from outlast.kernels.forward import Forward


def lora_model(**lora):
    """As a run holds it: the frozen weights in bf16, and the adapters in fp32."""
    model = random_model("llama", lora, initializer_range=0.02)
    for weight in model.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    return model


def input_dtypes(model):
    dtypes = set()
    for name, layer in model.named_modules():
        if name.endswith("lora_A.default"):
            layer.register_forward_pre_hook(lambda _, inputs: dtypes.add(inputs[0].dtype))
    return dtypes


@pytest.mark.parametrize(("backend", "checkpointing"), [("packed", False), ("packed", True), ("plain", True)])
def test_adapters_take_their_input_as_it_is_and_their_gradients_stay_in_fp32(backend, checkpointing, monkeypatch):
    model, rows = lora_model(), random_rows(30, 12)
    dtypes = input_dtypes(model)
    found = gradients(model, Forward(model, "bf16", backend, checkpointing).summed_loss(rows))
    assert dtypes == {torch.bfloat16} and {value.dtype for value in found.values()} == {torch.float32}
    monkeypatch.setattr(runner, "uncast_adapter_inputs", lambda model: [])
    with_casts = gradients(model, Forward(model, "bf16", backend, checkpointing).summed_loss(rows))
    assert torch.float32 in dtypes
    assert_same_gradients(found, with_casts, tolerance=0)


def test_between_passes_the_adapters_work_without_autocast():
    model = lora_model()
    Forward(model, "bf16", "packed").summed_loss(random_rows(9))
    assert model(torch.tensor([[5, 6]])).logits.isfinite().all()


def test_dora_still_computes_its_norms_in_fp32():
    model = lora_model(dora=True)
    norms = []
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector.default")
    layer.register_forward_pre_hook(lambda _, inputs: norms.append(inputs[0].dtype))
    Forward(model, "bf16", "packed").summed_loss(random_rows(9))
    assert norms == [torch.float32]
