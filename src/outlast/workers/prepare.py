"""Set-up: everything that can be checked or resolved before a run is claimed."""

import shutil
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from outlast.devices.gpus import torch_supports_gpus
from outlast.devices.hardware import CPU
from outlast.devices.private_api import require_private_api
from outlast.errors import InputError
from outlast.job.directions import with_direction
from outlast.job.identity import with_code_hashes, work_keys
from outlast.job.paths import PathKind, map_paths
from outlast.job.settings.job import Compute, Job
from outlast.job.user_code import enter_workdir, load_function
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Resolved
from outlast.runs.views.reader import open_reader
from outlast.storage.cache import hash_values
from outlast.workers import machine
from outlast.workers.assignment import Assignment

# What works on a model is imported only where it is needed: a job with its own loop need not load transformers.
if TYPE_CHECKING:
    from outlast.training.planning.plan import Plan


def run_prepare(assignment: Assignment) -> ExitReport:
    """Resolve and check the task's job, and return the result in the report."""
    resolved = prepare(assignment.job, assignment.task.run, assignment.task.parent)
    if assignment.job.compute.asks_for_gpus:
        resolved.warnings.extend(gpu_warnings(assignment.job.compute))
    return ExitReport(Cause.COMPLETED, resolved=resolved)


def gpu_warnings(compute: Compute) -> list[str]:
    """Return warnings about GPUs that the job will not be able to use, or raise InputError if its ranks run here.

    If the ranks run elsewhere, this machine may well have no GPU, but it often has their build of torch.
    """
    if compute.launcher == "local":
        warning = machine.check_gpu(CPU, compute, compute.asks_for_gpus)
        return [warning] if warning else []
    if not compute.asks_for_gpus or torch_supports_gpus():
        return []
    return [f"The job asks for GPUs, and torch {torch.__version__} here has no CUDA. The nodes need another build."]


def prepare(job: Job, run: str | None = None, parent: str | None = None) -> Resolved:
    """Resolve and check a job: a new one, one that continues the run `run`, or one that branches from `parent`."""
    resolved, _ = prepare_with_plan(job, run, parent)
    return resolved


def prepare_with_plan(job: Job, run: str | None = None, parent: str | None = None) -> tuple[Resolved, "Plan | None"]:
    """Return what `prepare` does, together with the job's `Plan`. A job with a loop of its own has no plan."""
    enter_workdir(job)
    _check_user_evals(job)
    resolved, plan = _resolve(job, run, parent)
    recorded_keys = open_reader(run).read_state().keys if run else {}
    keys = with_code_hashes(Job.model_validate(resolved.job), resolved.keys, recorded_keys)
    return replace(resolved, keys=keys), plan


def _resolve(job: Job, run: str | None, parent: str | None) -> tuple[Resolved, "Plan | None"]:
    if job.entrypoint:
        load_function(job.entrypoint, "entrypoint")
        job, warnings = with_direction(job, {})
        return Resolved(job.model_dump(mode="json"), {}, work_keys(job, _eval_file_hashes(job)), {}, warnings), None

    require_private_api()
    from outlast.workers.model_set_up import prepare_model

    return prepare_model(job, run, parent)


def _check_user_evals(job: Job) -> None:
    """Raise InputError if the function of a `python` eval, or the program of a `command` eval, cannot be found."""
    for name, spec in job.evals.items():
        if spec.type == "python":
            load_function(spec.function, f"evals.{name}.function")
        if spec.type == "command" and not shutil.which(spec.argv[0]):
            raise InputError(f"evals.{name}.argv: no program {spec.argv[0]} can be run here.", f"evals.{name}.argv")


def _eval_file_hashes(job: Job) -> dict[str, str]:
    """Return a hash of the data files of each built-in eval, by the eval's name, for a job with its own loop.

    The rows themselves cannot be checked yet, because only the loop knows its tokenizer.
    """
    hashes: dict[str, str] = {}

    def add_to_hash(key: str, kind: PathKind, path: str) -> str:
        from outlast.data.readers.sources import find_files

        if kind == "data" or key.endswith("dataset_uri"):
            eval_name = key.split(".")[1]
            files = find_files(path, key)[0]
            hashes[eval_name] = hash_values([hashes.get(eval_name), [file.checked.content.hash for file in files]])
        return path

    map_paths({"evals": {name: spec.model_dump(mode="json") for name, spec in job.model_evals.items()}}, add_to_hash)
    return hashes
