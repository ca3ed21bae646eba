"""Preparing a job's evals: finding their mistakes before any training, and holding them to their rows after."""

import difflib
from dataclasses import replace
from typing import Any

from outlast.errors import InputError, OutlastError
from outlast.evals.answers import prepare_generate
from outlast.evals.gauntlet import prepare_gauntlet
from outlast.evals.harness import prepare_harness
from outlast.evals.held_out import prepare_loss
from outlast.evals.icl import Task
from outlast.evals.kept_inputs import keep_rows, kept_rows
from outlast.evals.results import Prepared, Scored
from outlast.job.directions import Mode
from outlast.job.identity import work_keys
from outlast.job.settings import Job
from outlast.training.configs import load_config
from outlast.training.planning import Plan


class RowsChangedError(InputError):
    """An eval's files no longer hold the rows of its other scores, and this machine has no copy."""


def prepare(job: Job, name: str, tokenizer: Any, config: Any, kept: Any = None) -> Prepared:
    """From its files, or from `kept`, which an earlier `Prepared.to_keep` gave."""
    spec, key = job.model_evals[name], f"evals.{name}"
    match spec.type:
        case "loss":
            return prepare_loss(spec, job, tokenizer, key, kept)
        case "icl":
            return Task(spec, spec.limit, tokenizer, config, f"{key}.dataset_uri", job.data.rules, kept).prepared()
        case "gauntlet":
            return prepare_gauntlet(spec, job, tokenizer, config, key, kept)
        case "generate":
            return prepare_generate(spec, job, tokenizer, config, key, kept)
        case "harness":
            return prepare_harness(spec, job, tokenizer, key)


def key_of(job: Job, name: str, prepared: Prepared) -> str:
    return work_keys(job, {name: prepared.digest})[f"eval/{name}"]


def prepare_as_keyed(job: Job, name: str, tokenizer: Any, config: Any, work_key: str) -> Prepared:
    """The eval on the rows that its results are stored under: from its files, or if they changed, from our copy."""
    try:
        prepared = prepare(job, name, tokenizer, config)
        if key_of(job, name, prepared) == work_key:
            return prepared
        problem = f"{' or '.join(dict.fromkeys(prepared.files)) or 'Its content'} has changed since the run read it."
    except OutlastError as error:
        problem = str(error)
    copy = prepare(job, name, tokenizer, config, kept) if (kept := kept_rows(work_key)) else None
    if not copy or key_of(job, name, copy) != work_key:
        raise RowsChangedError(
            f"Eval {name} cannot score the run's rows: {problem} Put them back; or repeat outlast run, which scores "
            "the kept checkpoints again on the rows as they are now.",
            f"evals.{name}",
        )

    def score(model: Any, kernels: str) -> Scored:
        scored = copy.score(model, kernels)
        scored.notes.append(f"Scored on a copy of the rows that the run read. {problem}")
        return scored

    return replace(copy, score=score)


def check_evals(plan: Plan) -> tuple[dict[str, str], dict[str, Mode], list[str]]:
    """For each model eval a hash of what it scores; metrics' directions; and warnings. It keeps a copy of the rows."""
    job, config = plan.job, load_config(plan.job, plan.tokenizer)
    prepared = {name: prepare(job, name, plan.tokenizer, config) for name in job.model_evals}
    warnings = [f"Eval {name}: {warning}" for name, each in prepared.items() for warning in each.warnings]
    if job.best and job.best.metric.partition("/")[0] in prepared:
        _check_metric(job.best.metric, prepared, "best.metric")
    for name, export in job.exports.items():
        if export.max_drop:
            _check_metric(export.max_drop.metric, prepared, f"exports.{name}.max_drop.metric")
    for name, each in prepared.items():
        if rows := each.to_keep():
            keep_rows(key_of(job, name, each), rows)
    modes = {f"{name}/{metric}": mode for name, each in prepared.items() for metric, mode in each.modes.items()}
    return {name: each.digest for name, each in prepared.items()}, modes, warnings


def _check_metric(metric: str, prepared: dict[str, Prepared], key: str) -> None:
    name = metric.partition("/")[0]
    if name not in prepared:
        raise InputError(f"{key}: eval {name} takes a checkpoint, so it cannot score an export. Name another.", key)
    known = [f"{name}/{each}" for each in prepared[name].metrics]
    if metric not in known and not any(each.endswith("/*") and metric.startswith(each[:-1]) for each in known):
        closest = difflib.get_close_matches(metric, known, n=8, cutoff=0)
        raise InputError(f"{key}: eval {name} will not report {metric}. Name one of {', '.join(closest)}.", key)
