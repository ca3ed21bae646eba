"""`outlast status`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AnyRun, AsJson

app = typer.Typer()

_ALL = "Show every score, such as each label's precision and recall."


@app.command()
def status(
    run: AnyRun, as_json: AsJson = False, all_scores: Annotated[bool, typer.Option("--all", help=_ALL)] = False
) -> None:
    """Show where a run is, its scores, and where its time went.

    --json adds the resolved settings, versions, hardware, memory and the time of each set-up phase.
    """
    from outlast.cli.summary import print_status

    current = outlast.status(run)
    if as_json:
        print(json.dumps(current))
    else:
        print_status(current, all_scores)
