"""Everything that can be settled before training: defaults, the run's identity, and the user's mistakes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from outlast.data.tokenize.tokenizer_corpus import learn_merges
from outlast.data.training_data import TrainingData, load_data, training_sources
from outlast.devices.hardware import choose_precision
from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.resolved import ModelJob, ModelSpec, TrainingJob
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section
from outlast.job.settings.training import Train
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.models.configs import load_config, read_config
from outlast.models.hub import files
from outlast.models.hub.origins import KEY, origin_of
from outlast.models.loading.adapters import continued_adapter, settings_in
from outlast.models.loading.dequantize import is_in_4_bits
from outlast.models.sizes import ModelSizes, describe
from outlast.storage.cache import repairs
from outlast.training.data_position import first_position
from outlast.training.objectives import OBJECTIVES, data_spec, objective_name, objective_of
from outlast.training.optim.optimizer import OPTIMIZERS
from outlast.training.optim.schedule import is_timed
from outlast.training.planning.ancestry import Ancestors, run_holding
from outlast.training.planning.capacity import with_lengths
from outlast.training.planning.dry_step import try_step
from outlast.training.planning.template_warnings import template_warnings, untrained_tokens
from outlast.training.stages import chart

_WHY_NONE = (
    "It takes rows whose prompts neither this run trains on, nor one that it starts from. "
    "Give data.validation its own file of such rows."
)


@dataclass(frozen=True)
class Plan:
    job: ModelJob
    """The job with every default resolved. Planning it again changes nothing."""
    content: dict[str, str]
    """A hash of each input that is part of the run's identity."""
    facts: dict[str, Any]
    warnings: list[str]
    tokenizer: PreTrainedTokenizerBase
    data: TrainingData | None
    """None for a job that only evaluates and exports."""
    sizes: ModelSizes


def plan_training(given: Job, ancestors: Ancestors | None = None, first_examples: int | None = None) -> Plan:
    """Resolve a model job. It prepares the data and reads the model's config, but loads no weights.

    `ancestors` are by default those of `model.pretrained`. A run that has begun passes the number of examples from
    which its defaults were chosen.
    """
    job = ModelJob.of(given)
    if job.model.pretrained:
        _, commit = files.model_folder(job.model.pretrained, job.model.revision, weights=False, key="model.pretrained")
        job = job.changed(model={"revision": commit or job.model.revision})
        job = _as_it_is_stored(job)
    if job.train.optimizer == "auto":
        job = job.changed(train={"optimizer": "adamw" if job.model.pretrained else "muon"})
    if (own := job.model.own_tokenizer) and own.merges is None:
        merges = learn_merges(list(training_sources(data_spec(job))), own.vocab_size)
        job = job.changed(model={"tokenizer": own.model_copy(update={"merges": merges})})
    tokenizer = load_tokenizer(job.model_spec)
    config = load_config(job.model_spec, tokenizer)
    config, sizes = config.get_text_config(), describe(job.model_spec, tokenizer)
    facts = {key: getattr(sizes, key) for key in ("parameters", "trained_parameters", "flops_per_token", "model_type")}
    facts["model_revision"] = job.model.revision
    facts["converses"] = bool((tokenizer.own_chat_template and not own) or job.data.chat_template)
    context = getattr(config, "max_position_embeddings", None) or math.inf
    job = with_lengths(job, tokenizer, sizes, context)
    if not job.trains:
        return Plan(job, models_of(job), facts, repairs.take(), tokenizer, None, sizes)

    data = load_data(data_spec(job), tokenizer, ancestry=ancestors or Ancestors(run_holding(job.model.pretrained)))
    if job.model.lora and job.model.lora.tokens is None:
        tokens = untrained_tokens(job.model_spec, tokenizer) if data.kind != "text" else []
        job = job.changed(model={"lora": job.model.lora.model_copy(update={"tokens": tokens})})
        if tokens:
            sizes = describe(job.model_spec, tokenizer)
            facts["trained_parameters"] = sizes.trained_parameters
    job = _flops_as_tokens(job, sizes).changed(data={"split": data.splits})
    job = _with_defaults(job, data, first_examples or data.epoch, getattr(config, "hidden_size", 2048))
    objective_of(job).check(tokenizer, data)
    warnings = data.warnings + (template_warnings(job.model_spec, tokenizer) if data.kind != "text" else [])
    warnings += [*_check_context(job, data, config, context), *_unused_settings(job.train)]
    warnings += [*try_step(job.model_spec, tokenizer), *_model_warnings(job.model_spec, sizes)]
    if own and (found := len(tokenizer)) < own.vocab_size:
        warnings.append(f"The text has only enough for {found:,} of model.tokenizer's {own.vocab_size:,} tokens.")
    is_here = job.compute.launcher == "local" and not torch.cuda.is_available()
    if is_here and job.train.precision == "bf16" and choose_precision("auto", "cpu") != "bf16":
        warnings.append("train.precision is bf16, which this processor emulates, many times slower. Set it to auto.")
    if not data.validation:
        job = _without_validation(job, warnings)
    facts |= {"examples": len(data.train), "tokens": data.train.tokens, "epoch_examples": data.epoch}
    facts["converses"] |= data.kind != "text"
    facts["sources"] = [{"tokens": each.prepared.tokens_hash, "date": each.prepared.date} for each in data.sources]
    if not is_timed(job.train):
        _, schedule, _ = chart(job, data, *first_position(job, data))
        facts["steps"] = schedule.steps
        if schedule.warmup_steps > schedule.steps:
            warnings.append(
                f"train.warmup takes {schedule.warmup_steps} steps and the run has {schedule.steps}, "
                "so the rate never reaches train.lr."
            )
    return Plan(job, data.content | models_of(job), facts, warnings + repairs.take(), tokenizer, data, sizes)


