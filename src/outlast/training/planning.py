"""Everything that can be settled before training: defaults, the run's identity, and the user's mistakes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.settings import Job
from outlast.job.training_settings import Train
from outlast.training import hub
from outlast.training.cache import repairs
from outlast.training.configs import load_config
from outlast.training.course import Course
from outlast.training.data import TrainingData, load_data
from outlast.training.data.rules import RULES
from outlast.training.hardware import choose_precision
from outlast.training.model_facts import ModelFacts, describe
from outlast.training.schedule import Progress, is_timed, make_schedule
from outlast.training.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Plan:
    job: Job
    """The job with every default resolved. Planning it again changes nothing."""
    content: dict[str, str]
    """A hash of each input that is part of the run's identity."""
    facts: dict[str, Any]
    warnings: list[str]
    tokenizer: PreTrainedTokenizerBase
    data: TrainingData | None
    """None for a job that only evaluates and exports."""
    model_facts: ModelFacts


def plan_training(job: Job) -> Plan:
    """Resolve a model job. It prepares the data and reads the model's config, but loads no weights."""
    assert job.model
    if job.model.pretrained:
        _, commit = hub.model_folder(job.model.pretrained, job.model.revision, weights=False, key="model.pretrained")
        job = job.changed(model={"revision": commit or job.model.revision})
    assert job.model
    tokenizer = load_tokenizer(job)
    config = load_config(job, tokenizer).get_text_config()
    model_facts = describe(job, tokenizer)
    facts: dict[str, Any] = {
        "parameters": model_facts.parameters,
        "trained_parameters": model_facts.trained_parameters,
        "flops_per_token": model_facts.flops_per_token,
        "model_type": model_facts.model_type,
        "model_revision": job.model.revision,
        "converses": bool(tokenizer.own_chat_template or job.data.chat_template),
    }
    context = getattr(config, "max_position_embeddings", None) or math.inf
    job = job.changed(data={"seq_len": job.data.seq_len or min(context, 2048 if job.model.pretrained else 512)})
    if not job.trains:
        return Plan(job, content_of(job, None), facts, repairs.take(), tokenizer, None, model_facts)

    if job.train.teacher:
        _check_teacher(job, tokenizer)
    data = load_data(job, tokenizer)
    job = _with_defaults(job, data, getattr(config, "hidden_size", 2048))
    warnings = [*data.warnings, *_check_context(job, data, config, context), *_unused_settings(job.train)]
    is_here = job.compute.launcher == "local" and not torch.cuda.is_available()
    if is_here and job.train.precision == "bf16" and choose_precision("auto", "cpu") != "bf16":
        warnings.append("train.precision is bf16, which this processor emulates, many times slower. Set it to auto.")
    if not data.validation:
        job = _without_validation(job, warnings)
    facts |= {"examples": len(data.train), "tokens": data.train.tokens, "epoch_examples": data.epoch}
    facts["converses"] |= data.kind != "text"
    facts["sources"] = [{"tokens": each.prepared.tokens_hash, "date": each.prepared.date} for each in data.sources]
    warnings += _old_rules(job, data)
    if not is_timed(job.train):
        schedule = make_schedule(job.train, data, Progress(), None, Course.of(job, data).start)
        facts["steps"] = schedule.steps
        if schedule.warmup_steps > schedule.steps:
            warnings.append(
                f"train.warmup takes {schedule.warmup_steps} steps and the run has {schedule.steps}, "
                "so the rate never reaches train.lr."
            )
    return Plan(job, content_of(job, data), facts, warnings + repairs.take(), tokenizer, data, model_facts)


def content_of(job: Job, data: TrainingData | None) -> dict[str, str]:
    assert job.model
    content = dict(data.content) if data else {}
    if job.model.pretrained:
        content["model.pretrained"] = hub.model_digest(job.model.pretrained, job.model.revision)
    if job.train.teacher:
        content["train.teacher"] = hub.model_digest(job.train.teacher, None)
    return content


