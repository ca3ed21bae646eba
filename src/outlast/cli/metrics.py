"""`outlast metrics`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AnyRun, AsJsonLines
from outlast.text import number_text, strip_control_characters

app = typer.Typer()

_COLUMN_WIDTH = 10


@app.command()
def metrics(
    run: AnyRun, as_json: AsJsonLines = False, as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False
) -> None:
    """Print one row a step: loss, gradient norm, rate, tokens, and evals at their own steps.

    Steps that were lost in a crash and taken again appear once.
    """
    from outlast.runs.views.spreadsheets import write_csv

    if as_json:
        for row in outlast.metrics(run):
            print(json.dumps(row))
        return
    # The rows are read twice, first for their columns, so that a million rows need no memory.
    columns = list(dict.fromkeys(name for row in outlast.metrics(run) for name in row))
    if as_csv:
        write_csv(columns, ([row.get(name) for name in columns] for row in outlast.metrics(run)))
        return
    columns = [name for name in columns if name != "time"]
    print("  ".join(strip_control_characters(name).rjust(_COLUMN_WIDTH) for name in columns))
    for row in outlast.metrics(run):
        cells = [
            strip_control_characters(number_text(row.get(name, ""))).rjust(max(_COLUMN_WIDTH, len(name)))
            for name in columns
        ]
        print("  ".join(cells))
