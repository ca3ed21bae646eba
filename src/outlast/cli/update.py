"""`outlast update`."""

import re
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import RunName
from outlast.runs.journal.messages import STOPPED

app = typer.Typer()

_ARGUMENTS = "Files of new rows, and settings laid over the run's. Give no file if the run's own files have grown."
_DIR = "The new run's folder or URL.  [default: beside RUN]"
_OVERRIDE = re.compile(r"[a-z_]+(\.[\w-]+)*=")


@app.command()
def update(
    run: RunName,
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[FILE]... [KEY=VALUE]...", help=_ARGUMENTS)] = None,
    folder: Annotated[str | None, typer.Option("--dir", metavar="RUN", help=_DIR)] = None,
) -> None:
    """Train a run's job again with new rows, and compare the old model with the new.

    The result is a new run, RUN-v2, which learns the old rows and the new ones. The old validation and test rows stay
    held out, and RUN is not changed. Repeat the command to continue.

    \b
      outlast update tickets march.csv
      outlast update tickets                  after adding rows to the run's own file
      outlast update tickets-v2 april.csv name=tickets-april
    """
    overrides = [argument for argument in arguments or () if _OVERRIDE.match(argument)]
    files = [argument for argument in arguments or () if argument not in overrides]
    updated = outlast.update(run, files, overrides, dir=folder)
    if updated.diff is not None:
        print("\nOld against new:")
        print("\n".join(updated.diff.lines()))
    exit_status = updated.run.exit_status
    raise typer.Exit(STOPPED if exit_status is None else exit_status)
