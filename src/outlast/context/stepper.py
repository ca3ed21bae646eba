"""One rank's side of an attempt: what happens at each step boundary, and at each save."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from outlast.checkpoint.staging import Staging
from outlast.context import folders
from outlast.context.agreement import Agreement, SaveAgreement, SaveOffer, exchanged_names
from outlast.context.cadences import KEEP_EVERY, Cadences, eval_cadence
from outlast.context.checkpoint import Checkpoint, rank_parts
from outlast.context.journal_view import JournalView
from outlast.context.payload import Payload
from outlast.context.peers import Peers
from outlast.context.reporter import Reporter
from outlast.context.saver import Save, Saver, Upload
from outlast.context.sharding import Sharder
from outlast.context.watchdog import Watchdog
from outlast.devices.hardware import is_gpu
from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.runs import layout, turns
from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause, CheckpointCommitted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import Store

# The flags that ask the ranks to save and stop. If both are raised, the first is the cause.
_STOP_FLAGS = (Cause.BUDGET, Cause.SIGNAL)
# The flag that makes the ranks stop without a save.
_GIVE_UP = "give up"
# How long a stop waits for a loop that saves when it likes, and never asks `checkpoint_due`.
_GIVE_UP_SECONDS = 20
_MAX_SAVE_WARNINGS = 10


class AttemptOver(SystemExit):
    """Raised in the loop by the call that ends an attempt. `except Exception` does not catch it."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(messages.STOPPED)
        self.cause = cause


@dataclass
class SaveOptions:
    """The keyword arguments of `Context.report`, which describes them."""

    name: str | None
    wait: bool
    keep_folder: bool
    upload: Upload | None
    evals: Mapping[str, Mapping[str, Any]]
    keep: bool


