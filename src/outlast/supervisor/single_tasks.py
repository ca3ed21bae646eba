"""One task in a process of its own, outside any run folder, such as set-up, which needs torch."""

import time
from collections.abc import Callable
from dataclasses import replace
from tempfile import TemporaryDirectory

from outlast.errors import InputError, OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Request
from outlast.launchers.process.spawner import Spawner
from outlast.runs import layout
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport, Resolved, Task
from outlast.storage.store import open_store
from outlast.supervisor import exits
from outlast.system.signals import StoppedError
from outlast.system.threads import in_background

PATH = "task"
_STOPPED = "Stopped during set-up. Repeat the command to continue."


def run_task(
    spawner: Spawner, folder: str, role: str, task: Task, check: Callable[[], None] = lambda: None
) -> ExitReport:
    """In `folder/PATH`. `check` is called all the while, and kills the process by raising."""
    store, environment = open_store(folder), spawner.environment_for(Job.model_validate(task.job).compute, task.run_id)
    store.write_json(f"{PATH}/{layout.TASK}", task, durable=False)
    starting = in_background(lambda: spawner.spawn([folder, PATH, role], environment, output=2))
    try:
        while not (starting.done() and starting.result().exited.is_set()):
            check()
            time.sleep(0.01)
    finally:
        starting.add_done_callback(lambda started: started.exception() or started.result().kill())
    return store.read_message(layout.ending(PATH, role), ExitReport) or exits.of_status(starting.result().status)


def prepare(request: Request, job: Job, run: str | None = None, parent: str | None = None) -> Resolved:
    """For a job that continues `run`, or branches from `parent`."""
    began, limit = time.monotonic(), job.compute.setup_timeout

    def check() -> None:
        if request.signals.first:
            raise StoppedError(_STOPPED)
        if time.monotonic() - began > limit.amount:
            raise OutlastError(f"Set-up took longer than compute.setup_timeout, {limit}.")

    with TemporaryDirectory(prefix="outlast-") as folder:
        task = Task("prepare", job.model_dump(mode="json"), run=run, parent=parent)
        ending = run_task(request.spawner, folder, "prepare", task, check)
    if ending.cause is Cause.INPUT:
        raise request.job.located(InputError(ending.message, ending.key))
    if ending.cause is Cause.SIGNAL:
        raise StoppedError(_STOPPED)
    if not ending.resolved:
        raise OutlastError(f"Set-up failed: {ending.message}")
    return replace(ending.resolved, facts=ending.resolved.facts | {"prepare_seconds": time.monotonic() - began})
