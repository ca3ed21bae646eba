"""`outlast stop`."""

from typing import Annotated

import typer

from outlast.cli.arguments import RunName

app = typer.Typer()


@app.command()
def stop(
    run: RunName, wait: Annotated[bool, typer.Option(help="Return only when the run has stopped.")] = True
) -> None:
    """Save a run at its next step, and stop it.

    Works from any machine that can write to the run's folder. Repeat `outlast run` to continue.
    """
    from outlast.api import launch

    status = launch.stop(run, wait).status()
    line = f"{status['name']} is {status['state'].replace('_', ' ')} at step {status['step']}"
    if status["state"] in ("running", "queued"):
        line += " and has been asked to stop"
    print(f"{line}.")
