"""Evals and exports read a `Trainer`'s frozen weights from its starting model's files, so the two must agree."""

from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from outlast.errors import InputError
from outlast.models.hub.files import is_commit, model_folder
from outlast.models.hub.origins import KEY
from outlast.models.loading.stored_weights import Files, Naming


def require_frozen_as_stored(trainer: Any, start: str) -> None:
    """Quantized and sharded weights cannot be compared, and are taken on trust."""
    model = trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    frozen = {
        name.replace(".base_layer.", "."): weight
        for name, weight in model.named_parameters()
        if not weight.requires_grad and type(weight) is nn.Parameter and not weight.is_meta
    }
    if not start or not frozen or is_sharded or getattr(model.config, "quantization_config", None):
        return
    commit = getattr(model.config, "_commit_hash", None)
    files = Files(model_folder(start, commit if commit and is_commit(commit) else None, weights=True, key=KEY)[0])
    # The model itself has peft's names, and a subclass of the user's may need further arguments.
    stock = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    with torch.device("meta"):
        stored = Naming(stock(model.config), files.shapes)
    for name, weight in frozen.items():
        if name in stored and not _is_same(weight, stored.read(name, files)):
            raise InputError(
                f"{name} is frozen, and is not what {start} holds, so evals and exports would be of another model. "
                "Save the changed model with save_pretrained, and give Trainer the model loaded from there.",
                "entrypoint",
            )


def _is_same(weight: Tensor, stored: Tensor) -> bool:
    """A model is often loaded in fewer bits than it is stored in, and may be widened again."""
    if weight.shape != stored.shape:
        return False
    held = weight.detach().cpu()
    roundings = (stored.to(dtype).to(held.dtype) for dtype in (held.dtype, torch.bfloat16, torch.float16))
    return any(torch.equal(held, rounded) for rounded in roundings)
