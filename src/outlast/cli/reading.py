"""The commands that read a run."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.cli.arguments import AsJson, RunName
from outlast.cli.text import clock_time, plain, write_csv

if TYPE_CHECKING:
    from outlast.runs.reader import Run

app = typer.Typer()
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")]


def _open(run: str) -> "Run":
    from outlast.runs.reader import open_run

    return open_run(run)


@app.command()
def status(run: RunName, as_json: AsJson = False) -> None:
    """Show where a run is, its scores, and where its time went.

    --json adds the resolved settings, versions, hardware, memory and the time of each set-up phase.
    """
    from outlast.cli.summary import print_status

    found = _open(run).status()
    print(json.dumps(found)) if as_json else print_status(found)


@app.command()
def metrics(
    run: RunName,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Print one row a step: loss, gradient norm, rate, tokens, and evals at their own steps.

    Steps that were lost in a crash and taken again appear once.
    """
    from outlast.runs.events import number_text

    opened = _open(run)
    scores: dict[int, dict[str, object]] = {}
    for result in opened.status()["evals"]:
        scores.setdefault(result["step"], {}).update({f"{result['name']}/{k}": v for k, v in result["metrics"].items()})
    if as_json:
        sys.stdout.writelines(json.dumps(row | scores.get(row["step"], {})) + "\n" for row in opened.metrics())
        return
    # Two passes, so that a million rows need no memory.
    names = list({name: None for row in opened.metrics() for name in row | scores.get(row["step"], {})})
    rows = (row | scores.get(row["step"], {}) for row in opened.metrics())
    if as_csv:
        write_csv(names, ([row.get(name) for name in names] for row in rows))
        return
    names = [name for name in names if name != "time"]
    print("  ".join(plain(name).rjust(10) for name in names))
    for row in rows:
        print("  ".join(plain(number_text(row.get(name, ""))).rjust(max(10, len(name))) for name in names))


@app.command()
def logs(
    run: RunName,
    rank: Annotated[int | None, typer.Option(help="Only this rank's lines.")] = None,
    follow: Follow = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print what a run's ranks, evals and exports printed, in order of time."""
    opened, cursor = _open(run), dict[str, int]()
    while True:
        live = follow and opened.state in ("running", "queued")
        for line in opened._logs(cursor):
            if rank is None or line["source"].endswith(f" rank {rank}"):
                text = f"{clock_time(line['time'])} [{line['source']}] {plain(line['text'])}"
                print(json.dumps(line) if as_json else text, flush=follow)
        if not live:
            return
        time.sleep(1)


@app.command()
def events(
    run: RunName,
    follow: Follow = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Print every decision in a run's journal: attempts, commits, evals, faults and endings."""
    from outlast.runs.state import RunState

    opened, seen = _open(run), RunState()
    while True:
        live = follow and opened.state in ("running", "queued")
        for event in opened._events(seen):
            print(json.dumps(event) if as_json else f"{clock_time(event['time'])} {plain(event['text'])}", flush=follow)
        if not live:
            return
        time.sleep(1)


@app.command()
def verify(run: RunName) -> None:
    """Check every stored hash: the journal, checkpoints, predictions and exports.

    Exits 1 and lists the files that are damaged or missing. It changes nothing.
    """
    from outlast.runs import layout
    from outlast.runs.reader import locate
    from outlast.runs.store import READER_PATIENCE_SECONDS, open_store
    from outlast.runs.verify import verify as find_problems

    store = open_store(locate(run), READER_PATIENCE_SECONDS)
    if store.names(layout.JOURNAL) and (problems := find_problems(store)):
        print("\n".join(map(plain, problems)))
        raise typer.Exit(1)
    found = _open(run).status()
    print(
        f"{store.url} is intact: its journal, {len(found['checkpoints'])} checkpoints and {len(found['exports'])} exports."
    )
