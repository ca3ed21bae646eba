"""`outlast ls`, `rm`, `gc` and `cache`."""

import json
import sys
import time
from collections.abc import Callable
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
Plan = tuple[Report, Callable[[], object]]
"""What would go, and the function that deletes it."""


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
    from outlast.runs.views.index import RunsInFolder
    from outlast.runs.views.listing import Listing
    from outlast.storage.store import open_to_read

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

    It says what would go, and asks. Files that the run did not write stay. It refuses a live run, and one that another
    run still needs.
    """
    _free(run, yes, whole=True)


@app.command("gc")
def collect(
    run: AnyRun,
    yes: Yes = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also those of checkpoint.keep_every, and the only unquantized weights.")
    ] = False,
) -> None:
    """Free an ended run's checkpoints, and keep its exports, scores and curves.

    It says what would go, and asks. The best and the last checkpoint stay, unless an export that is still there holds
    their weights unquantized. Once either has gone, the run cannot be continued.
    """
    _free(run, yes, whole=False, everything=everything)


@app.command()
def cache(
    free: Annotated[bool, typer.Option("--free", help="Empty it.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Show or free this machine's cache, which holds the rows of past runs.

    What is freed is made again from its files when a run needs it. Freeing is refused while a run or another command
    uses the cache. Files that outlast did not write there stay.
    """
    from outlast.storage.cache_usage import KINDS, cache_usage, free_cache

    if yes and not free:
        raise InputError("--yes answers the question of --free. Add --free.")
    if as_json:
        if free and not yes:
            raise InputError("With --json nothing is asked. Add --yes.")
        print(json.dumps(free_cache() if free else cache_usage()))
        return
    usage = cache_usage()
    if not usage["kinds"]:
        print(plain(f"{usage['path']} holds nothing of outlast's."))
        return
    print(plain(f"{usage['path']}: {size_text(usage['bytes'])}."))
    print_table([(kind, size_text(size), KINDS.get(kind, "")) for kind, size in usage["kinds"].items()], indent="  ")
    if not free:
        print("Empty it with outlast cache --free.")
        return
    if not yes:
        _ask()
    print(f"Freed {size_text(free_cache()['bytes'])}.")


def _free(run: str, yes: bool, whole: bool, everything: bool = False) -> None:
    place, plan = (_on_server if is_on_server(run) else _here)(run, whole, everything)
    report, carry_out = plan()
    has_work = whole or report["bytes"]
    if has_work:
        print(plain(f"{place}: {report['what']}: {size_text(report['bytes'])}."))
    else:
        print(plain(f"{place} has nothing to free."))
    for kept in report["kept"]:
        print(plain(f"Kept: {kept}."))
    if not has_work:
        return
    if not yes:
        _ask()
        # While the question stood, a branch may have begun, or an export may have been moved.
        now, carry_out = plan()
        if now["what"] != report["what"]:
            raise InputError(f"{place} changed while the question stood, so nothing was deleted. Repeat the command.")
    carry_out()
    print(f"Freed {size_text(report['bytes'])}.")
    if whole and not is_on_server(run):
        print("The cache may still hold its rows. outlast cache shows and frees it.")


def _ask() -> None:
    print("Delete? [y/N] ", end="", flush=True)
    answer = sys.stdin.readline()
    if not answer:
        raise InputError("\nNobody answered, so nothing was deleted. Add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise OutlastError("Nothing was deleted.")


def _on_server(run: str, whole: bool, everything: bool) -> tuple[str, Callable[[], Plan]]:
    from outlast.server.client import Client, free

    opened = Client().open(run)
    more = {} if whole else {"all": everything}

    def plan() -> Plan:
        return free(opened, whole, dry_run=True, **more), lambda: free(opened, whole, **more)

    return run, plan


def _here(run: str, whole: bool, everything: bool) -> tuple[str, Callable[[], Plan]]:
    from outlast.runs.maintenance.gc import plan_collection, plan_removal
    from outlast.runs.views.index import RunsInFolder
    from outlast.runs.views.reader import journal_of, open_run
    from outlast.storage.store import open_to_read

    journal = journal_of(open_run(run))
    url = journal.store.url

    def plan() -> Plan:
        beside = url.rpartition("/")[0]
        folders = {"runs"} if beside.endswith(":/") else {beside or "/", "runs"}
        neighbours = {location for folder in folders for location in RunsInFolder(open_to_read(folder))().values()}
        freeing = plan_removal(journal, neighbours) if whole else plan_collection(journal, neighbours, everything)
        return freeing.report(), freeing.carry_out

    return url, plan
