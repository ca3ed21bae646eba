"""Checking every stored hash of a run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from xxhash import xxh3_128

from outlast.errors import DamagedError
from outlast.runs import layout
from outlast.runs.journal.journal import Journal, read_entry
from outlast.runs.journal.migrate import as_first_cached
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.export_links import stale_links
from outlast.runs.maintenance.salvage import check_journal_is_whole
from outlast.runs.manifest import files_of, read_manifest
from outlast.runs.views.status import stored_progress
from outlast.storage.hashed_files import Stored, check_file, read_checked
from outlast.storage.metric_columns import columns_path, to_columns
from outlast.storage.store import Store
from outlast.storage.streams import SEGMENT_BYTES, rows_in, segment_number, segments


def verify(store: Store) -> list[str]:
    """What is wrong; nothing, for an intact run."""
    last = max((int(name[:8]) for name in store.names(layout.JOURNAL) if name[:8].isdigit()), default=0)
    problems = [problem for number in range(1, last + 1) for problem in _failure(partial(read_entry, store, number))]
    if problems:
        return problems
    journal = Journal.open(store)
    problems = _failure(partial(check_journal_is_whole, journal))
    problems += [problem for attempt in journal.state.attempts for problem in _damaged_metrics(store, attempt)]
    problems += stale_links(store, journal.state)
    found = list(_damage(store, journal.state))
    # A live run retires checkpoints while they are being read.
    journal.refresh()
    retired = {path for path, _ in found if "/checkpoints/" in path} - {
        checkpoint.path for checkpoint in (*journal.state.stored, *journal.state.damaged)
    }
    return problems + [problem for path, problem in found if path not in retired]


def _damage(store: Store, state: RunState) -> Iterator[tuple[str, str]]:
    folders: list[tuple[str, dict[str, Stored]]] = []
    for checkpoint in (*state.damaged, *state.stored):
        try:
            folders.append((checkpoint.path, files_of(read_manifest(store, checkpoint))))
        except DamagedError as error:
            yield checkpoint.path, str(error)
    for result in state.results.values():
        folders.append((layout.exported(result.path), result.files))
        if rows := result.score.get("rows"):
            folder, _, name = layout.rows(result.path, result.work.name).rpartition("/")
            folders.append((folder, {name: rows}))
    if prompts := state.known.trained_prompts:
        reading = partial(read_checked, store, layout.trained_prompts(prompts), prompts)
        yield from ((layout.PROMPTS, text) for text in _failure(reading))
    for folder, files in folders:
        for name, stored in files.items():
            yield from ((folder, text) for text in _failure(partial(check_file, store, f"{folder}/{name}", stored)))


def _damaged_metrics(store: Store, attempt: Attempt) -> Iterator[str]:
    """An attempt's progress has a hash of the rows stored by then. The rest are checked for form."""
    folder, hasher, size, last_step = layout.metrics(attempt.number), xxh3_128(), 0, -1
    stored = (attempt.progress or stored_progress(store, attempt.number)).metrics_file
    paths = segments(store, folder)
    for number, path in enumerate(paths, 1):
        if segment_number(path) != number:
            yield f"{store.location(folder)}/{number:06d}.jsonl is missing"
            return
        data = store.read(path)
        steps = [row["step"] for row in rows_in(data) if isinstance(row, dict) and isinstance(row.get("step"), int)]
        if len(steps) != data.count(b"\n") or data[-1:] != b"\n" or (path != paths[-1] and len(data) < SEGMENT_BYTES):
            yield f"{store.location(path)} is cut short, or has a line that is not a row of metrics"
            return
        with suppress(FileNotFoundError):
            forms = (to_columns(form(data)) for form in (bytes, as_first_cached))
            if len(data) >= SEGMENT_BYTES and store.read(columns_path(path)) not in forms:
                yield f"{store.location(columns_path(path))}, a cache that may be deleted, differs from {path}"
        hasher.update(data[: max(0, stored["size"] - size)] if stored else b"")
        size, last_step = size + len(data), steps[-1]
    if last_step < attempt.committed_step:
        yield f"{store.location(folder)} lacks the rows up to step {attempt.committed_step}"
    elif stored and hasher.hexdigest() != stored["hash"]:
        yield f"{store.location(paths[0] if len(paths) == 1 else folder)} has the wrong hash"


def _failure(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except DamagedError as error:
        return [str(error)]
    return []
