"""Which runs need another run's files: its branches, and jobs that name it as a model, a teacher or data.

A run that starts leaves a note in the `dependents/` of each run that it reads. So it is found wherever it lies, and
whichever machine or user started it. A note is only a pointer: the dependent's journal says what it needs now.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from outlast.errors import InputError, OutlastError
from outlast.job.paths import Kind, map_paths
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.views.reader import locate
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read

log = logging.getLogger("outlast")
FOLDER = "dependents"
_FOLDER_OF_A_RUN = re.compile(r"/(?=(exports|evals|attempts)/)")


def leave_notes(location: str, job: Json, parent: str | None) -> None:
    """Tell each run that the job reads, and the one that `--from` names, of the run at `location`."""
    needed = {run for _, kind, path in _paths(job) for run in _possible_runs(path, kind)}
    if parent:
        needed.add(locate(re.sub(r"@\d+$", "", parent)))
    for run in sorted(needed):
        try:
            store = open_to_read(run)
            if store.url == location or not store.exists(layout.entry(1)):
                continue
        except OutlastError:  # Set-up reports a path that cannot be read, with its line.
            continue
        note = f"{FOLDER}/{digest(json.dumps([location, store.url]).encode())}.json"
        try:
            if not store.exists(note):
                store.write_json(note, {"run": location, "needs": store.url})
        except OutlastError as error:
            log.warning("%s So whoever may delete %s cannot know that this run needs it.", error, store.url)


def refuse_if_needed(store: Store, neighbours: Iterable[str], part: str = "") -> None:
    """`part` is what would go of the run's folder. `neighbours` are runs to look at though they have left no note."""
    going = PurePosixPath(store.url + part)
    notes = _notes(store)
    for location in sorted({*notes, *neighbours} - {store.url}):
        try:
            needs = list(_needs(Journal.open(open_to_read(location))))
        except (OutlastError, FileNotFoundError) as error:
            if location not in notes:
                continue
            raise InputError(
                f"{location} began from {store.url} and cannot be read, so nothing was deleted: {error}\n"
                f"If it no longer needs this run, delete {store.location(notes[location])}."
            ) from None
        for path, reason in needs:
            if PurePosixPath(path).is_relative_to(going):
                raise InputError(f"{location} {reason}. Nothing was deleted.")


def named_paths(job: Json) -> dict[str, str]:
    """Each path that the job reads, with the key that names it."""
    return {path: key for key, _, path in _paths(job)}


def _notes(store: Store) -> dict[str, str]:
    """The path of each dependent's note, by its location. A copy of a run also has notes about the original."""
    notes = {}
    for name in store.names(FOLDER):
        note = store.read_json(f"{FOLDER}/{name}") if name.endswith(".json") else None
        if isinstance(note, dict) and note.get("needs") == store.url:
            notes[note["run"]] = f"{FOLDER}/{name}"
    return notes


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
    for path, key in named_paths(state.job).items():
        yield path, f"reads it as {key}. Remove that first"


def _paths(job: Json) -> list[tuple[str, Kind, str]]:
    """The key, kind and resolved path of all that a job names, and of the base of an adapter that it names."""
    found: list[tuple[str, Kind, str]] = []

    def note(key: str, kind: Kind, path: str) -> str:
        if not path.startswith("/"):
            found.append((key, kind, path.rstrip("/")))
            return path
        found.append((key, kind, str(Path(path).resolve())))
        if kind == "model":
            with suppress(OSError, ValueError, KeyError, TypeError):
                base = json.loads(Path(path, "adapter_config.json").read_bytes())["base_model_name_or_path"]
                found.append((f"the base of {key}", kind, str((Path(path).parent / base).resolve())))
        return path

    map_paths(job, note)
    return found


def _possible_runs(path: str, kind: Kind) -> Iterator[str]:
    """The locations at which a run would hold that path."""
    if path.startswith("/") or "://" in path:
        if kind == "model":
            yield path
        for slash in _FOLDER_OF_A_RUN.finditer(path):
            yield path[: slash.start()]