class Stepper:
    """Does the work behind one rank's `Context`.

    The rank calls `join`, runs the loop, and calls `finish`. The loop calls `due` and `report` at each step.
    """

    def __init__(self, store: Store, task: messages.Task, job: Job, device: torch.device) -> None:
        self.store = store
        self.task = task
        self.job = job
        self.device = device
        self.rank = int(os.environ["RANK"])
        self._hang_seconds = job.compute.hang_timeout.amount
        self._setup_seconds = job.compute.setup_timeout.amount
        self.watchdog = Watchdog(self._setup_seconds, tick_seconds=min(0.5, self._hang_seconds / 10))
        self.reporter = Reporter(store, task.attempt, self.rank, self.watchdog, device)
        self.journal = JournalView(Journal.open(store))
        self._staging = Staging(self.rank, device)
        self.saver = Saver(store, self.journal, self.reporter, self._staging, task.attempt, self.rank)
        metadata = RunMetadata.load(task.facts)
        self.steps = metadata.steps
        """The number of steps in the whole run, if that is known."""
        self._replay_until = metadata.replay_until
        self.signalled_at: float | None = None
        """When this rank first got a stop signal, on the monotonic clock."""
        self.orphaned = False
        """Whether the supervisor has gone. The process then ends as soon as the save in flight is written."""
        self.is_paused_after_commit = False
        """Whether the ranks are paused for evals with every step committed, so that a stop has nothing to save."""
        self.last_evals_due: list[str] = []
        """The names of the evals that are due on this attempt's last checkpoint."""
        self._warnings: list[str] = []

        self._current_step = -1
        self._step_ended_at = 0.0
        """When the loop arrived at the current step, moved later by any time that it has since waited for a save."""
        self._slow_step_seconds = 0.0
        """The longest that a recent step took."""
        self._loop_asked = False
        """Whether the loop has called `checkpoint_due` for the current step."""
        self._is_last_step = False
        self._due_cadences: set[str] = set()
        """The cadences that have come due since the last save."""
        self._saved_step = -1
        self._copy_seconds = 0.0
        """How long the last save held the loop up once its turn had come."""

    def join(self) -> None:
        """Find the checkpoint to resume from, and connect to the other ranks.

        This is apart from the constructor because it can fail, or wait for a long time.
        """
        self.checkpoint = self.journal.query(self._checkpoint_to_resume, refresh=False)
        self._resumed_step = self.checkpoint.step if self.checkpoint else 0
        self.reporter.step = self._resumed_step
        saved = rank_parts(self.checkpoint)[0] if self.checkpoint else {"counts": {}, "positions": {}}
        self._cadences = Cadences(self.job, saved["counts"], self.task.used_seconds, self.task.failures)
        names = exchanged_names([*_STOP_FLAGS, _GIVE_UP, *self._cadences.timed])
        self.peers = Peers(self.store, layout.attempt(self.task.attempt), names, self.device, self._setup_seconds)
        self.agreement = Agreement(self.peers, self.watchdog, self._own_flags, self._hang_seconds)
        self.sharder = Sharder(self.rank, self.peers.size, self.job.seed, saved["positions"])

    def _checkpoint_to_resume(self, state: RunState) -> Checkpoint | None:
        """Return the checkpoint that the journal says this attempt resumes from, or None if it starts afresh."""
        step = state.attempts[self.task.attempt - 1].resumes
        commit = state.checkpoint(step)
        if not commit:
            # An eval may have found it damaged since the attempt began. Loading it then reports the damage here too.
            commit = next((damaged for damaged in reversed(state.damaged) if damaged.step == step), None)
        return Checkpoint(self.store, commit, state, self.rank) if commit else None

    def start(self) -> None:
        """End set-up: start the training clock, the hang timeout and the budget's deadline. Later calls do nothing."""
        if self.reporter.began is not None:
            return
        needs_model = self.job.model_evals or self.job.exports
        if self.job.entrypoint and needs_model and "trainers_start" not in self.reporter.facts:
            cause = "Built-in evals and exports need a model, and a loop tells its model only by TrainerCallback."
            raise InputError(f"{cause} Remove them, or use python or command evals.", "entrypoint")
        self.reporter.begin()
        self._step_ended_at = time.monotonic()
        self.watchdog.beat += 1
        self.watchdog.limit_seconds = self._hang_seconds
        if budget := self.job.budget.time:
            seconds_left = messages.kill_after_seconds(budget.amount) - self.task.used_seconds
            self.watchdog.deadline = time.monotonic() + seconds_left

    # Steps

    def due(self, step: int, last: bool | None, counts: dict[str, float]) -> bool:
        """Return whether the loop should save at this step: for a cadence, for a stop, or because it is the last."""
        self._arrive_at(step, counts, loop_asks=True)
        self._is_last_step = bool(last)
        if last:
            self.reporter.last_step = step
        elif last is not None and not self.reporter.last_step:
            self.reporter.last_step = math.inf
        return self._is_save_due()

    def report(self, step: int, metrics: Json, checkpoint: object, options: SaveOptions) -> None:
        """Record a step's metrics, save its checkpoint if there is one, and raise AttemptOver if it is time to stop."""
        self._arrive_at(step, {}, loop_asks=False)
        self.reporter.add(step, metrics)
        # A rank with nothing to save still joins a save that is due, since rank 0 may be alone in holding the state.
        save_is_expected = self._loop_asked and step != self._saved_step and self._is_save_due()
        saved = False
        if checkpoint is not None or save_is_expected:
            saved = self._save(step, metrics, checkpoint, options)
        stop_cause = self._stop_cause()
        had_chance_to_save = saved or save_is_expected
        if stop_cause and not self._is_last_step and (had_chance_to_save or _GIVE_UP in self.agreement.flags):
            self.wait_for_commit()
            raise AttemptOver(stop_cause)

    def _is_save_due(self) -> bool:
        return bool(self._due_cadences or self._is_last_step or self._stop_cause())

    def _arrive_at(self, step: int, counts: dict[str, float], loop_asks: bool) -> None:
        """Do the work of a step boundary: update the cadences, and exchange flags with the other ranks.

        `due` and `report` both call this, and only the first call for a step does all that. A later call from `due`,
        for which `loop_asks` is True, still adds its counts.
        """
        self._raise_background_error()
        while self.orphaned:  # Take no further step. Another thread ends the process.
            time.sleep(1)
        if step < self.reporter.step:
            raise InputError(
                f"Step {step} was reported after step {self.reporter.step}. Steps must rise; after a restart, "
                "continue from ctx.checkpoint.step."
            )
        is_new_step = step != self._current_step
        if is_new_step or loop_asks:
            counts = counts | {"steps": step}
            if self.steps:
                counts["share"] = step / self.steps
            self._due_cadences |= self._cadences.by_count(counts, strict=loop_asks)
            self._loop_asked = loop_asks
        if is_new_step:
            self.start()
            now = time.monotonic()
            # Keep the recent worst and not the mean, since it decides whether one more step fits the budget.
            self._slow_step_seconds = max(now - self._step_ended_at, 0.8 * self._slow_step_seconds)
            self._current_step = step
            self._step_ended_at = now
            self.agreement.at_step(step)
            self._take_timed_cadences()
        self.watchdog.beat += 1

    # Flags

    def _own_flags(self) -> set[str]:
        """Return the flags that this rank raises now: for a stop signal, the budget, and on rank 0 timed cadences."""
        used_seconds = self._used_seconds()
        flags: set[str] = set()
        if self.rank == 0:
            flags |= self._cadences.by_clock(used_seconds, self._save_cost(), is_saving=not self.saver.idle.is_set())
        if self.signalled_at is not None:
            flags.add(Cause.SIGNAL)
            if time.monotonic() - self.signalled_at > _GIVE_UP_SECONDS:
                flags.add(_GIVE_UP)
        if budget := self.job.budget.time:
            if used_seconds + self._seconds_needed_to_stop_later(budget.amount) >= budget.amount:
                flags.add(Cause.BUDGET)
            if used_seconds >= budget.amount:
                flags.add(_GIVE_UP)
        return flags

    def _seconds_needed_to_stop_later(self, budget_seconds: float) -> float:
        """Return a generous estimate of the time to go on until the next chance to stop, and to save then."""
        until_next_chance = 1.25 * self._slow_step_seconds
        if self.peers.size > 1:
            until_next_chance += 1.5  # Flags travel only about once a second.
        save_seconds = self.saver.seconds or min(30, 0.02 * budget_seconds)
        # The save in flight and the last save both have to be committed.
        return until_next_chance + 2.5 * save_seconds + 0.5

    def _save_cost(self) -> float | None:
        """Return the training time that the last save cost, or None before the first.

        That is the wait for the copy, and on a CPU also one core's share of the time spent writing.
        """
        if self.saver.seconds is None:
            return None
        if is_gpu(self.device):
            return self._copy_seconds
        return self._copy_seconds + self.saver.seconds / torch.get_num_threads()

    def _used_seconds(self) -> float:
        """Return the training time of the whole run, over this attempt and the earlier ones."""
        return self.task.used_seconds + self.reporter.seconds

    def _take_timed_cadences(self) -> None:
        """Move the flags of timed cadences, once all ranks know of them, to the cadences that are due."""
        fired = self.agreement.flags.intersection(self._cadences.timed)
        self._due_cadences |= fired
        self.agreement.flags -= fired

    def _stop_cause(self) -> Cause | None:
        """Return why the ranks have agreed to stop, or None if they go on."""
        if self._replay_until and self._current_step >= self._replay_until:
            return Cause.COMPLETED
        return next((cause for cause in _STOP_FLAGS if cause in self.agreement.flags), None)

    # Saves

    def _save(self, step: int, metrics: Json, checkpoint: object, options: SaveOptions) -> bool:
        """Copy this rank's share of a checkpoint out of the loop's reach, and start writing it in the background.

        Every rank calls this at the same step, even one whose `checkpoint` is None. Returns False if no rank had one.
        """
        if step == self._saved_step:
            raise InputError(f"Step {step} already has a checkpoint. Report one checkpoint a step.")
        began = time.monotonic()
        training_seconds = self.reporter.seconds

        # Agree with the other ranks on what is saved, once the last save is out of the way.
        payload = Payload(checkpoint, self.rank)
        agreed = self._wait_for_turn(step, payload.offer())
        turn_came = time.monotonic()
        if agreed.first_rank_with_checkpoint is None:
            self._due_cadences.clear()
            return False
        if agreed.first_rank_with_checkpoint != 0:
            raise InputError(f"Rank 0 reported no checkpoint at step {step}, and another rank did.")

        # Copy the state, and hand the copy to the background thread.
        self._complete_payload(payload, agreed)
        commit = self._describe_commit(step, metrics, options, payload.location, training_seconds)
        save = self._stage(payload, agreed, commit, options)
        self.saver.begin(save)

        # The cadences start afresh, and the time that this took was not training.
        self._saved_step = step
        self.last_evals_due = list(commit.due)
        self._due_cadences = set()
        self._copy_seconds = time.monotonic() - turn_came
        self._cadences.saved_at = self._used_seconds()
        self._count_as_blocked(since=began)
        if options.wait:
            self.wait_for_commit()
        return True

    def _wait_for_turn(self, step: int, offer: SaveOffer) -> SaveAgreement:
        """Wait until no rank has a reason to put a new save off, and return what the ranks together bring to it."""
        with self.watchdog.waiting():
            while True:
                last_save_is_over = self.saver.idle.wait(0.02)
                self._raise_background_error()
                must_wait = not last_save_is_over
                if last_save_is_over and self._must_wait_for_evals():
                    must_wait = True
                    time.sleep(0.05 if self.store.is_local else 0.25)
                agreed = self.agreement.at_save(step, offer, must_wait)
                if not agreed.must_wait:
                    self._take_timed_cadences()
                    return agreed

    def _must_wait_for_evals(self) -> bool:
        """Return whether too many checkpoints are waiting for evals. Only rank 0 looks, and a stop does not wait."""
        if self.rank != 0 or self._stop_cause():
            return False
        limit = self.job.compute.eval_backlog
        backlog = partial(turns.backlog_of_workers, job=self.job, has_spare_device=self.task.has_spare_device)
        # Only a commit lengthens the backlog, and the saver has read the last one. So storage is asked only if need be.
        if self.journal.query(backlog, refresh=False) < limit:
            return False
        return self.journal.query(backlog) >= limit

    def _complete_payload(self, payload: Payload, agreed: SaveAgreement) -> None:
        """Pass on a payload's warnings, and add what each rank saves for itself: differing arrays and its RNG state."""
        for warning in payload.encoder.warnings:
            if len(self._warnings) < _MAX_SAVE_WARNINGS:
                self.warn(warning)
        # Comparing arrays waits for the device, and the built-in loop's arrays are equal on all ranks by construction.
        if self.job.entrypoint and self.peers.size > 1 and agreed.all_have_trees:
            payload.keep_arrays_that_differ(self.peers)
        payload.add_rng_state(self.device)

    def _describe_commit(
        self, step: int, metrics: Json, options: SaveOptions, location: str | None, training_seconds: float
    ) -> CheckpointCommitted:
        """Return the journal entry for a checkpoint, as far as a rank knows it. The supervisor fills in the rest."""
        return CheckpointCommitted(
            step=step,
            metrics=metrics,
            due=self._evals_due(options.evals),
            milestone=options.keep or KEEP_EVERY in self._due_cadences,
            name=options.name,
            location=location,
            seconds=training_seconds,
            blocked_seconds=self.reporter.blocked_seconds,
        )

    def _evals_due(self, requested: Mapping[str, Mapping[str, Any]]) -> dict[str, Json]:
        """Return the evals to run on the checkpoint being saved, each with the parameters that the loop gave for it.

        They are the `requested` evals and those whose cadence is due. At the last step, all the job's evals are due.
        """
        for name in requested:
            if name not in self.job.evals:
                raise InputError(f"The report asks for the eval {name}, which the job's evals section does not have.")
        due: dict[str, Json] = {}
        for name in self.job.evals:
            if self._is_last_step or eval_cadence(name) in self._due_cadences:
                due[name] = {}
        try:
            return due | json.loads(json.dumps({name: dict(params) for name, params in requested.items()}))
        except TypeError as error:
            raise InputError(f"An eval's parameters must be what JSON can hold: {error}.") from None

    def _stage(
        self, payload: Payload, agreed: SaveAgreement, commit: CheckpointCommitted, options: SaveOptions
    ) -> Save:
        """Copy a payload's arrays to buffers and its folder to a snapshot, so that the loop may change them."""
        contents = payload.manifest_part()
        contents["counts"] = dict(self._cadences.counts)
        contents["positions"] = dict(self.sharder.positions)
        # The ranks divide the arrays that they all hold. If any rank lacks the tree, rank 0 writes them all.
        writers = self.peers.size if agreed.all_have_trees else 1
        save = Save(commit, contents, self._staging.stage(payload.encoder.files, writers), self.peers.size)
        if agreed.any_has_folder:
            save_id = f"{self.task.run_id}-{self.task.attempt}-{commit.step}"
            barrier = partial(self.agreement.barrier_within_save, commit.step)
            with self.watchdog.waiting():
                staged = folders.stage(payload.folder, options.keep_folder, save_id, self.rank, barrier)
            contents["folder_of"] = staged.taken_by
            save.folder = staged.snapshot
            save.upload = options.upload
        return save

    def wait_for_commit(self) -> None:
        """Wait until the save in flight, if there is one, is committed. Raises the error of a save that has failed."""
        began = time.monotonic()
        with self.watchdog.waiting():
            while not self.saver.idle.wait(0.5):
                pass
        self._count_as_blocked(since=began)
        self._raise_background_error()

    def _count_as_blocked(self, since: float) -> None:
        """Count the time from `since` until now as waiting for a save, and not as a part of the next step."""
        blocked_seconds = time.monotonic() - since
        self.reporter.blocked_seconds += blocked_seconds
        self._step_ended_at += blocked_seconds

    def _raise_background_error(self) -> None:
        """Raise in the training thread the error that has ended a background write, if there is one."""
        if error := self.saver.error or self.reporter.error:
            raise error

    # Evals between steps

    @contextmanager
    def paused_for_evals(self) -> Iterator[None]:
        """Run the block once the save in flight is committed, and leave it together with all other ranks.

        The pause may take any time. That time is not training time, so it counts towards no budget and no cadence.
        """
        began = time.monotonic()
        deadline = self.watchdog.deadline
        self.watchdog.deadline = math.inf
        with self.reporter.paused_for_evals(), self.watchdog.waiting():
            while not self.saver.idle.wait(0.5):
                pass
            self._raise_background_error()
            self.is_paused_after_commit = True
            if self.signalled_at is not None:
                raise AttemptOver(Cause.SIGNAL)
            yield
            self.agreement.broadcast(None, 0, math.inf)
            self.is_paused_after_commit = False
        paused_seconds = time.monotonic() - began
        self.watchdog.deadline = deadline + paused_seconds
        self._step_ended_at += paused_seconds

    # The end of an attempt

    def rewind(self) -> NoReturn:
        """End the attempt without saving, once the facts that rank 0 has recorded are in the journal."""
        self.wait_for_commit()
        facts = {}
        if self.rank == 0:
            facts = {name: value for name, value in self.reporter.facts.items() if name != "warning"}
        with self.watchdog.waiting():
            # Facts reach the journal by way of the reporter's thread, so the wait also ends if that thread has failed.
            self.journal.wait_until(lambda state: facts.items() <= state.facts.items() or self.reporter.error)
            self._raise_background_error()
            # A barrier: no rank may exit, and so end the attempt, before rank 0 has finished waiting.
            self.agreement.broadcast(None, 0, self._setup_seconds)
        raise AttemptOver(Cause.REWIND)

    def check_early_exit(self) -> None:
        """Judge a loop that has exited with status 0, as a library or a signal handler may do at any point.

        Returns if the loop had reached its end. Otherwise this raises, so that the run does not count as completed.
        """
        if self._has_reached_its_end():
            return
        self.wait_for_commit()
        if self.signalled_at:
            raise AttemptOver(Cause.SIGNAL)
        step = self.reporter.step
        raise RuntimeError(f"The loop exited with status 0 at step {step}, before its end. To end early, return.")

    def _has_reached_its_end(self) -> bool:
        """Return whether the loop is at the last step that it named.

        A loop that names no last step is at its end unless it got a stop signal, or has unsaved steps after a save.
        """
        if self.reporter.last_step is not None:
            return self.reporter.step >= self.reporter.last_step
        checkpoint_step = self._last_checkpoint_step()
        has_unsaved_steps = 0 < checkpoint_step < self.reporter.step
        return not has_unsaved_steps and not self.signalled_at

    def finish(self) -> None:
        """After the loop has returned, wait for its last commit and for the other ranks, and warn of unsaved steps."""
        self.wait_for_commit()
        self.agreement.finish()
        step = self.reporter.step
        checkpoint_step = self._last_checkpoint_step()
        if step > checkpoint_step:
            message = f"The loop returned at step {step}, and no checkpoint holds the steps after {checkpoint_step}."
            self.warn(f"{message} Pass last=True to checkpoint_due.")

    def _last_checkpoint_step(self) -> int:
        """Return the step of this attempt's last save, or else of the checkpoint that it resumed from, or else 0."""
        return max(self._saved_step, self._resumed_step)

    def warn(self, message: str) -> None:
        """Print a warning and add it to the run's warnings, unless it was given before. Only rank 0's are kept."""
        if self.rank == 0 and message not in self._warnings:
            print(message, file=sys.stderr, flush=True)
            self._warnings.append(message)
            self.reporter.facts = self.reporter.facts | {"warning": " ".join(self._warnings)}
