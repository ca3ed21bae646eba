"""Continuing a run on a cloud drive, such as Colab's Google Drive, after the machine that wrote it has gone.

Such a mount uploads late and in any order. What it leaves is not the folder of any one moment: an entry may be there
without the files that it publishes, files without their entry, and a deletion without what replaced the deleted file.
Recovery makes of that a folder which an ordinary crash could have left.
"""

import logging
import posixpath
import uuid
from collections.abc import Iterator
from pathlib import Path

from outlast.errors import DamagedError, InputError
from outlast.runs import layout, lease
from outlast.runs.journal.entries import CheckpointCommitted, Files, UploadsLost, Warned
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.export_links import named_folder
from outlast.runs.maintenance.own_files import take_inventory
from outlast.runs.maintenance.salvage import unrecorded_paths
from outlast.runs.manifest import files_of, missing_file, read_receipt
from outlast.runs.views.status import published_exports
from outlast.storage.hashed_files import check_size
from outlast.storage.store import Store
from outlast.system.files import folder_locked

log = logging.getLogger("outlast")
UPLOAD_SECONDS = 600
"""How much later in training a checkpoint is taken to have been uploaded. No mount says when it really has."""


def spare_steps(state: RunState) -> set[int]:
    """Return the steps of the checkpoints to keep in case the newer ones never reach the drive: at most two.

    One is the newest that has had `UPLOAD_SECONDS` to get there, or else the oldest. The other will take its place.
    """
    seconds = {checkpoint.step: _training_seconds(state, checkpoint) for checkpoint in state.checkpoints}
    uploaded = [step for step in seconds if seconds[step] <= seconds[state.step] - UPLOAD_SECONDS]
    spare = max(uploaded, default=min(seconds))
    successors = [step for step in seconds if seconds[step] >= seconds[spare] + UPLOAD_SECONDS]
    return {spare, *successors[:1]}


def _training_seconds(state: RunState, checkpoint: CheckpointCommitted) -> float:
    """Return for how long the run had trained, over all its attempts, when it saved a checkpoint."""
    earlier_attempts = [attempt for attempt in state.attempts if attempt.number < checkpoint.attempt]
    return sum(attempt.seconds for attempt in earlier_attempts) + checkpoint.seconds


def recover_from_disconnect(store: Store) -> None:
    """Make a run's folder agree with its journal again, if uploads were lost. This is safe to repeat.

    Whatever lies beyond the journal's last intact entry is moved to `set-aside/`. An entry then takes back the
    checkpoints and results that lack files, so that the supervisor makes them again.
    """
    if not store.names():
        return
    with folder_locked(Path(store.url)):
        entry_files = store.names(layout.JOURNAL)
        journal = Journal(store)  # A snapshot could hide a hole before it.
        journal.refresh()
        state = journal.state
        if lease.is_here(state.holder) and lease.is_supervised(store, state):
            return
        if state.claim and not state.ended:
            log.warning("Checking which of the run's files reached the drive. That can take a minute.")
        # Each look for a missing file waits a while, which gives a machine that is still uploading time to show itself.
        lost = _lost_uploads(store, state)
        strays = _stray_paths(store, state)
        if store.names(layout.JOURNAL) != entry_files:
            raise InputError(f"{store.url} is being written by another command. End that first.")
        _set_aside(store, strays)
        if not state.claim:
            if strays:
                log.warning("The journal's first entry was among those that were lost, so the run starts again.")
            return
        if state.attempt:
            # A rank's word that it has finished may have arrived without its last checkpoint.
            store.delete(layout.exit_reports(layout.attempt(state.attempt.number)))
        _remove_empty_copies(store, state)
        if lost:
            lease.leave(store, state.claim)  # The entry opens the run again, and its last holder may live on.
            journal.append(lost)
            journal.append(Warned("lost uploads", _lost_uploads_text(lost, state)))


