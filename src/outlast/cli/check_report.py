"""Gathering what `outlast check` shows, as plain values."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from outlast.job.recorded import as_recorded, as_shown
from outlast.job.resolved import TrainingJob
from outlast.job.settings import Job
from outlast.runs.entries import CheckpointCommitted
from outlast.runs.reader import journal_of, open_run
from outlast.supervisor.claiming import branch_point, check_branch
from outlast.workers.prepare import gpu_warnings, prepare

if TYPE_CHECKING:
    from outlast.training.planning import Plan

Report = dict[str, Any]
_NODE_GPUS = 8


def build_report(job: Job, samples: int, gpu_bytes: int | None = None, parent: str | None = None) -> Report:
    given, point = job, branch_point(parent) if parent else None
    earlier = point and open_run(point["run"]).settings
    job = as_recorded(job, earlier) if earlier else job
    with redirect_stdout(sys.stderr):  # the user's own modules may print as they are imported
        prepared = prepare(job)
    report = {"job": as_shown(prepared.job), **prepared.facts, "warnings": list(prepared.warnings)}
    report["warnings"] += [] if gpu_bytes else gpu_warnings(job.compute)
    if point and earlier:
        check_branch(given, Job.model_validate(prepared.job), earlier)
        report["parent"] = {"run": point["run"], "step": point["step"]}
    if job.entrypoint:
        return report

    from outlast.training.planning import plan_training

    plan = plan_training(job)
    if plan.data:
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
    from outlast.training.data_position import branched, saved_position
    from outlast.training.schedule import is_timed
    from outlast.training.stages import chart

    assert plan.data
    job, journal = TrainingJob.of(plan.job), journal_of(open_run(point["run"]))
    checkpoint = Checkpoint(journal.store, CheckpointCommitted(**point["checkpoint"]), journal.state)
    progress, course, warnings = branched(*saved_position(checkpoint), job, plan.data)
    report["warnings"] += warnings
    if not is_timed(job.train):
        _, schedule, warnings = chart(job, plan.data, progress, course, None, checkpoint.metrics.get("lr"))
        report["steps"], report["warnings"] = schedule.steps, report["warnings"] + warnings


def _machine(plan: "Plan", gpu_bytes: int | None) -> Report:
    """What the run would choose here, or on GPUs of that size. It chooses again on the machines that it gets."""
    import torch

    from outlast.models.hardware import USABLE_SHARE, available_memory, choose_precision
    from outlast.training.objectives import objective_of
    from outlast.training.tuning import choose_tuning
    from outlast.training.validation import check_scoring_fits

    assert plan.data
    job, gpus = TrainingJob.of(plan.job), 1 if gpu_bytes else torch.cuda.device_count() * torch.cuda.is_available()
    compute, device = job.compute, "cuda" if gpus else "cpu"
    ranks = compute.nodes * max(compute.gpus_per_node or gpus, 1) if compute.ranks == "auto" else compute.ranks
    local_ranks = min(-(-ranks // compute.nodes), compute.gpus_per_node or (_NODE_GPUS if gpu_bytes else ranks))
    # Every GPU that is still made has bf16.
    precision = "bf16" if gpu_bytes and job.train.precision == "auto" else choose_precision(job.train.precision, device)
    free = gpu_bytes or available_memory(device)
    tuning = choose_tuning(
        job, plan.sizes, objective_of(job).longest(plan.data.train), precision, device, ranks, local_ranks, free
    )
    needed = tuning.expected_memory * (1 if gpus else local_ranks)
    fits, is_as_described = needed <= free * USABLE_SHARE, tuning.kernels == plan.sizes.kernels
    if fits and gpus and (gpu_bytes or compute.launcher == "local"):
        check_scoring_fits(job, plan.tokenizer, precision, free, max(compute.gpus_per_node or gpus, local_ranks))
    return asdict(tuning) | {
        "device": device,
        "is_here": not gpu_bytes,
        "ranks": ranks,
        "kernels_reason": plan.sizes.kernels_reason
        if is_as_described
        else "the fused kernels are for whole models on CPUs",
        "needed_memory": needed,
        "available_memory": free,
        "fits": fits,
    }


def _data(plan: "Plan", samples: int) -> Report:
    from outlast.data import report
    from outlast.data.overlap import shared_rows
    from outlast.evals.gauntlet import task_files
    from outlast.models.replies import stop_token_ids
    from outlast.models.tokenizer import template_source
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
    machine = report["machine"]
    warnings = [
        f"{found['name'].capitalize()}: {found['shared']:,} of {found['rows']:,} prompts are also in the training "
        "data, so its score may be too good."
        for found in report["data"]["shared"]
        if found["shared"]
    ]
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
