"""An export's named folder, `exports/<name>`, which holds the files of its published try.

It is a real folder, so that `cp -r` and `mv` take a whole model. The weights are hard links, where the file system has
those, and cost no space. The other files are copies, since people edit them in place. The journal and the try's own
folder stay the truth: the named folder can be made again from them.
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
from outlast.storage.hashed_files import StoredFile, check_file, scratch_folder
from outlast.storage.store import Store

_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


def named_folder(export_name: str) -> str:
    """Return the path in the run folder at which users find an export."""
    return f"exports/{export_name}"


def link_exports(store: Store, state: RunState) -> None:
    """Bring each published export's named folder up to date. This is safe to repeat, and needs no claim on the run."""
    if _journal_has_moved_on(store, state):
        return
    while True:
        for result in published_exports(state).values():
            # A run on a disk that is full or read-only is complete without the named folder.
            with suppress(OSError, OutlastError):
                _update_named_folder(store, state, result)
        if not _journal_has_moved_on(store, state):
            return
        # This supervisor was paused and replaced, so it may just have put an older export over its successor's.
        state = Journal.open(store).state


def stale_links(store: Store, state: RunState) -> Iterator[str]:
    """Yield a message for each named folder that differs from its export. A folder that was moved away is no fault."""
    for result in published_exports(state).values():
        folder = named_folder(result.work.name)
        if not _path_exists(store, folder):
            continue
        published = store.location(layout.exported(result.path))
        if not _named_folder_holds(store, state, result):
            problem = f"{store.location(folder)} is not the export of step {result.work.step}, which is {published}"
            if missing := [name for name in result.files if not _path_exists(store, f"{folder}/{name}")]:
                problem += f". It lacks {', '.join(missing)}. To restore it, repeat outlast run"
            yield problem
            continue
        for name in differing_files(store, result):
            fix = "To restore it, move any such file away and repeat outlast run"
            yield f"{store.location(folder)}/{name} is missing, or differs from {published}/{name}. {fix}"


def differing_files(store: Store, result: Result) -> list[str]:
    """Return the names of an export's files that its named folder lacks, or holds with other bytes."""
    return [name for name in result.files if not _named_folder_has_file(store, result, name)]


def path_to_show(run_path: str, export_name: str, export_path: str) -> str:
    """Return the folder to show a user for an export: its named folder if that is current, or else `export_path`."""
    named = Path(run_path, named_folder(export_name))
    with suppress(OSError):
        weights = [file.name for file in Path(export_path).iterdir() if file.name.endswith(_WEIGHT_SUFFIXES)]
        has_weights = all((named / name).exists() for name in weights)
        if has_weights and not named.is_symlink() and filecmp.cmp(named / layout.CARD, Path(export_path, layout.CARD)):
            return str(named)
    return export_path


def is_as_written(store: Store, path: str, stored: StoredFile) -> bool:
    """Return whether a file still has the size and hash with which the run wrote it.

    The whole file is read, even from a bucket: weights that were trained further have the same size.
    """
    try:
        check_file(store, path, stored)
    except DamagedError:
        return False
    return True


def _journal_has_moved_on(store: Store, state: RunState) -> bool:
    """Return whether the stored journal has entries that `state` does not include."""
    return store.exists(layout.entry(state.entries + 1))


def _update_named_folder(store: Store, state: RunState, result: Result) -> None:
    """Make one export's named folder hold that export, without deleting any file that exists nowhere else."""
    folder = named_folder(result.work.name)
    if not store.is_local:
        # A bucket has no links. It has a named folder only if a run was copied there from a disk.
        if _path_exists(store, folder) and not _named_folder_holds(store, state, result):
            _remove_duplicates(store, state, folder)
        return
    target = Path(store.location(folder))
    if target.is_dir() and not target.is_symlink() and _named_folder_holds(store, state, result):
        _link_missing(store, result, folder)
    else:
        _replace_named_folder(store, state, result, target)


def _replace_named_folder(store: Store, state: RunState, result: Result, target: Path) -> None:
    """Build a new folder of links, and rename it to `target`. On a cloud drive, build it in place.

    A folder that was there is moved aside, and loses only the files of which the run has another copy.
    """
    aside = f"exports/_{result.work.name}-before-step-{result.work.step}-{uuid.uuid4().hex[:6]}"
    if store.uploads_late:
        # On rclone's mount, the files of a folder that was renamed cannot be read until they have been uploaded.
        _move_aside(target, store.location(aside))
        _link_missing(store, result, named_folder(result.work.name))
    else:
        with scratch_folder(store, result.path) as staged:
            _link_missing(store, result, staged.relative_to(store.url).as_posix())
            _move_aside(target, store.location(aside))
            staged.rename(target)
    if Path(store.location(aside)).is_dir():
        _remove_duplicates(store, state, aside)
        # A file that is left has no duplicate in the run, so it may be somebody's only copy.
        if not store.files(aside):
            store.delete(aside)


def _move_aside(target: Path, aside: str) -> None:
    if target.is_symlink():
        target.unlink()
    elif target.exists():
        target.rename(aside)


def _link_missing(store: Store, result: Result, folder: str) -> None:
    """Link or copy into `folder` each of an export's files that it lacks. Files that are there are left as they are."""
    for name in result.files:
        if not _path_exists(store, f"{folder}/{name}"):
            published = Path(store.location(f"{layout.exported(result.path)}/{name}"))
            # The store links a path if it can. A copy appears whole or not at all.
            store.write(f"{folder}/{name}", published if name.endswith(_WEIGHT_SUFFIXES) else published.read_bytes())


def _path_exists(store: Store, path: str) -> bool:
    """Return whether anything is at a path: on a disk even a broken link, in a bucket any object under it."""
    return os.path.lexists(store.location(path)) if store.is_local else bool(store.names(path))


def _named_folder_holds(store: Store, state: RunState, result: Result) -> bool:
    """Return whether the named folder holds this export and no other, even if the user has edited a small file."""
    folder = named_folder(result.work.name)
    if store.is_local and not Path(store.location(folder)).is_dir():
        return False
    if not all(_named_folder_has_file(store, result, name) for name in result.files if name.endswith(_WEIGHT_SUFFIXES)):
        return False
    if _named_folder_has_file(store, result, layout.CARD):
        return True
    # The card names the step, the format and the scores, so it tells two exports with the same weights apart.
    # A card that matches no export of the run has been edited by the user.
    cards = [other.files[layout.CARD] for other in state.results.values() if layout.CARD in other.files]
    return not any(is_as_written(store, f"{folder}/{layout.CARD}", card) for card in cards)


def _named_folder_has_file(store: Store, result: Result, name: str) -> bool:
    """Return whether the named folder has one of the export's files, as a hard link or with the same bytes."""
    path = f"{named_folder(result.work.name)}/{name}"
    published = f"{layout.exported(result.path)}/{name}"
    with suppress(OSError):
        if store.is_local and Path(store.location(path)).samefile(store.location(published)):
            return True
    return is_as_written(store, path, result.files[name])


def _remove_duplicates(store: Store, state: RunState, folder: str) -> None:
    """Delete each file in `folder` of which an export of this run holds an intact copy."""
    for path in store.files(folder):
        name = path.removeprefix(f"{folder}/")
        for result in state.results.values():
            if name not in result.files:
                continue
            copies = (path, f"{layout.exported(result.path)}/{name}")
            if all(is_as_written(store, copy, result.files[name]) for copy in copies):
                store.delete(path)
                break
