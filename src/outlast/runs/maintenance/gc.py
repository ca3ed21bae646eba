"""`outlast gc` and `outlast rm`: deleting files from a run that nobody supervises.

Both append to the journal before they delete. If a supervisor claims the run meanwhile, it either wins that write, and
nothing is deleted, or it finds in the journal that the run cannot continue.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outlast.errors import DamagedError, InputError
from outlast.runs import layout, lease, ranking
from outlast.runs.journal.entries import CheckpointCommitted, CheckpointRetired, CheckpointsFreed, Entry
from outlast.runs.journal.journal import FencedError, Journal
from outlast.runs.journal.migrate import may_lack_its_update
from outlast.runs.journal.state import Result, RunState
from outlast.runs.maintenance import dependents
from outlast.runs.maintenance.export_links import differing_files, named_folder
from outlast.runs.maintenance.own_files import Inventory, take_inventory
from outlast.runs.manifest import missing_file
from outlast.runs.views.status import published_exports
from outlast.storage.hashed_files import check_file
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.text import counted

_FOREIGN_NAMES_SHOWN = 20


@dataclass(frozen=True)
class DeletionPlan:
    """What `gc` or `rm` would delete from a run. Making a plan changes nothing."""

    journal: Journal
    entries: list[Entry]
    """The entries that make the files unreachable, to be appended before anything is deleted."""
    folders: list[str]
    """The folders from which to delete the run's own files, in order."""
    inventory: Inventory
    what: str
    """A description of those files, for people."""
    kept: list[str]
    """What stays although the user might expect it to go, each with the reason."""

    def report(self) -> Json:
        """Return the `bytes` that the plan frees, `what` it deletes, and what is `kept`, including others' files."""
        names = self.inventory.foreign_names()
        foreign = [f"{name}, which the run did not write" for name in names[:_FOREIGN_NAMES_SHOWN]]
        if len(names) > _FOREIGN_NAMES_SHOWN:
            foreign.append(f"{len(names) - _FOREIGN_NAMES_SHOWN:,} more files and folders that the run did not write")
        return {"bytes": self.inventory.own_bytes, "what": self.what, "kept": self.kept + foreign}

    def carry_out(self) -> None:
        """Append the plan's entries, then delete its files. Deletes nothing if the run has changed since the plan."""
        store = self.journal.store
        try:
            self.journal.check_held()
            for entry in self.entries:
                self.journal.append(entry)
        except FencedError:
            raise InputError(f"{store.url} has just been continued, so nothing was deleted.") from None
        for folder in self.folders:
            if folder == layout.JOURNAL:
                # Delete from the end, so that a kill leaves a shorter but valid run, which can be removed again.
                for number in range(self.journal.state.entries, 0, -1):
                    store.delete(layout.entry(number))
            for path in self.inventory.deletions(folder):
                store.delete(path)
        if store.is_local:
            with suppress(OSError):  # The run folder goes only if it is empty.
                Path(store.url).rmdir()


def plan_removal(journal: Journal, neighbours: Iterable[str]) -> DeletionPlan:
    """Plan `outlast rm`: deleting every file that a run wrote. Raises InputError if the run is live, or is needed.

    `neighbours` are the locations of runs that might depend on this run without having left it a note.
    """
    store = journal.store
    state = journal.state
    _refuse_if_live(journal)
    _refuse_if_unrepaired(journal)
    dependents.refuse_if_needed(store, neighbours)
    inventory = take_inventory(store, state)
    checkpoints = {checkpoint.path for checkpoint in (*state.stored, *state.damaged) if not checkpoint.location}
    export_tries = {*state.published, *state.unscored_exports.values()}
    exports = [path for path in export_tries if inventory.has_own_files_in(layout.exported(path))]
    what = f"{counted(len(checkpoints), 'checkpoint')}, {counted(len(exports), 'export')}, its scores and its logs"
    # Even with no checkpoint, an entry is needed: it fences off a supervisor that starts meanwhile.
    steps = [checkpoint.step for checkpoint in state.stored] or [state.step]
    entries: list[Entry] = [CheckpointsFreed(steps)] if state.entries else []
    outside = [checkpoint for checkpoint in state.stored if checkpoint.location]
    kept = [f"checkpoint {checkpoint.step}: it lies outside the run" for checkpoint in outside]
    return DeletionPlan(journal, entries, [dependents.FOLDER, *layout.FOLDERS], inventory, what, kept)


