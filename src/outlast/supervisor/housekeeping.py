"""Deleting what the journal has declared dead, and other chores. Each is safe to repeat."""

import time
from contextlib import suppress
from dataclasses import replace

import psutil

from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.export_links import link_exports
from outlast.runs.maintenance.salvage import is_sealed
from outlast.runs.manifest import files_of, missing_file, read_manifest
from outlast.storage.hashed_files import check_file, read_checked, scratch_folder
from outlast.storage.records import Json
from outlast.storage.store import Store, open_store

_ORPHAN_GRACE_SECONDS = 5


def sweep(store: Store, state: RunState) -> None:
    store.remove_partial_files()
    is_retired = state.parent and state.commits and all(c.attempt for c in (*state.checkpoints, *state.damaged))
    if is_retired and store.names(layout.attempt(0)) and _has_a_successor(store, state):
        store.delete(layout.attempt(0))
    for attempt in state.attempts:
        after_attempt(store, state, attempt)
    after_export(store, state)


def after_attempt(store: Store, state: RunState, attempt: Attempt) -> None:
    for path, step in state.dead_checkpoints(attempt, store.names(layout.checkpoints(attempt.number))).items():
        # A sealed one past the last commit may have a commit that this copy of the journal lacks.
        if not is_sealed(store, path) or (step <= attempt.committed_step and _has_a_successor(store, state)):
            store.delete(path)
    if attempt.outcome != "running":
        store.delete(layout.receipts(attempt.number))


def _has_a_successor(store: Store, state: RunState) -> bool:
    """In a copy whose journal is newer than its other files, a retired checkpoint may be the only one."""
    return bool(state.checkpoints) and not missing_file(store, state.checkpoints[-1])


def after_export(store: Store, state: RunState) -> None:
    """A try that has ended without a whole export, or whose export another has replaced, keeps only its log."""
    kept = {*state.published, *state.unscored_exports.values(), *(started.path for started in state.running)}
    for number in store.names(layout.EXPORT_TRIES):
        if number.isdigit() and int(number) <= state.tries and (path := f"{layout.EXPORT_TRIES}/{number}") not in kept:
            for name in store.names(path):
                if name == "model" or name.startswith("scratch-"):
                    store.delete(f"{path}/{name}")
    link_exports(store, state)


def copy_parent(store: Store, parent: Json, attempt: int = 0) -> CheckpointCommitted:
    """A branch owns a copy of its first checkpoint, so its parent may retire that or be deleted."""
    source, theirs = open_store(parent["run"]), CheckpointCommitted(**parent["checkpoint"])
    ours = replace(theirs, attempt=attempt, due={}, milestone=False, seconds=0, blocked_seconds=0)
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