def models_of(job: ModelJob) -> dict[str, str]:
    """A hash of each model that the job reads, by its setting."""
    specs = {"model.pretrained": job.model_spec} | objective_of(job).other_models
    return {key: files.model_digest(spec.pretrained, spec.revision) for key, spec in specs.items() if spec.pretrained}


def _as_it_is_stored(job: ModelJob) -> ModelJob:
    """Adapters go on with their own settings, and a model that is stored in 4 bits is held so under them."""
    if not (job.trains and job.model.lora):
        return job
    if folder := continued_adapter(job.model_spec):
        job = job.changed(model={"lora": job.model.lora.model_copy(update=settings_in(folder))})
    packing = getattr(read_config(job.model, KEY), "quantization_config", None) or {}
    is_nf4 = is_in_4_bits(packing) and packing.get("bnb_4bit_quant_type") == "nf4"
    return job.changed(model={"quantize": "nf4"}) if is_nf4 and not job.model_spec.is_sharded else job


def _model_warnings(spec: ModelSpec, sizes: ModelSizes) -> list[str]:
    experts = f"the experts, {sizes.expert_parameters / sizes.parameters:.0%} of the weights"
    warnings = []
    if spec.quantize and sizes.expert_parameters:
        warnings.append(f"model.quantize leaves {experts}, unquantized: bitsandbytes holds only linear layers.")
    if spec.lora and not spec.lora.targets and sizes.expert_parameters > sizes.adapted_experts:
        warnings.append(f"The adapters do not reach {experts}, which stay frozen.")
    if spec.lora and origin_of(spec).adapter and not continued_adapter(spec):
        warnings.append(
            f"The adapter {spec.pretrained} cannot go on with these settings, so it is merged into its base model, "
            "and new adapters are trained over that."
        )
    return warnings


