"""The model that a run of 0.1.0 built, as settings, so that its checkpoints still fit."""

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from outlast.job.resolved import ModelJob
from outlast.job.settings.job import Job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import auto_class, load_config, read_stored_config
from outlast.models.hub.origins import PRETRAINED_KEY
from outlast.models.loading.lora_targets import lora_targets_of
from outlast.models.loading.starting_model import empty_model
from outlast.models.parts import LINEAR
from outlast.runs.journal.state import RunState


def with_recorded_model(job: Job, state: RunState) -> Job:
    """Return `job` with the model settings under which the checkpoints of the run with `state` fit.

    Only a run of 0.1.0 needs any: that release dropped some models' vision towers, and adapted other layers by default.
    """
    is_of_first_release = bool(state.unmigrated and state.unmigrated["model"] == 1)
    if not (is_of_first_release and job.model and job.model.pretrained):
        return job
    config = read_stored_config(job.model, PRETRAINED_KEY)
    if auto_class(config, job.model) is not AutoModelForCausalLM and type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        job = job.changed(model={"text_only": True})
    spec = ModelJob.of(job).model_spec
    if not spec.lora:
        return job
    with torch.random.fork_rng(devices=[]):
        model = empty_model(spec, load_config(spec, load_tokenizer(spec)), torch.float32)
    released_layers = _adapted_layers(model, spec.lora.targets)
    default_targets, default_experts = lora_targets_of(model, spec.lora.model_copy(update={"targets": None}))
    is_todays_default = not default_experts and released_layers == _adapted_layers(model, default_targets)
    if is_todays_default and not spec.lora.targets:
        return job
    return job.changed(model={"lora": spec.lora.model_copy(update={"layers": spec.lora.targets or released_layers})})


def _adapted_layers(model: PreTrainedModel, targets: list[str] | None) -> list[str]:
    """Return the names of the layers that 0.1.0 adapted for these `targets`.

    With no targets it took every linear layer but the output layer, routers and towers too, and no stacked experts.
    """
    head = model.get_output_embeddings()
    names = [name for name, layer in model.named_modules() if isinstance(layer, LINEAR) and layer is not head]
    if not targets:
        return names
    endings = tuple(f".{target}" for target in targets)
    return [name for name in names if f".{name}".endswith(endings)]
