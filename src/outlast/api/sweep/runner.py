"""`outlast.sweep`: running a sweep's jobs, on this machine or through a team's server."""

import os
import signal
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from outlast.api.arguments import PathLike
from outlast.api.display import Display, default_display, is_in_notebook
from outlast.api.display.following import following
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import CellInterrupted
from outlast.api.sweep.csv_file import require_own_table, write_table
from outlast.api.sweep.grid import Axes, grid, is_named_for
from outlast.api.sweep.table import SweepTable
from outlast.errors import InputError, OutlastError
from outlast.job.loader import JobSource
from outlast.job.settings.job import Job
from outlast.launchers.process.spawner import Spawner
from outlast.runs.views.reader import RunReader, open_reader
from outlast.server.client import Client, RemoteRun, submit_job
from outlast.server.protocol import RefusedError
from outlast.storage.records import Json
from outlast.storage.store import open_to_read
from outlast.supervisor.start import start, store_for
from outlast.system.signals import Signals, StoppedError
from outlast.wording import worded, worded_for_python

Statuses = dict[str, Json]
"""The status of each run that began, by the run's name."""

_OUT_OF_BALANCE = 402
_SERVER_PATIENCE_SECONDS = 600


@worded_for_python
def sweep(
    job: JobSource,
    axes: Axes,
    *,
    dir: PathLike | None = None,
    submit: bool = False,
    csv: PathLike | bool = False,
    display: Display | None = None,
) -> SweepTable:
    """Run every combination of the values in `axes`, and return one dict for each run, best first.

    `axes` is `{"train.lr": [1e-4, 3e-4]}`, or `["train.lr=1e-4,3e-4"]`. The runs go under `dir`, by default ./runs, or
    with `submit` to the server at `OUTLAST_URL`. `csv` is a file for the table, or True for `./NAME-sweep.csv`.
    Repeating the call, also with more values, does only what is left.
    """
    display = display or default_display()
    table = run_and_rank(job, axes, dir, submit, csv, display)
    for note in table.notes:
        display.note(note)
    for run_name, message in table.messages.items():
        display.note(f"{run_name}: {worded(message)}")
    return table


def run_and_rank(
    job: JobSource, axes: Axes, runs_folder: PathLike | None, submit: bool, csv: PathLike | bool, display: Display
) -> SweepTable:
    """Do what `sweep` does, but leave the table's notes for the caller to show, as the command does below the table."""
    if submit and runs_folder:
        raise InputError("A server chooses its runs' folders. Leave out --dir, or --submit.")
    folder = os.fspath(runs_folder or "runs")
    names_by_id = _own_runs_on_server() if submit else {}
    name, points = grid(job, axes, names_by_id.values() if submit else open_to_read(folder).names())
    jobs = [point.job for point in points]

    def is_own_run(name_or_id: str) -> bool:
        run_name = names_by_id.get(name_or_id, name_or_id)
        return is_named_for(name, run_name) or any(run_name == planned.name for planned in jobs)

    csv_file = _csv_file(csv, name)
    if csv_file:
        require_own_table(csv_file, is_own_run)
    statuses = _run_on_server(jobs, display) if submit else _run_here(jobs, folder, display)
    begun = {run_name: status["path"] for run_name, status in statuses.items() if "path" in status and not submit}
    table = SweepTable(points, statuses, {run_name: open_reader(path) for run_name, path in begun.items()})
    if csv_file:
        require_own_table(csv_file, is_own_run)  # Hours may have passed.
        write_table(table, csv_file)
        table.csv = csv_file
    return table


def status_with_keys(run: RunReader | RemoteRun) -> Json:
    """Return a run's status with its work keys under `keys`. They tell whether two runs' evals scored the same rows."""
    claims = [event["fields"] for event in run.events() if event["kind"] == "Claimed"]
    return run.status() | {"keys": claims[-1]["keys"] if claims else {}}


