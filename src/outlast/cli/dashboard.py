"""`outlast dashboard`."""

from pathlib import Path
from typing import Annotated

import typer

from outlast.errors import InputError
from outlast.text import needs_extra

app = typer.Typer()


@app.command()
def dashboard(
    folder: Annotated[
        str | None,
        typer.Argument(metavar="[FOLDER]", help="A folder or URL that holds runs, or one run. By default ./runs."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 takes any free one.")] = 8765,
) -> None:
    """See runs in a browser: live curves, evals, faults, logs and answers, alone or compared.

    Open the address that it prints, which holds a token. It only reads, listens only on 127.0.0.1, and loads nothing
    from the network. It needs the service extra.

    \b
      outlast dashboard                    the runs under ./runs
      outlast dashboard s3://bucket/runs   runs that train elsewhere
      ssh -L 8765:127.0.0.1:8765 HOST      reach one that runs on another machine
    """
    from outlast.runs.views.reader import locate

    try:
        from outlast.server.dashboard.local import serve_dashboard
    except ModuleNotFoundError:
        raise InputError(f"The dashboard {needs_extra('service')}") from None
    if folder and "://" not in folder and not Path(folder).expanduser().is_dir():
        if not Path(locate(folder)).is_dir():
            raise InputError(f"{folder}: no such folder. Give a folder or URL that holds runs.")
        folder = locate(folder)
    serve_dashboard(folder or "runs", port)
