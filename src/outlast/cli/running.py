"""`outlast run` and `stop`."""

import os
import sys
import time
from contextlib import closing, nullcontext
from typing import Annotated

import typer

from outlast.cli.arguments import JobFile, Overrides, Parent, RunName

app = typer.Typer()


@app.command()
def run(
    job: JobFile,
    overrides: Overrides = None,
    folder: Annotated[
        str | None, typer.Option("--dir", metavar="RUN", help="The run's folder or s3:// URL.  [default: runs/<name>]")
    ] = None,
    take_over: Annotated[bool, typer.Option("--take-over", help="Claim the run from a live supervisor.")] = False,
    parent: Parent = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print what Slurm, Kubernetes or Modal would be sent, and contact nothing."),
    ] = False,
) -> None:
    """Start a job or continue it, to the end of its exports.

    Safe to repeat at any time: it continues from the last checkpoint, and does only what is left. Ctrl-C, SIGTERM and
    SIGUSR1 save and exit 75; a second Ctrl-C exits at once.

    \b
      outlast run job.yaml
      outlast run job.yaml train.lr=2e-5 name=gentler
      outlast run job.yaml --dir s3://bucket/first
      outlast run job.yaml --from first@1200 name=second train.lr=1e-4
    """
    from outlast.cli.live import watching
    from outlast.cli.summary import print_ending
    from outlast.job.loader import read_job
    from outlast.launchers import LAUNCHERS
    from outlast.launchers.process.spawner import Spawner
    from outlast.runs.views.reader import Run
    from outlast.supervisor.start import preview, start, store_for

    settings = read_job(job, overrides or ())
    store = store_for(settings, folder)
    if dry_run:
        submitted, note = preview(settings, store)
        print(submitted, end="\n" * bool(submitted))
        print(note, file=sys.stderr)
        return
    speaks = LAUNCHERS[settings.compute.launcher].leads(os.environ)
    with closing(Spawner(settings)) as spawner, watching(store.url) if speaks else nullcontext():
        status = start(settings, store, spawner, take_over, parent)
    if speaks:
        print_ending(Run(store).status())
    raise typer.Exit(status)


@app.command()
def stop(
    run: RunName, wait: Annotated[bool, typer.Option(help="Return only when the run has stopped.")] = True
) -> None:
    """Save a run at its next step, and stop it.

    Works from any machine that can write to the run's folder. Repeat `outlast run` to continue.
    """
    from outlast.runs import lease
    from outlast.runs.views.reader import journal_of, open_run

    opened = open_run(run)
    if opened.state in ("running", "queued"):
        journal = journal_of(opened)
        lease.ask_to_stop(journal.store, journal.state)
        claim = journal.state.claim
        while wait and opened.state == "running" and journal_of(opened).state.claim == claim:
            time.sleep(0.2)
    if opened.state in ("queued", "interrupted"):
        from outlast.launchers.scheduler.submit import withdraw

        withdraw(journal_of(opened))
    status = opened.status()
    asked = " and has been asked to stop" * (status["state"] in ("running", "queued"))
    print(f"{status['name']} is {status['state'].replace('_', ' ')} at step {status['step']}{asked}.")
