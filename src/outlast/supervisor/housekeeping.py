"""Deleting what the journal has declared dead, and other chores. Each is safe to repeat."""

import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from outlast.runs import layout
from outlast.runs.entries import CheckpointCommitted, Json
from outlast.runs.hashed_files import check_file, read_checked, scratch_folder
from outlast.runs.manifest import files_of, read_manifest
from outlast.runs.state import Attempt, RunState
from outlast.runs.status import exports
from outlast.runs.store import Store, open_store

_ORPHAN_GRACE_SECONDS = 5


def sweep(store: Store, state: RunState) -> None:
    if state.parent and state.commits and not any(c.attempt == 0 for c in (*state.checkpoints, *state.damaged)):
        store.delete(layout.attempt(0))
    for attempt in state.attempts:
        after_attempt(store, state, attempt)
    for number in store.names("exports/_tries"):
        if number.isdigit() and int(number) <= state.tries:
            after_try(store, state, layout.try_folder("export", "", int(number)))


def after_attempt(store: Store, state: RunState, attempt: Attempt) -> None:
    for path in state.dead_checkpoints(attempt, store.names(f"{layout.attempt(attempt.number)}/checkpoints")):
        store.delete(path)
    if attempt.outcome != "running":
        store.delete(layout.receipts(attempt.number))


def after_try(store: Store, state: RunState, path: str) -> None:
    """An export that was not published loses its files and keeps its log. A published one gets its link."""
    if not path.startswith("exports/") or any(started.path == path for started in state.running):
        return
    if path not in state.published:
        for name in store.names(path):
            if name == "model" or name.startswith("scratch-"):
                store.delete(f"{path}/{name}")
    for result in exports(state) if store.is_local else ():
        link, target = Path(store.location(f"exports/{result.work.name}")), layout.exported(path)
        if result.path == path and result.state == "completed" and (link.is_symlink() or not link.exists()):
            with suppress(OSError):  # only a convenience, which some file systems cannot give
                new = link.with_name(f"_link-{uuid.uuid4().hex}")
                new.symlink_to(target.removeprefix("exports/"))
                new.replace(link)


def copy_parent(store: Store, parent: Json) -> CheckpointCommitted:
    """A branch owns a copy of its first checkpoint, so its parent may retire that or be deleted."""
    source, theirs = open_store(parent["run"]), CheckpointCommitted(**parent["checkpoint"])
    ours = replace(theirs, attempt=0, due={}, milestone=False, seconds=0, blocked_seconds=0)
    for name, stored in files_of(read_manifest(source, theirs)).items():
        with scratch_folder(store, layout.attempt(0)) as folder:
            check_file(source, f"{theirs.path}/{name}", stored, copy_to=folder / "file")
            store.write(f"{ours.path}/{name}", folder / "file")
    manifest = read_checked(source, f"{theirs.path}/{layout.MANIFEST}", theirs.manifest_hash)
    store.write(f"{ours.path}/{layout.MANIFEST}", manifest)
    return ours


def end_orphans(attempt: Attempt) -> None:
    """Ranks exit when they lose their supervisor, after a save in flight. One that is stuck would keep its device."""
    orphans = []
    for pid in attempt.pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # Process ids are used again, but not by another of our workers between these two journal entries.
            is_ours = any(word.startswith("outlast.workers") for word in process.cmdline())
            if is_ours and attempt.started - 2 < process.create_time() < attempt.pids_known + 2:
                orphans.append(process)
    deadline = time.monotonic() + _ORPHAN_GRACE_SECONDS
    for process in orphans:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
            process.kill()
