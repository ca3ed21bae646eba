"""Deleting files that the journal has made unreachable, and the supervisor's other chores. Each is safe to repeat."""

from dataclasses import replace

from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.export_links import link_exports
from outlast.runs.maintenance.own_files import take_inventory
from outlast.runs.maintenance.salvage import has_manifest
from outlast.runs.manifest import files_of, missing_file, read_manifest
from outlast.storage.hashed_files import check_file, read_checked, scratch_folder
from outlast.storage.records import Json
from outlast.storage.store import Store, open_store
from outlast.system.processes import find_process, kill_after_grace

_ORPHAN_GRACE_SECONDS = 5
_CLOCK_TOLERANCE_SECONDS = 2


def clean_run(store: Store, state: RunState) -> None:
    """Delete all that earlier supervisors would have deleted had they lived: partial files, checkpoints and exports."""
    store.remove_partial_files()
    parent_copy = layout.attempt(0)
    if _has_retired_parent_copy(state) and store.names(parent_copy) and _is_latest_whole(store, state):
        _delete_own_files(store, state, parent_copy)
    for attempt in state.attempts:
        clean_attempt(store, state, attempt)
    clean_exports(store, state)


def clean_attempt(store: Store, state: RunState, attempt: Attempt) -> None:
    """Delete an attempt's unfinished and retired checkpoints, and its receipts once it has ended."""
    for path, step in state.dead_checkpoints(attempt, store.names(layout.checkpoints(attempt.number))).items():
        # A whole checkpoint past the last commit stays: it may have a commit that this copy of the journal lacks.
        if not has_manifest(store, path) or (step <= attempt.committed_step and _is_latest_whole(store, state)):
            _delete_own_files(store, state, path)
    if attempt.outcome != "running":
        store.delete(layout.receipts(attempt.number))


def clean_exports(store: Store, state: RunState) -> None:
    """Delete all but the logs of export tries that were cut short or replaced, and link the published exports."""
    kept_paths = {*state.published, *state.unscored_exports.values(), *(started.path for started in state.running)}
    for number in store.names(layout.EXPORT_TRIES):
        path = f"{layout.EXPORT_TRIES}/{number}"
        if not number.isdigit() or int(number) > state.tries or path in kept_paths:
            continue
        for name in store.names(path):
            if name == "model" or name.startswith("scratch-"):
                store.delete(f"{path}/{name}")
    link_exports(store, state)


def _delete_own_files(store: Store, state: RunState, folder: str) -> None:
    """Delete a folder with a checkpoint in it, except for the files that somebody else has put there."""
    for path in take_inventory(store, state, [folder]).deletions(folder):
        # Where other files stay, so does the manifest, by which the next clean-up tells that they are not the run's.
        if not path.endswith(f"/{layout.MANIFEST}"):
            store.delete(path)


def _has_retired_parent_copy(state: RunState) -> bool:
    """Return whether a branch no longer lists the copy of its parent's checkpoint, which counts as attempt 0's."""
    if not state.parent or not state.commits:
        return False
    return all(checkpoint.attempt != 0 for checkpoint in (*state.checkpoints, *state.damaged))


def _is_latest_whole(store: Store, state: RunState) -> bool:
    """Return whether the latest checkpoint has all its files.

    In a copy of a run whose journal is newer than its other files, a retired checkpoint may be the only whole one.
    """
    return bool(state.checkpoints) and not missing_file(store, state.checkpoints[-1])


def copy_parent(store: Store, parent: Json, attempt: int = 0) -> CheckpointCommitted:
    """Copy the checkpoint that a branch starts from into the branch, and return the entry that commits the copy.

    The parent may then retire that checkpoint, or be deleted.
    """
    parent_store = open_store(parent["run"])
    original = CheckpointCommitted(**parent["checkpoint"])
    copy = replace(original, attempt=attempt, due={}, milestone=False, seconds=0, blocked_seconds=0)
    for name, stored in files_of(read_manifest(parent_store, original)).items():
        with scratch_folder(store, layout.attempt(0)) as folder:
            check_file(parent_store, f"{original.path}/{name}", stored, copy_to=folder / "file")
            store.write(f"{copy.path}/{name}", folder / "file")
    manifest = read_checked(parent_store, f"{original.path}/{layout.MANIFEST}", original.manifest_hash)
    store.write(f"{copy.path}/{layout.MANIFEST}", manifest)
    return copy


def end_orphans(attempt: Attempt) -> None:
    """Wait briefly for the ranks of a dead supervisor's attempt on this machine, and kill any that remain.

    Ranks exit when they lose their supervisor, after a save in flight. One that is stuck would keep its device.
    """
    # Process ids are used again, but not by another of our workers between these two journal entries.
    started_after = attempt.started - _CLOCK_TOLERANCE_SECONDS
    started_before = attempt.pids_known + _CLOCK_TOLERANCE_SECONDS
    found = [find_process(pid, "outlast.workers", started_after, started_before) for pid in attempt.pids]
    kill_after_grace([process for process in found if process], _ORPHAN_GRACE_SECONDS)
