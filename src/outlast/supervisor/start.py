"""Handing a job to its launcher or scheduler, after the checks that need no set-up."""

import os
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.job.stored.files import stored_files_in
from outlast.launchers import LAUNCHERS
from outlast.launchers.interface import RunRequest
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.scheduler.submit import scheduler_for, submit_and_follow
from outlast.runs.maintenance.dependents import leave_notes
from outlast.storage import cache
from outlast.storage.store import Store, open_store
from outlast.supervisor import claim
from outlast.system.secrets import looks_secret
from outlast.system.signals import Signals
from outlast.text import needs_extra
from outlast.trackers.processes import check_trackers


def store_for(job: Job, folder: str | os.PathLike[str] | None) -> Store:
    """Open the store of a job's run: `folder`, or by default `runs/<name>`."""
    return open_store(folder or Path("runs") / job.name)


def start(
    job: Job,
    store: Store,
    spawner: Spawner,
    take_over: bool = False,
    parent: str | None = None,
    signals: Signals | None = None,
) -> int:
    """Start or continue the job's run in `store`, and return the exit status of `outlast run` once it has ended.

    Stop signals are caught meanwhile. A caller that wants to know which ones came passes its own `signals`.
    """
    check_environment(job)
    _require_extra(job)
    settings = job.model_dump(mode="json")
    leave_notes(store.url, settings, parent)
    with ExitStack() as stack:
        if job.model or stored_files_in(settings):
            stack.enter_context(cache.in_use())
        signals = stack.enter_context((signals or Signals()).caught())
        request = RunRequest(job, store, spawner, signals, take_over, parent)
        if scheduler := scheduler_for(job, store):
            return submit_and_follow(scheduler, request, claim)
        return import_module(LAUNCHERS[job.compute.launcher].module).launch(request, claim)


def preview(job: Job, store: Store) -> tuple[str, str]:
    """Return what `start` would submit to a scheduler, and a note on the job's files. Nothing is contacted."""
    _require_extra(job)
    scheduler = scheduler_for(job, store)
    if scheduler:
        return scheduler.preview(), scheduler.describe_copied_files()
    launcher = job.compute.launcher
    return "", f"Nothing would be submitted: under the {launcher} launcher, this command supervises the run."


def check_environment(job: Job) -> None:
    """Refuse a job whose secrets or trackers' variables are not set here, or which would record a secret."""
    with job.locating_errors():
        for name in job.compute.secrets:
            if name not in os.environ:
                raise InputError(f"compute.secrets names {name}, which is not set. Export it.", "compute.secrets")
        for name, value in job.compute.env.items():
            if looks_secret(name, value):
                problem = f"compute.env is recorded in the run, and {name} looks like a secret."
                raise InputError(f"{problem} Name it in compute.secrets.", f"compute.env.{name}")
        check_trackers(job.trackers)


def _require_extra(job: Job) -> None:
    """Refuse a job whose launcher needs a library that is not installed."""
    extra = LAUNCHERS[job.compute.launcher].extra
    if extra and not find_spec(extra):
        problem = f"compute.launcher is {job.compute.launcher}, which {needs_extra(extra)}"
        raise job.located(InputError(problem, "compute.launcher"))
