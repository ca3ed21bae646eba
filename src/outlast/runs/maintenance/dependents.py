"""Finding the runs that need another run's files: its branches, and jobs that name it as a model, a teacher or data.

A run that starts leaves a note in the `dependents/` folder of each run that it reads. So it is found wherever it lies,
and whichever machine or user started it. A note is only a pointer: the dependent's journal says what it needs now.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from outlast.errors import InputError, OutlastError
from outlast.job.paths import PathKind, map_paths
from outlast.runs import layout
from outlast.runs.journal.journal import Journal
from outlast.runs.views.reader import locate
from outlast.storage.hashed_files import digest
from outlast.storage.records import Json
from outlast.storage.store import Store, open_to_read

log = logging.getLogger("outlast")
FOLDER = "dependents"
_SLASH_AFTER_A_RUN = re.compile(r"/(?=(exports|evals|attempts)/)")
_UNSTARTED_BRANCH = "is a branch of it that has not yet copied its first checkpoint. Let that start, or remove it"


class _Input(NamedTuple):
    """A path or URL that a job reads, and the setting that names it."""

    key: str
    kind: PathKind
    path: str


def leave_notes(location: str, job: Json, parent: str | None) -> None:
    """Tell each run whose files the job reads, and its `parent` from `--from`, that the run at `location` needs it.

    A note that cannot be written gives only a warning.
    """
    needed = {run for job_input in _inputs_of(job) for run in _possible_runs(job_input)}
    if parent:
        needed.add(locate(re.sub(r"@\d+$", "", parent)))
    for run in sorted(needed):
        try:
            store = open_to_read(run)
            if store.url == location or not store.exists(layout.entry(1)):
                continue
        except OutlastError:  # Set-up reports a path that cannot be read, with its line in the job.
            continue
        note = f"{FOLDER}/{digest(json.dumps([location, store.url]).encode())}.json"
        try:
            if not store.exists(note):
                store.write_json(note, {"run": location, "needs": store.url})
        except OutlastError as error:
            log.warning("%s So whoever may delete %s cannot know that this run needs it.", error, store.url)


def refuse_if_needed(store: Store, neighbours: Iterable[str], subfolder: str = "") -> None:
    """Raise InputError if another run still needs a file of this run, or of its `subfolder`, such as `/attempts`.

    The runs that left a note are asked, and so are `neighbours`. A run that left a note and cannot be read is assumed
    to need this one.
    """
    to_delete = PurePosixPath(store.url + subfolder)
    notes = _read_notes(store)
    for location in sorted({*notes, *neighbours} - {store.url}):
        try:
            needs = list(_needs_of(Journal.open(open_to_read(location))))
        except (OutlastError, FileNotFoundError) as error:
            if location not in notes:
                continue
            raise InputError(
                f"{location} began from {store.url} and cannot be read, so nothing was deleted: {error}\n"
                f"If it no longer needs this run, delete {store.location(notes[location])}."
            ) from None
        for path, reason in needs:
            if PurePosixPath(path).is_relative_to(to_delete):
                raise InputError(f"{location} {reason}. Nothing was deleted.")


def named_paths(job: Json) -> dict[str, str]:
    """Return each path that a job reads, mapped to the key of the setting that names it."""
    return {job_input.path: job_input.key for job_input in _inputs_of(job)}


def _read_notes(store: Store) -> dict[str, str]:
    """Return the path of the note that each dependent run left in this run, by the dependent's location."""
    notes = {}
    for name in store.names(FOLDER):
        note = store.read_json(f"{FOLDER}/{name}") if name.endswith(".json") else None
        # A copy of a run also has the notes that were meant for the original.
        if isinstance(note, dict) and note.get("needs") == store.url:
            notes[note["run"]] = f"{FOLDER}/{name}"
    return notes


def _needs_of(journal: Journal) -> Iterator[tuple[str, str]]:
    """Yield each path outside a run that the run may yet read, with words that give the reason and the way out."""
    state = journal.state
    if state.parent and not state.commits:
        yield f"{state.parent['run']}/attempts", _UNSTARTED_BRANCH
    if state.queued and not state.commits:
        for parent in _parents_in_requests(journal.store):
            yield f"{parent}/attempts", _UNSTARTED_BRANCH
    for path, key in named_paths(state.job).items():
        yield path, f"reads it as {key}. Remove that first"


def _parents_in_requests(store: Store) -> Iterator[str]:
    """Yield the runs that a queued run's requests to its scheduler name as its parent. Its journal has none yet."""
    for folder in (layout.SLURM, layout.REQUESTS):
        for name in store.names(folder):
            request = store.read_json(f"{folder}/{name}") if name.endswith(".json") else None
            if request and request.get("parent"):
                yield request["parent"].rpartition("@")[0]


def _inputs_of(job: Json) -> list[_Input]:
    """Return all that a job reads, with local paths resolved. For a LoRA adapter, that includes its base model."""
    inputs = []

    def collect(key: str, kind: PathKind, path: str) -> str:
        if not path.startswith("/"):
            inputs.append(_Input(key, kind, path.rstrip("/")))
            return path
        inputs.append(_Input(key, kind, str(Path(path).resolve())))
        if kind == "model":
            with suppress(OSError, ValueError, KeyError, TypeError):
                base = json.loads(Path(path, "adapter_config.json").read_bytes())["base_model_name_or_path"]
                inputs.append(_Input(f"the base of {key}", kind, str((Path(path).parent / base).resolve())))
        return path

    map_paths(job, collect)
    return inputs


def _possible_runs(job_input: _Input) -> Iterator[str]:
    """Yield each location that, if a run were there, would make the job's input a part of that run."""
    path = job_input.path
    if not path.startswith("/") and "://" not in path:
        return
    if job_input.kind == "model":
        yield path  # A run's own folder may be given as a model.
    for slash in _SLASH_AFTER_A_RUN.finditer(path):
        yield path[: slash.start()]
