"""Running one task, such as set-up, in a process of its own and outside any run folder, because it needs torch."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from outlast.errors import InputError, OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.interface import RunRequest
from outlast.launchers.process.spawner import Child, Spawner
from outlast.runs import layout
from outlast.runs.bundle.stored_files import link_stored_files
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Resolved, Task
from outlast.storage.store import open_store
from outlast.supervisor import exits
from outlast.system.scratch import temporary_folder
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background

TASK_FOLDER = "task"
"""The task's own folder, inside the one that `run_task` is given."""
_STOPPED = "Stopped during set-up. Repeat the command to continue."
_STDERR = 2


def run_task(
    spawner: Spawner, folder: str, role: str, task: Task, check: Callable[[], None] = lambda: None
) -> ExitReport:
    """Run a worker of that role on the task in `folder/PATH`, wait for it, and return its report.

    `check` is called again and again meanwhile. If it raises, the worker is killed.
    """
    store = open_store(folder)
    environment = spawner.environment_for(Job.model_validate(task.job).compute, task.run_id)
    store.write_json(f"{TASK_FOLDER}/{layout.TASK}", task, durable=False)
    link_stored_files(Path(folder), task.job)
    # Spawning waits for the template's imports, which take seconds, and `check` must be called during those too.
    spawning = in_background(lambda: spawner.spawn([folder, TASK_FOLDER, role], environment, output=_STDERR))
    try:
        while not (spawning.done() and spawning.result().exited.is_set()):
            check()
            time.sleep(0.01)
    finally:
        spawning.add_done_callback(_kill_if_spawned)
    return store.read_message(layout.exit_report(TASK_FOLDER, role), ExitReport) or exits.report_from_status(
        spawning.result().status
    )


def _kill_if_spawned(spawning: Future[Child]) -> None:
    if not spawning.exception():
        spawning.result().kill()


def prepare(request: RunRequest, job: Job, run: str | None = None, parent: str | None = None) -> Resolved:
    """Run set-up in another process, and return the job with its defaults filled in and what was found out.

    `run` is the location of the run that the job continues, and `parent` that of the run that it branches from.
    """
    started_at = time.monotonic()
    timeout = job.compute.setup_timeout

    def check() -> None:
        if request.signals.first:
            raise StoppedError(_STOPPED)
        if time.monotonic() - started_at > timeout.amount:
            raise OutlastError(f"Set-up took longer than compute.setup_timeout, {timeout}.")

    with temporary_folder() as folder:
        task = Task("prepare", job.model_dump(mode="json"), run=run, parent=parent)
        report = run_task(request.spawner, str(folder), "prepare", task, check)
    if report.cause is Cause.INPUT:
        raise request.job.located(InputError(report.message, report.key))
    if report.cause is Cause.SIGNAL:
        raise StoppedError(_STOPPED)
    if not report.resolved:
        raise OutlastError(f"Set-up failed: {report.message}")
    facts = report.resolved.facts | {"prepare_seconds": time.monotonic() - started_at}
    return replace(report.resolved, facts=facts)
