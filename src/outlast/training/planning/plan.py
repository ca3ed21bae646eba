"""Everything that can be settled before training: defaults, the run's identity, and the user's mistakes."""

import math
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from outlast.data.sampling.ancestry import Ancestors, run_holding
from outlast.data.sampling.training_data import TrainingData, load_data
from outlast.job.resolved import ModelJob, TrainingJob
from outlast.job.settings.job import Job
from outlast.kernels.backends import BackendChoice, backend_for_job
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config
from outlast.models.hub.files import model_digest
from outlast.models.sizes import ModelSizes, model_sizes
from outlast.storage.cache import repairs
from outlast.storage.records import Json
from outlast.training.data_position import fresh_start
from outlast.training.objectives import data_spec, frozen_models
from outlast.training.optim.schedule import Schedule, is_timed
from outlast.training.planning import checks, defaults
from outlast.training.planning.capacity import with_default_seq_len
from outlast.training.planning.dry_step import try_step
from outlast.training.planning.template_warnings import template_warnings
from outlast.training.stages import build_schedule


@dataclass(frozen=True)
class Plan:
    """A job that has been resolved and checked, with what was loaded to do so."""

    job: ModelJob
    """The job with every default resolved. Planning it again changes nothing."""
    content: dict[str, str]
    """A hash of each input that is part of the run's identity."""
    facts: Json
    """What the run records about its model and its data."""
    warnings: list[str]
    tokenizer: PreTrainedTokenizerBase
    data: TrainingData | None
    """None for a job that only evaluates and exports."""
    sizes: ModelSizes
    backend_choice: BackendChoice
    """The backend that the model would get on this machine."""


def plan_training(given: Job, ancestors: Ancestors | None = None, first_examples: int | None = None) -> Plan:
    """Resolve and check a job that has a model. This prepares the data and reads the model's config, but no weights.

    `ancestors` are the runs whose training rows must not be held out; by default, those of `model.pretrained`. A run
    that has begun passes `first_examples`, the number of examples from which its defaults were chosen.
    """
    job = defaults.with_model_defaults(ModelJob.of(given))
    tokenizer = load_tokenizer(job.model_spec)
    config = load_config(job.model_spec, tokenizer)
    text_config = config.get_text_config()
    sizes = model_sizes(job.model_spec, tokenizer)
    backend_choice = backend_for_job(config, job.model_spec)
    facts = _model_facts(job, tokenizer, sizes)
    context_limit = getattr(text_config, "max_position_embeddings", None) or math.inf
    job = with_default_seq_len(job, tokenizer, sizes, backend_choice, context_limit)
    if not job.trains:
        return Plan(job, model_hashes(job), facts, repairs.take(), tokenizer, None, sizes, backend_choice)

    data = load_data(data_spec(job), tokenizer, ancestry=ancestors or Ancestors(run_holding(job.model.pretrained)))
    job = defaults.with_default_lora_tokens(job, tokenizer, data)
    if job.model.lora and job.model.lora.tokens:
        sizes = model_sizes(job.model_spec, tokenizer)  # The tokens' embeddings are trained weights too.
        facts["trained_parameters"] = sizes.trained_parameters
    job = defaults.with_flops_as_tokens(job, sizes.flops_per_token).changed(data={"split": data.splits})
    job = defaults.with_training_defaults(job, data.kind == "preference", first_examples or data.epoch, config)

    checks.check_objective(job, tokenizer, data)
    warnings = list(data.warnings)
    if data.kind != "text":
        warnings += template_warnings(job.model_spec, tokenizer)
    warnings += checks.check_context(job, data, text_config, context_limit)
    warnings += checks.unused_setting_warnings(job.train)
    warnings += try_step(job.model_spec, tokenizer)
    warnings += checks.model_warnings(job.model_spec, sizes)
    warnings += checks.small_vocabulary_warnings(job, tokenizer)
    warnings += checks.emulated_precision_warnings(job)
    if not data.validation:
        job, validation_warnings = defaults.without_validation(job)
        warnings += validation_warnings

    facts |= _data_facts(data)
    facts["converses"] |= data.kind != "text"
    if not is_timed(job.train):
        schedule = _first_schedule(job, data)
        facts["steps"] = schedule.steps
        warnings += checks.long_warmup_warnings(schedule)
    content = data.content | model_hashes(job)
    return Plan(job, content, facts, warnings + repairs.take(), tokenizer, data, sizes, backend_choice)


def model_hashes(job: ModelJob) -> dict[str, str]:
    """Return a hash of the files of each model that the job reads, by the key that names the model."""
    specs = {"model.pretrained": job.model_spec} | frozen_models(job)
    return {key: model_digest(spec.pretrained, spec.revision) for key, spec in specs.items() if spec.pretrained}


def _model_facts(job: ModelJob, tokenizer: PreTrainedTokenizerBase, sizes: ModelSizes) -> Json:
    """Return what a run records about its model. `converses` says whether the model is prompted as a chat."""
    came_with_template = bool(tokenizer.own_chat_template) and not job.model.own_tokenizer
    return {
        "parameters": sizes.parameters,
        "trained_parameters": sizes.trained_parameters,
        "flops_per_token": sizes.flops_per_token,
        "model_type": sizes.model_type,
        "model_revision": job.model.revision,
        "converses": came_with_template or bool(job.data.chat_template),
    }


def _data_facts(data: TrainingData) -> Json:
    """Return what a run records about its training data. Later attempts compare their tokens with `sources`."""
    return {
        "examples": len(data.train),
        "tokens": data.train.tokens,
        "epoch_examples": data.epoch,
        "sources": [{"tokens": source.prepared.tokens_hash, "date": source.prepared.date} for source in data.sources],
    }


def _first_schedule(job: TrainingJob, data: TrainingData) -> Schedule:
    """Return the job's schedule for a run that starts at step 0, and put `data` into that run's order."""
    start = fresh_start(job, data)
    return build_schedule(job, data, start.progress, start.position).schedule