def _csv_file(csv: PathLike | bool, sweep_name: str) -> Path | None:
    if isinstance(csv, bool):
        return Path(f"{sweep_name}-sweep.csv") if csv else None
    return Path(csv) if csv else None


def _run_here(jobs: list[Job], folder: str, display: Display) -> Statuses:
    """Run the jobs one after another under `folder`. A run that fails does not end the sweep, and a stop does."""
    unload_model()
    statuses: Statuses = {}
    signals = Signals()
    # A spawner's template process has done its imports, which saves each run that shares it seconds.
    with closing(Spawner(jobs[0])) as shared_spawner:
        for number, job in enumerate(jobs, 1):
            display.note(f"[{number}/{len(jobs)}] {job.name}")
            store = store_for(job, f"{folder.rstrip('/')}/{job.name}")
            with closing(Spawner(job)) as own_spawner:
                # The template was imported under the first job's environment.
                spawner = shared_spawner if job.compute.env == jobs[0].compute.env else own_spawner
                try:
                    with following(store.url, display):
                        start(job, store, spawner, signals=signals)
                    statuses[job.name] = status_with_keys(RunReader(store))
                except StoppedError:
                    break
                except KeyboardInterrupt:
                    signals.first = signal.SIGINT
                    break
                except OutlastError as error:
                    statuses[job.name] = {"state": "failed", "message": str(error)}
            if signals.first or statuses[job.name]["state"] in ("stopped", "queued", "running"):
                break
    if signals.first is signal.SIGINT and is_in_notebook():
        raise CellInterrupted("The sweep has stopped. Run the cell again to continue.")
    return statuses


def _own_runs_on_server() -> dict[str, str]:
    """Return the names of this user's runs on the server, by their ids."""
    client = Client()
    user = client.account()["name"]
    return {entry["run"]: entry["name"] for entry in client.queue(all=True) if entry["user"] == user}


def _run_on_server(jobs: list[Job], display: Display) -> Statuses:
    """Submit as many jobs as the user's balance holds, submit more as ended runs are refunded, and wait for all."""
    client = Client(patience=_SERVER_PATIENCE_SECONDS)
    unsubmitted = deque(jobs)
    live_names: dict[str, str] = {}  # by the run's id
    statuses: Statuses = {}
    while unsubmitted or live_names:
        _submit_while_affordable(client, unsubmitted, live_names, statuses, display)
        for run_id in _wait_for_any_to_end(client, list(live_names)):
            status = status_with_keys(client.open(run_id))
            statuses[live_names.pop(run_id)] = status
            display.note(f"[{len(statuses)}/{len(jobs)}] {status['name']}: {status['state']}")
    return statuses


def _submit_while_affordable(
    client: Client, unsubmitted: deque[Job], live_names: dict[str, str], statuses: Statuses, display: Display
) -> None:
    """Move jobs from `unsubmitted` to `live_names`, until the balance runs out while a live run may yet refund some.

    A job that the server refuses for good gets a status instead. If the very first job is refused, that is raised.
    """
    while unsubmitted:
        job = unsubmitted[0]
        try:
            run_id = submit_job(client, job)["run"]
        except RefusedError as error:
            if not statuses and not live_names:
                raise
            if error.status == _OUT_OF_BALANCE and live_names:
                return
            state = "refused" if error.status == _OUT_OF_BALANCE else "failed"
            statuses[job.name] = {"state": state, "message": str(error)}
        else:
            live_names[run_id] = job.name
            display.note(f"{run_id} {job.name}")
        unsubmitted.popleft()


def _wait_for_any_to_end(client: Client, run_ids: list[str]) -> list[str]:
    """Wait until at least one of the runs has left the server's queue, and return the ids of all that have."""
    while run_ids:
        unfinished = {entry["run"] for entry in client.queue()}
        if ended := [run_id for run_id in run_ids if run_id not in unfinished]:
            return ended
        time.sleep(1)
    return []
