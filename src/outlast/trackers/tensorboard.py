"""TensorBoard's event files. They hold only current values: what a restart voids is deleted and written anew."""

import io
import math
import time
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from outlast.runs.journal.state import RunState
from outlast.runs.views.status import open_progress
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.trackers import Tracker, files
from outlast.trackers.steps import Steps

# TensorBoard drops a tag's later values when an earlier step comes, and late evals must not do that to the losses.
_TRAIN, _EVALS = f"{files.TENSORBOARD}/train", f"{files.TENSORBOARD}/evals"
_FILE_BYTES = 4 << 20


class TensorBoardFiles(Tracker):
    def __init__(self, store: Store, state: RunState, settings: bool) -> None:
        self._store, self._attempts = store, -1
        self._steps = Steps(store)
        self._train: _EventFile | None = None
        self._evals: _EventFile | None = None
        self._results: dict[int, tuple[str, int]] = {}

    def send(self, state: RunState) -> None:
        if self._attempts != len(state.attempts):
            self._rewind(state)
        stored = open_progress(self._store, state).metrics.get("step", 0)
        rows = self._steps.take(state, max(stored - 1, state.step) if state.attempt else math.inf)
        while batch := list(islice(rows, 1000)):
            if not self._train or self._train.size > _FILE_BYTES:
                self._train = _EventFile(self._store, _TRAIN, f".{self._attempts}.{batch[0]['step']}")
            self._train.add(batch)
        self._send_evals(state)

    def _rewind(self, state: RunState) -> None:
        """Go back to the start of the last file that has no void step before it. A name ends `.ATTEMPTS.FIRST_STEP`."""
        after = -1
        for name in reversed(self._names(_TRAIN)):
            attempts, first = map(int, name.split(".")[-2:])
            self._store.delete(f"{_TRAIN}/{name}")
            if all(first <= attempt.resumes + 1 for attempt in state.attempts[attempts:]):
                after = first - 1
                break
        self._attempts, self._steps, self._train = len(state.attempts), Steps(self._store, after), None

    def _send_evals(self, state: RunState) -> None:
        scored = [r for r in state.results.values() if r.metrics and not r.work.of_export and state.is_current(r.work)]
        current = {result.number: (result.work.name, result.work.step) for result in scored}
        last = dict(sorted(self._results.values()))
        new = (current[number] for number in current.keys() - self._results.keys())
        if not self._evals or self._results.keys() - current.keys() or any(s <= last.get(n, -1) for n, s in new):
            for name in self._names(_EVALS):
                self._store.delete(f"{_EVALS}/{name}")
            self._evals, self._results = _EventFile(self._store, _EVALS, ""), {}
        self._evals.add(
            {f"{r.work.name}/{name}": value for name, value in r.metrics.items()}
            | {"step": r.work.step, "time": r.time}
            for r in sorted(scored, key=lambda result: result.work.step)
            if r.number not in self._results
        )
        self._results = current

    def _names(self, folder: str) -> list[str]:
        return [name for name in self._store.names(folder) if name.startswith("events.out.tfevents.")]


class _EventFile:
    def __init__(self, store: Store, folder: str, suffix: str) -> None:
        self._store, self._path = store, f"{folder}/events.out.tfevents.{time.time_ns()}{suffix}"
        self._data, self.size = io.BytesIO(), 0

    def add(self, rows: Iterable[Json]) -> None:
        if not (events := [_event(row) for row in rows]):
            return
        header = [] if self.size else [Event(wall_time=events[0].wall_time, file_version="brain.Event:2")]
        writer = RecordWriter(self._data)
        for event in chain(header, events):
            writer.write(event.SerializeToString())
        if self._store.is_local and self.size:
            # A running TensorBoard keeps the file open, and would not see one put in its place.
            with Path(self._store.location(self._path)).open("ab") as file:
                file.write(self._data.getvalue()[self.size :])
        else:
            self._store.write(self._path, self._data.getvalue(), durable=False)
        self.size = self._data.tell()


def _event(row: Json) -> Event:
    event = Event(step=row["step"], wall_time=row["time"])
    for name, value in row.items():
        if name not in ("step", "time") and not isinstance(value, str):
            tag = name.encode(errors="replace").decode()
            number = value if value is not None and abs(value) < 3e38 else math.nan
            event.summary.value.add(tag=tag, simple_value=number)
    return event