def plan_collection(journal: Journal, neighbours: Iterable[str], everything: bool) -> DeletionPlan:
    """Plan `outlast gc`: deleting an ended run's checkpoints. Raises InputError if it has not ended, or is needed.

    Unless `everything` is to go, milestones stay, and so do the best and the last checkpoint if no export holds their
    weights. `neighbours` are the locations of runs that might depend on this run without having left it a note.
    """
    store = journal.store
    state = journal.state
    _refuse_if_live(journal)
    _refuse_if_unrepaired(journal)
    if not state.ended:
        raise InputError(f"{store.url} is interrupted, and has not ended. Continue it, or remove it with outlast rm.")
    chosen = ranking.checkpoint_to_ship(state)
    best_and_last = [checkpoint for checkpoint in state.stored if checkpoint in (chosen, state.checkpoints[-1])]
    irreplaceable = _irreplaceable(store, state, best_and_last)

    going = []
    kept = []
    for checkpoint in state.stored:
        if reason := _reason_to_keep(checkpoint, irreplaceable, everything):
            kept.append(f"checkpoint {checkpoint.step}: {reason}")
        else:
            going.append(checkpoint)

    staying = {checkpoint.path for checkpoint in (*state.stored, *state.damaged) if checkpoint not in going}
    candidates = _once_committed_paths(store, state) - staying
    inventory = take_inventory(store, state, candidates)
    folders = sorted(path for path in candidates if inventory.has_own_files_in(path))
    if folders:
        dependents.refuse_if_needed(store, neighbours, "/attempts")

    # The best and the last checkpoint are freed and not retired, so that `status` can still name them.
    retired_steps = [checkpoint.step for checkpoint in going if checkpoint not in best_and_last]
    freed_steps = [checkpoint.step for checkpoint in going if checkpoint in best_and_last]
    entries: list[Entry] = [CheckpointRetired(step) for step in retired_steps]
    what = counted(len(folders), "checkpoint")
    if freed_steps:
        entries.append(CheckpointsFreed(freed_steps))
        what += ", after which the run cannot go on"
    if lost := [f"step {checkpoint.step}" for checkpoint in going if checkpoint.step in irreplaceable]:
        what += f", and the only full weights of {' and '.join(lost)} are gone"
    return DeletionPlan(journal, entries, folders, inventory, what, kept)


def _reason_to_keep(checkpoint: CheckpointCommitted, irreplaceable: dict[int, str], everything: bool) -> str:
    """Return why `gc` leaves a checkpoint, or an empty string if `gc` deletes it."""
    if checkpoint.location:
        return "it lies outside the run"
    if everything:
        return ""
    if checkpoint.milestone:
        return "checkpoint.keep_every keeps it"
    return irreplaceable.get(checkpoint.step, "")


def _once_committed_paths(store: Store, state: RunState) -> set[str]:
    """Return the folders of the kept checkpoints, and of retired ones whose files are left, as after a killed `gc`.

    Checkpoints that the journal never listed are not included, so they are never deleted.
    """
    paths = {checkpoint.path for checkpoint in state.checkpoints}
    for attempt in state.attempts:
        dead = state.dead_checkpoints(attempt, store.names(layout.checkpoints(attempt.number)))
        paths |= {path for path, step in dead.items() if step <= attempt.committed_step}
    return paths


def _irreplaceable(store: Store, state: RunState, best_and_last: list[CheckpointCommitted]) -> dict[int, str]:
    """Return the steps of the checkpoints whose weights are needed and exist nowhere else, each with the reason."""
    reasons = {}
    for checkpoint in best_and_last:
        if reason := _why_no_export_replaces(store, state, checkpoint):
            reasons[checkpoint.step] = reason
    last = state.checkpoint(state.step)
    if last and last.step in reasons and not last.location and missing_file(store, last):
        whole_steps = [checkpoint.step for checkpoint in state.stored if not missing_file(store, checkpoint)]
        if whole_steps:
            reasons.setdefault(whole_steps[-1], f"checkpoint {last.step} lacks files, so this is the last whole one")
    return reasons


def _why_no_export_replaces(store: Store, state: RunState, checkpoint: CheckpointCommitted) -> str:
    """Return why no published export holds a checkpoint's full weights, or an empty string if an export does."""
    faults = []
    for export in published_exports(state).values():
        if export.work.step == checkpoint.step:
            fault = _why_export_lacks_weights(store, state, export)
            if not fault:
                return ""
            faults.append(fault)
    return "; ".join(["no export holds its weights unquantized", *faults])


def _why_export_lacks_weights(store: Store, state: RunState, export: Result) -> str:
    """Return why an export cannot stand in for its checkpoint's weights, or an empty string if it can."""
    name = export.work.name
    settings = state.job["exports"][name]
    if settings["format"] == "gguf":
        return f"{name} is a GGUF file, from which no other format can be made"
    if settings["format"] not in ("hf", "adapter"):
        return f"{name} is quantized to {settings['format']}"
    if settings.get("dtype") not in (None, "fp32", state.metadata.precision):
        return f"{name} is rounded to {settings['dtype']}"
    if may_lack_its_update(state.unmigrated, settings, state.metadata.precision):
        return f"{name} may have lost a small update to rounding (repeat outlast run to write it again)"
    try:
        for file, stored in export.files.items():
            check_file(store, f"{layout.exported(export.path)}/{file}", stored)
    except DamagedError as error:
        return str(error)
    # A folder that was moved away shares its bytes with the run's copy, and its new owner may overwrite them.
    if store.is_local and differing_files(store, export):
        return f"{named_folder(name)} has been moved or changed"
    return ""


def _refuse_if_unrepaired(journal: Journal) -> None:
    """Raise InputError if a cloud drive holds, in the place of the next entry, a file that is not that entry."""
    store = journal.store
    path = layout.entry(journal.state.entries + 1)
    if not store.uploads_late or not store.exists(path):
        return
    try:
        journal.check_held()
    except FencedError:
        return  # It is a real entry, for which `carry_out` refuses.
    raise InputError(
        f"{store.location(path)} did not reach the drive whole, so nothing was deleted. Repeat outlast run, which "
        "repairs the run; or, to be rid of it, delete its folder yourself."
    )


def _refuse_if_live(journal: Journal) -> None:
    """Raise InputError if the run is queued or has a live supervisor."""
    if journal.state.queued or lease.is_supervised(journal.store, journal.state):
        activity = "queued" if journal.state.queued else "running"
        raise InputError(f"{journal.store.url} is {activity}, so nothing was deleted. End it first, with outlast stop.")
