"""Gathering what `outlast check` shows, as plain values."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from outlast.job.resolved import TrainingJob
from outlast.job.settings import Job
from outlast.workers.prepare import prepare

if TYPE_CHECKING:
    from outlast.training.planning import Plan

Report = dict[str, Any]


def build_report(job: Job, samples: int) -> Report:
    with redirect_stdout(sys.stderr):  # the user's own modules may print as they are imported
        prepared = prepare(job)
    report = {"job": prepared.job, **prepared.facts, "warnings": list(prepared.warnings)}
    if job.entrypoint:
        return report

    from outlast.training.planning import plan_training

    plan = plan_training(job)
    if plan.data:
        chosen = ("objective", "duration", "batch_size", "lr")
        report["defaults"] = [f"train.{key}" for key in chosen if getattr(job.train, key) is None]
        report["defaults"] += [] if job.data.seq_len else ["data.seq_len"]
        report |= {"machine": _machine(plan), "data": _data(plan, samples)}
        report["warnings"] += _warnings(report)
    return report


def _machine(plan: "Plan") -> Report:
    """What the run would choose here. Under Slurm or Ray it chooses again, on the machines that it gets."""
    import torch

    from outlast.models.hardware import available_memory, choose_precision
    from outlast.training.tuning import choose_tuning

    assert plan.data
    job, gpus = TrainingJob.of(plan.job), torch.cuda.device_count()
    nodes = job.compute.nodes
    ranks = nodes * max(job.compute.gpus_per_node or gpus, 1) if job.compute.ranks == "auto" else job.compute.ranks
    device, local_ranks = "cuda" if gpus else "cpu", -(-ranks // nodes)
    precision = choose_precision(job.train.precision, device)
    tuning = choose_tuning(job, plan.sizes, plan.data.train.longest, precision, device, ranks, local_ranks)
    return asdict(tuning) | {
        "device": device,
        "ranks": ranks,
        "kernels_reason": plan.sizes.kernels_reason,
        "needed_memory": tuning.expected_memory * (1 if gpus else local_ranks),
        "available_memory": available_memory(device),
    }


def _data(plan: "Plan", samples: int) -> Report:
    from outlast.data import report
    from outlast.data.overlap import shared_rows
    from outlast.evals.gauntlet import task_files
    from outlast.models.tokenizer import stop_token_ids, template_source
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
    if machine["needed_memory"] > machine["available_memory"] and report["job"]["compute"]["launcher"] == "local":
        warnings.append(
            "The run is expected to need more memory than this machine has free. Lower data.seq_len, or use "
            "model.lora, model.quantize or compute.parallelism=fsdp."
        )
    return warnings
