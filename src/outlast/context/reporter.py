"""Storing metrics and progress. A report only joins a queue; a thread of rank 0 turns it into numbers and stores it."""

import math
import numbers
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from outlast.checkpoint.arrays import is_array
from outlast.context.watchdog import Watchdog
from outlast.devices.hardware import hardware_of
from outlast.errors import InputError
from outlast.runs import layout
from outlast.runs.journal.messages import Progress
from outlast.storage.polling import intervals
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import StreamWriter, rename_reserved

T = TypeVar("T")
_SPEED_SAMPLES = 30


def snapshot_metrics(metrics: Mapping[str, Any]) -> Json:
    """Check reported metrics, and return copies that later steps cannot change.

    A tensor stays a tensor on its device, since reading its value would make the loop wait for the device.
    """
    return {name: _copy_metric(name, value) for name, value in dict(metrics).items()}


def _copy_metric(name: object, value: Any) -> Any:
    """Return a copy of one metric's value. Raises InputError unless it is None, text or a single number."""
    if not isinstance(name, str):
        raise InputError(f"The metric name {name!r} is not text.")
    if value is None or isinstance(value, float | int | str):
        return value
    if not is_array(value) and not isinstance(value, numbers.Real):
        fix = "Report numbers, text or one-element tensors."
        raise InputError(f"The metric {name} is a {type(value).__name__}. {fix}")
    if math.prod(getattr(value, "shape", ())) != 1:
        fix = "Reduce it to one number, as with .mean()."
        raise InputError(f"The metric {name} has shape {list(value.shape)}. {fix}")
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if is_array(value) else float(value)


def as_numbers(metrics: Json) -> Json:
    """Return metrics with each one-element array replaced by its Python number. This waits for the device."""
    return {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}


class _Report(NamedTuple):
    """One call of `report`, waiting to be stored."""

    step: int
    time: float
    metrics: Json

    def as_row(self) -> Json:
        """Return the row to store. A metric named `time`, or a `step` that is not the report's, gets an underscore."""
        metrics = as_numbers(self.metrics)
        if metrics.get("step") == self.step:
            del metrics["step"]
        return {"step": self.step, **rename_reserved(metrics, ("step", "time")), "time": self.time}


