"""Trying a backend on one small layer of a model, before a run depends on it."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig

from outlast.devices.hardware import DTYPES, is_gpu
from outlast.job.resolved import ModelSpec
from outlast.kernels.backends import Backend, BackendChoice, Workload, choose_backend
from outlast.kernels.failures import failure_of
from outlast.kernels.forward import Forward
from outlast.models.loading.loader import prepare_for_training
from outlast.models.loading.starting_model import random_model
from outlast.models.sample import Sample

_SMALL_SIZES = {
    "num_hidden_layers": 1,
    "vocab_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "vocab_size_per_layer_input": 64,
    "num_kv_shared_layers": 0,
}


def backend_after_trial(
    spec: ModelSpec, config: PretrainedConfig, fastest: str, precision: str, device: torch.device
) -> BackendChoice:
    """Choose the backend named `fastest` if a small copy of the model runs on it, or else the next that works."""

    def trial(backend: Backend) -> str | None:
        return failure_of(partial(small_model_loss, spec, config, backend.name, precision, device))

    return choose_backend(Workload(config, DTYPES[precision], is_on_cpu=not is_gpu(device)), fastest, trial)


def small_model_loss(
    spec: ModelSpec, config: PretrainedConfig, backend: str, precision: str, device: torch.device
) -> Tensor:
    """Build a random one-layer model like the job's, and return its loss on two short samples."""
    # The job's LoRA targets may name layers that the small model lacks, and its pretrained weights have other sizes.
    lora = spec.lora.model_copy(update={"targets": None}) if spec.lora else None
    spec = spec.changed(pretrained=None, lora=lora)
    with torch.random.fork_rng(devices=[]):
        model = random_model(spec, _shrunk(config), DTYPES[precision] if lora else torch.float32)
        model = prepare_for_training(spec, model, None).to(device).eval()
    samples = [Sample(np.arange(length), np.arange(length) > 1) for length in (7, 4)]
    return Forward(model, precision, backend).summed_loss(samples)


def _shrunk(config: PretrainedConfig) -> PretrainedConfig:
    """Return a copy of the text model's config with one layer, and a small vocabulary and MLP. Attention is kept."""
    config = copy.deepcopy(config.get_text_config())
    config.update({name: size for name, size in _SMALL_SIZES.items() if hasattr(config, name)})
    config.pad_token_id = None
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    return config
