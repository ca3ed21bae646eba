"""`outlast run`, as a function."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.job.settings.job import Job
from outlast.launchers import LAUNCHERS
from outlast.launchers.interface import Request
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.scheduler.submit import scheduler_for, submit_and_follow
from outlast.runs.maintenance.dependents import leave_notes
from outlast.runs.views.reader import Run
from outlast.storage import cache
from outlast.storage.store import Store, open_store
from outlast.supervisor import claim
from outlast.system.secrets import looks_secret
from outlast.system.signals import Signals
from outlast.text import needs_extra
from outlast.trackers.processes import check_trackers


def run(
    job: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    dir: str | os.PathLike[str] | None = None,
    take_over: bool = False,
    parent: str | None = None,
) -> Run:
    """Start or continue the job in a file or dict, and return its run once that has ended; see its `state`.

    The arguments are those of `outlast run`, with `parent` for `--from`. Wrong input raises `InputError`.
    """
    settings = read_job(job, overrides)
    store = store_for(settings, dir)
    with closing(Spawner(settings)) as spawner:
        status = start(settings, store, spawner, take_over, parent)
    result = Run(store)
    if status == InputError.exit_status:
        raise InputError(result.status()["message"])
    return result


def store_for(job: Job, folder: str | os.PathLike[str] | None) -> Store:
    return open_store(folder or Path("runs") / job.name)


def start(job: Job, store: Store, spawner: Spawner, take_over: bool = False, parent: str | None = None) -> int:
    """Returns the exit status."""
    check_environment(job)
    _require_extra(job)
    leave_notes(store.url, job.model_dump(mode="json"), parent)
    with cache.in_use() if job.model else nullcontext(), Signals().caught() as signals:
        request = Request(job, store, spawner, signals, take_over, parent)
        if scheduler := scheduler_for(job, store):
            return submit_and_follow(scheduler, request, claim)
        return import_module(LAUNCHERS[job.compute.launcher].module).launch(request, claim)


def preview(job: Job, store: Store) -> tuple[str, str]:
    """What `start` would submit, and a note on it. It contacts nothing."""
    _require_extra(job)
    if not (scheduler := scheduler_for(job, store)):
        return (
            "",
            f"Nothing would be submitted: under the {job.compute.launcher} launcher, this command supervises the run.",
        )
    return scheduler.preview(), scheduler.files_text()


def _require_extra(job: Job) -> None:
    if (extra := LAUNCHERS[job.compute.launcher].extra) and not find_spec(extra):
        problem = f"compute.launcher is {job.compute.launcher}, which {needs_extra(extra)}"
        raise job.located(InputError(problem, "compute.launcher"))


def check_environment(job: Job) -> None:
    with job.locating():
        for name in job.compute.secrets:
            if name not in os.environ:
                raise InputError(f"compute.secrets names {name}, which is not set. Export it.", "compute.secrets")
        for name, value in job.compute.env.items():
            if looks_secret(name, value):
                problem = f"compute.env is recorded in the run, and {name} looks like a secret."
                raise InputError(f"{problem} Name it in compute.secrets.", f"compute.env.{name}")
        check_trackers(job.trackers)
