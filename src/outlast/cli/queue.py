"""`outlast queue`."""

import json
from typing import Annotated

import typer

import outlast
from outlast.cli.arguments import AsJson
from outlast.cli.text import clock_time, print_accounts, print_table
from outlast.storage.records import Json
from outlast.text import duration_text

app = typer.Typer()

_HEADER = ["run", "name", "user", "state", "ranks", "reserved", "charged", "submitted", ""]


@app.command()
def queue(
    with_ended: Annotated[bool, typer.Option("--all", help="Ended runs too, newest first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show your runs on the server, their places in the queue, and your balance."""
    client = outlast.Client()
    entries = client.queue(all=with_ended)
    if as_json:
        print(json.dumps(entries))
        return
    if entries:
        print_table([_HEADER, *map(_cells, entries)])
    else:
        print("No runs." if with_ended else "No unfinished runs. --all shows the others.")
    print()
    print_accounts([client.account()])


def _cells(entry: Json) -> list[str]:
    """Return a queue entry's cells, in the order of the table's header. The last says what the run is waiting for."""
    state = entry["state"].replace("_", " ")
    if entry["position"]:
        state += f" ({entry['position']})"
    durations = [duration_text(entry[key]) if entry[key] else "" for key in ("reserved_seconds", "charged_seconds")]
    submitted = clock_time(entry["submitted"])
    return [
        entry["run"],
        entry["name"],
        entry["user"],
        state,
        str(entry["ranks"]),
        *durations,
        submitted,
        entry["waiting"],
    ]
