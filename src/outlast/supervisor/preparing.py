"""Running set-up in a process of its own, since it needs torch and the supervisor must not."""

import time
from dataclasses import asdict
from tempfile import TemporaryDirectory

from outlast.errors import InputError, OutlastError
from outlast.job.settings import Job
from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.store import open_store
from outlast.runs.tasks import Task
from outlast.supervisor import verdicts
from outlast.supervisor.background import in_background
from outlast.supervisor.request import Request
from outlast.supervisor.signals import StoppedError

_PATH = "prepare"


def prepare(request: Request, job: Job) -> Json:
    """What `outlast.workers.prepare.prepare` returns. Nothing is written to the run folder."""
    began = time.monotonic()
    with TemporaryDirectory(prefix="outlast-") as folder:
        store = open_store(folder)
        store.write_json(f"{_PATH}/{layout.TASK}", asdict(Task(_PATH, job.model_dump(mode="json"))), durable=False)
        environment = request.spawner.environment_for(job, run_id=_PATH)
        starting = in_background(lambda: request.spawner.spawn([folder, _PATH, "prepare"], environment, output=2))
        try:
            while not (starting.done() and starting.result().exited.is_set()):
                if request.signals.first:
                    raise StoppedError("Stopped during set-up. Repeat the command to continue.")
                if time.monotonic() - began > job.compute.setup_timeout.amount:
                    raise OutlastError(f"Set-up took longer than compute.setup_timeout, {job.compute.setup_timeout}.")
                time.sleep(0.01)
        finally:
            starting.add_done_callback(lambda started: started.exception() or started.result().kill())
        verdict = verdicts.of_process(starting.result().status, store.read_json(layout.ending(_PATH, "prepare")))
    if verdict.cause == "input" and verdict.ending:
        raise request.job.located(InputError(verdict.message, verdict.ending["key"]))
    if verdict.cause == "signal":
        raise StoppedError("Stopped during set-up. Repeat the command to continue.")
    if verdict.cause != "completed" or not verdict.ending:
        raise OutlastError(f"Set-up failed: {verdict.message}")
    verdict.ending["facts"]["prepare_seconds"] = time.monotonic() - began
    return verdict.ending
