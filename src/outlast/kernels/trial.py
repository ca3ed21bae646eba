"""Trying a tuned path on one small layer of the model, before a run depends on it."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outlast.devices.hardware import DTYPES
from outlast.job.resolved import ModelSpec
from outlast.kernels.cuda.kernels import failure_of
from outlast.kernels.forward import Forward
from outlast.models.loading.loader import trainable
from outlast.models.loading.starting_model import from_config
from outlast.models.sample import Sample

_PATHS = ("fused", "packed", "plain")
_SMALL = {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
_SMALL |= {"vocab_size_per_layer_input": 64, "num_kv_shared_layers": 0}


def working_path(
    spec: ModelSpec, config: Any, path: str, precision: str, device: torch.device
) -> tuple[str, list[str]]:
    """`path` or the next that works, and why those before it did not."""
    warnings: list[str] = []
    for each in _PATHS[_PATHS.index(path) :] if path != "plain" else ():
        if not (failure := failure_of(partial(_loss, spec, config, each, precision, device))):
            return each, warnings
        warnings.append(f"Going on without the {each} path, which failed its trial: {failure}.")
    # Where the model's own forward pass fails too, the fault is not the path's.
    return path, []


def _loss(spec: ModelSpec, config: Any, path: str, precision: str, device: torch.device) -> Tensor:
    config = copy.deepcopy(config.get_text_config())
    config.update({key: value for key, value in _SMALL.items() if hasattr(config, key)} | {"pad_token_id": None})
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    # Its targets may name other layers, and what it starts from has other sizes.
    spec = spec.changed(pretrained=None, lora=spec.lora and spec.lora.model_copy(update={"targets": None}))
    with torch.random.fork_rng(devices=[]):
        model = from_config(spec, config, DTYPES[precision] if spec.lora else torch.float32)
        model = trainable(spec, model, None).to(device).eval()
    rows = [Sample(np.arange(length), np.arange(length) > 1) for length in (7, 4)]
    return Forward(model, precision, path).summed_loss(rows)
