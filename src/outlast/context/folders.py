"""Checkpoints that a loop reports as folders: taking them from the loop for a save, and bringing them back."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from outlast.errors import InputError
from outlast.storage.hashed_files import StoredFile, get_folder
from outlast.storage.local_store import link_or_copy
from outlast.storage.store import Store
from outlast.system import scratch

_HIDDEN_PREFIX = ".outlast-rank-"


class StagedFolder(NamedTuple):
    """What became of the folder that one rank reported."""

    snapshot: Path | None
    """A private copy to store in the background, or None if this rank has no folder to store."""
    taken_by: int
    """The rank that stores this rank's folder."""


def stage(folder: Path | None, keep: bool, save_id: str, rank: int, barrier: Callable[[], object]) -> StagedFolder:
    """Take a snapshot of a reported folder, and remove the folder unless the loop wants to `keep` it.

    Every rank calls this, with or without a folder, after all ranks have written their files. Of the ranks that report
    the same folder, the lowest takes it. `save_id` is a name that no other save has.
    """
    if folder:
        folder = folder.resolve()
        _leave_mark(folder, save_id, rank)
    barrier()

    taken_by = _lowest_marked_rank(folder, save_id, rank) if folder else rank
    snapshot = _take_snapshot(folder, keep) if folder and taken_by == rank else None
    barrier()  # Nothing may be removed until every rank has its snapshot.

    if folder and taken_by == rank and not keep:
        shutil.rmtree(folder, ignore_errors=True)
    elif folder:
        with suppress(OSError):
            for mark in folder.glob(f"{_HIDDEN_PREFIX}*-{rank}"):
                mark.unlink()
    barrier()  # No loop may write to the folder again until it has been removed.
    return StagedFolder(snapshot, taken_by)


def _leave_mark(folder: Path, save_id: str, rank: int) -> None:
    """Create an empty file in a reported folder, by which other ranks can see that this rank shares the folder.

    Comparing paths would not do: nodes can have separate folders under one path, or mount one folder under several.
    """
    if not folder.is_dir() or Path.cwd().is_relative_to(folder):
        fix = "For a URL, report outlast.Location(url)."
        raise InputError(f"The checkpoint {folder} must be a folder of its own. {fix}")
    # Ranks that cannot leave or see a mark each store the folder, which costs only space.
    with suppress(OSError):
        (folder / f"{_HIDDEN_PREFIX}{save_id}-{rank}").touch()


def _lowest_marked_rank(folder: Path, save_id: str, rank: int) -> int:
    """Return the lowest among this rank and the ranks that have left their mark in the folder for this save."""
    marks = folder.glob(f"{_HIDDEN_PREFIX}{save_id}-*")
    return min([rank, *(int(mark.name.rpartition("-")[2]) for mark in marks)])


def _take_snapshot(folder: Path, keep: bool) -> Path:
    """Copy a folder to a temporary place. Hard links do, unless the originals stay where the loop can change them."""
    # The snapshot does not go beside the folder: the loop may be about to delete a temporary folder around both.
    snapshot = scratch.folder() / folder.name
    originals_stay = keep or any(path.is_symlink() for path in folder.rglob("*"))
    copy_file = shutil.copy2 if originals_stay else link_or_copy
    shutil.copytree(folder, snapshot, ignore=shutil.ignore_patterns(f"{_HIDDEN_PREFIX}*"), copy_function=copy_file)
    return snapshot


def fetch(store: Store, path: str, files: Mapping[str, StoredFile], target: Path, reader_id: str) -> None:
    """Copy stored files into the user's folder `target`, so that each file appears there whole or not at all.

    Another rank may be fetching into the same folder, or reading from it already. So the files go first to a hidden
    folder that is named after `reader_id`, and are moved from there.
    """
    target.mkdir(parents=True, exist_ok=True)
    target = target.resolve()
    can_rename_from_parent = os.access(target.parent, os.W_OK) and not target.is_mount()
    partial_parent = target.parent if can_rename_from_parent else target
    partial = partial_parent / f"{_HIDDEN_PREFIX}{reader_id}-{target.name[:100]}"
    try:
        get_folder(store, path, files, partial)
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(partial / name, target / name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
