"""`outlast logs`."""

import json
import math
import sys
import time
from typing import Annotated, TextIO

import typer

import outlast
from outlast.cli.arguments import AnyRun, AsJsonLines, Follow
from outlast.cli.text import clock_time
from outlast.storage.records import Json
from outlast.text import strip_control_characters

app = typer.Typer()

_PROGRESS_SECONDS = 5


@app.command()
def logs(
    run: AnyRun,
    rank: Annotated[int | None, typer.Option(help="Only this rank's lines.")] = None,
    follow: Follow = False,
    as_json: AsJsonLines = False,
) -> None:
    """Print what a run's ranks, evals and exports printed, in order of time.

    With --follow, a line of progress comes every few seconds too; under --json, on standard error.
    """
    progress = _ProgressPrinter(sys.stderr if as_json else sys.stdout)
    for line in outlast.logs(run, rank=rank, follow=follow, on_status=progress.show):
        if as_json:
            print(json.dumps(line), flush=follow)
        else:
            print(
                f"{clock_time(line['time'])} [{line['source']}] {strip_control_characters(line['text'])}", flush=follow
            )


class _ProgressPrinter:
    """Prints a line on where a run is: at once when its state changes, and otherwise at most every few seconds."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._printed_at = -math.inf
        self._printed_state = ""
        self._printed_text = ""

    def show(self, status: Json) -> None:
        from outlast.cli.summary import progress_text

        text = progress_text(status)
        now = time.time()
        is_due = text != self._printed_text and now - self._printed_at >= _PROGRESS_SECONDS
        if is_due or status["state"] != self._printed_state:
            self._printed_at = now
            self._printed_state = status["state"]
            self._printed_text = text
            print(f"{clock_time(now)} [progress] {text}", file=self._file, flush=True)
