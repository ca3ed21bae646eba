"""`exports/<name>`: a folder of hard links to the files of the published export.

It is a real folder, so that `cp -r` and `mv` take a model, and it costs no space. The journal and the try's own folder
stay the truth: this one can be made again from them at any time.
"""

import filecmp
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from outlast.errors import DamagedError, OutlastError
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import Result, RunState
from outlast.runs.views.status import published_exports
from outlast.storage.hashed_files import Stored, check_file, check_size, scratch_folder
from outlast.storage.local_store import link_or_copy, sync
from outlast.storage.store import Store

_WEIGHTS = (".safetensors", ".gguf")
_MOST_DOWNLOADED_BYTES = 32 << 20


def named_folder(export_name: str) -> str:
    return f"exports/{export_name}"


def link_exports(store: Store, state: RunState) -> None:
    """Make each export's named folder. It is safe to repeat, and needs no claim on the run."""
    if _is_behind(store, state):
        return
    while True:
        for result in published_exports(state).values():
            # A run on a disk that is full or read-only is whole without the folder.
            with suppress(OSError, OutlastError):
                _link(store, state, result)
        if not _is_behind(store, state):
            return
        # We were paused and replaced, so we may just have put an older export over our successor's.
        state = Journal.open(store).state


def stale_links(store: Store, state: RunState) -> Iterator[str]:
    """What is wrong with the named folders. One that has been moved away is no fault."""
    for result in published_exports(state).values():
        folder = named_folder(result.work.name)
        if not _is_taken(store, folder):
            continue
        published = store.location(layout.exported(result.path))
        if not _shows(store, state, result):
            yield f"{store.location(folder)} is not the export of step {result.work.step}, which is {published}"
            continue
        for name in differing_files(store, result):
            fix = "To restore it, move any such file away and repeat outlast run"
            yield f"{store.location(folder)}/{name} is missing, or differs from {published}/{name}. {fix}"


def differing_files(store: Store, result: Result) -> list[str]:
    """The export's files that its named folder lacks, or holds with other bytes."""
    return [name for name in result.files if not _has_file(store, result, name)]


def path_to_show(run_path: str, export_name: str, export_path: str) -> str:
    """A real folder that holds the export, from the values in a run's status: its named one, if that is current."""
    named = Path(run_path, named_folder(export_name))
    with suppress(OSError):
        if not named.is_symlink() and filecmp.cmp(named / layout.CARD, Path(export_path, layout.CARD)):
            return str(named)
    return export_path


def is_as_written(store: Store, path: str, stored: Stored) -> bool:
    """Whether a file is the one that the run wrote. In a bucket nobody edits weights in place, so size tells."""
    try:
        if store.is_local or stored["size"] <= _MOST_DOWNLOADED_BYTES:
            check_file(store, path, stored)
        else:
            check_size(store, path, stored["size"])
    except DamagedError:
        return False
    return True


def _is_behind(store: Store, state: RunState) -> bool:
    return store.exists(layout.entry(state.entries + 1))


def _link(store: Store, state: RunState, result: Result) -> None:
    folder = named_folder(result.work.name)
    if not store.is_local:
        # A bucket has no links. It has this folder only if a run was copied there from a disk.
        if _is_taken(store, folder) and not _shows(store, state, result):
            _remove_duplicates(store, state, folder)
        return
    target = Path(store.location(folder))
    if target.is_dir() and not target.is_symlink() and _shows(store, state, result):
        _link_missing(store, result, target)
        return
    with scratch_folder(store, result.path) as staged:
        _link_missing(store, result, staged)
        sync(staged)
        aside = f"exports/_{result.work.name}-before-step-{result.work.step}-{uuid.uuid4().hex[:6]}"
        if target.is_symlink():
            target.unlink()
        elif target.exists():
            target.rename(store.location(aside))
        staged.rename(target)
    if Path(store.location(aside)).is_dir():
        _remove_duplicates(store, state, aside)
        if not store.files(aside):  # What is left has no twin in the run, so it may be somebody's only copy.
            store.delete(aside)


def _link_missing(store: Store, result: Result, folder: Path) -> None:
    for name in result.files:
        if not os.path.lexists(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(store.location(f"{layout.exported(result.path)}/{name}"), folder / name)


def _is_taken(store: Store, path: str) -> bool:
    return os.path.lexists(store.location(path)) if store.is_local else bool(store.names(path))


def _shows(store: Store, state: RunState, result: Result) -> bool:
    """Whether the named folder is this export, though its user may have edited a small file."""
    folder = named_folder(result.work.name)
    if store.is_local and not Path(store.location(folder)).is_dir():
        return False
    if not all(_has_file(store, result, name) for name in result.files if name.endswith(_WEIGHTS)):
        return False
    if _has_file(store, result, layout.CARD):
        return True
    # The card names the step, the format and the scores, so it tells this export from another with its weights.
    cards = [other.files[layout.CARD] for other in state.results.values() if layout.CARD in other.files]
    return not any(is_as_written(store, f"{folder}/{layout.CARD}", card) for card in cards)


def _has_file(store: Store, result: Result, name: str) -> bool:
    path = f"{named_folder(result.work.name)}/{name}"
    published = f"{layout.exported(result.path)}/{name}"
    with suppress(OSError):
        if store.is_local and Path(store.location(path)).samefile(store.location(published)):
            return True
    return is_as_written(store, path, result.files[name])


def _remove_duplicates(store: Store, state: RunState, folder: str) -> None:
    """Delete the files that an export of this run also holds, intact."""
    for path in store.files(folder):
        name = path.removeprefix(f"{folder}/")
        for result in state.results.values():
            if name not in result.files:
                continue
            twins = (path, f"{layout.exported(result.path)}/{name}")
            if all(is_as_written(store, twin, result.files[name]) for twin in twins):
                store.delete(path)
                break
