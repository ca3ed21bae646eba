"""`outlast.ls`, `rm` and `gc`: listing runs, and deleting a run or its checkpoints."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from outlast.api.arguments import PathLike
from outlast.api.display import Display, default_display
from outlast.api.reading import AnyRun, open_any_run
from outlast.api.run import Run
from outlast.errors import InputError
from outlast.runs.journal.journal import Journal
from outlast.runs.maintenance.gc import plan_collection, plan_removal
from outlast.runs.views.index import RunsInFolder
from outlast.runs.views.listing import Listing
from outlast.storage.records import Json
from outlast.storage.store import open_to_read
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from outlast.server.client import RemoteRun


@dataclass(frozen=True)
class Deletion:
    """What `rm` or `gc` has deleted, or, if `deleted` is False, would delete."""

    run: str
    """The run's folder or URL, or its id on a server."""
    what: str
    """The files in words, such as `2 checkpoints, after which the run cannot go on`."""
    bytes: int
    kept: list[str]
    """What stays although it might be expected to go, each with the reason."""
    deleted: bool = False


Ask = Callable[[Deletion], bool]


class _Plan(NamedTuple):
    deletion: Deletion
    carry_out: Callable[[], object]


def ls(folder: PathLike | None = None) -> list[Json]:
    """Return one flat dict for each run in a folder or URL, newest first, with its state, step, score, path and size.

    The default folder is ./runs. It looks up to three levels down.
    """
    location = os.fspath(folder) if folder else "runs"
    if folder and "://" not in location and not Path(location).expanduser().is_dir():
        raise InputError(f"{location}: no such folder. Give a folder or URL that holds runs.")
    store = open_to_read(location)
    store.names()  # It raises for a bucket that does not exist, which would otherwise look empty.
    paths = RunsInFolder(store, with_set_up=True)()
    sizes = store.map_in_parallel(lambda path: open_to_read(path).total_size(), paths.values())
    rows = Listing().rows(list(paths.items()))
    return [row | {"path": path, "size": size} for row, path, size in zip(rows, paths.values(), sizes, strict=True)]


@worded_for_python
def rm(run: AnyRun, *, yes: bool = False, ask: Ask | None = None, display: Display | None = None) -> Deletion:
    """Delete a run with its checkpoints and exports, if `yes` is given. Otherwise only return what would go.

    In place of `yes`, `ask` is shown what would go, and agrees by returning True. Files that the run did not write
    stay. A live run, or a run that another still needs, raises `InputError`.
    """
    make_plan = _planner(open_any_run(run), whole_run=True, everything=False)
    return _delete_if_agreed(make_plan(), make_plan, yes, ask, display)


@worded_for_python
def gc(
    run: AnyRun, *, yes: bool = False, all: bool = False, ask: Ask | None = None, display: Display | None = None
) -> Deletion:
    """Free an ended run's checkpoints and keep its exports, scores and curves. `yes` and `ask` are as for `rm`.

    The best and the last checkpoint stay unless an export holds their weights unquantized, and so do those of
    `checkpoint.keep_every`. With `all`, these go too.
    """
    make_plan = _planner(open_any_run(run), whole_run=False, everything=all)
    plan = make_plan()
    if not plan.deletion.bytes:
        return plan.deletion
    return _delete_if_agreed(plan, make_plan, yes, ask, display)


def _delete_if_agreed(
    plan: _Plan, make_plan: Callable[[], _Plan], yes: bool, ask: Ask | None, display: Display | None
) -> Deletion:
    """Carry out the plan if `yes` is set, or if `ask` agrees and a new plan would still delete the same."""
    deletion = plan.deletion
    if not yes:
        if ask is None:
            (display or default_display()).note("Nothing was deleted. To delete, pass yes=True.")
            return deletion
        if not ask(deletion):
            return deletion
        # While the question stood, a branch may have begun, or an export may have been moved.
        plan = make_plan()
        if plan.deletion.what != deletion.what:
            cause = f"{deletion.run} changed while the question stood, so nothing was deleted."
            raise InputError(f"{cause} Repeat the command.")
    plan.carry_out()
    return replace(deletion, deleted=True)


def _planner(run: "Run | RemoteRun", whole_run: bool, everything: bool) -> Callable[[], _Plan]:
    """Return a function that plans the deletion of the whole run, or else of its checkpoints."""
    if isinstance(run, Run):
        # The journal is read once, so a plan is refused if a supervisor has claimed the run since.
        return partial(_local_plan, Journal.open(run.store), whole_run, everything)
    return partial(_remote_plan, run, whole_run, everything)


def _local_plan(journal: Journal, whole_run: bool, everything: bool) -> _Plan:
    url = journal.store.url
    neighbours = _neighbouring_runs(url)
    freeing = plan_removal(journal, neighbours) if whole_run else plan_collection(journal, neighbours, everything)
    return _Plan(_deletion(url, freeing.report()), freeing.carry_out)


def _remote_plan(run: "RemoteRun", whole_run: bool, everything: bool) -> _Plan:
    from outlast.server.client import free_remote_run

    query = {} if whole_run else {"all": everything}
    report = free_remote_run(run, whole_run, dry_run=True, **query)
    return _Plan(_deletion(run.id, report), partial(free_remote_run, run, whole_run, **query))


def _deletion(run: str, report: Json) -> Deletion:
    return Deletion(run, report["what"], report["bytes"], report["kept"])


def _neighbouring_runs(url: str) -> set[str]:
    """Return the locations of the runs beside the run at `url` and under ./runs, any of which may depend on it."""
    folders = {"runs"}
    parent = url.rpartition("/")[0]
    is_whole_bucket = parent.endswith(":/")
    if not is_whole_bucket:
        folders.add(parent or "/")
    return {location for folder in folders for location in RunsInFolder(open_to_read(folder))().values()}
