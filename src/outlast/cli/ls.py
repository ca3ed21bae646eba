"""`outlast ls`."""

import json
import time
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson
from outlast.cli.text import print_table
from outlast.storage.records import Json
from outlast.text import number_text, size_text, strip_control_characters

app = typer.Typer()

_FOLDER = "A folder or URL that holds runs. By default ./runs."
_HEADER = ("run", "state", "step", "score", "size", "age")


@app.command()
def ls(
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help=_FOLDER)] = None, as_json: AsJson = False
) -> None:
    """List runs, newest first, with state, step, score, size and age.

    It looks up to three levels down. For a server's runs, use outlast queue --all.
    """
    rows = outlast.ls(folder)
    if as_json:
        print(json.dumps(rows))
    elif rows:
        print_table([_HEADER, *map(_cells, rows)])
    else:
        print(strip_control_characters(f"No runs in {folder or './runs'}. Start one with outlast init FILE."))


def _cells(row: Json) -> tuple[str, ...]:
    """Return a run's cells, in the order of the table's header. A run that cannot be read has only a state and size."""
    size = size_text(row["size"])
    if "created" not in row:
        return row["id"], row["state"], "", "", size, ""
    step = f"{row['reached_step']}/{row['steps']}" if row["steps"] else str(row["reached_step"])
    score = f"{row['score_metric']} {number_text(row['score'])}" if row["score_metric"] else ""
    return row["id"], row["state"].replace("_", " "), step, score, size, _age_text(time.time() - row["created"])


def _age_text(seconds: float) -> str:
    """Return an age in its largest whole unit, such as `3d` or `40s`."""
    for unit_seconds, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= unit_seconds:
            return f"{seconds // unit_seconds:.0f}{unit}"
    return f"{int(max(0, seconds))}s"