def _lost_uploads(store: Store, state: RunState) -> UploadsLost | None:
    """Return the entry that takes back the checkpoints and results which lack files, or None if none is needed."""
    if state.freed or not state.claim:
        return None
    in_the_run = [checkpoint for checkpoint in state.checkpoints if not checkpoint.location]
    lost_steps = [checkpoint.step for checkpoint in in_the_run if missing_file(store, checkpoint)]
    exports = list(published_exports(state).values())
    lost_results = [export for export in exports if _lacks_files(store, export.files, layout.exported(export.path))]
    has_completed = state.ended is not None and state.ended.state == "completed"
    if has_completed and exports and lost_steps and not lost_results:
        # The run has delivered its models, and its user may have deleted the checkpoints to make room.
        return None
    steps_with_a_model = {0, *(checkpoint.step for checkpoint in in_the_run)} - set(lost_steps)
    for result in state.results.values():
        can_be_made_again = result.work.step in steps_with_a_model and state.is_current(result.work)
        if can_be_made_again and _lacks_files(store, result.score_files):
            lost_results.append(result)
    if not lost_steps and not lost_results:
        return None
    return UploadsLost(lost_steps, [result.work.id for result in lost_results])


def _lacks_files(store: Store, files: Files, folder: str = "") -> bool:
    """Return whether one of the listed files is missing from the run or from `folder`, or has another size."""
    try:
        for name, stored in files.items():
            check_size(store, posixpath.join(folder, name), stored["size"])
    except DamagedError:
        return True
    return False


def _stray_paths(store: Store, state: RunState) -> list[str]:
    """Return the files and folders that followed from entries beyond the journal's end, those entries first."""
    if not state.entries:
        # Only the look of its files says that this is a run's folder at all.
        has_begun = any(unrecorded_paths(store, state)) or any(_numbered_after(store, layout.JOURNAL, 0))
        if not has_begun or take_inventory(store, state).foreign:
            return []
        return [name for name in store.names() if name in layout.FOLDERS and name != layout.SET_ASIDE]
    strays = [*_numbered_after(store, layout.JOURNAL, state.entries)]
    if strays:
        store.appears(layout.entry(state.entries + 1))
    strays += _numbered_after(store, layout.SNAPSHOTS, state.entries)
    strays += _numbered_after(store, "claims", state.claim)
    if state.attempt:
        strays += _unfinished_saves(store, state.attempt)
    return strays + list(unrecorded_paths(store, state))


def _numbered_after(store: Store, folder: str, last_number: int) -> Iterator[str]:
    """Yield the paths in a folder whose names, without `.json`, are numbers above `last_number`."""
    for name in store.names(folder):
        number = name.removesuffix(".json")
        if number.isascii() and number.isdigit() and int(number) > last_number:
            yield f"{folder}/{name}"


def _unfinished_saves(store: Store, attempt: Attempt) -> Iterator[str]:
    """Yield each receipt that arrived without its files, and its checkpoint, which a supervisor would else commit."""
    folder = layout.receipts(attempt.number)
    for name in store.names(folder):
        step = name.partition("-")[0]
        if not step.isdigit() or int(step) <= attempt.committed_step:
            continue
        checkpoint = layout.checkpoint(attempt.number, int(step))
        receipt = read_receipt(store, f"{folder}/{name}")
        if not receipt or _lacks_files(store, files_of([receipt.contents]), checkpoint):
            yield checkpoint
            yield f"{folder}/{name}"


def _set_aside(store: Store, paths: list[str]) -> None:
    """Move those of the paths that exist to a new folder under `set-aside/`, since their numbers will be used again."""
    folder = f"{layout.SET_ASIDE}/{uuid.uuid4().hex[:8]}"
    for path in paths:
        source = Path(store.location(path))
        target = Path(store.location(f"{folder}/{path}"))
        if source.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
    if paths:
        log.warning(
            "Some of the run's files never reached the drive. Those that are of no use without them are now in %s, "
            "which you may delete.",
            store.location(folder),
        )


def _remove_empty_copies(store: Store, state: RunState) -> None:
    """Delete the files of each `exports/<name>` whose names arrived without their bytes, so they are copied again."""
    for name, export in published_exports(state).items():
        folder = named_folder(name)
        for path, file in store.files(folder).items():
            if not file.size and path.removeprefix(f"{folder}/") in export.files:
                store.delete(path)


def _lost_uploads_text(lost: UploadsLost, state: RunState) -> str:
    """Return the warning about lost uploads, given the run's state after they have been taken back."""
    sentences = ["Some files had not reached the drive when the run's machine went away."]
    if lost.steps:
        steps = ", ".join(map(str, lost.steps))
        sentences.append(f"The checkpoints of step {steps} were lost, and the run went on from step {state.step}.")
    if lost.results:
        sentences.append("The evals and exports that lacked files were made again.")
    return " ".join(sentences)
