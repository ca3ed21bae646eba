"""Evals and exports read a `Trainer`'s frozen weights from its starting model's files, so the two must agree."""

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

    Quantized and sharded weights cannot be compared, and are taken on trust.
    """
    model = base_model_of(trainer)
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    frozen = {
        name.replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if not weight.requires_grad and type(weight) is nn.Parameter and not weight.is_meta
    }
    if not starting_model or not frozen or is_sharded or getattr(model.config, "quantization_config", None):
        return
    folder, _ = model_folder(starting_model, hub_commit_of(model), weights=True, key=PRETRAINED_KEY)
    files = StoredTensors(folder)
    # The model itself has peft's names, and a subclass of the user's may need further arguments.
    stock_class = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
    with torch.device("meta"):
        stored = WeightMapping(stock_class(model.config), files.shapes)
    for name, weight in frozen.items():
        if name in stored and not _equals_up_to_rounding(weight, stored.read(name, files)):
            raise InputError(
                f"{name} is frozen, and is not what {starting_model} holds, so evals and exports would be of another "
                "model. Save the changed model with save_pretrained, and give Trainer the model loaded from there.",
                "entrypoint",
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
