"""`outlast sweep`."""

import sys
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.cli.arguments import JobFile
from outlast.errors import InputError, OutlastError
from outlast.text import plain

if TYPE_CHECKING:
    from outlast.api.sweep_grid import Point
    from outlast.runs.views.reader import Run
    from outlast.server.client import RemoteRun

app = typer.Typer()
Statuses = dict[str, dict[str, Any]]


@app.command()
def sweep(
    job: JobFile,
    axes: Annotated[
        list[str], typer.Argument(metavar="KEY=A,B,C...", help="The values to try. One value is a plain override.")
    ],
    folder: Annotated[
        str | None, typer.Option("--dir", metavar="FOLDER", help="The folder or URL to hold the runs.  [default: runs]")
    ] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run them on the server at OUTLAST_URL.")] = False,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the table.  [default: <name>-sweep.csv]")
    ] = None,
) -> None:
    """Run every combination of some settings, and rank the runs.

    Safe to repeat, also with more values: it does only what is left. Runs are ranked by best.metric, or else by their
    last validation loss. Runs whose scores do not compare, as of different rows, are listed without a rank.

    \b
      outlast sweep job.yaml train.lr=1e-4,3e-4,1e-3 model.lora.rank=8,32
      outlast sweep job.yaml 'train.betas=[0.9,0.95],[0.9,0.999]' budget.time=20min --submit
    """
    from outlast.api.sweep_grid import grid, is_named_for
    from outlast.cli.sweep_table import require_own_table, show, write_table
    from outlast.storage.store import open_to_read

    if submit and folder:
        raise InputError("A server chooses its runs' folders. Leave out --dir, or --submit.")
    submitted = _runs_on_server() if submit else {}
    name, points = grid(job, axes, submitted.values() if submit else open_to_read(folder or "runs").names())
    csv = csv or Path(f"{name}-sweep.csv")

    def is_own_run(run: str) -> bool:
        return is_named_for(name, submitted.get(run, run))

    require_own_table(csv, is_own_run)
    statuses = _on_server(points) if submit else _here(points, folder or "runs")
    rows = show(points, statuses)
    require_own_table(csv, is_own_run)  # hours may have passed
    write_table(rows, csv)
    states = {statuses.get(point.job.name, {"state": "stopped"})["state"] for point in points}
    raise typer.Exit(1 if "failed" in states else 0 if states == {"completed"} else 75)


def _here(points: list["Point"], folder: str) -> Statuses:
    """One after another. A run that fails does not end the sweep, and one that is stopped does."""
    from outlast.api.display import default_display
    from outlast.api.display.following import following
    from outlast.launchers.process.spawner import Spawner
    from outlast.runs.views.reader import Run
    from outlast.supervisor.start import start, store_for
    from outlast.system.signals import StoppedError

    statuses: Statuses = {}
    with closing(Spawner(points[0].job)) as shared:
        for number, (_, job) in enumerate(points, 1):
            print(plain(f"[{number}/{len(points)}] {job.name}"), file=sys.stderr, flush=True)
            store = store_for(job, f"{folder.rstrip('/')}/{job.name}")
            # A template is imported under one environment, and saves each run that shares it seconds.
            with closing(Spawner(job)) as own:
                try:
                    with following(store.url, default_display()):
                        start(job, store, shared if job.compute.env == points[0].job.compute.env else own)
                    statuses[job.name] = _status(Run(store))
                except (StoppedError, KeyboardInterrupt):
                    break
                except OutlastError as error:
                    statuses[job.name] = {"state": "failed", "message": str(error)}
            if statuses[job.name]["state"] in ("stopped", "queued", "running"):
                break
    return statuses


def _status(run: "Run | RemoteRun") -> dict[str, Any]:
    """With the run's work keys, which tell whether its evals scored what another run's did."""
    claims = [event["fields"] for event in run.events() if event["kind"] == "Claimed"]
    return run.status() | {"keys": claims[-1]["keys"] if claims else {}}


def _runs_on_server() -> dict[str, str]:
    """The names of the user's runs, by their ids."""
    from outlast.server.client import Client

    user = (client := Client()).account()["name"]
    return {entry["run"]: entry["name"] for entry in client.queue(all=True) if entry["user"] == user}


def _on_server(points: list["Point"]) -> Statuses:
    """Submit as many as the balance holds, and more as refunds come."""
    from outlast.server.client import Client, submit_job
    from outlast.server.protocol import RefusedError

    client, todo = Client(patience=600), [point.job for point in points]
    statuses: Statuses = {}
    waiting: dict[str, str] = {}
    while todo or waiting:
        while todo:
            try:
                run = submit_job(client, todo[0])["run"]
            except RefusedError as error:
                if not (statuses or waiting):
                    raise
                if error.status == 402 and waiting:
                    break
                statuses[todo.pop(0).name] = {
                    "state": "refused" if error.status == 402 else "failed",
                    "message": str(error),
                }
            else:
                waiting[run] = todo.pop(0).name
                print(plain(f"{run} {waiting[run]}"), file=sys.stderr, flush=True)
        while waiting and not (ended := waiting.keys() - {entry["run"] for entry in client.queue()}):
            time.sleep(1)
        for run in [run for run in waiting if run in ended]:
            statuses[waiting.pop(run)] = status = _status(client.open(run))
            print(plain(f"[{len(statuses)}/{len(points)}] {status['name']}: {status['state']}"), file=sys.stderr)
    return statuses