def _with_defaults(job: Job, data: TrainingData, width: int) -> Job:
    assert job.model
    train, pairs = job.train, data.kind == "preference"
    objective = train.objective or ("distill" if train.teacher else "dpo" if pairs else "next_token")
    if objective == "dpo" and not pairs:
        raise InputError(
            "dpo needs rows with a chosen and a rejected answer. Name them with data.columns, or remove "
            "train.objective.",
            "train.objective",
        )
    if objective == "dpo" and not job.model.pretrained:
        raise InputError(
            "dpo holds a model near its starting point, so it needs model.pretrained. To learn the chosen answers "
            "from scratch, set train.objective=next_token.",
            "model.architecture",
        )

    # Small data needs small steps, and several passes, for there to be enough updates. Large data gains from neither.
    rows = data.epoch
    batch_size = 4 if rows < 500 else 8 if rows < 10_000 else 32 if rows < 1_000_000 else 128
    epochs = 1 if objective == "dpo" or rows >= 10_000 else 2 if rows >= 1000 else 3

    # These are rates for a width of 2,048. Narrower models need higher ones.
    if not job.model.pretrained:
        lr = 5e-4
    elif objective == "dpo":
        lr = 1e-4 if job.model.lora else 3e-6
    else:
        lr = 3e-4 if job.model.lora else 3e-5
    # AdamW moves each weight by about lr; a clipped SGD step shares lr among all of them.
    lr *= math.sqrt(2048 / width) * (100 if train.optimizer == "sgd" else 1)
    defaults = {"duration": Duration(epochs, "epochs"), "batch_size": min(batch_size, rows), "lr": float(f"{lr:.2g}")}
    return job.changed(train={"objective": objective} | {key: getattr(train, key) or defaults[key] for key in defaults})


def _check_teacher(job: Job, tokenizer: PreTrainedTokenizerBase) -> None:
    assert job.train.teacher
    hub.model_folder(job.train.teacher, weights=False, key="train.teacher")
    try:
        theirs = load_tokenizer(job.about(job.train.teacher)).get_vocab()
    except InputError as error:
        raise InputError(f"the teacher's tokenizer is needed to compare it: {error}", "train.teacher") from None
    ours = tokenizer.get_vocab()
    if differing := sorted(token for token, index in ours.items() if theirs.get(token) != index):
        raise InputError(
            f"the teacher {job.train.teacher} has another tokenizer: {len(differing):,} of the student's "
            f"{len(ours):,} tokens, such as {differing[0]!r}, have another id there or none. Choose a teacher of the "
            "student's family, or for a student from scratch set model.tokenizer to the teacher.",
            "train.teacher",
        )


def _check_context(job: Job, data: TrainingData, config: PretrainedConfig, context: float) -> list[str]:
    assert job.data.seq_len
    longest = max(examples.longest for examples in (data.train, data.validation) if examples)
    if min(longest, job.data.seq_len) <= context:
        return []
    problem = f"data.seq_len is {job.data.seq_len}, but the model has {context} positions"
    if not getattr(config, "rope_parameters", None):
        raise InputError(f"{problem}. Set data.seq_len to {context} or less.", "data.seq_len")
    return [f"{problem}. Longer rows are trained, but the export's config will still say {context}."]


def _old_rules(job: Job, data: TrainingData) -> list[str]:
    in_tokens = any(span and span.unit == "tokens" for span in (job.train.duration, job.train.warmup))
    uneven = data.train.tokens != data.train.longest * len(data.train)
    if not (RULES[job.data.rules].counts_skipped_tokens and job.data.skip_steps and in_tokens and uneven):
        return []
    return [
        "Version 0.1.0 turned tokens into steps as if data.skip_steps were 0. A run that it began keeps those steps, "
        "so its count of tokens may end a little off."
    ]


def _unused_settings(train: Train) -> list[str]:
    needs = {
        "objective: dpo": (train.objective == "dpo", "beta", "label_smoothing"),
        "a teacher": (train.objective == "distill", "kd_ratio", "temperature"),
        "optimizer: adamw": (train.optimizer == "adamw", "betas", "eps"),
        "optimizer: sgd": (train.optimizer == "sgd", "momentum"),
    }
    return [
        f"train.{key} has no effect without {need}."
        for need, (met, *keys) in needs.items()
        for key in map(str, keys)
        if not met and getattr(train, key) != getattr(Train(), key)
    ]


def _without_validation(job: Job, warnings: list[str]) -> Job:
    """Drop the `val` eval when no row could be held out, unless something depends on it."""
    val = job.evals.get("val")
    if not val or val.type != "loss" or val.data:
        return job
    needed = {"best.metric": job.best.metric} if job.best else {}
    needed |= {f"exports.{name}.max_drop": spec.max_drop.metric for name, spec in job.exports.items() if spec.max_drop}
    for key, metric in needed.items():
        if metric.startswith("val/"):
            raise InputError(f"{key} names {metric}, but no row is held out. Give data.validation its own file.", key)
    warnings.append("No row is held out, so there is no validation loss. Give data.validation its own file.")
    job = job.changed(data={"validation": 0.0})
    return job.model_copy(update={"evals": {name: spec for name, spec in job.evals.items() if name != "val"}})
