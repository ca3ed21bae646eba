"""The model that a run of 0.1.0 built, as settings, so that its checkpoints still fit."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import auto_class, load_config, read_config
from outlast.models.hub.origins import KEY
from outlast.models.loading.lora_targets import targets_of
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import LINEAR
from outlast.runs.journal.state import RunState


def with_recorded_model(job: Job, state: RunState) -> Job:
    """`job`, for the weights of the run with that state."""
    if not (state.unmigrated and state.unmigrated["model"] == 1 and job.model and job.model.pretrained):
        return job
    config = read_config(job.model, KEY)
    if auto_class(config, job.model) is not AutoModelForCausalLM and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        job = job.changed(model={"text_only": True})
    spec = ModelJob.of(job).model_spec
    if not spec.lora:
        return job
    with torch.random.fork_rng(devices=[]):
        model = empty_model(spec, load_config(spec, load_tokenizer(spec)), torch.float32)
    layers = _adapted_layers(model, spec.lora.targets)
    modules, experts = targets_of(model, spec.lora.model_copy(update={"targets": None}))
    if not spec.lora.targets and not experts and layers == _adapted_layers(model, modules):
        return job
    return job.changed(model={"lora": spec.lora.model_copy(update={"layers": spec.lora.targets or layers})})


def _adapted_layers(model: Any, targets: list[str] | None) -> list[str]:
    """By default 0.1.0 adapted every linear layer but the output, routers and towers too, and no stacked experts."""
    head = model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if isinstance(layer, LINEAR) and layer is not head]
    return [name for name in names if not targets or any(f".{name}".endswith(f".{target}") for target in targets)]
