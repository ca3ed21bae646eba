"""`outlast gc` and `rm`: deleting from a run that nobody supervises.

Each appends to the journal first. A supervisor that claims the run meanwhile either wins that write, and nothing is
deleted, or finds that the run cannot go on.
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

_MOST_NAMES = 20


@dataclass(frozen=True)
class Freeing:
    journal: Journal
    entries: list[Entry]
    folders: list[str]
    """The folders from which the run's own files go, in order."""
    inventory: Inventory
    what: str
    """Those files, for people."""
    kept: list[str]
    """What stays that might be expected to go, and why."""

    def report(self) -> Json:
        names = self.inventory.foreign_names()
        foreign = [f"{name}, which the run did not write" for name in names[:_MOST_NAMES]]
        if len(names) > _MOST_NAMES:
            foreign.append(f"{len(names) - _MOST_NAMES:,} more files and folders that the run did not write")
        return {"bytes": self.inventory.own_bytes, "what": self.what, "kept": self.kept + foreign}

    def carry_out(self) -> None:
        store = self.journal.store
        try:
            self.journal.check_held()
            for entry in self.entries:
                self.journal.append(entry)
        except FencedError:
            raise InputError(f"{store.url} has just been continued, so nothing was deleted.") from None
        for folder in self.folders:
            if folder == layout.JOURNAL:  # From its end, so that a kill leaves a run that can be removed again.
                for number in range(self.journal.state.entries, 0, -1):
                    store.delete(layout.entry(number))
            for path in self.inventory.deletions(folder):
                store.delete(path)
        if store.is_local:
            with suppress(OSError):  # It goes only if it is empty.
                Path(store.url).rmdir()


def plan_removal(journal: Journal, neighbours: Iterable[str]) -> Freeing:
    """`neighbours` are the locations of runs that might depend on this one without having told it."""
    store, state = journal.store, journal.state
    _refuse_if_live(journal)
    dependents.refuse_if_needed(store, neighbours)
    inventory = take_inventory(store, state)
    checkpoints = {checkpoint.path for checkpoint in (*state.stored, *state.damaged) if not checkpoint.location}
    tries = {*state.published, *state.unscored_exports.values()}
    exports = [path for path in tries if _has_files(inventory, layout.exported(path))]
    what = f"{counted(len(checkpoints), 'checkpoint')}, {counted(len(exports), 'export')}, its scores and its logs"
    steps = [checkpoint.step for checkpoint in state.stored] or [state.step]
    entries: list[Entry] = [CheckpointsFreed(steps)] if state.entries else []
    kept = [f"checkpoint {each.step}: it lies outside the run" for each in state.stored if each.location]
    return Freeing(journal, entries, [dependents.FOLDER, *layout.FOLDERS], inventory, what, kept)


def plan_collection(journal: Journal, neighbours: Iterable[str], everything: bool) -> Freeing:
    """Unless `everything` goes, milestones stay, and so do the best and last weights if no export holds them."""
    store, state = journal.store, journal.state
    _refuse_if_live(journal)
    if not state.ended:
        raise InputError(f"{store.url} is interrupted, and has not ended. Continue it, or remove it with outlast rm.")
    decisive = [each for each in state.stored if each in (ranking.chosen(state), state.checkpoints[-1])]
    irreplaceable = _irreplaceable(store, state, decisive)

    def why_kept(checkpoint: CheckpointCommitted) -> str:
        if checkpoint.location:
            return "it lies outside the run"
        if everything:
            return ""
        return "checkpoint.keep_every keeps it" if checkpoint.milestone else irreplaceable.get(checkpoint.step, "")

    going = [checkpoint for checkpoint in state.stored if not why_kept(checkpoint)]
    staying = {checkpoint.path for checkpoint in (*state.stored, *state.damaged) if checkpoint not in going}
    # Also what a gc that was killed has left. Checkpoints that the journal never listed stay, as everywhere.
    listed = {checkpoint.path for checkpoint in state.checkpoints}
    for attempt in state.attempts:
        dead = state.dead_checkpoints(attempt, store.names(layout.checkpoints(attempt.number)))
        listed |= {path for path, step in dead.items() if step <= attempt.committed_step}
    inventory = take_inventory(store, state, listed - staying)
    folders = sorted(path for path in listed - staying if _has_files(inventory, path))
    if folders:
        dependents.refuse_if_needed(store, neighbours, "/attempts")

    entries: list[Entry] = [CheckpointRetired(checkpoint.step) for checkpoint in going if checkpoint not in decisive]
    what = counted(len(folders), "checkpoint")
    freed = [checkpoint.step for checkpoint in going if checkpoint in decisive]
    if freed:
        entries.append(CheckpointsFreed(freed))
        what += ", after which the run cannot go on"
    lost = [f"step {checkpoint.step}" for checkpoint in going if checkpoint.step in irreplaceable]
    if lost:
        what += f", and the only full weights of {' and '.join(lost)} are gone"
    kept = [f"checkpoint {each.step}: {why_kept(each)}" for each in state.stored if each not in going]
    return Freeing(journal, entries, folders, inventory, what, kept)


def _irreplaceable(store: Store, state: RunState, decisive: list[CheckpointCommitted]) -> dict[int, str]:
    """By step, the checkpoints whose weights are needed and are nowhere else, each with the reason."""
    reasons = {}
    for checkpoint in decisive:
        exports = [result for result in published_exports(state).values() if result.work.step == checkpoint.step]
        faults = []
        for result in exports:
            fault = _why_not_the_weights(store, state, result)
            if not fault:
                break
            faults.append(fault)
        else:
            reasons[checkpoint.step] = "; ".join(["no export holds its weights unquantized", *faults])
    last = state.checkpoint(state.step)
    if last and last.step in reasons and not last.location and missing_file(store, last):
        whole = [checkpoint.step for checkpoint in state.stored if not missing_file(store, checkpoint)]
        if whole:
            reasons.setdefault(whole[-1], f"checkpoint {last.step} lacks files, so this is the last whole one")
    return reasons


def _why_not_the_weights(store: Store, state: RunState, export: Result) -> str:
    """Why the export cannot stand in for its checkpoint's weights. Empty if it can."""
    name = export.work.name
    settings = state.job["exports"][name]
    if settings["format"] == "gguf":
        return f"{name} is a GGUF file, from which no other format can be made"
    if settings["format"] not in ("hf", "adapter"):
        return f"{name} is quantized to {settings['format']}"
    if settings.get("dtype") not in (None, "fp32", state.known.precision):
        return f"{name} is rounded to {settings['dtype']}"
    if may_lack_its_update(state.unmigrated, settings, state.known.precision):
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


def _has_files(inventory: Inventory, folder: str) -> bool:
    return any(path.startswith(f"{folder}/") for path in inventory.own)


def _refuse_if_live(journal: Journal) -> None:
    if journal.state.queued or lease.is_supervised(journal.store, journal.state):
        doing = "queued" if journal.state.queued else "running"
        raise InputError(f"{journal.store.url} is {doing}, so nothing was deleted. End it first, with outlast stop.")