class Reporter:
    """Keeps a rank's step, times and facts. On rank 0 it also stores them, and the metrics, in background threads."""

    def __init__(self, store: Store, attempt: int, rank: int, watchdog: Watchdog, device: torch.device) -> None:
        self._store = store
        self._attempt = attempt
        self._watchdog = watchdog
        self._device = device
        self._is_writer = rank == 0
        self._metrics_stream = StreamWriter(store, layout.metrics(attempt), durable=True, columns=True)
        self._rollouts_stream = StreamWriter(store, layout.rollouts(attempt), durable=True)
        self._queued_reports: deque[_Report] = deque()
        self._queued_rollouts: deque[Json] = deque()
        self._speed_samples: deque[Json] = deque(maxlen=_SPEED_SAMPLES)
        self._latest_metrics: Json = {}
        self._flush_lock = threading.Lock()
        self._progress_lock = threading.Lock()
        self._began_unix_time: float | None = None
        self.began: float | None = None
        """When the first step began, on the monotonic clock."""
        self.step = 0
        self.last_step: float | None = None
        """The step that the loop has named as its last, or infinity while it has only passed `last=False`."""
        self.blocked_seconds = 0.0
        """The time for which the loop has waited for saves."""
        self.stepping_seconds = 0.0
        """The time up to the last report, without those waits."""
        self._scoring_seconds = 0.0
        self._seconds_at_pause: float | None = None
        """The training time at which the ranks paused for evals, for as long as they are paused."""
        self.facts: Json = {}
        """What this attempt has recorded. Another thread reads it, so replace the dict and never change it in place."""
        self.phases: dict[str, float] = {}
        self.error: BaseException | None = None
        """What made a background write fail, for the training thread to raise."""
        if self._is_writer:
            # Two threads, so that a slow or failing write of metrics does not silence the signs of life.
            self._start_repeating(self.flush, intervals(store).metrics)
            self._start_repeating(self._write_progress, intervals(store).progress)

    def begin(self) -> None:
        """Note that set-up is over, and start counting training time."""
        self._began_unix_time = time.time()
        self.began = time.monotonic()

    @property
    def seconds(self) -> float:
        """The attempt's training time so far, which is 0 during set-up."""
        if (seconds_at_pause := self._seconds_at_pause) is not None:
            return seconds_at_pause
        return 0 if self.began is None else time.monotonic() - self.began - self._scoring_seconds

    @contextmanager
    def paused_for_evals(self) -> Iterator[None]:
        """Stop the training clock within the block, and tell the supervisor that rank 0 is ready for tries."""
        paused_at = time.monotonic()
        self._seconds_at_pause = self.seconds
        if self._is_writer:
            self._write_progress()
        yield
        if self.began is not None:
            self._scoring_seconds += time.monotonic() - paused_at
        self._seconds_at_pause = None
        self._speed_samples = deque(maxlen=_SPEED_SAMPLES)

    def add(self, step: int, metrics: Json) -> None:
        """Note that a step has been reported, and on rank 0 queue its metrics to be stored."""
        self.step = step
        self.stepping_seconds = self.seconds - self.blocked_seconds
        if self._is_writer:
            self._queued_reports.append(_Report(step, time.time(), metrics))

    def add_rollouts(self, step: int, rows: list[Json]) -> None:
        """On rank 0, queue a step's sampled answers to be stored."""
        if self._is_writer and rows:
            self._queued_rollouts.append({"step": step, "rows": rows})

    def flush(self) -> None:
        """Store the queued rollouts and metrics. Any thread may call this."""
        with self._flush_lock:
            self._rollouts_stream.write(_drain(self._queued_rollouts))
            rows = [report.as_row() for report in _drain(self._queued_reports)]
            self._metrics_stream.write(rows)
            # This must follow the write: trackers take the metrics up to the latest step in `progress` to be stored.
            if rows:
                self._note_stored_rows(rows)

    def _note_stored_rows(self, rows: list[Json]) -> None:
        """Update the latest value of each metric, and the samples from which the speed is measured."""
        # With one sample a flush, the speed is smoothed over many seconds however short the steps are.
        if not self._speed_samples:
            self._speed_samples.append(rows[0])
        self._speed_samples.append(rows[-1])
        latest = dict(self._latest_metrics)
        for row in rows[-20:]:
            latest.update(row)
        self._latest_metrics = latest

    def progress(self) -> Progress:
        """Return the attempt's current progress, which is what the supervisor and `outlast status` are told."""
        step_seconds, tokens_per_second = self._measure_speed()
        return Progress(
            time=time.time(),
            step=self.step,
            beat=self._watchdog.beat,
            facts=self.facts,
            metrics_file=self._metrics_stream.stored,
            phases=dict(self.phases),
            peak_memory=hardware_of(self._device).peak_memory(),
            began=self._began_unix_time,
            seconds=self.seconds,
            metrics=self._latest_metrics,
            stepping_seconds=self.stepping_seconds,
            blocked_seconds=self.blocked_seconds,
            scoring_seconds=self._scoring_seconds,
            awaits_evals=self._seconds_at_pause is not None,
            last_step=None if self.last_step == math.inf else self.last_step,
            step_seconds=step_seconds,
            tokens_per_second=tokens_per_second,
        )

    def _measure_speed(self) -> tuple[float | None, float | None]:
        """Return the recent seconds a step and tokens a second. The second needs a running count named `tokens`."""
        samples = self._speed_samples
        if not samples:
            return None, None
        first = samples[0]
        last = samples[-1]
        steps = last["step"] - first["step"]
        elapsed = last["time"] - first["time"]
        if steps <= 0 or elapsed <= 0:
            return None, None
        tokens_per_second = None
        if isinstance(first.get("tokens"), int | float) and isinstance(last.get("tokens"), int | float):
            tokens_per_second = (last["tokens"] - first["tokens"]) / elapsed
        return elapsed / steps, tokens_per_second

    def end_phase(self, name: str, seconds: float) -> None:
        """Record the time of a phase of set-up, or add to the total of a phase that recurs in each step."""
        if self.began is not None:
            self.phases[name] = seconds + self.phases.get(name, 0)
            return
        self.phases[name] = seconds
        # Store it at once: a rank that is killed for lack of memory leaves no other sign of how far it had come.
        if self._is_writer:
            self._write_progress()

    def _write_progress(self) -> None:
        with self._progress_lock:
            self._store.write_json(layout.progress(self._attempt), self.progress(), durable=False)

    def _start_repeating(self, write: Callable[[], None], pause_seconds: float) -> None:
        """Start a thread that calls `write` again and again, until that raises. The exception is kept in `error`."""

        def repeat() -> None:
            try:
                time.sleep(0.5)
                while True:
                    write()
                    time.sleep(pause_seconds)
            except BaseException as error:
                self.error = error

        threading.Thread(target=repeat, name="outlast-reporter", daemon=True).start()


def _drain(queue: deque[T]) -> list[T]:
    """Remove and return the items that are in a queue now. Another thread may go on appending meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]
