"""Set-up: everything that can be checked or resolved before a run is claimed."""

import shutil
from typing import TYPE_CHECKING

import torch

from outlast.errors import InputError
from outlast.job.directions import with_direction
from outlast.job.identity import work_keys
from outlast.job.paths import Kind, map_paths
from outlast.job.settings.job import Compute, Job
from outlast.job.user_code import enter_workdir, load_function
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Resolved
from outlast.storage.cache import digest
from outlast.workers import machine
from outlast.workers.main import Assignment

if TYPE_CHECKING:
    from outlast.training.planning.plan import Plan


def run_prepare(assignment: Assignment) -> ExitReport:
    resolved = prepare(assignment.job, assignment.task.run, assignment.task.parent)
    resolved.warnings.extend(gpu_warnings(assignment.job.compute) if assignment.job.compute.asks_for_gpus else ())
    return ExitReport(Cause.COMPLETED, resolved=resolved)


def gpu_warnings(compute: Compute) -> list[str]:
    """Only where the ranks run is it an error. Another machine may have no GPU, but it often has their torch."""
    if compute.launcher == "local":
        return list(filter(None, [machine.check_gpu(torch.device("cpu"), compute, compute.asks_for_gpus)]))
    if not compute.asks_for_gpus or torch.backends.cuda.is_built():
        return []
    return [f"The job asks for GPUs, and torch {torch.__version__} here has no CUDA. The nodes need another build."]


def prepare(job: Job, run: str | None = None, parent: str | None = None) -> Resolved:
    """For a job that continues `run`, or branches from `parent`."""
    return prepare_with_plan(job, run, parent)[0]


def prepare_with_plan(job: Job, run: str | None = None, parent: str | None = None) -> tuple[Resolved, "Plan | None"]:
    """A job with a loop of its own has no plan."""
    enter_workdir(job)
    for name, spec in job.evals.items():
        if spec.type == "python":
            load_function(spec.function, f"evals.{name}.function")
        if spec.type == "command" and not shutil.which(spec.argv[0]):
            raise InputError(f"evals.{name}.argv: no program {spec.argv[0]} can be run here.", f"evals.{name}.argv")
    if job.entrypoint:
        load_function(job.entrypoint, "entrypoint")
        job, warnings = with_direction(job, {})
        return Resolved(job.model_dump(mode="json"), {}, work_keys(job, _eval_files(job)), {}, warnings), None

    from outlast.workers.model_set_up import prepare_model

    return prepare_model(job, run, parent)


def _eval_files(job: Job) -> dict[str, str]:
    """A hash of the files of each built-in eval of a loop. Their rows can be checked once its tokenizer is known."""
    found: dict[str, str] = {}

    def note(key: str, kind: Kind, path: str) -> str:
        from outlast.data.readers.sources import find_files

        if kind == "data" or key.endswith("dataset_uri"):
            name = key.split(".")[1]
            found[name] = digest([found.get(name), [it.checked.content.hash for it in find_files(path, key)[0]]])
        return path

    map_paths({"evals": {name: spec.model_dump(mode="json") for name, spec in job.model_evals.items()}}, note)
    return found
