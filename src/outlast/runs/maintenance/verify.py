"""Checking every stored hash of a run, for `outlast verify`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.bundle.stored_files import damaged_stored_files
from outlast.runs.journal.entries import Files
from outlast.runs.journal.journal import Journal, read_entry
from outlast.runs.journal.migrate import without_null_metrics
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.export_links import stale_links
from outlast.runs.maintenance.salvage import check_journal_is_whole
from outlast.runs.manifest import files_of, read_manifest
from outlast.runs.views.status import stored_progress
from outlast.storage.hashed_files import check_file, read_checked
from outlast.storage.metric_columns import columns_path, to_columns
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, rows_in, segment_number, segments


class _Damage(NamedTuple):
    """A message about a damaged file, and the folder of the run that the file belongs to."""

    folder: str
    problem: str


def verify(store: Store) -> list[str]:
    """Return a message for each thing that is wrong with a run's files. An intact run gives an empty list."""
    # With a damaged journal, nothing else can be judged.
    if problems := _journal_problems(store):
        return problems
    journal = Journal.open(store)
    problems = _damage_found_by(partial(check_journal_is_whole, journal))
    for attempt in journal.state.attempts:
        problems += _metrics_problems(store, attempt)
    problems += stale_links(store, journal.state)
    problems += damaged_stored_files(store, journal.state.job)
    damage = list(_damaged_files(store, journal.state))
    # A live run retires and deletes checkpoints while they are being read, and that is no damage.
    journal.refresh()
    still_listed = {checkpoint.path for checkpoint in (*journal.state.stored, *journal.state.damaged)}
    for folder, problem in damage:
        if "/checkpoints/" not in folder or folder in still_listed:
            problems.append(problem)
    return problems


def _journal_problems(store: Store) -> list[str]:
    """Return a message for each journal entry, up to the last one there, that is missing or has the wrong checksum."""
    numbers = [int(name[:8]) for name in store.names(layout.JOURNAL) if name[:8].isdigit()]
    problems = []
    for number in range(1, max(numbers, default=0) + 1):
        problems += _damage_found_by(partial(read_entry, store, number))
    return problems


def _damaged_files(store: Store, state: RunState) -> Iterator[_Damage]:
    """Read every file whose hash the journal or a manifest gives, and yield those that are missing or differ."""
    folders: list[tuple[str, Files]] = []
    for checkpoint in (*state.damaged, *state.stored):
        try:
            folders.append((checkpoint.path, files_of(read_manifest(store, checkpoint))))
        except DamagedError as error:
            yield _Damage(checkpoint.path, str(error))
    for result in state.results.values():
        folders.append((layout.exported(result.path), result.files))
        for path, stored in result.score_files.items():
            folder, _, name = path.rpartition("/")
            folders.append((folder, {name: stored}))
    if prompts_hash := state.metadata.trained_prompts:
        read_prompts = partial(read_checked, store, layout.trained_prompts(prompts_hash), prompts_hash)
        for problem in _damage_found_by(read_prompts):
            yield _Damage(layout.PROMPTS, problem)
    for folder, files in folders:
        for name, stored in files.items():
            for problem in _damage_found_by(partial(check_file, store, f"{folder}/{name}", stored)):
                yield _Damage(folder, problem)


def _metrics_problems(store: Store, attempt: Attempt) -> Iterator[str]:
    """Yield what is wrong with an attempt's stream of metrics.

    The attempt's last progress has a hash of the rows that were stored by then. Later rows are checked only for form.
    """
    folder = layout.metrics(attempt.number)
    expected = (attempt.progress or stored_progress(store, attempt.number)).metrics_file
    bytes_to_hash = expected["size"] if expected else 0
    hasher = xxh3_128()
    last_step = -1
    paths = segments(store, folder)
    for number, path in enumerate(paths, 1):
        if segment_number(path) != number:
            yield f"{store.location(folder)}/{number:06d}.jsonl is missing"
            return
        data = store.read(path)
        steps = [row["step"] for row in rows_in(data) if isinstance(row, dict) and isinstance(row.get("step"), int)]
        has_only_whole_rows = len(steps) == data.count(b"\n") and data.endswith(b"\n")
        is_full = len(data) >= SEGMENT_BYTES
        if not has_only_whole_rows or (path != paths[-1] and not is_full):
            yield f"{store.location(path)} is cut short, or has a line that is not a row of metrics"
            return
        if is_full and _has_wrong_columns(store, path, data):
            yield f"{store.location(columns_path(path))}, a cache that may be deleted, differs from {path}"
        hasher.update(data[:bytes_to_hash])
        bytes_to_hash = max(0, bytes_to_hash - len(data))
        last_step = steps[-1]
    if last_step < attempt.committed_step:
        gap = f"{store.location(folder)} lacks the rows up to step {attempt.committed_step}"
        yield f"{gap}. That can leave a gap in the curves, and harms no checkpoint or export"
    elif expected and hasher.hexdigest() != expected["hash"]:
        yield f"{store.location(paths[0] if len(paths) == 1 else folder)} has the wrong hash"


def _has_wrong_columns(store: Store, segment_path: str, segment: bytes) -> bool:
    """Return whether a segment has a cache of columns that neither this release nor an earlier one would make of it."""
    try:
        cached = store.read(columns_path(segment_path))
    except FileNotFoundError:
        return False
    return cached != to_columns(segment) and cached != to_columns(without_null_metrics(segment))


def _damage_found_by(check: Callable[[], object]) -> list[str]:
    """Run a check, and return the message of its DamagedError in a list, or an empty list if it passes."""
    try:
        check()
    except DamagedError as error:
        return [str(error)]
    return []
