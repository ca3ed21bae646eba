"""The settings that a job may leave out, filled in from its model and its data."""

import math

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from outlast.data.sampling.training_data import TrainingData, training_sources
from outlast.data.tokenize.tokenizer_corpus import learn_merges
from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.resolved import ModelJob, TrainingJob
from outlast.job.settings.section import Section
from outlast.models.configs import read_stored_config
from outlast.models.hub import files
from outlast.models.hub.origins import PRETRAINED_KEY
from outlast.models.loading.adapters import continued_adapter, saved_lora_settings
from outlast.models.stored_quantization import is_in_4_bits
from outlast.training.objectives import OBJECTIVES, data_spec, objective_name
from outlast.training.optim.optimizer import OPTIMIZERS
from outlast.training.planning.template_warnings import untrained_tokens

_DEFAULT_LR_WIDTH = 2048
"""The width of model that the default learning rates are for. Narrower models need higher rates."""
_FROM_SCRATCH_LR = 5e-4

_WHAT_VALIDATION_TAKES = (
    "It takes rows whose prompts neither this run trains on, nor one that it starts from. "
    "Give data.validation its own file of such rows."
)


def with_model_defaults(job: ModelJob) -> ModelJob:
    """Return `job` with what follows from its model: a hub model's commit, the optimizer, and a trained tokenizer."""
    if job.model.pretrained:
        _, commit = files.model_folder(job.model.pretrained, job.model.revision, weights=False, key="model.pretrained")
        job = job.changed(model={"revision": commit or job.model.revision})
        job = _with_stored_settings(job)
    if job.train.optimizer == "auto":
        job = job.changed(train={"optimizer": "adamw" if job.model.pretrained else "muon"})
    new_tokenizer = job.model.own_tokenizer
    if new_tokenizer and new_tokenizer.merges is None:
        merges = learn_merges(list(training_sources(data_spec(job))), new_tokenizer.vocab_size)
        job = job.changed(model={"tokenizer": new_tokenizer.model_copy(update={"merges": merges})})
    return job


def _with_stored_settings(job: ModelJob) -> ModelJob:
    """Return a job that trains adapters with the settings that its pretrained model brings.

    An adapter that is trained further keeps its own settings, and a model that is stored in NF4 is held in NF4.
    """
    if not (job.trains and job.model.lora):
        return job
    if folder := continued_adapter(job.model_spec):
        job = job.changed(model={"lora": job.model.lora.model_copy(update=saved_lora_settings(folder))})
    quantization = getattr(read_stored_config(job.model, PRETRAINED_KEY), "quantization_config", None) or {}
    is_nf4 = is_in_4_bits(quantization) and quantization.get("bnb_4bit_quant_type") == "nf4"
    if is_nf4 and not job.model_spec.is_sharded:
        return job.changed(model={"quantize": "nf4"})
    return job


def with_default_lora_tokens(job: ModelJob, tokenizer: PreTrainedTokenizerBase, data: TrainingData) -> ModelJob:
    """Return `job` with `model.lora.tokens` filled in: the chat template's tokens that the model never learned."""
    if not job.model.lora or job.model.lora.tokens is not None:
        return job
    tokens = [] if data.kind == "text" else untrained_tokens(job.model_spec, tokenizer)
    return job.changed(model={"lora": job.model.lora.model_copy(update={"tokens": tokens})})


def with_flops_as_tokens(job: ModelJob, flops_per_token: int) -> ModelJob:
    """Return `job` with every duration and cadence that is given in FLOPs converted into tokens."""

    def converted(section: Section) -> dict[str, Duration]:
        return {
            key: Duration(math.ceil(value.amount / flops_per_token), "tokens")
            for key, value in section
            if isinstance(value, Duration) and value.unit == "flops"
        }

    evals = {name: spec.model_copy(update=converted(spec)) for name, spec in job.evals.items()}
    job = job.changed(train=converted(job.train), checkpoint=converted(job.checkpoint))
    return job.model_copy(update={"evals": evals})


def with_training_defaults(job: ModelJob, has_pairs: bool, examples: int, config: PretrainedConfig) -> TrainingJob:
    """Return `job` with its objective, duration, batch size and learning rate filled in where it gives none.

    `examples` is the size of an epoch.
    """
    name = objective_name(job, has_pairs)
    defaults = OBJECTIVES[name].defaults
    batch_size, epochs = _batch_size_and_epochs(examples)
    chosen = {
        "objective": name,
        "duration": job.train.duration or Duration(min(epochs, defaults.max_epochs), "epochs"),
        "batch_size": job.train.batch_size or min(batch_size, examples, defaults.max_batch_size),
        "lr": job.train.lr or default_lr(job, name, config),
    }
    return TrainingJob.of(job.changed(train=chosen))


def default_lr(job: ModelJob, objective: str, config: PretrainedConfig) -> float:
    """Return the learning rate that suits an objective, the job's optimizer and trained weights, and the model."""
    defaults = OBJECTIVES[objective].defaults
    if not job.model.pretrained:
        lr = _FROM_SCRATCH_LR
    elif job.model.lora:
        lr = defaults.lora_lr
    else:
        lr = defaults.full_lr
    width = getattr(config.get_text_config(), "hidden_size", _DEFAULT_LR_WIDTH)
    lr *= math.sqrt(_DEFAULT_LR_WIDTH / width) * OPTIMIZERS[job.train.optimizer].lr_scale
    rounded = float(f"{lr:.2g}")
    return float(f"{rounded * (job.train.lr_multiplier or 1):.6g}")


def _batch_size_and_epochs(examples: int) -> tuple[int, int]:
    """Return the batch size and the number of epochs that suit so many examples.

    Small data needs small steps, and several passes, for there to be enough updates. Large data gains from neither.
    """
    if examples < 500:
        return 4, 3
    if examples < 1000:
        return 8, 3
    if examples < 10_000:
        return 8, 2
    if examples < 1_000_000:
        return 32, 1
    return 128, 1


def without_validation(job: TrainingJob) -> tuple[TrainingJob, list[str]]:
    """Return a job in which no row could be held out without its `val` eval, and a warning of that.

    A `val` with rows of its own stays. Raises InputError if `best` or an export depends on the dropped eval.
    """
    val = job.evals.get("val")
    if not val or not (val.type == "loss" or val.type == "generate") or val.data:
        return job, []
    if val.type == "generate" and (val.prompts or not val.rewards):
        return job, []
    metrics_by_key = {"best.metric": job.best.metric} if job.best else {}
    for name, export in job.exports.items():
        if export.max_drop:
            metrics_by_key[f"exports.{name}.max_drop"] = export.max_drop.metric
    for key, metric in metrics_by_key.items():
        if metric.startswith("val/"):
            raise InputError(f"{key} names {metric}, but no row is held out. {_WHAT_VALIDATION_TAKES}", key)
    job = job.changed(data={"validation": 0.0})
    job = job.model_copy(update={"evals": {name: spec for name, spec in job.evals.items() if name != "val"}})
    return job, [f"No row is held out, so there is no validation loss. {_WHAT_VALIDATION_TAKES}"]
