"""Gathering what `outlast check` shows, as plain values."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from outlast.job.recorded import as_recorded, as_shown
from outlast.job.resolved import TrainingJob
from outlast.job.settings.job import Job
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.views.reader import journal_of, open_run
from outlast.supervisor.branching import branch_point, check_branch
from outlast.workers.prepare import gpu_warnings, prepare_with_plan

if TYPE_CHECKING:
    from outlast.training.planning.plan import Plan

Report = dict[str, Any]


def build_report(job: Job, samples: int, gpu_bytes: int | None = None, parent: str | None = None) -> Report:
    given, point = job, branch_point(parent) if parent else None
    earlier = point and open_run(point["run"]).settings
    job = as_recorded(job, earlier) if earlier else job
    with redirect_stdout(sys.stderr):  # the user's own modules may print as they are imported
        prepared, plan = prepare_with_plan(job, parent=point["run"] if point else None)
    report = {"job": as_shown(prepared.job), **prepared.facts, "warnings": list(prepared.warnings)}
    report["warnings"] += [] if gpu_bytes else gpu_warnings(job.compute)
    if point and earlier:
        check_branch(given, Job.model_validate(prepared.job), earlier)
        report["parent"] = {"run": point["run"], "step": point["step"]}
    if plan and plan.data:
        chosen = ("objective", "duration", "batch_size", "lr")
        report["defaults"] = [f"train.{key}" for key in chosen if getattr(job.train, key) is None]
        report["defaults"] += [] if job.data.seq_len else ["data.seq_len"]
        report |= {"machine": _machine(plan, gpu_bytes), "data": _data(plan, samples)}
        report["warnings"] += _warnings(report)
        if point:
            _as_a_branch(report, plan, point)
    return report


def _as_a_branch(report: Report, plan: "Plan", point: Report) -> None:
    from outlast.context import Checkpoint
    from outlast.training.data_position import branched
    from outlast.training.optim.schedule import is_timed
    from outlast.training.stages import chart

    assert plan.data
    job, journal = TrainingJob.of(plan.job), journal_of(open_run(point["run"]))
    checkpoint = Checkpoint(journal.store, CheckpointCommitted(**point["checkpoint"]), journal.state)
    progress, course, warnings = branched(checkpoint, job, plan.data, report)
    report["warnings"] += warnings
    if not is_timed(job.train):
        _, schedule, warnings = chart(job, plan.data, progress, course, None, checkpoint.metrics.get("lr"))
        report["steps"], report["warnings"] = schedule.steps, report["warnings"] + warnings


def _machine(plan: "Plan", gpu_bytes: int | None) -> Report:
    """What the run would choose here, or on GPUs of that size. It chooses again on the machines that it gets."""
    from outlast.training.objectives import objective_of
    from outlast.training.planning.capacity import Machine
    from outlast.training.validation import check_scoring_fits

    assert plan.data
    job = TrainingJob.of(plan.job)
    machine = Machine.for_job(job, gpu_bytes)
    tuning = machine.tuning(job, plan.sizes, objective_of(job).longest(plan.data.train))
    is_as_described = tuning.kernels == plan.sizes.kernels
    if machine.holds(tuning) and machine.gpus and (gpu_bytes or job.compute.launcher == "local"):
        gpus = max(job.compute.gpus_per_node or machine.gpus, machine.local_ranks)
        check_scoring_fits(job, plan.tokenizer, machine.precision, machine.free_bytes, gpus)
    return asdict(tuning) | {
        "device": machine.device,
        "is_here": not gpu_bytes,
        "ranks": machine.ranks,
        "kernels_reason": plan.sizes.kernels_reason
        if is_as_described
        else "the fused kernels are for whole models on CPUs",
        "needed_memory": machine.needed_bytes(tuning),
        "available_memory": machine.free_bytes,
        "fits": machine.holds(tuning),
    }


def _data(plan: "Plan", samples: int) -> Report:
    from outlast.data.inspect import report
    from outlast.data.sampling.overlap import shared_rows
    from outlast.evals.gauntlet import task_files
    from outlast.models.chat.response_parser import stop_token_ids
    from outlast.models.chat.tokenizer import template_source
    from outlast.training.objectives import data_spec

    job, data, tokenizer = plan.job, plan.data, plan.tokenizer
    assert data
    tasks = {name: spec.dataset_uri for name, spec in job.evals.items() if spec.type == "icl"}
    for name, spec in job.evals.items():
        if spec.type == "gauntlet":
            tasks |= {f"{name}/{label}": path for label, path in task_files(spec, job.workdir, f"evals.{name}").items()}
    held_out = data.validation
    return {
        "kind": data.kind,
        "sources": [report.describe_source(source) for source in data.sources],
        "train": {"examples": len(data.train), "tokens": data.train.tokens, "longest": data.train.longest},
        "validation": {"examples": len(held_out), "tokens": held_out.tokens} if held_out else None,
        "vocabulary": len(tokenizer),
        "chat_template": template_source(job.model_spec, tokenizer),
        "stop_tokens": tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)),
        "lengths": report.lengths(data.sources),
        "truncation": report.truncation(data.sources),
        "duplicates": report.duplicates(data.sources),
        "shared": shared_rows(data_spec(job), data, job.evals, tasks),
        "samples": report.samples(data, tokenizer, samples),
    }


def _warnings(report: Report) -> list[str]:
    from outlast.data.sampling.overlap import overlap_warnings

    machine = report["machine"]
    warnings = [each for each in overlap_warnings(report["data"]["shared"]) if each not in report["warnings"]]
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
