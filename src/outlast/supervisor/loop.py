"""The supervisor's loop: observe the run, decide on the next journal entry, record it, and act on it."""

import signal
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Launcher, TaskProcesses
from outlast.runs import layout, turns
from outlast.runs.journal import entries, messages
from outlast.runs.journal.entries import Cause, CheckpointCommitted, Entry, RunEnded, TryEnded, TryStarted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.messages import ExitReport, Scoring, Task
from outlast.runs.maintenance.salvage import salvage_hint
from outlast.runs.manifest import missing_file
from outlast.storage.polling import Every, intervals
from outlast.supervisor import housekeeping, policy
from outlast.supervisor.exits import ABANDONED
from outlast.supervisor.policy import Observations
from outlast.supervisor.run_endings import is_training_over, needs_less_memory
from outlast.supervisor.watchers import AttemptWatch, TryWatch
from outlast.system.clock import AwakeClock

_STACK_DUMP_SECONDS = 1


class Supervisor:
    """Takes a claimed run to its end.

    `run` has a thread to itself. `stop` and the two `kill` methods are for the main thread, and never wait for storage.
    """

    def __init__(self, journal: Journal, job: Job, launcher: Launcher, wake: threading.Event) -> None:
        self._journal = journal
        self._store = journal.store
        self._state = journal.state
        self._job = job
        self._launcher = launcher
        self._wake = wake
        self._clock = AwakeClock(self._store)
        self._attempt: AttemptWatch | None = None
        self._tries: dict[int, TryWatch] = {}
        self._told_to_stop: TaskProcesses | None = None
        self._own_checkpoint: CheckpointCommitted | None = None
        """The latest checkpoint, if ranks that this supervisor started wrote it, so that its files surely exist."""
        self._intervals = intervals(self._store)
        self._request_checks = Every(self._intervals.requests)
        self.stop_reason: str | None = None
        self.kill_time: float | None = None
        """When the ranks will have outstayed the budget, on the monotonic clock."""

    def run(self) -> RunEnded:
        """Loop until the run has ended or has been queued for another supervisor, and return how it ended."""
        self._take_over_from_predecessor()
        pause = 0.0
        while not (self._state.ended or self._state.queued):
            self._wake.clear()
            self._check_for_requests()
            seen = self._observe(self._reserve_ranks())
            self._set_kill_timer(seen.progress)
            if entry := policy.decide(self._state, self._job, seen, self._journal.clock()):
                self._record_and_act(self._checked_against_folder(entry))
                pause = 0.002
            else:
                self._tend_processes(seen)
                pause = self._longer_pause(pause)
                self._wake.wait(pause)
        return self._state.ended or RunEnded("stopped", exit_status=messages.STOPPED)

    def stop(self, reason: str) -> None:
        """Ask the ranks to save and exit, and the loop to end the run. The first reason given is the one recorded."""
        self.stop_reason = self.stop_reason or reason
        self._tell_ranks_to_stop()
        self._wake.set()

    def kill_ranks_for_budget(self) -> None:
        watch = self._attempt
        if watch and watch.group:
            watch.killed_for_budget = True
            watch.group.kill()

    def kill_all(self) -> None:
        """Kill the ranks and every eval or export worker."""
        for watch in (self._attempt, *list(self._tries.values())):
            if watch and watch.group:
                watch.group.kill()

    def fail(self, error: InputError) -> RunEnded:
        """Kill everything and end the run as failed, because the launcher cannot do what the job asks."""
        self.kill_all()
        if self._state.attempt:
            self._journal.append(entries.AttemptEnded("failed", Cause.INPUT, str(error)))
        for started in list(self._state.running):
            self._journal.append(self._checked_against_folder(TryEnded(started.number, "interrupted")))
        ended = RunEnded("failed", str(error), error.exit_status)
        self._journal.append(ended)
        return ended

    def _take_over_from_predecessor(self) -> None:
        """Finish what an earlier supervisor left half done, and give a new branch its first checkpoint."""
        if attempt := self._state.attempt:
            housekeeping.end_orphans(attempt)
            self._attempt = AttemptWatch(self._store, self._job.compute, attempt, None, self._clock)
        if self._state.parent and not self._state.commits:
            self._journal.append(housekeeping.copy_parent(self._store, self._state.parent))
        self._journal.check_held()
        housekeeping.clean_run(self._store, self._state)

    def _longer_pause(self, pause: float) -> float:
        """Return the next pause of an idle loop. It grows to a limit, which is lower while the ranks are stopping."""
        longest = self._intervals.receipts / 10 if self._told_to_stop else self._intervals.receipts
        return min(1.3 * pause + 0.001, longest)

    def _check_for_requests(self) -> None:
        """Now and then, look for a rival's claim, which raises an error, and for a request from `outlast stop`."""
        if self._request_checks.is_due():
            self._journal.check_held()
            if self._store.read_json(layout.stop_request(self._state.claim)):
                self.stop("Stopped on request")

    def _reserve_ranks(self) -> int:
        """Return how many ranks a new attempt would get, or 0 if none is wanted or there is no room yet."""
        if self._attempt or self.stop_reason or is_training_over(self._state, self._job):
            return 0
        return self._launcher.reserve_ranks()

    def _observe(self, ranks: int) -> Observations:
        """Gather what the policy needs to know of the processes. This writes, starts and signals nothing."""
        self._clock.tick()
        ended_tries = self._ended_tries()
        seen = Observations(ranks=ranks, spare_device=self._launcher.has_spare_device, tries=ended_tries)
        seen = replace(seen, uploads_late=self._store.uploads_late)
        if watch := self._attempt:
            commit, report = watch.look(is_stopping=bool(self.stop_reason))
            pids = watch.group.pids if watch.group else []
            seen = replace(seen, pids=pids, progress=watch.progress, commit=commit, attempt=report)
        if self.stop_reason:
            seen = replace(seen, stop=self.stop_reason, successor=self._launcher.successor())
        return seen

    def _ended_tries(self) -> dict[int, ExitReport]:
        """Return the report of each running try that has ended, by its number. An earlier supervisor's is abandoned."""
        reports = {}
        for started in self._state.running:
            if started.attempt:  # A rank does this try, so there is no process to watch.
                report = self._store.read_message(layout.exit_report(started.path, "eval"), ExitReport)
            elif watch := self._tries.get(started.number):
                report = watch.look()
            else:
                report = ABANDONED
            if report:
                reports[started.number] = report
        return reports

    def _set_kill_timer(self, progress: messages.Progress) -> None:
        """Once an attempt under a budget has begun to step, work out when its ranks must be killed."""
        budget = self._job.budget.time
        if progress.awaits_evals:  # The training clock stands still.
            self.kill_time = None
        if not budget or self.kill_time or not progress.began or progress.awaits_evals:
            return
        # The report's age is bounded, because another node's clock may be wrong.
        age = min(max(0, time.time() - progress.time), 2 * self._intervals.progress)
        used_seconds = self._state.used_seconds + progress.seconds + age
        self.kill_time = time.monotonic() + messages.kill_after_seconds(budget.amount) - used_seconds

    def _tend_processes(self, seen: Observations) -> None:
        """Do what needs no journal entry: tell the ranks to stop, and start or queue the next stage of each try."""
        if policy.ranks_should_stop(self._state, self._job, seen):
            self._tell_ranks_to_stop()
        for watch in self._tries.values():
            watch.advance()
            if not watch.group.pids:
                self._launcher.retry_waiting_worker()

    def _checked_against_folder(self, entry: Entry) -> Entry:
        """Return the policy's entry, amended or replaced in view of files that are too costly to read at every turn."""
        state = self._state
        match entry:
            case entries.CheckpointRetired() if state.checkpoints[-1] != self._own_checkpoint:
                # A copied run may lack the latest checkpoint's files, and then the older one is all that there is.
                latest = state.checkpoints[-1]
                if problem := missing_file(self._store, latest):
                    return entries.CheckpointDamaged(latest.step, problem)
            case TryEnded(outcome="failed" | "interrupted"):
                # An export that was written whole, and only failed to be scored, keeps its files.
                path = next(started.path for started in state.running if started.number == entry.number)
                export_report = self._store.read_message(layout.exit_report(path, "export"), ExitReport)
                return replace(entry, unscored=bool(export_report and export_report.files))
            case RunEnded(state="failed") if state.commits and not state.checkpoints:
                return replace(entry, message=entry.message + salvage_hint(self._store, state))
        return entry

    def _record_and_act(self, entry: Entry) -> None:
        """Append an entry to the journal, and then start, kill or delete what the entry says.

        The record comes first: a crash between the two leaves garbage files and stray processes, and nothing worse.
        """
        checkpoints_before = {checkpoint.step: checkpoint for checkpoint in self._state.checkpoints}
        tries_before = {started.number: started for started in self._state.running}
        if isinstance(entry, CheckpointCommitted) and self._attempt:
            self._attempt.write_manifest(entry)
        self._journal.append(entry)
        match entry:
            case entries.AttemptStarted():
                self._start_attempt(entry)
            case CheckpointCommitted() if self._attempt:
                self._attempt.delete_receipts(entry.step)
                self._own_checkpoint = self._state.checkpoints[-1] if self._attempt.group else None
            case entries.CheckpointRetired():
                self._store.delete(checkpoints_before[entry.step].path)
            case entries.AttemptEnded():
                self._end_attempt(entry)
            case TryStarted(attempt=None):
                self._start_try(entry)
            case TryEnded():
                if watch := self._tries.pop(entry.number, None):
                    watch.group.kill()
                if tries_before[entry.number].work.kind == "export":
                    housekeeping.clean_exports(self._store, self._state)

    def _start_attempt(self, entry: entries.AttemptStarted) -> None:
        path = layout.attempt(entry.number)
        attempts = self._state.attempts
        after_out_of_memory = len(attempts) > 1 and needs_less_memory(attempts[-2], self._job)
        failures = sum(attempt.outcome in ("failed", "hung", "lost") for attempt in attempts)
        self._write_task(
            path,
            attempt=entry.number,
            failures=failures,
            after_out_of_memory=after_out_of_memory,
            has_spare_device=self._launcher.has_spare_device,
        )
        group = self._launcher.start_ranks(path, entry.ranks)
        self._attempt = AttemptWatch(self._store, self._job.compute, attempts[-1], group, self._clock)

    def _end_attempt(self, entry: entries.AttemptEnded) -> None:
        group = self._attempt.group if self._attempt else None
        if group:
            if entry.outcome == "hung":
                group.signal(signal.SIGUSR2)  # Each rank dumps its stacks.
                time.sleep(_STACK_DUMP_SECONDS)
            group.kill()
        self._attempt = None
        self._told_to_stop = None
        self.kill_time = None
        housekeeping.clean_attempt(self._store, self._state, self._state.attempts[-1])

    def _start_try(self, entry: TryStarted) -> None:
        """Write the task of an eval or export, and start the process of its first stage."""
        work = entry.work
        state = self._state
        if work.kind == "eval":
            stages = ["eval"]
            timeout = self._job.evals[work.name].timeout
            compute = self._job.evals[work.name].compute
            scoring = None
        else:
            stages = ["export", "score"]
            timeout = self._job.exports[work.name].timeout
            compute = None
            scoring = Scoring(work.name, work.step, state.keys, state.scores(work.step))
        ranks_memory = self._memory_left_to_ranks(has_own_gpu=bool(compute and compute.gpus))
        self._write_task(
            entry.path,
            beside_ranks=bool(state.attempt),
            ranks_memory=ranks_memory,
            fallbacks=state.metadata.fallbacks_of(work.part),
            scoring=scoring,
        )
        label = f"{self._job.name}-{work.name}-step{work.step}"
        start_stage = partial(self._launcher.start_worker, entry.path, label=label, compute=compute)
        self._tries[entry.number] = TryWatch(self._store, entry.path, stages, start_stage, timeout.amount, self._clock)

    def _memory_left_to_ranks(self, has_own_gpu: bool) -> int | None:
        """Return the bytes of its device that a new worker must leave free, or None if no rank will run beside it."""
        state = self._state
        has_spare_device = self._launcher.has_spare_device
        will_train = not (is_training_over(state, self._job) or turns.takes_turns(state.metadata, has_spare_device))
        if not (state.attempt or will_train):
            return None
        if has_spare_device or has_own_gpu or not self._job.model:
            return 0
        peak_memory = self._attempt.progress.peak_memory if self._attempt else 0
        return max(state.metadata.expected_memory, peak_memory)

    def _write_task(self, path: str, **fields: Any) -> None:
        state = self._state
        task = Task(state.run_id, state.job, state.facts_for_workers, used_seconds=state.used_seconds, **fields)
        self._store.write_json(f"{path}/{layout.TASK}", task, durable=False)

    def _tell_ranks_to_stop(self) -> None:
        """Send the ranks the signal to save and exit, once for each attempt and only when they have all started."""
        watch = self._attempt
        if watch and watch.group and watch.group.pids and self._told_to_stop is not watch.group:
            self._told_to_stop = watch.group
            watch.group.signal(signal.SIGUSR1)
