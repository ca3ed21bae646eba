"""Metrics and progress. A report only joins a queue; a thread of rank 0 turns it into numbers and stores it."""

import math
import numbers
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from outlast.checkpoint.arrays import is_array
from outlast.context.watchdog import Watchdog
from outlast.errors import InputError
from outlast.runs import layout
from outlast.runs.journal.messages import Progress
from outlast.storage.polling import intervals
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import StreamWriter, renamed


def held_metrics(metrics: Mapping[str, Any]) -> Json:
    """Copies that later steps cannot change, made without waiting for the device."""
    held = dict(metrics)
    for name, value in held.items():
        if not isinstance(name, str):
            raise InputError(f"The metric name {name!r} is not text.")
        if value is None or isinstance(value, float | int | str):
            continue
        if not is_array(value) and not isinstance(value, numbers.Real):
            fix = "Report numbers, text or one-element tensors."
            raise InputError(f"The metric {name} is a {type(value).__name__}. {fix}")
        if math.prod(getattr(value, "shape", ())) != 1:
            fix = "Reduce it to one number, as with .mean()."
            raise InputError(f"The metric {name} has shape {list(value.shape)}. {fix}")
        if isinstance(value, torch.Tensor):
            held[name] = value.detach().clone()
        else:
            held[name] = value.copy() if is_array(value) else float(value)
    return held


def as_numbers(held: Json) -> Json:
    return {name: value.item() if hasattr(value, "item") else value for name, value in held.items()}


def _row(step: int, at: float, metrics: Json) -> Json:
    if metrics.get("step") == step:
        del metrics["step"]
    return {"step": step, **renamed(metrics, ("step", "time")), "time": at}


class Reporter:
    def __init__(self, store: Store, attempt: int, rank: int, watchdog: Watchdog, device: torch.device) -> None:
        self._store, self._attempt, self._watchdog, self._device = store, attempt, watchdog, device
        self._writes = rank == 0
        self._stream = StreamWriter(store, layout.metrics(attempt), durable=True, columns=True)
        self._queue: deque[tuple[int, float, Json]] = deque()
        self._rollouts = StreamWriter(store, layout.rollouts(attempt), durable=True)
        self._sampled: deque[Json] = deque()
        self._recent: deque[Json] = deque(maxlen=30)
        self._latest: Json = {}
        self._lock, self._progress_lock = threading.Lock(), threading.Lock()
        self._began_at: float | None = None
        self.began: float | None = None
        """When the first step began, on the monotonic clock."""
        self.step = 0
        self.last_step: float | None = None
        """Where the loop has said that it ends; infinite while it has only said that this is not yet."""
        self.blocked_seconds = self.stepping_seconds = 0.0
        self.facts: Json = {}
        self.phases: dict[str, float] = {}
        self.error: BaseException | None = None
        if self._writes:
            # Apart, so that a slow or failing write of metrics does not silence the signs of life.
            every = intervals(store)
            for write, seconds in ((self.flush, every.metrics), (self._write_progress, every.progress)):
                threading.Thread(None, self._repeat, "outlast-reporter", (write, seconds), daemon=True).start()

    def begin(self) -> None:
        self._began_at, self.began = time.time(), time.monotonic()

    @property
    def seconds(self) -> float:
        return 0 if self.began is None else time.monotonic() - self.began

    def add(self, step: int, held: Json) -> None:
        self.step, self.stepping_seconds = step, self.seconds - self.blocked_seconds
        if self._writes:
            self._queue.append((step, time.time(), held))

    def add_rollouts(self, step: int, rows: list[Json]) -> None:
        if self._writes and rows:
            self._sampled.append({"step": step, "rows": rows})

    def flush(self) -> None:
        with self._lock:
            self._rollouts.write([self._sampled.popleft() for _ in range(len(self._sampled))])
            reports = [self._queue.popleft() for _ in range(len(self._queue))]
            rows = [_row(step, at, as_numbers(held)) for step, at, held in reports]
            self._stream.write(rows)
            # After the write: trackers take the step of the latest metrics to be stored.
            if rows:
                # One sample a flush, so the speed is smoothed over many seconds however short the steps.
                self._recent.extend(rows[-1:] if self._recent else (rows[0], rows[-1]))
                self._latest = self._latest | {name: value for row in rows[-20:] for name, value in row.items()}

    def progress(self) -> Progress:
        """What the supervisor and `status` are told."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else peak
        pace = rate = None
        first, last = (self._recent[0], self._recent[-1]) if self._recent else ({}, {})
        if last and last["step"] > first["step"] and (elapsed := last["time"] - first["time"]) > 0:
            pace = elapsed / (last["step"] - first["step"])
            if all(isinstance(row.get("tokens"), int | float) for row in (first, last)):
                rate = (last["tokens"] - first["tokens"]) / elapsed
        return Progress(
            time=time.time(),
            step=self.step,
            beat=self._watchdog.beat,
            facts=self.facts,
            metrics_file=self._stream.stored,
            phases=dict(self.phases),
            peak_memory=peak,
            began=self._began_at,
            seconds=self.seconds,
            metrics=self._latest,
            stepping_seconds=self.stepping_seconds,
            blocked_seconds=self.blocked_seconds,
            last_step=None if self.last_step == math.inf else self.last_step,
            step_seconds=pace,
            tokens_per_second=rate,
        )

    def end_phase(self, name: str, seconds: float) -> None:
        """In set-up it is stored at once: a rank that is killed for memory leaves no other word of where it was."""
        self.phases[name] = seconds + (0 if self.began is None else self.phases.get(name, 0))
        if self._writes and self.began is None:
            self._write_progress()

    def _write_progress(self) -> None:
        with self._progress_lock:
            self._store.write_json(layout.progress(self._attempt), self.progress(), durable=False)

    def _repeat(self, write: Callable[[], None], seconds: float) -> None:
        try:
            time.sleep(0.5)
            while True:
                write()
                time.sleep(seconds)
        except BaseException as error:
            self.error = error
