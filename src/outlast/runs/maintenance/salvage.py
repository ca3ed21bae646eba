"""Files in a run folder that its journal does not account for, as in a copy that was interrupted or taken live."""

from collections.abc import Iterator

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.manifest import files_of, read_manifest
from outlast.storage.hashed_files import digest
from outlast.storage.store import Store

_STEPS_IN_HINT = 5


def check_journal_is_whole(journal: Journal) -> None:
    """Raise DamagedError if the run folder has files that can only have followed an entry that the journal lacks.

    Entries are numbered, so a hole in the journal is easy to see. A missing end shows only in the files that it led to.
    """
    store = journal.store
    state = journal.state
    # A live run writes an entry before the files that follow from it, so reading on must bring that entry to light.
    while evidence := next(unrecorded_paths(store, state), None):
        next_entry = layout.entry(state.entries + 1)
        if not store.appears(next_entry) or not journal.refresh():
            raise DamagedError(
                f"{store.location(next_entry)} is missing: the journal ends before the entry "
                f"that led to {evidence}. Was a copy interrupted? Nothing is written or deleted until the rest of "
                f"{layout.JOURNAL}/ is restored.{salvage_hint(store, state)}"
            )


def salvage_hint(store: Store, state: RunState) -> str:
    """Return advice, to append to an error, on branching from checkpoints that the journal does not list, if any."""
    steps = sorted(_unlisted_checkpoints(store, state))[-_STEPS_IN_HINT:]
    if not steps:
        return ""
    return (
        f" The folder also holds checkpoints that the journal does not list: {', '.join(map(str, steps))}. "
        f"To go on from one in a new run, add name=<another name> --from {store.url}@<step>."
    )


def salvage_checkpoint(store: Store, state: RunState, step: int) -> CheckpointCommitted | None:
    """Return a commit for the checkpoint at `step` that the journal does not list, or None if there is no usable one.

    The checkpoint's manifest has to be taken on trust, but it still gives a hash for every other file.
    """
    attempt = _unlisted_checkpoints(store, state).get(step)
    if attempt is None:
        return None
    manifest_hash = digest(store.read(f"{layout.checkpoint(attempt, step)}/{layout.MANIFEST}"))
    try:
        files = files_of(read_manifest(store, CheckpointCommitted(attempt, step, manifest_hash)))
    except (ValueError, KeyError):
        return None
    return CheckpointCommitted(attempt, step, manifest_hash, size=sum(file["size"] for file in files.values()))


def has_manifest(store: Store, checkpoint_path: str) -> bool:
    """Return whether a checkpoint's folder has its manifest, which is written only after all its other files."""
    return layout.MANIFEST in store.names(checkpoint_path)


def _unlisted_checkpoints(store: Store, state: RunState) -> dict[int, int]:
    """Find the complete checkpoints that are neither kept nor set aside, and return the last attempt for each step."""
    listed = {checkpoint.path for checkpoint in (*state.checkpoints, *state.damaged)}
    attempt_by_step = {}
    for attempt in _numbers_in(store, "attempts"):
        for step in _numbers_in(store, layout.checkpoints(attempt)):
            path = layout.checkpoint(attempt, step)
            if path not in listed and has_manifest(store, path):
                attempt_by_step[step] = attempt
    return attempt_by_step


def unrecorded_paths(store: Store, state: RunState) -> Iterator[str]:
    """Yield the attempts, tries, leases and checkpoints in the run folder that are newer than the journal's end."""
    for number in _numbers_in(store, "attempts"):
        if number > len(state.attempts):
            yield layout.attempt(number)
    eval_folders = [f"evals/{name}" for name in store.names("evals") if not name.startswith(".")]
    for folder in (layout.EXPORT_TRIES, *eval_folders):
        for number in _numbers_in(store, folder):
            if number > state.tries:
                yield f"{folder}/{number}"
    for claim in _numbers_in(store, "claims"):
        if claim > state.claim and store.read_json(layout.lease(claim)):
            yield layout.lease(claim)
    if state.attempt:
        yield from _unrecorded_checkpoints(store, state.attempt)


def _unrecorded_checkpoints(store: Store, attempt: Attempt) -> Iterator[str]:
    """Yield the open attempt's checkpoints that must have been committed, although the journal does not say so.

    Receipts are deleted only after the commit, so a checkpoint with a manifest and a missing receipt was committed.
    """
    for step in _numbers_in(store, layout.checkpoints(attempt.number)):
        path = layout.checkpoint(attempt.number, step)
        receipts = (layout.receipt(attempt.number, step, rank) for rank in range(attempt.ranks))
        if step > attempt.committed_step and has_manifest(store, path) and not all(map(store.appears, receipts)):
            yield path


def _numbers_in(store: Store, folder: str) -> list[int]:
    """Return the names in a folder that are whole numbers, as numbers in rising order."""
    return sorted(int(name) for name in store.names(folder) if name.isascii() and name.isdigit())
