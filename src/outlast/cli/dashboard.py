"""`outlast dashboard`."""

from contextlib import suppress
from typing import Annotated

import typer

import outlast

app = typer.Typer()

_FOLDER = "A folder or URL that holds runs, or one run. By default ./runs."


@app.command()
def dashboard(
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help=_FOLDER)] = None,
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
    server = outlast.dashboard(folder, port=port)
    with suppress(KeyboardInterrupt):
        print(f"The dashboard is at {server.url}  (Ctrl-C ends it)", flush=True)
        server.wait()
