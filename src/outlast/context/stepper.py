"""One rank's side of an attempt: what happens at each step boundary, and at each save."""

import json
import math
import os
import sys
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NoReturn

import torch

from outlast.checkpoint import arrays, rng_state
from outlast.checkpoint.staging import Staging
from outlast.checkpoint.trees import Flattener
from outlast.context import folders
from outlast.context.agreement import FIELDS, Agreement
from outlast.context.cadences import Cadences
from outlast.context.checkpoint import Checkpoint, rank_parts
from outlast.context.journal_view import JournalView
from outlast.context.peers import Peers
from outlast.context.reporter import Reporter
from outlast.context.saver import Location, Save, Saver, Upload
from outlast.context.sharding import Sharder
from outlast.context.watchdog import Watchdog
from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.runs import layout
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause, CheckpointCommitted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import Store

_STOPS = (Cause.BUDGET, Cause.SIGNAL)
# How long a stop waits for a loop that saves when it likes, and never asks `checkpoint_due`.
_UNASKED_STOP_SECONDS = 20
_MOST_WARNINGS = 10


class AttemptOver(SystemExit):
    """Raised by the report that ends an attempt. `except Exception` does not catch it."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(messages.STOPPED)
        self.cause = cause


@dataclass
class SaveOptions:
    name: str | None
    wait: bool
    keep_folder: bool
    upload: Upload | None
    evals: Mapping[str, Mapping[str, Any]]
    keep: bool


class Stepper:
    def __init__(self, store: Store, task: messages.Task, job: Job, device: torch.device) -> None:
        self.store, self.task, self.job, self.device = store, task, job, device
        self.rank = int(os.environ["RANK"])
        self._hang_seconds, setup_seconds = job.compute.hang_timeout.amount, job.compute.setup_timeout.amount
        self.watchdog = Watchdog(setup_seconds, tick_seconds=min(0.5, self._hang_seconds / 10))
        self.reporter = Reporter(store, task.attempt, self.rank, self.watchdog, device)
        self.journal = JournalView(Journal.open(store))
        self._staging = Staging(self.rank, device)
        self.saver = Saver(store, self.journal, self.reporter, self._staging, task.attempt, self.rank)
        known = RunMetadata.load(task.facts)
        self.steps, self._replay_until = known.steps, known.replay_until
        self.signalled_at: float | None = None
        self.orphaned = False
        """The supervisor has gone. The process ends once the save in flight is written."""
        self._due: set[str] = set()
        self._warnings: list[str] = []
        self._asked = self._is_last = False
        self._arrived_step, self._saved_step = -1, -1
        self._arrived_at = self._step_seconds = self._copy_seconds = 0.0

    def join(self) -> None:
        """The part of starting that can fail, or wait for other ranks."""
        self.checkpoint = self.journal.look(self._resumed, refresh=False)
        saved = rank_parts(self.checkpoint)[0] if self.checkpoint else {"counts": {}, "positions": {}}
        self.reporter.step = self._resumed_step = self.checkpoint.step if self.checkpoint else 0
        self._cadences = Cadences(self.job, saved["counts"], self.task.used_seconds, self.task.failures)
        flags = [f"flag {name}" for name in (*_STOPS, "give up", *self._cadences.timed)]
        path, setup_seconds = layout.attempt(self.task.attempt), self.job.compute.setup_timeout.amount
        self.peers = Peers(self.store, path, [*FIELDS, *flags], self.device, setup_seconds)
        self.agreement = Agreement(self.peers, self.watchdog, self._own_flags, self._hang_seconds)
        self.sharder = Sharder(self.rank, self.peers.size, self.job.seed, saved["positions"])

    def start(self) -> None:
        if self.reporter.began is None:
            job = self.job
            if job.entrypoint and (job.model_evals or job.exports) and "trainers_start" not in self.reporter.facts:
                cause = "Built-in evals and exports need a model, and a loop tells its model only by TrainerCallback."
                raise InputError(f"{cause} Remove them, or use python or command evals.", "entrypoint")
            self.reporter.begin()
            self._arrived_at = time.monotonic()
            self.watchdog.beat += 1
            self.watchdog.limit_seconds = self._hang_seconds
            if budget := self.job.budget.time:
                left = messages.kill_after_seconds(budget.amount) - self.task.used_seconds
                self.watchdog.deadline = time.monotonic() + left

    def due(self, step: int, last: bool | None, counts: dict[str, float]) -> bool:
        self._arrive(step, counts, asked=True)
        self._is_last = bool(last)
        if last is not None:
            self.reporter.last_step = step if last else self.reporter.last_step or math.inf
        return bool(self._due or last or self._stop())

    def report(self, step: int, held: Json, checkpoint: Any, options: SaveOptions) -> None:
        self._arrive(step, {}, asked=False)
        self.reporter.add(step, held)
        # A rank with nothing to save joins a save that is due: rank 0 may be the only one to hold the state.
        expected = self._asked and step != self._saved_step and (self._due or self._is_last or self._stop())
        saved = (checkpoint is not None or expected) and self._save(step, held, checkpoint, options)
        stop = self._stop()
        if stop and not self._is_last and (saved or expected or "give up" in self.agreement.flags):
            self.settle()
            raise AttemptOver(stop)

    def settle(self) -> None:
        """Wait until the save in flight is committed."""
        began = time.monotonic()
        with self.watchdog.waiting():
            while not self.saver.idle.wait(0.5):
                pass
        self._blocked_since(began)
        self._raise_background_error()

    def rewind(self) -> NoReturn:
        self.settle()
        with self.watchdog.waiting():
            facts = {name: value for name, value in self.reporter.facts.items() if name != "warning" and not self.rank}
            # Facts reach the journal by the reporter's thread, so the wait also ends if that has failed.
            self.journal.wait_until(lambda state: facts.items() <= state.facts.items() or self.reporter.error)
            self._raise_background_error()
            self.agreement.broadcast(None, 0, self.job.compute.setup_timeout.amount)
        raise AttemptOver(Cause.REWIND)

    def leave(self) -> None:
        """For a loop that exits with 0, as a library or a signal handler may do anywhere. Raises unless at its end."""
        step, last_step = self.reporter.step, self.reporter.last_step
        saved = max(self._saved_step, self._resumed_step)
        if (step >= last_step) if last_step is not None else (step <= saved or not saved) and not self.signalled_at:
            return
        self.settle()
        if self.signalled_at:
            raise AttemptOver(Cause.SIGNAL)
        raise RuntimeError(f"The loop exited with status 0 at step {step}, before its end. To end early, return.")

    def finish(self) -> None:
        self.settle()
        self.agreement.finish()
        saved = max(self._saved_step, self._resumed_step)
        if self.reporter.step > saved:
            step = self.reporter.step
            message = f"The loop returned at step {step}, and no checkpoint holds the steps after {saved}."
            self.warn(f"{message} Pass last=True to checkpoint_due.")

    def warn(self, message: str) -> None:
        """Say it once, in the log and among the run's warnings. Rank 0's are kept."""
        if self.rank == 0 and message not in self._warnings:
            print(message, file=sys.stderr, flush=True)
            self._warnings.append(message)
            self.reporter.facts = self.reporter.facts | {"warning": " ".join(self._warnings)}

    def _resumed(self, state: RunState) -> Checkpoint | None:
        step = state.attempts[self.task.attempt - 1].resumes
        # An eval may have found it damaged since the attempt began; reading it then says so here too.
        commit = state.checkpoint(step) or next((c for c in reversed(state.damaged) if c.step == step), None)
        return Checkpoint(self.store, commit, state, self.rank) if commit else None

    def _arrive(self, step: int, counts: dict[str, float], asked: bool) -> None:
        """The first call for a step does its work; a later one only adds counts."""
        self._raise_background_error()
        while self.orphaned:
            time.sleep(1)
        if step < self.reporter.step:
            raise InputError(
                f"Step {step} was reported after step {self.reporter.step}. Steps must rise; after a restart, "
                "continue from ctx.checkpoint.step."
            )
        if step != self._arrived_step or asked:
            counts |= {"steps": step, "share": step / self.steps} if self.steps else {"steps": step}
            self._due |= self._cadences.by_count(counts, strict=asked)
            self._asked = asked
        if step != self._arrived_step:
            self.start()
            now = time.monotonic()
            # The recent worst, since it decides whether one more step fits the budget.
            self._step_seconds = max(now - self._arrived_at, 0.8 * self._step_seconds)
            self._arrived_step, self._arrived_at = step, now
            self.agreement.at_step(step)
            self._take_clock_flags()
        self.watchdog.beat += 1

    def _take_clock_flags(self) -> None:
        if fired := self.agreement.flags.intersection(self._cadences.timed):
            self._due |= fired
            self.agreement.flags -= fired

    def _stop(self) -> Cause | None:
        if self._replay_until and self._arrived_step >= self._replay_until:
            return Cause.COMPLETED
        return next((cause for cause in _STOPS if cause in self.agreement.flags), None)

    def _own_flags(self) -> set[str]:
        used = self.task.used_seconds + self.reporter.seconds
        is_saving = not self.saver.idle.is_set()
        flags = self._cadences.by_clock(used, self._save_cost(), is_saving) if self.rank == 0 else set()
        if self.signalled_at is not None:
            flags.add(Cause.SIGNAL)
            if time.monotonic() - self.signalled_at > _UNASKED_STOP_SECONDS:
                flags.add("give up")
        if budget := self.job.budget.time:
            save_seconds = self.saver.seconds or min(30, 0.02 * budget.amount)
            until_next_chance = 1.25 * self._step_seconds + (1.5 if self.peers.size > 1 else 0)
            # The save in flight and the last one both have to commit.
            if used + until_next_chance + 2.5 * save_seconds + 0.5 >= budget.amount:
                flags.add(Cause.BUDGET)
            if used >= budget.amount:
                flags.add("give up")
        return flags

    def _save_cost(self) -> float | None:
        """The wait for the copy; and on a CPU, one core's share of the time spent writing it."""
        if self.saver.seconds is None:
            return None
        return self._copy_seconds + (self.saver.seconds / torch.get_num_threads() if self.device.type == "cpu" else 0)

    def _save(self, step: int, held: Json, checkpoint: Any, options: SaveOptions) -> bool:
        began, seconds = time.monotonic(), self.reporter.seconds
        if step == self._saved_step:
            raise InputError(f"Step {step} already has a checkpoint. Report one checkpoint a step.")
        flattener = Flattener(self.rank)
        is_tree = checkpoint is not None and not isinstance(checkpoint, str | os.PathLike | Location)
        tree = flattener.encode(checkpoint) if is_tree else None
        shared = [(key, array.about) for key, array in flattener.arrays.items() if array.replicated]
        mine = {"structure": zlib.crc32(json.dumps(shared).encode())} if is_tree else {"lacks": 1}
        if checkpoint is not None:
            mine["has"] = self.peers.size - self.rank
        folder = Path(checkpoint) if isinstance(checkpoint, str | os.PathLike) else None
        agreed = self._wait_for_turn(step, mine | ({"folder": 1} if folder else {}))
        turn_came = time.monotonic()
        if "has" not in agreed:
            self._due.clear()
            return False
        if agreed["has"] != self.peers.size:
            raise InputError(f"Rank 0 reported no checkpoint at step {step}, and another rank did.")
        for warning in flattener.warnings:
            if len(self._warnings) < _MOST_WARNINGS:
                self.warn(warning)
        # Comparing waits for the device, and the built-in loop's arrays are equal by construction.
        if shared and self.peers.size > 1 and "lacks" not in agreed and self.job.entrypoint:
            self._keep_what_differs(flattener, [key for key, _ in shared])
        flattener.encode_own(rng_state.KEY, rng_state.capture(self.device), (rng_state.KEY,))
        contents: Json = {"tree": tree if self.rank == 0 else None, "has_types": True}
        contents |= {"own": flattener.own, "copies": flattener.copies}
        contents |= {"counts": dict(self._cadences.counts), "positions": dict(self.sharder.positions)}
        location = checkpoint.uri if isinstance(checkpoint, Location) else None
        commit = self._commit(step, held, options, location, seconds)
        staged = self._staging.stage(flattener.files, 1 if "lacks" in agreed else self.peers.size)
        save = Save(commit, contents, staged, self.peers.size)
        if "folder" in agreed:
            name, barrier = f"{self.task.run_id}-{self.task.attempt}-{step}", partial(self.agreement.within_save, step)
            with self.watchdog.waiting():
                taken = folders.stage(folder, options.keep_folder, name, self.rank, barrier)
                save.folder, contents["folder_of"] = taken
            save.upload = options.upload
        self.saver.begin(save)
        self._saved_step, self._due, self._copy_seconds = step, set(), time.monotonic() - turn_came
        self._cadences.saved_at = self.task.used_seconds + self.reporter.seconds
        self._blocked_since(began)
        if options.wait:
            self.settle()
        return True

    def _keep_what_differs(self, flattener: Flattener, keys: list[str]) -> None:
        """Ranks that train one model still have buffers of their own, such as BatchNorm's statistics."""
        differ = self.peers.differ([arrays.fingerprint(flattener.arrays[key]) for key in keys])
        for key in compress(keys, differ):
            flattener.keep_own(key)

    def _wait_for_turn(self, step: int, mine: dict[str, int]) -> dict[str, int]:
        """Until the last save is committed and the evals have caught up; a stop does not wait for evals."""
        limit = self.job.compute.eval_backlog
        with self.watchdog.waiting():
            while True:
                hold = not self.saver.idle.wait(0.02)
                self._raise_background_error()
                if not hold and self.rank == 0 and not self._stop():
                    hold = self.journal.look(RunState.backlog, refresh=False) >= limit
                    if hold and (hold := self.journal.look(RunState.backlog) >= limit):
                        time.sleep(0.05 if self.store.is_local else 0.25)
                agreed = self.agreement.at_save(step, mine | ({"hold": 1} if hold else {}))
                if "hold" not in agreed:
                    self._take_clock_flags()
                    return agreed

    def _commit(
        self, step: int, held: Json, options: SaveOptions, location: str | None, seconds: float
    ) -> CheckpointCommitted:
        if unknown := [name for name in options.evals if name not in self.job.evals]:
            raise InputError(f"The report asks for the eval {unknown[0]}, which the job's evals section does not have.")
        due: Json = {name: {} for name in self.job.evals if self._is_last or f"evals.{name}.every" in self._due}
        try:
            due |= json.loads(json.dumps({name: dict(params) for name, params in options.evals.items()}))
        except TypeError as error:
            raise InputError(f"An eval's parameters must be what JSON can hold: {error}.") from None
        return CheckpointCommitted(
            step=step,
            metrics=held,
            due=due,
            milestone=options.keep or "checkpoint.keep_every" in self._due,
            name=options.name,
            location=location,
            seconds=seconds,
            blocked_seconds=self.reporter.blocked_seconds,
        )

    def _blocked_since(self, began: float) -> None:
        blocked = time.monotonic() - began
        self.reporter.blocked_seconds += blocked
        self._arrived_at += blocked

    def _raise_background_error(self) -> None:
        if error := self.saver.error or self.reporter.error:
            raise error
