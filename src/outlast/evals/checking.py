"""Finding the mistakes in a job's evals before any training."""

import difflib
from typing import Any

from outlast.errors import InputError
from outlast.evals.answers import prepare_generate
from outlast.evals.gauntlet import prepare_gauntlet
from outlast.evals.harness import prepare_harness
from outlast.evals.held_out import prepare_loss
from outlast.evals.icl import Task
from outlast.evals.results import Prepared
from outlast.job.settings import Job
from outlast.training.configs import load_config
from outlast.training.planning import Plan


def prepare(job: Job, name: str, tokenizer: Any, config: Any) -> Prepared:
    spec, key = job.model_evals[name], f"evals.{name}"
    match spec.type:
        case "loss":
            return prepare_loss(spec, job, tokenizer, key)
        case "icl":
            return Task(spec, spec.limit, tokenizer, config, f"{key}.dataset_uri").prepared()
        case "gauntlet":
            return prepare_gauntlet(spec, job.workdir, tokenizer, config, key)
        case "generate":
            return prepare_generate(spec, job, tokenizer, config, key)
        case "harness":
            return prepare_harness(spec, job.workdir, tokenizer, key)


def check_evals(plan: Plan) -> tuple[dict[str, str], list[str]]:
    """For each model eval a hash of what it scores, and warnings."""
    job, config = plan.job, load_config(plan.job, plan.tokenizer)
    prepared = {name: prepare(job, name, plan.tokenizer, config) for name in job.model_evals}
    warnings = [f"Eval {name}: {warning}" for name, each in prepared.items() for warning in each.warnings]
    if job.best and job.best.metric.partition("/")[0] in prepared:
        _check_metric(job.best.metric, prepared, "best.metric")
        ending = job.best.metric.rpartition("/")[2]
        usual = "min" if ending in ("loss", "perplexity") else "max" if ending.startswith(("acc", "exact_")) else None
        if usual not in (None, job.best.mode):
            warnings.append(f"best.mode is {job.best.mode}, so the worst {ending} counts as best. Set it to {usual}.")
    for name, export in job.exports.items():
        if export.max_drop:
            _check_metric(export.max_drop.metric, prepared, f"exports.{name}.max_drop.metric")
    return {name: each.digest for name, each in prepared.items()}, warnings


def _check_metric(metric: str, prepared: dict[str, Prepared], key: str) -> None:
    name = metric.partition("/")[0]
    if name not in prepared:
        raise InputError(f"{key}: eval {name} takes a checkpoint, so it cannot score an export. Name another.", key)
    known = [f"{name}/{each}" for each in prepared[name].metrics]
    if metric not in known and not any(each.endswith("/*") and metric.startswith(each[:-1]) for each in known):
        closest = difflib.get_close_matches(metric, known, n=8, cutoff=0)
        raise InputError(f"{key}: eval {name} will not report {metric}. Name one of {', '.join(closest)}.", key)
