"""Checking every stored hash of a run."""

from collections.abc import Callable, Iterator
from functools import partial

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.hashed_files import Stored, check_file
from outlast.runs.journal import Journal, read_entry
from outlast.runs.manifest import files_of, read_manifest
from outlast.runs.state import RunState
from outlast.runs.store import Store


def verify(store: Store) -> list[str]:
    """What is wrong; nothing, for an intact run."""
    last = max((int(name[:8]) for name in store.names(layout.JOURNAL) if name[:8].isdigit()), default=0)
    problems = [problem for number in range(1, last + 1) for problem in _failure(partial(read_entry, store, number))]
    if problems:
        return problems
    journal = Journal.open(store)
    found = list(_damage(store, journal.state))
    # A live run retires checkpoints while they are being read.
    journal.refresh()
    retired = {path for path, _ in found if "/checkpoints/" in path} - {
        checkpoint.path for checkpoint in (*journal.state.checkpoints, *journal.state.damaged)
    }
    return [problem for path, problem in found if path not in retired]


def _damage(store: Store, state: RunState) -> Iterator[tuple[str, str]]:
    folders: list[tuple[str, dict[str, Stored]]] = []
    for checkpoint in (*state.damaged, *state.checkpoints):
        try:
            folders.append((checkpoint.path, files_of(read_manifest(store, checkpoint))))
        except DamagedError as error:
            yield checkpoint.path, str(error)
    for result in state.results.values():
        folders.append((layout.exported(result.path), result.files))
        if rows := result.score.get("rows"):
            folder, _, name = layout.rows(result.path, result.work.name).rpartition("/")
            folders.append((folder, {name: rows}))
    for folder, files in folders:
        for name, stored in files.items():
            yield from ((folder, text) for text in _failure(partial(check_file, store, f"{folder}/{name}", stored)))


def _failure(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except DamagedError as error:
        return [str(error)]
    return []
