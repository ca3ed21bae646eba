"""`outlast download`."""

from pathlib import Path
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AnyRun
from outlast.text import strip_control_characters

app = typer.Typer()


@app.command()
def download(
    run: AnyRun,
    export: Annotated[str | None, typer.Argument(metavar="[EXPORT]", help="By default the run's first.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help="A new folder.  [default: <name>-<export>]")] = None,
) -> None:
    """Copy an export from a server, from S3 or from a run's folder, checking every hash."""
    downloaded = outlast.download(run, export, to=to)
    print(strip_control_characters(f"Export {downloaded.export} is in {downloaded.path}."))
