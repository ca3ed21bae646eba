"""`outlast ls`, `rm` and `gc`."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from outlast.cli.arguments import AnyRun, AsJson, is_on_server
from outlast.cli.text import print_table
from outlast.errors import InputError, OutlastError
from outlast.text import number_text, plain, size_text

app = typer.Typer()
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
Report = dict[str, Any]


@app.command("ls")
def list_runs(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="A folder or URL that holds runs. By default ./runs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first, with state, step, score, size and age.

    It looks up to three levels down. For a server's runs, use outlast queue --all.
    """
    from outlast.runs import open_to_read
    from outlast.runs.finding import RunsInFolder
    from outlast.runs.listing import Listing

    if folder and "://" not in folder and not Path(folder).expanduser().is_dir():
        raise InputError(f"{folder}: no such folder. Give a folder or URL that holds runs.")
    store = open_to_read(folder or "runs")
    store.names()  # a wrong bucket is not an empty one
    found = RunsInFolder(store)()
    sizes = store.each(lambda location: open_to_read(location).total_size(), found.values())
    listed = zip(Listing().rows(list(found.items())), found.values(), sizes, strict=True)
    rows = [row | {"path": location, "size": size} for row, location, size in listed]
    if as_json:
        print(json.dumps(rows))
    elif rows:
        print_table([("run", "state", "step", "score", "size", "age"), *map(_cells, rows)])
    else:
        print(plain(f"No runs in {folder or './runs'}. Start one with outlast init FILE."))


def _cells(row: Report) -> tuple[str, ...]:
    if "created" not in row:
        return row["id"], row["state"], "", "", size_text(row["size"]), ""
    step = str(row["reached_step"]) + f"/{row['steps']}" * bool(row["steps"])
    score = f"{row['score_metric']} {number_text(row['score'])}" if row["score_metric"] else ""
    seconds = max(0, time.time() - row["created"])
    scale, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "m")) if seconds >= s), (1, "s"))
    return (
        row["id"],
        row["state"].replace("_", " "),
        step,
        score,
        size_text(row["size"]),
        f"{seconds // scale:.0f}{unit}",
    )


@app.command("rm")
def remove(run: AnyRun, yes: Yes = False) -> None:
    """Delete a run, with its checkpoints and exports.

    It says what would go, and asks. It refuses a live run, and one that a run beside it or under ./runs still needs.
    """
    _free(run, yes, whole=True)


@app.command("gc")
def collect(
    run: AnyRun,
    yes: Yes = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those of checkpoint.keep_every, and weights that no export holds.")
    ] = False,
) -> None:
    """Free an ended run's checkpoints, and keep its exports, scores and curves.

    It says what would go, and asks. The run can then no longer be continued, branched or exported again.
    """
    _free(run, yes, whole=False, everything=everything)


def _free(run: str, yes: bool, whole: bool, everything: bool = False) -> None:
    place, report, carry_out = (_on_server if is_on_server(run) else _here)(run, whole, everything)
    has_work = whole or report["bytes"]
    print(
        plain(
            f"{place}: {report['what']}: {size_text(report['bytes'])}." if has_work else f"{place} has nothing to free."
        )
    )
    for kept in report["kept"]:
        print(plain(f"Kept: {kept}."))
    if not has_work:
        return
    if not yes:
        print("Delete? [y/N] ", end="", flush=True)
        if not (answer := sys.stdin.readline()):
            raise InputError("\nNobody answered, so nothing was deleted. Add --yes.")
        if answer.strip().lower() not in ("y", "yes"):
            raise OutlastError("Nothing was deleted.")
    carry_out()
    print(f"Freed {size_text(report['bytes'])}.")


def _on_server(run: str, whole: bool, everything: bool) -> tuple[str, Report, Callable[[], object]]:
    from outlast.service.client import Client, free

    opened, more = Client().open(run), {} if whole else {"all": everything}
    return run, free(opened, whole, dry_run=True, **more), lambda: free(opened, whole, **more)


def _here(run: str, whole: bool, everything: bool) -> tuple[str, Report, Callable[[], object]]:
    from outlast.runs import open_to_read
    from outlast.runs.finding import RunsInFolder
    from outlast.runs.freeing import Freeing, plan_collection, plan_removal
    from outlast.runs.reader import journal_of, open_run

    journal = journal_of(open_run(run))
    url = journal.store.url

    def plan() -> Freeing:
        beside = url.rpartition("/")[0]
        folders = {"runs"} if beside.endswith(":/") else {beside or "/", "runs"}
        others = {location for folder in folders for location in RunsInFolder(open_to_read(folder))().values()}
        return plan_removal(journal, others) if whole else plan_collection(journal, others, everything)

    def carry_out() -> None:
        plan().carry_out()  # anew, since a branch may have begun while the question stood
        if whole and journal.store.is_local:
            with suppress(OSError):
                Path(url).rmdir()

    return url, plan().report(), carry_out
