"""The commands that read a run."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outlast.cli.arguments import AnyRun, AsJson, is_on_server
from outlast.cli.text import clock_time
from outlast.errors import InputError
from outlast.text import number_text, plain

if TYPE_CHECKING:
    from outlast.runs.views.reader import Run
    from outlast.server.client import RemoteRun

app = typer.Typer()
_PROGRESS_SECONDS = 5
AsLines = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Rank = Annotated[int | None, typer.Option(help="Only this rank's lines.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")]


def _open(run: str) -> "Run | RemoteRun":
    if is_on_server(run):
        from outlast.server.client import Client

        return Client().open(run)
    from outlast.runs.views.reader import open_run

    return open_run(run)


def _reader(run: "Run | RemoteRun") -> Any:
    """The module that reads such a run."""
    return sys.modules[type(run).__module__]


def _followed(
    run: "Run | RemoteRun", follow: bool, news: Callable[[], Iterable[Any]], tell: Callable[[Any], None] | None = None
) -> Iterator[Any]:
    """`tell` is given each status that is seen, the last included."""
    while True:
        status = run.status() if follow else {"state": None}
        yield from news()
        if follow and tell:
            tell(status)
        if status["state"] not in ("running", "queued"):
            return
        time.sleep(1)


@app.command()
def status(run: AnyRun, as_json: AsJson = False) -> None:
    """Show where a run is, its scores, and where its time went.

    --json adds the resolved settings, versions, hardware, memory and the time of each set-up phase.
    """
    from outlast.cli.summary import print_status

    found = _open(run).status()
    print(json.dumps(found)) if as_json else print_status(found)


@app.command()
def metrics(run: AnyRun, as_json: AsLines = False, as_csv: AsCsv = False) -> None:
    """Print one row a step: loss, gradient norm, rate, tokens, and evals at their own steps.

    Steps that were lost in a crash and taken again appear once.
    """
    from outlast.runs.views.spreadsheets import write_csv
    from outlast.runs.views.status import scores_by_step, with_scores

    opened = _open(run)
    scores = scores_by_step(opened.status())
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in with_scores(opened.metrics(), scores))
        return
    # Two passes, so that a million rows need no memory.
    names = list({name: None for row in with_scores(opened.metrics(), scores) for name in row})
    rows = with_scores(opened.metrics(), scores)
    if as_csv:
        write_csv(names, ([row.get(name) for name in names] for row in rows))
        return
    names = [name for name in names if name != "time"]
    print("  ".join(plain(name).rjust(10) for name in names))
    for row in rows:
        print("  ".join(plain(number_text(row.get(name, ""))).rjust(max(10, len(name))) for name in names))


@app.command()
def logs(run: AnyRun, rank: Rank = None, follow: Follow = False, as_json: AsLines = False) -> None:
    """Print what a run's ranks, evals and exports printed, in order of time.

    With --follow, a line of progress comes every few seconds too; under --json, on standard error.
    """
    from outlast.cli.summary import progress_text

    opened, cursor = _open(run), dict[str, int]()
    told = (-math.inf, "", "")

    def tell(status: dict[str, Any]) -> None:
        nonlocal told
        text, now = progress_text(status), time.time()
        if status["state"] != told[1] or (text != told[2] and now - told[0] >= _PROGRESS_SECONDS):
            told = now, status["state"], text
            print(f"{clock_time(now)} [progress] {text}", file=sys.stderr if as_json else sys.stdout, flush=True)

    for line in _followed(opened, follow, lambda: _reader(opened).logs_after(opened, cursor), tell):
        if rank is None or line["source"].endswith(f" rank {rank}"):
            text = f"{clock_time(line['time'])} [{line['source']}] {plain(line['text'])}"
            print(json.dumps(line) if as_json else text, flush=follow)


@app.command()
def events(run: AnyRun, follow: Follow = False, as_json: AsLines = False) -> None:
    """Print every decision in a run's journal: attempts, commits, evals, faults and endings."""
    from outlast.runs.journal.state import RunState

    opened, seen = _open(run), RunState()
    for event in _followed(opened, follow, lambda: _reader(opened).events_after(opened, seen)):
        text = f"{clock_time(event['happened'])} {plain(event['text'])}"
        print(json.dumps(event) if as_json else text, flush=follow)


@app.command()
def download(
    run: AnyRun,
    export: Annotated[str | None, typer.Argument(metavar="[EXPORT]", help="By default the run's first.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="FOLDER", help="A new folder.  [default: <name>-<export>]")] = None,
) -> None:
    """Copy an export from a server, from S3 or from a run's folder, checking every hash."""
    from outlast.system.scratch import folder_beside

    opened = _open(run)
    found = opened.status()
    if not found["exports"]:
        raise InputError(f"{run} has no export: it is {found['state'].replace('_', ' ')}. See outlast status {run}.")
    export = export or found["exports"][0]["name"]
    folder = to or Path(f"{found['name']}-{export}".replace("/", "-"))
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files already. Choose another folder with --to.")
        with folder_beside(folder.resolve()) as partial:
            opened.download(export, partial / "export")
            (partial / "export").replace(folder.resolve())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Choose another folder with --to.") from None
    print(plain(f"Export {export} is in {folder}."))
