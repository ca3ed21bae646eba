"""Writing a run's metrics as TensorBoard's event files.

The files hold only current values. When a restart discards some steps, their files are deleted and written again.
"""

import io
import math
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from outlast.runs.journal.state import Result, RunState
from outlast.runs.views.status import open_progress
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.trackers import Tracker, files
from outlast.trackers.steps import StepReader

# TensorBoard drops a tag's later values when an earlier step arrives. Evals finish late, so they have a folder of their
# own, where they cannot do that to the training losses.
_TRAIN_FOLDER = f"{files.TENSORBOARD}/train"
_EVALS_FOLDER = f"{files.TENSORBOARD}/evals"
_FILE_BYTES = 4 << 20
_MAX_FLOAT32 = 3e38


class TensorBoardFiles(Tracker):
    """The tracker that writes event files into the run folder."""

    def __init__(self, store: Store, state: RunState, settings: bool) -> None:
        self._store = store
        self._attempt_count = -1
        """How many attempts the run had when the training files were last checked."""
        self._steps = StepReader(store)
        self._train_file: _EventFile | None = None
        self._evals_file: _EventFile | None = None
        self._written_evals: dict[int, tuple[str, int]] = {}
        """The eval's name and the step of each result in the evals' file, by the result's number."""

    def send(self, state: RunState) -> None:
        if self._attempt_count != len(state.attempts):
            self._rewind(state)
        self._send_steps(state)
        self._send_evals(state)

    def _rewind(self, state: RunState) -> None:
        """Delete the newest training files, back to one whose earlier steps all survived the run's restarts.

        Writing then begins again at that file's first step. A file's name ends in `.ATTEMPTS.FIRST_STEP`: the number of
        attempts that the run had when the file was begun, and the first step in the file.
        """
        last_kept_step = -1
        for name in reversed(self._event_file_names(_TRAIN_FOLDER)):
            attempt_count, first_step = map(int, name.split(".")[-2:])
            self._store.delete(f"{_TRAIN_FOLDER}/{name}")
            later_attempts = state.attempts[attempt_count:]
            if all(first_step <= attempt.resumes + 1 for attempt in later_attempts):
                last_kept_step = first_step - 1
                break
        self._attempt_count = len(state.attempts)
        self._steps = StepReader(self._store, last_kept_step)
        self._train_file = None

    def _send_steps(self, state: RunState) -> None:
        """Append the metrics of new training steps. The newest step of a live attempt is held back: it may grow."""
        newest_step = open_progress(self._store, state).metrics.get("step", 0)
        last_complete_step = max(newest_step - 1, state.step) if state.attempt else math.inf
        rows = self._steps.read_through(state, last_complete_step)
        while batch := list(islice(rows, 1000)):
            if not self._train_file or self._train_file.size > _FILE_BYTES:
                suffix = f".{self._attempt_count}.{batch[0]['step']}"
                self._train_file = _EventFile(self._store, _TRAIN_FOLDER, suffix)
            self._train_file.append(batch)

    def _send_evals(self, state: RunState) -> None:
        """Append the scores of new evals of checkpoints, or write all scores again if appending would not be right."""
        results = [
            result
            for result in state.results.values()
            if result.metrics and not result.work.of_export and state.is_current(result.work)
        ]
        current_evals = {result.number: (result.work.name, result.work.step) for result in results}
        if not self._evals_file or not self._can_append(current_evals):
            for name in self._event_file_names(_EVALS_FOLDER):
                self._store.delete(f"{_EVALS_FOLDER}/{name}")
            self._evals_file = _EventFile(self._store, _EVALS_FOLDER, suffix="")
            self._written_evals = {}
        unwritten = [result for result in results if result.number not in self._written_evals]
        unwritten.sort(key=lambda result: result.work.step)
        self._evals_file.append(map(_eval_row, unwritten))
        self._written_evals = current_evals

    def _can_append(self, current_evals: dict[int, tuple[str, int]]) -> bool:
        """Return whether every written result still stands, and each new result is later than its eval's last one."""
        if self._written_evals.keys() - current_evals.keys():
            return False
        last_step_of_eval = dict(sorted(self._written_evals.values()))
        new_evals = [current_evals[number] for number in current_evals.keys() - self._written_evals.keys()]
        return all(step > last_step_of_eval.get(name, -1) for name, step in new_evals)

    def _event_file_names(self, folder: str) -> list[str]:
        return [name for name in self._store.names(folder) if name.startswith("events.out.tfevents.")]


class _EventFile:
    """One event file. Its bytes are also kept in memory, since a file in a bucket can only be written whole."""

    def __init__(self, store: Store, folder: str, suffix: str) -> None:
        self._store = store
        self._path = f"{folder}/events.out.tfevents.{time.time_ns()}{suffix}"
        self._content = io.BytesIO()
        self.size = 0

    def append(self, rows: Iterable[Json]) -> None:
        """Store one event for each row of metrics."""
        events = [_to_event(row) for row in rows]
        if not events:
            return
        if not self.size:
            events.insert(0, Event(wall_time=events[0].wall_time, file_version="brain.Event:2"))
        writer = RecordWriter(self._content)
        for event in events:
            writer.write(event.SerializeToString())
        if self._store.is_local and self.size:
            # A running TensorBoard keeps the file open, and would not see another file put in its place.
            with Path(self._store.location(self._path)).open("ab") as file:
                file.write(self._content.getvalue()[self.size :])
        else:
            self._store.write(self._path, self._content.getvalue(), durable=False)
        self.size = self._content.tell()


def _eval_row(result: Result) -> Json:
    """Return an eval's result as a row of metrics, each named `EVAL/METRIC`."""
    scores = {f"{result.work.name}/{name}": value for name, value in result.metrics.items()}
    return scores | {"step": result.work.step, "time": result.time}


def _to_event(row: Json) -> Event:
    """Return a row's numbers as TensorBoard scalars. A value that is missing or too large for float32 becomes NaN."""
    event = Event(step=row["step"], wall_time=row["time"])
    for name, value in row.items():
        if name in ("step", "time") or isinstance(value, str):
            continue
        tag = name.encode(errors="replace").decode()
        is_representable = value is not None and abs(value) < _MAX_FLOAT32
        event.summary.value.add(tag=tag, simple_value=value if is_representable else math.nan)
    return event
