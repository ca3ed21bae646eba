"""Files in a run folder that its journal does not account for, as in a copy that was interrupted or taken live."""

from collections.abc import Iterator

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.manifest import files_of, read_manifest
from outlast.storage.hashed_files import digest
from outlast.storage.store import Store


def check_journal_is_whole(journal: Journal) -> None:
    """Entries are numbered, so a hole shows. That the last ones are gone shows only in what they led to."""
    store, state = journal.store, journal.state
    # An entry is written before the files that follow from it, so a live run's appear in this order too.
    while evidence := next(_unrecorded(store, state), None):
        if not store.appears(layout.entry(state.entries + 1)) or not journal.refresh():
            raise DamagedError(
                f"{store.location(layout.entry(state.entries + 1))} is missing: the journal ends before the entry "
                f"that led to {evidence}. Was a copy interrupted? Nothing is written or deleted until the rest of "
                f"{layout.JOURNAL}/ is restored.{salvage_hint(store, state)}"
            )


def salvage_hint(store: Store, state: RunState) -> str:
    steps = ", ".join(str(step) for step in sorted(unlisted_checkpoints(store, state))[-5:])
    return steps and (
        f" The folder also holds checkpoints that the journal does not list: {steps}. To go on from one in a new run, "
        f"add name=<another name> --from {store.url}@<step>."
    )


def unlisted_checkpoints(store: Store, state: RunState) -> dict[int, int]:
    """For each step with a sealed checkpoint that is neither kept nor set aside, the last attempt that made one."""
    listed = {checkpoint.path for checkpoint in (*state.checkpoints, *state.damaged)}
    return {
        step: attempt
        for attempt in _numbered(store, "attempts")
        for step in _numbered(store, layout.checkpoints(attempt))
        if (path := layout.checkpoint(attempt, step)) not in listed and is_sealed(store, path)
    }


def salvaged(store: Store, state: RunState, step: int) -> CheckpointCommitted | None:
    """An unlisted checkpoint, on the word of its own manifest, which still has a hash for every file."""
    if (attempt := unlisted_checkpoints(store, state).get(step)) is None:
        return None
    manifest = store.read(f"{layout.checkpoint(attempt, step)}/{layout.MANIFEST}")
    try:
        files = files_of(read_manifest(store, CheckpointCommitted(attempt, step, digest(manifest), size=0)))
    except (ValueError, KeyError):
        return None
    return CheckpointCommitted(attempt, step, digest(manifest), sum(file["size"] for file in files.values()))


def is_sealed(store: Store, checkpoint_path: str) -> bool:
    return layout.MANIFEST in store.names(checkpoint_path)


def _unrecorded(store: Store, state: RunState) -> Iterator[str]:
    yield from (layout.attempt(n) for n in _numbered(store, "attempts") if n > len(state.attempts))
    for folder in (layout.EXPORT_TRIES, *(f"evals/{name}" for name in store.names("evals") if name[0] != ".")):
        yield from (f"{folder}/{n}" for n in _numbered(store, folder) if n > state.tries)
    leases = (layout.lease(n) for n in _numbered(store, "claims") if n > state.claim)
    yield from (lease for lease in leases if store.read_json(lease))
    if attempt := state.attempt:
        # Receipts outlast their manifest until the commit is in the journal.
        for step in _numbered(store, layout.checkpoints(attempt.number)):
            path = layout.checkpoint(attempt.number, step)
            receipts = (layout.receipt(attempt.number, step, rank) for rank in range(attempt.ranks))
            if step > attempt.committed_step and is_sealed(store, path) and not all(map(store.appears, receipts)):
                yield path


def _numbered(store: Store, folder: str) -> list[int]:
    return sorted(int(name) for name in store.names(folder) if name.isascii() and name.isdigit())