def _flops_as_tokens(job: ModelJob, sizes: ModelSizes) -> ModelJob:
    def converted(section: Section) -> dict[str, Duration]:
        spans = {key: it for key, it in section if isinstance(it, Duration) and it.unit == "flops"}
        return {key: Duration(math.ceil(it.amount / sizes.flops_per_token), "tokens") for key, it in spans.items()}

    evals = {name: spec.model_copy(update=converted(spec)) for name, spec in job.evals.items()}
    return job.changed(train=converted(job.train), checkpoint=converted(job.checkpoint)).model_copy(
        update={"evals": evals}
    )


def _with_defaults(job: ModelJob, data: TrainingData, rows: int, width: int) -> TrainingJob:
    name = objective_name(job, has_pairs=data.kind == "preference")
    train, objective = job.train, OBJECTIVES[name]
    # Small data needs small steps, and several passes, for there to be enough updates. Large data gains from neither.
    batch_size = 4 if rows < 500 else 8 if rows < 10_000 else 32 if rows < 1_000_000 else 128
    epochs = min(objective.most_epochs, 1 if rows >= 10_000 else 2 if rows >= 1000 else 3)
    # These are rates for a width of 2,048. Narrower models need higher ones.
    lr = objective.rates[bool(job.model.lora)] if job.model.pretrained else 5e-4
    lr *= math.sqrt(2048 / width) * OPTIMIZERS[train.optimizer].lr_scale
    defaults = {
        "duration": Duration(epochs, "epochs"),
        "batch_size": min(batch_size, rows, objective.most_examples),
        "lr": float(f"{lr:.2g}"),
    }
    chosen = {"objective": name} | {key: getattr(train, key) or defaults[key] for key in defaults}
    return TrainingJob.of(job.changed(train=chosen))


def _check_context(job: ModelJob, data: TrainingData, config: PretrainedConfig, context: float) -> list[str]:
    seq_len, made = data_spec(job).seq_len, objective_of(job).longest(data.train)
    if made > max(context, data.train.longest):
        problem = (
            f"The longest prompt and its answer can have {made:,} tokens, and the model has {context:,} positions."
        )
        raise InputError(f"{problem} Lower train.max_new_tokens, or data.seq_len.", "train.max_new_tokens")
    longest = max(examples.longest for examples in (data.train, data.validation) if examples)
    if min(longest, seq_len) <= context:
        return []
    problem = f"data.seq_len is {seq_len}, but the model has {context} positions"
    if not getattr(config, "rope_parameters", None):
        raise InputError(f"{problem}. Set data.seq_len to {context} or less.", "data.seq_len")
    return [f"{problem}. Longer rows are trained, but the export's config will still say {context}."]


def _unused_settings(train: Train) -> list[str]:
    warnings: dict[str, str] = {}
    for setting, table in (("objective", OBJECTIVES), ("optimizer", OPTIMIZERS)):
        for name, row in table.items():
            for key in row.settings:
                if key not in table[getattr(train, setting)].settings and getattr(train, key) != getattr(Train(), key):
                    warnings.setdefault(key, f"train.{key} has no effect without {setting}: {name}.")
    return list(warnings.values())


def _without_validation(job: TrainingJob, warnings: list[str]) -> TrainingJob:
    """Drop the `val` eval when no row could be held out, unless something depends on it."""
    val = job.evals.get("val")
    if not val or not (val.type == "loss" or (val.type == "generate" and val.rewards and not val.prompts)) or val.data:
        return job
    needed = {"best.metric": job.best.metric} if job.best else {}
    needed |= {f"exports.{name}.max_drop": spec.max_drop.metric for name, spec in job.exports.items() if spec.max_drop}
    for key, metric in needed.items():
        if metric.startswith("val/"):
            raise InputError(f"{key} names {metric}, but no row is held out. {_WHY_NONE}", key)
    warnings.append(f"No row is held out, so there is no validation loss. {_WHY_NONE}")
    job = job.changed(data={"validation": 0.0})
    return job.model_copy(update={"evals": {name: spec for name, spec in job.evals.items() if name != "val"}})
