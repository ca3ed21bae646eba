"""`outlast gc` and `rm`: deleting from a run that nobody supervises.

Each appends to the journal first. A supervisor that claims the run meanwhile either wins that write, and nothing is
deleted, or finds that the run cannot go on.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from outlast.errors import InputError, OutlastError
from outlast.job.paths import Kind, map_paths
from outlast.runs import layout, lease, ranking
from outlast.runs.entries import CheckpointCommitted, CheckpointRetired, CheckpointsFreed, Entry
from outlast.runs.journal import FencedError, Journal
from outlast.runs.records import Json
from outlast.runs.state import RunState
from outlast.runs.status import published_exports
from outlast.runs.store import Store, open_to_read
from outlast.text import counted


@dataclass(frozen=True)
class Freeing:
    journal: Journal
    entries: list[Entry]
    paths: list[str]
    what: str
    """Those paths, for people."""
    kept: list[str]
    """What stays that might be expected to go, and why."""

    def report(self) -> Json:
        size = sum(self.journal.store.total_size(path) for path in self.paths)
        return {"bytes": size, "what": self.what, "kept": self.kept}

    def carry_out(self) -> None:
        store = self.journal.store
        try:
            self.journal.check_held()
            for entry in self.entries:
                self.journal.append(entry)
        except FencedError:
            raise InputError(f"{store.url} has just been continued, so nothing was deleted.") from None
        for path in self.paths:
            if path == layout.JOURNAL:  # From its end, so that a kill leaves a run that can be removed again.
                for number in range(self.journal.state.entries, 0, -1):
                    store.delete(layout.entry(number))
            store.delete(path)


def plan_removal(journal: Journal, others: Iterable[str]) -> Freeing:
    """`others` are the locations of the runs that might depend on this one."""
    store, state = journal.store, journal.state
    _refuse_if_live(journal)
    _refuse_if_needed(store, others, "")
    names = store.names()
    steps = [checkpoint.step for checkpoint in state.stored]
    held = f"{counted(len(steps), 'checkpoint')}, {counted(len(_published(state)), 'export')}, its scores and its logs"
    foreign = [f"{name}, which is not the run's" for name in names if name not in layout.FOLDERS]
    paths = [name for name in layout.FOLDERS if name in names]
    return Freeing(journal, [CheckpointsFreed(steps or [state.step])], paths, held, foreign)


def plan_collection(journal: Journal, others: Iterable[str], everything: bool) -> Freeing:
    """Unless `everything` goes, milestones stay, and so do weights that no export holds."""
    store, state = journal.store, journal.state
    _refuse_if_live(journal)
    if not state.ended:
        raise InputError(f"{store.url} is interrupted, and has not ended. Continue it, or remove it with outlast rm.")
    decisive = [each for each in (ranking.chosen(state), *state.checkpoints[-1:]) if each]

    def why_kept(checkpoint: CheckpointCommitted) -> str:
        if checkpoint.location:
            return "it lies outside the run"
        if checkpoint.milestone and not everything:
            return "checkpoint.keep_every keeps it"
        is_model = checkpoint in decisive[:1] and checkpoint.step not in _published(state).values()
        return "no export holds its weights" if is_model and not everything else ""

    going = [checkpoint for checkpoint in state.stored if not why_kept(checkpoint)]
    staying = {checkpoint.path for checkpoint in (*state.stored, *state.damaged) if checkpoint not in going}
    # Also what a gc that was killed has left. Checkpoints that the journal never listed stay, as everywhere.
    listed = {checkpoint.path for checkpoint in state.checkpoints}
    for attempt in state.attempts:
        dead = state.dead_checkpoints(attempt, store.names(layout.checkpoints(attempt.number)))
        listed |= {path for path, step in dead.items() if step <= attempt.committed_step}
    paths = sorted(path for path in listed - staying if store.names(path))
    if paths:
        _refuse_if_needed(store, others, "/attempts")
    freed = [checkpoint.step for checkpoint in going if checkpoint in decisive]
    entries: list[Entry] = [CheckpointRetired(checkpoint.step) for checkpoint in going if checkpoint not in decisive]
    what = counted(len(paths), "checkpoint") + ", after which the run cannot go on or be branched" * bool(freed)
    kept = [f"checkpoint {each.step}: {why_kept(each)}" for each in state.stored if each not in going]
    return Freeing(journal, [*entries, *[CheckpointsFreed(freed)] * bool(freed)], paths, what, kept)


def _published(state: RunState) -> dict[str, int]:
    return {name: result.work.step for name, result in published_exports(state).items()} if state.claim else {}


def _refuse_if_live(journal: Journal) -> None:
    if journal.state.queued or lease.is_supervised(journal.store, journal.state):
        doing = "queued" if journal.state.queued else "running"
        raise InputError(f"{journal.store.url} is {doing}, so nothing was deleted. End it first, with outlast stop.")


def _refuse_if_needed(store: Store, others: Iterable[str], part: str) -> None:
    """`part` is what would go of the run's folder."""
    going = PurePosixPath(store.url + part)
    for location in others:
        with suppress(OutlastError, FileNotFoundError):
            needs = list(_needs(Journal.open(open_to_read(location)))) if location != store.url else []
            if reason := next((why for path, why in needs if PurePosixPath(path).is_relative_to(going)), None):
                break
    else:
        return
    raise InputError(f"{location} {reason}, so nothing was deleted.")


def _needs(journal: Journal) -> Iterator[tuple[str, str]]:
    """The paths outside a run that it would read again, each with the reason and the way out."""
    store, state = journal.store, journal.state
    unstarted = "is a branch of it that has not yet copied its first checkpoint. Let that start, or remove it"
    if state.parent and not state.commits:
        yield f"{state.parent['run']}/attempts", unstarted
    for folder in (layout.SLURM, layout.REQUESTS) if state.queued and not state.commits else ():
        for name in store.names(folder):
            if name.endswith(".json") and (parent := (store.read_json(f"{folder}/{name}") or {}).get("parent")):
                yield f"{parent.rpartition('@')[0]}/attempts", unstarted
    if state.parent and state.job["model"] and not state.trained and not any(each.attempt for each in state.stored):
        # A checkpoint of version 0.1.0 does not say which rows it has seen.
        yield state.parent["run"], "is a branch of it with no checkpoint of its own yet. Continue that, or remove it"
    yield from named_paths(state.job)


def named_paths(job: Json) -> list[tuple[str, str]]:
    found = []

    def note(key: str, _kind: Kind, path: str) -> str:
        found.append(
            (open_to_read(path).url if path.startswith("/") else path, f"reads it as {key}. Remove that first")
        )
        return path

    map_paths(job, note)
    return found
