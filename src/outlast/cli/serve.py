"""`outlast serve`."""

import gc
import logging
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import Database, ServerFolder

app = typer.Typer()

_OVERRIDES = "compute and trackers settings for every job."
_SLOTS = "Ranks at once.  [default: the GPUs, or else the cores]"
_ALLOW = "A folder, s3:// prefix, hub name or harness task that jobs may read."
_RUNS = "A bucket for the runs, which the folder remembers. Modal needs one."


@app.command()
def serve(
    folder: ServerFolder,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help=_OVERRIDES)] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="For other machines, put a TLS proxy in front.")] = "127.0.0.1",
    slots: Annotated[int | None, typer.Option(min=1, max=100_000, help=_SLOTS)] = None,
    allow: Annotated[list[str] | None, typer.Option(metavar="WHAT", help=_ALLOW)] = None,
    upload_limit: Annotated[int, typer.Option(min=1, metavar="MB", help="The most that one job may upload.")] = 2000,
    rate_limit: Annotated[int, typer.Option(min=1, metavar="N", help="Requests a second, for each user.")] = 200,
    database: Database = None,
    runs: Annotated[str | None, typer.Option(metavar="URL", help=_RUNS)] = None,
) -> None:
    """Queue a team's jobs on shared machines, and charge each to its user's budget.

    The dashboard is at /, and the API is described at /docs. Stopping the server stops no run, and the next one picks
    them up.

    \b
      outlast serve --dir lab --allow 'HuggingFaceTB/*' --allow /data/corpora
      outlast serve --dir /shared/lab --slots 16 compute.launcher=slurm compute.partition=gpu
    """
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("outlast").setLevel(logging.INFO)
    server = outlast.serve(
        folder,
        overrides or (),
        port=port,
        host=host,
        slots=slots,
        allow=allow or (),
        upload_limit=upload_limit,
        rate_limit=rate_limit,
        database=database,
        runs=runs,
    )
    print("\n".join(server.notes), flush=True)
    gc.freeze()  # Otherwise each full collection walks all that was imported, and stalls every request.
    server.wait()
