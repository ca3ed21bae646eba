"""Gathering what `outlast check` reports, as the plain values that `--json` prints."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from outlast.job.recorded import as_recorded, without_bulky_settings
from outlast.job.resolved import TrainingJob
from outlast.job.settings.job import Job
from outlast.runs.bundle.stored_files import fetch_stored_files
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.views.reader import open_reader
from outlast.storage.records import Json
from outlast.supervisor.branching import branch_point, check_branch
from outlast.workers.prepare import gpu_warnings, prepare_with_plan

# Whatever needs transformers is imported where it is used, since a job with a loop of its own never gets there.
if TYPE_CHECKING:
    from outlast.training.planning.plan import Plan


def build_report(job: Job, samples: int, gpu_bytes: int | None = None, parent: str | None = None) -> Json:
    """Set the job up as a run would, and return what that found, with `samples` examples of the training data.

    With `gpu_bytes`, memory is planned for GPUs of that size. With `parent`, the job is a branch of that run.
    """
    branch = branch_point(parent) if parent else None
    parent_settings = _settings_of_parent(branch["run"]) if branch else None
    effective_job = as_recorded(job, parent_settings) if parent_settings else job
    with redirect_stdout(sys.stderr):  # The user's own modules may print as they are imported.
        prepared, plan = prepare_with_plan(effective_job, parent=branch["run"] if branch else None)
    report: Json = {"job": without_bulky_settings(prepared.job), **prepared.facts, "warnings": list(prepared.warnings)}
    if not gpu_bytes:
        report["warnings"] += gpu_warnings(effective_job.compute)
    if branch and parent_settings:
        check_branch(job, Job.model_validate(prepared.job), parent_settings)
        report["parent"] = {"run": branch["run"], "step": branch["step"]}
    if plan and plan.data:
        report["defaults"] = _settings_left_to_defaults(effective_job)
        report["machine"] = _machine_report(plan, gpu_bytes)
        report["data"] = _data_report(plan, samples)
        report["warnings"] += _further_warnings(report)
        if branch:
            _add_branch_plan(report, plan, branch)
    return report


def _settings_of_parent(location: str) -> Json:
    """Return a parent run's settings, after fetching the frames that are stored with it, which a branch may read."""
    parent = open_reader(location)
    fetch_stored_files(parent.store, parent.settings)
    return parent.settings


def _settings_left_to_defaults(job: Job) -> list[str]:
    """Return the keys of the main training settings that the job leaves for set-up to choose."""
    names = ("objective", "duration", "batch_size", "lr")
    keys = [f"train.{name}" for name in names if getattr(job.train, name) is None]
    if not job.data.seq_len:
        keys.append("data.seq_len")
    return keys


def _add_branch_plan(report: Json, plan: "Plan", branch: Json) -> None:
    """Update the report's steps and warnings for a job that starts from its parent's checkpoint, not from step 0."""
    from outlast.context import Checkpoint
    from outlast.workers.model_set_up import plan_branch

    parent = open_reader(branch["run"])
    checkpoint = Checkpoint(parent.store, CheckpointCommitted(**branch["checkpoint"]), parent.read_state())
    steps, warnings = plan_branch(plan, checkpoint, report)
    report["warnings"] += warnings
    if steps is not None:
        report["steps"] = steps


def _machine_report(plan: "Plan", gpu_bytes: int | None) -> Json:
    """Return the execution plan and memory that the run would have here, or on GPUs with `gpu_bytes` each.

    The run chooses again on the machines that it gets. Raises `InputError` if it would fit and its evals would not.
    """
    from outlast.training.objectives import longest_example
    from outlast.training.planning.capacity import Machine
    from outlast.training.validation import check_scoring_fits

    assert plan.data
    job = TrainingJob.of(plan.job)
    machine = Machine.for_job(job, gpu_bytes)
    execution = machine.execution_plan(job, plan.sizes, plan.backend_choice, longest_example(job, plan.data.train))
    fits = machine.holds(execution)
    if fits and machine.gpus and (gpu_bytes or job.compute.launcher == "local"):
        gpus = max(job.compute.gpus_per_node or machine.gpus, machine.local_ranks)
        check_scoring_fits(job, plan.tokenizer, machine.precision, machine.free_bytes, gpus)
    if execution.kernels == plan.backend_choice.backend.name:
        backend_reason = plan.backend_choice.reason
    else:
        backend_reason = "the fused kernels are for whole models on CPUs"
    return asdict(execution) | {
        "device": machine.device,
        "is_here": not gpu_bytes,
        "ranks": machine.ranks,
        "kernels_reason": backend_reason,
        "needed_memory": machine.needed_bytes(execution),
        "available_memory": machine.free_bytes,
        "fits": fits,
    }


def _data_report(plan: "Plan", samples: int) -> Json:
    """Return the sources, sizes, lengths and faults of the job's tokenized data, and `samples` of its examples."""
    from outlast.data.inspect import report
    from outlast.data.inspect.overlap import find_overlap
    from outlast.models.chat.response_parser import stop_token_ids
    from outlast.models.chat.tokenizer import template_source
    from outlast.training.objectives import data_spec

    job = plan.job
    data = plan.data
    tokenizer = plan.tokenizer
    assert data
    task_files = _task_files(job)
    validation = data.validation
    return {
        "kind": data.kind,
        "sources": [report.describe_source(source) for source in data.sources],
        "train": {"examples": len(data.train), "tokens": data.train.tokens, "longest": data.train.longest},
        "validation": {"examples": len(validation), "tokens": validation.tokens} if validation else None,
        "test": {"examples": len(data.test), "tokens": data.test.tokens} if data.test else None,
        "vocabulary": len(tokenizer),
        "chat_template": template_source(job.model_spec, tokenizer),
        "stop_tokens": tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)),
        "lengths": report.describe_lengths(data.sources),
        "truncation": report.describe_truncation(data.sources),
        "duplicates": report.describe_duplicates(data.sources),
        "shared": find_overlap(data_spec(job), data, job.evals, task_files),
        "samples": report.describe_samples(data, tokenizer, samples),
    }


def _task_files(job: Job) -> dict[str, str]:
    """Return the file of each `icl` eval and of each task of a gauntlet, by the name that the report gives it."""
    from outlast.evals.gauntlet import task_files

    files = {name: settings.dataset_uri for name, settings in job.evals.items() if settings.type == "icl"}
    for name, settings in job.evals.items():
        if settings.type == "gauntlet":
            for label, path in task_files(settings, job.workdir, f"evals.{name}").items():
                files[f"{name}/{label}"] = path
    return files


def _further_warnings(report: Json) -> list[str]:
    """Return the warnings that set-up did not give: of rows that leak into evals, and of too little memory."""
    from outlast.data.inspect.overlap import overlap_warnings

    warnings = [text for text in overlap_warnings(report["data"]["shared"]) if text not in report["warnings"]]
    machine = report["machine"]
    if not machine["is_here"] and not machine["fits"]:
        warnings.append(
            "The run is not expected to fit on such GPUs. Use more of them, lower data.seq_len, or use model.lora or "
            "model.quantize."
        )
    elif machine["needed_memory"] > machine["available_memory"] and report["job"]["compute"]["launcher"] == "local":
        warnings.append(
            "The run is expected to need more memory than this machine has free. Lower data.seq_len, or use "
            "model.lora, model.quantize or compute.parallelism=fsdp."
        )
    return warnings
