"""Evals and exports read a `Trainer`'s frozen weights from its starting model's files, so the two must agree."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from outlast.errors import InputError
from outlast.integrations.trainer_files import base_model_of, hub_commit_of
from outlast.models.hub.files import model_folder
from outlast.models.hub.origins import PRETRAINED_KEY
from outlast.models.loading.stored_weights import StoredTensors, WeightMapping


def require_frozen_as_stored(trainer: Trainer, starting_model: str) -> None:
    """Raise InputError if a frozen weight of the trainer's model differs from that in the files of `starting_model`.

    Call this before `trainer.train()` shards the model. Weights that cannot be compared are taken on trust: those that
    ZeRO-3 shards as they are loaded, and quantized ones other than the 4-bit weights of bitsandbytes.
    """
    model = base_model_of(trainer)
    frozen = {
        name.replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if not weight.requires_grad and weight.numel() and not weight.is_meta
    }
    if not frozen:
        return
    folder, _ = model_folder(starting_model, hub_commit_of(model), weights=True, key=PRETRAINED_KEY)
    files = StoredTensors(folder)
    is_quantized = bool(getattr(model.config, "quantization_config", None))
    # A quantized model's files may hold packed weights and scales, which transformers' conversions cannot take.
    if is_quantized:
        stored_weights = ((name, files[name]) for name in frozen if name in files and name.endswith(".weight"))
    else:
        # The model itself has peft's names, and a subclass of the user's may need further arguments.
        stock_class = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
        with torch.device("meta"):
            mapping = WeightMapping(stock_class(model.config), files.shapes)
        stored_weights = ((name, mapping.read(name, files)) for name in frozen if name in mapping)
    for name, stored in stored_weights:
        if _is_changed(frozen[name], stored):
            raise InputError(
                f"{name} is frozen, and is not what {starting_model} holds, so evals and exports would be of another "
                "model. Save the changed model with save_pretrained, and give Trainer the model loaded from there.",
                "entrypoint",
            )


def _is_changed(weight: Tensor, stored: Tensor) -> bool:
    """Return whether a weight is known to differ from what loading `stored` would give."""
    if state := getattr(weight, "quant_state", None):
        # On some CPUs, a forward pass rearranges the 4-bit values.
        return not getattr(state, "packing_format_for_cpu", False) and not _equals_in_4_bits(weight, state, stored)
    are_plain = all(tensor.is_floating_point() and tensor.itemsize > 1 for tensor in (weight, stored))
    return type(weight) is nn.Parameter and are_plain and not _equals_up_to_rounding(weight, stored)


def _equals_in_4_bits(weight: Tensor, state: Any, stored: Tensor) -> bool:
    """Return whether a weight of bitsandbytes has the 4-bit values of `stored`, which may be packed already."""
    from bitsandbytes.functional import quantize_4bit

    def has_values(packed: Tensor) -> bool:
        return torch.equal(weight.data.flatten().view(torch.uint8), packed.flatten().view(torch.uint8))

    stored = stored.to(weight.device)
    if stored.shape == weight.shape:
        return has_values(stored)
    # GPT-2 stores its matrices transposed.
    matrices = (matrix.to(dtype).contiguous() for matrix in (stored, stored.T) for dtype in (state.dtype, stored.dtype))
    return any(
        has_values(quantize_4bit(matrix, blocksize=state.blocksize, quant_type=state.quant_type)[0])
        for matrix in matrices
    )


def _equals_up_to_rounding(weight: Tensor, stored: Tensor) -> bool:
    """Return whether `weight` equals `stored`, either exactly or after a rounding to 16 bits.

    A model is often loaded in fewer bits than it is stored in, and may then be widened again.
    """
    if weight.shape != stored.shape:
        return False
    weight = weight.detach().cpu()
    dtypes = (weight.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(weight, stored.to(dtype).to(weight.dtype)) for dtype in dtypes)
