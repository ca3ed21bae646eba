"""The functions that read a run wherever it is: in a folder, in a bucket, or on a team's server."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from outlast.api.arguments import PathLike
from outlast.api.run import Run, RunLike, open_run
from outlast.errors import InputError
from outlast.runs import layout
from outlast.runs.journal.state import RunState
from outlast.runs.views.reader import RunReader
from outlast.runs.views.status import scores_by_step, with_scores
from outlast.runs.views.verdict import with_verdicts
from outlast.server.protocol import UNFINISHED_STATES, is_run_id
from outlast.storage.records import Json
from outlast.system.scratch import folder_beside
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from outlast.server.client import RemoteRun

AnyRun: TypeAlias = "RunLike | RemoteRun"
"""A `RunLike`, or a run on the server at `OUTLAST_URL`: a `RemoteRun`, or the id that submitting gave."""

_FOLLOW_SECONDS = 1


class Download(NamedTuple):
    """The export that `download` copied, and the folder that now holds it."""

    export: str
    path: Path


def is_on_server(run: str) -> bool:
    """Return whether `run` has the form of a server's run id, and no local run has that name."""
    return is_run_id(run) and not any(Path(folder, run, layout.JOURNAL).is_dir() for folder in (".", "runs"))


def open_any_run(run: AnyRun) -> "Run | RemoteRun":
    """Open a run in a folder or bucket as a `Run`, and a run on a server as a `RemoteRun`."""
    if isinstance(run, RunReader | os.PathLike) or (isinstance(run, str) and not is_on_server(run)):
        return open_run(run)
    from outlast.server.client import Client, RemoteRun

    if isinstance(run, str):
        return Client().open(run)
    return run if isinstance(run, RemoteRun) else open_run(run)


def status(run: AnyRun) -> Json:
    """Return what `outlast status --json` prints: where a run is, its scores, its settings and where its time went."""
    opened = open_any_run(run)
    return with_verdicts(opened, opened.status()) if isinstance(opened, Run) else opened.status()


def metrics(run: AnyRun) -> Iterator[Json]:
    """Return an iterator with one dict for each step: what training reported, and the evals' scores at their steps.

    Steps that were lost in a crash and taken again appear once.
    """
    opened = open_any_run(run)
    return with_scores(opened.metrics(), scores_by_step(opened.status()))


def logs(
    run: AnyRun, *, rank: int | None = None, follow: bool = False, on_status: Callable[[Json], None] | None = None
) -> Iterator[Json]:
    """Return an iterator over what a run's ranks, evals and exports printed: dicts of `time`, `source` and `text`.

    `rank` keeps only that rank's lines. With `follow`, the iterator waits for more until the run has ended, and calls
    `on_status` with the run's status once a second.
    """
    opened = open_any_run(run)
    cursor: dict[str, int] = {}
    read_new = partial(_logs_after, opened, cursor)
    lines = _followed(opened, read_new, on_status) if follow else read_new()
    return (line for line in lines if rank is None or line["source"].endswith(f" rank {rank}"))


def events(run: AnyRun, *, follow: bool = False) -> Iterator[Json]:
    """Return an iterator over the decisions in a run's journal. With `follow`, it waits for more until the run ends."""
    opened = open_any_run(run)
    read_new = partial(_events_after, opened, RunState())
    return _followed(opened, read_new) if follow else read_new()


def _logs_after(run: "Run | RemoteRun", cursor: dict[str, int]) -> Iterator[Json]:
    """Return the log lines after `cursor`, which is advanced as they are read."""
    if isinstance(run, Run):
        return run.logs_after(cursor)
    from outlast.server.client import logs_after

    return logs_after(run, cursor)


def _events_after(run: "Run | RemoteRun", seen: RunState) -> Iterator[Json]:
    """Return the events after those in `seen`, which is brought up to date as they are read."""
    if isinstance(run, Run):
        return run.events_after(seen)
    from outlast.server.client import events_after

    return events_after(run, seen)


def _followed(
    run: "Run | RemoteRun", read_new: Callable[[], Iterable[Json]], on_status: Callable[[Json], None] | None = None
) -> Iterator[Json]:
    """Yield whatever `read_new` returns, again and again until the run has ended."""
    while True:
        # The status is read first, so that the last read comes after the run's end and misses nothing.
        current = run.status()
        yield from read_new()
        if on_status:
            on_status(current)
        if current["state"] not in UNFINISHED_STATES:
            return
        time.sleep(_FOLLOW_SECONDS)


@worded_for_python
def download(run: AnyRun, export: str | None = None, *, to: PathLike | None = None) -> Download:
    """Copy an export into the new or empty folder `to`, checking every hash, and return its name and folder.

    By default the export is the run's first, and the folder is `./NAME-EXPORT`. It appears whole or not at all.
    """
    opened = open_any_run(run)
    current = opened.status()
    if not current["exports"]:
        name = run if isinstance(run, str) else current["name"]
        state = current["state"].replace("_", " ")
        raise InputError(f"{name} has no export: it is {state}. See outlast status {name}.")
    export = export or current["exports"][0]["name"]
    folder = Path(to or f"{current['name']}-{export}".replace("/", "-"))
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} holds files already. Choose another folder with --to.")
        with folder_beside(folder.resolve()) as scratch:
            opened.download(export, scratch / "export")
            (scratch / "export").replace(folder.resolve())
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Choose another folder with --to.") from None
    return Download(export, folder)
