"""Reported folders: out of the loop's hands, and back. Several ranks may report the same one."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from outlast.errors import InputError
from outlast.storage.hashed_files import Stored, get_folder
from outlast.storage.local_store import link_or_copy
from outlast.storage.store import Store
from outlast.system import scratch

_OURS = ".outlast-rank-"


def stage(
    folder: Path | None, keep: bool, save: str, rank: int, barrier: Callable[[], object]
) -> tuple[Path | None, int]:
    """Move a folder away, or if it is to be kept, copy it. Every rank calls this once all have written their files.

    Of the ranks that share a folder the lowest takes it. Returns the staged folder, if this rank took one, and which
    rank took this rank's. `save` is a name that no other save has.
    """
    staged, taker = None, rank
    if folder:
        folder = folder.resolve()
        if not folder.is_dir() or Path.cwd().is_relative_to(folder):
            fix = "For a URL, report outlast.Location(url)."
            raise InputError(f"The checkpoint {folder} must be a folder of its own. {fix}")
        # A path says nothing: nodes have folders of their own under one, and mount one folder under several.
        # Ranks that cannot leave or see a mark each take a copy, which costs only space.
        with suppress(OSError):
            (folder / f"{_OURS}{save}-{rank}").touch()
    barrier()
    if folder:
        taker = min([rank, *(int(mark.name.rpartition("-")[2]) for mark in folder.glob(f"{_OURS}{save}-*"))])
        if taker == rank:
            staged = _snapshot(folder, keep)
    # Nothing is removed until every rank has what it takes, and no loop writes again until it is removed.
    barrier()
    if folder and not keep and taker == rank:
        shutil.rmtree(folder, ignore_errors=True)
    elif folder:
        with suppress(OSError):
            for mark in folder.glob(f"{_OURS}*-{rank}"):
                mark.unlink()
    barrier()
    return staged, taker


def _snapshot(folder: Path, keep: bool) -> Path:
    # Not beside the folder: the loop may be about to delete a temporary folder around it.
    staged = scratch.folder() / folder.name
    stays = keep or any(path.is_symlink() for path in folder.rglob("*"))
    ignore = shutil.ignore_patterns(f"{_OURS}*")
    return shutil.copytree(folder, staged, ignore=ignore, copy_function=shutil.copy2 if stays else link_or_copy)


def fetch(store: Store, path: str, files: Mapping[str, Stored], target: Path, reader: str) -> None:
    """Each file appears whole, since another rank may be fetching into `target` too, or reading from it already."""
    target.mkdir(parents=True, exist_ok=True)
    target = target.resolve()
    is_movable = os.access(target.parent, os.W_OK) and not target.is_mount()
    partial = (target.parent if is_movable else target) / f"{_OURS}{reader}-{target.name[:100]}"
    try:
        get_folder(store, path, files, partial)
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(partial / name, target / name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
