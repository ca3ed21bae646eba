"""`outlast requeue`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson, RunId
from outlast.cli.text import queue_entry_text

app = typer.Typer()


@app.command()
def requeue(
    run: RunId,
    time: Annotated[str | None, typer.Option(metavar="TIME", help="A new total for budget.time, such as 3h.")] = None,
    as_json: AsJson = False,
) -> None:
    """Continue a server's run that was cancelled, failed or ran out of budget, from its last checkpoint.

    For a run that is waiting, --time sets a new total, and the run keeps its place.
    """
    entry = outlast.Client().open(run).requeue(time)
    print(json.dumps(entry) if as_json else queue_entry_text(entry))
