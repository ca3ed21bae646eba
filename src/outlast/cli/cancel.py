"""`outlast cancel`."""

import json

import typer

import outlast
from outlast.cli.arguments import AsJson, RunId
from outlast.cli.text import queue_entry_text

app = typer.Typer()


@app.command()
def cancel(run: RunId, as_json: AsJson = False) -> None:
    """Take a run out of the server's queue, or save and stop it. What it has not used is refunded."""
    entry = outlast.Client().open(run).cancel()
    print(json.dumps(entry) if as_json else queue_entry_text(entry))
