"""The supervisor's loop: observe, decide, record, act."""

import signal
import threading
import time
from dataclasses import replace
from functools import partial
from typing import Any

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Group, Launcher
from outlast.runs import layout
from outlast.runs.journal import entries, messages
from outlast.runs.journal.entries import Cause, CheckpointCommitted, Entry, RunEnded, TryEnded, TryStarted
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.messages import ExitReport, Scoring, Task
from outlast.runs.maintenance.salvage import salvage_hint
from outlast.runs.manifest import missing_file
from outlast.storage.polling import Every, intervals
from outlast.supervisor import housekeeping, policy
from outlast.supervisor.exits import ABANDONED
from outlast.supervisor.policy import Seen
from outlast.supervisor.run_endings import is_training_over, needs_less_memory
from outlast.supervisor.watchers import AttemptWatch, TryWatch
from outlast.system.clock import AwakeClock


class Supervisor:
    """`run` has a thread to itself. The other public methods never wait for storage, and are for the main thread."""

    def __init__(self, journal: Journal, job: Job, launcher: Launcher, wake: threading.Event) -> None:
        self._journal, self._store, self._state = journal, journal.store, journal.state
        self._job, self._launcher, self._wake = job, launcher, wake
        self._clock = AwakeClock(self._store)
        self._attempt: AttemptWatch | None = None
        self._tries: dict[int, TryWatch] = {}
        self._told_to_stop: Group | None = None
        self._written_here: CheckpointCommitted | None = None
        self._intervals = intervals(self._store)
        self._requests = Every(self._intervals.requests)
        self.stop_reason: str | None = None
        self.kill_time: float | None = None
        """When the ranks will have outstayed the budget, on the monotonic clock."""

    def run(self) -> RunEnded:
        self._take_stock()
        pause = 0.0
        while not (self._state.ended or self._state.queued):
            self._wake.clear()
            self._heed_requests()
            seen = self._observe(self._reserve_ranks())
            self._set_kill_timer(seen.progress)
            if entry := policy.decide(self._state, self._job, seen, self._journal.clock()):
                self._record_and_act(self._in_view_of_the_folder(entry))
                pause = 0.002
                continue
            self._tend(seen)
            pause = min(1.3 * pause + 0.001, self._intervals.receipts / (10 if self._told_to_stop else 1))
            self._wake.wait(pause)
        return self._state.ended or RunEnded("stopped", exit_status=messages.STOPPED)

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        self._tell_ranks_to_stop()
        self._wake.set()

    def kill_ranks_for_budget(self) -> None:
        if (watch := self._attempt) and watch.group:
            watch.killed_for_budget = True
            watch.group.kill()

    def kill_all(self) -> None:
        for watch in (self._attempt, *list(self._tries.values())):
            if watch and watch.group:
                watch.group.kill()

    def _take_stock(self) -> None:
        """Finish what an earlier supervisor left half done."""
        if attempt := self._state.attempt:
            housekeeping.end_orphans(attempt)
            self._attempt = AttemptWatch(self._store, self._job.compute, attempt, None, self._clock)
        if self._state.parent and not self._state.commits:
            self._journal.append(housekeeping.copy_parent(self._store, self._state.parent))
        self._journal.check_held()
        housekeeping.sweep(self._store, self._state)

    def _heed_requests(self) -> None:
        if self._requests.is_due():
            self._journal.check_held()
            if self._store.read_json(layout.stop_request(self._state.claim)):
                self.stop("Stopped on request")

    def _reserve_ranks(self) -> int:
        is_wanted = not (self._attempt or self.stop_reason or is_training_over(self._state, self._job))
        return self._launcher.reserve_ranks() if is_wanted else 0

    def _observe(self, ranks: int) -> Seen:
        """It writes, starts and signals nothing."""
        self._clock.tick()
        numbers = (started.number for started in self._state.running)
        tries = {n: ending for n in numbers if (ending := self._tries[n].look() if n in self._tries else ABANDONED)}
        seen = Seen(ranks=ranks, spare_device=self._launcher.has_spare_device, tries=tries)
        if watch := self._attempt:
            commit, ending = watch.look(is_stopping=bool(self.stop_reason))
            pids = watch.group.pids if watch.group else []
            seen = replace(seen, pids=pids, progress=watch.progress, commit=commit, attempt=ending)
        return replace(seen, stop=self.stop_reason, successor=self._launcher.successor()) if self.stop_reason else seen

    def _set_kill_timer(self, progress: messages.Progress) -> None:
        if self._job.budget.time and not self.kill_time and progress.began:
            # Its age is bounded, because another node's clock may be wrong.
            age = min(max(0, time.time() - progress.time), 2 * self._intervals.progress)
            used = self._state.used_seconds + progress.seconds + age
            self.kill_time = time.monotonic() + messages.kill_after_seconds(self._job.budget.time.amount) - used

    def _tend(self, seen: Seen) -> None:
        """The acts that need no entry."""
        if policy.ranks_should_stop(self._state, self._job, seen):
            self._tell_ranks_to_stop()
        for watch in self._tries.values():
            watch.advance()
            if not watch.group.pids:
                self._launcher.tend_waiting_worker()

    def _in_view_of_the_folder(self, entry: Entry) -> Entry:
        """What is too costly to observe at every turn, and matters to one kind of entry."""
        state, store = self._state, self._store
        match entry:
            case entries.CheckpointRetired() if (latest := state.checkpoints[-1]) != self._written_here:
                # It was there before us, and a copy may lack its files. Then the older one is all that there is.
                if problem := missing_file(store, latest):
                    return entries.CheckpointDamaged(latest.step, problem)
            case TryEnded(outcome="failed" | "interrupted"):
                path = next(started.path for started in state.running if started.number == entry.number)
                written = store.read_message(layout.ending(path, "export"), ExitReport)
                return replace(entry, unscored=bool(written and written.files))
            case RunEnded(state="failed") if state.commits and not state.checkpoints:
                return replace(entry, message=entry.message + salvage_hint(store, state))
        return entry

    def _record_and_act(self, entry: Entry) -> None:
        # Record first: after a crash between the two, files are garbage and processes are strays, and nothing more.
        before = list(self._state.checkpoints)
        started = {started.number: started for started in self._state.running}
        if isinstance(entry, CheckpointCommitted) and self._attempt:
            self._attempt.write_manifest(entry)
        self._journal.append(entry)
        match entry:
            case entries.AttemptStarted():
                self._start_attempt(entry)
            case CheckpointCommitted() if self._attempt:
                self._attempt.committed(entry.step)
                self._written_here = self._state.checkpoints[-1] if self._attempt.group else None
            case entries.CheckpointRetired():
                self._store.delete(next(checkpoint.path for checkpoint in before if checkpoint.step == entry.step))
            case entries.AttemptEnded():
                self._end_attempt(entry)
            case TryStarted():
                self._start_try(entry)
            case TryEnded():
                if watch := self._tries.pop(entry.number, None):
                    watch.group.kill()
                if started[entry.number].work.kind == "export":
                    housekeeping.after_export(self._store, self._state)

    def _start_attempt(self, entry: entries.AttemptStarted) -> None:
        path, attempts = layout.attempt(entry.number), self._state.attempts
        after_out_of_memory = len(attempts) > 1 and needs_less_memory(attempts[-2], self._job)
        failures = sum(each.outcome in ("failed", "hung", "lost") for each in self._state.attempts)
        self._write_task(path, attempt=entry.number, failures=failures, after_out_of_memory=after_out_of_memory)
        group = self._launcher.start_ranks(path, entry.ranks)
        self._attempt = AttemptWatch(self._store, self._job.compute, attempts[-1], group, self._clock)

    def _end_attempt(self, entry: entries.AttemptEnded) -> None:
        if self._attempt and (group := self._attempt.group):
            if entry.outcome == "hung":
                group.signal(signal.SIGUSR2)  # Each rank dumps its stacks.
                time.sleep(1)
            group.kill()
        self._attempt = self._told_to_stop = self.kill_time = None
        housekeeping.after_attempt(self._store, self._state, self._state.attempts[-1])

    def _start_try(self, entry: TryStarted) -> None:
        work, state = entry.work, self._state
        scoring = Scoring(work.name, work.step, state.keys, state.scores(work.step)) if work.kind == "export" else None
        compute = self._job.evals[work.name].compute if work.kind == "eval" else None
        ranks_memory = self._ranks_memory(has_own_gpu=bool(compute and compute.gpus))
        self._write_task(entry.path, beside_ranks=bool(state.attempt), ranks_memory=ranks_memory, scoring=scoring)
        timeout = (self._job.evals if work.kind == "eval" else self._job.exports)[work.name].timeout
        label = f"{self._job.name}-{work.name}-step{work.step}"
        start = partial(self._launcher.start_worker, entry.path, label=label, compute=compute)
        stages = ["eval"] if work.kind == "eval" else ["export", "score"]
        self._tries[entry.number] = TryWatch(self._store, entry.path, stages, start, timeout.amount, self._clock)

    def _ranks_memory(self, has_own_gpu: bool) -> int | None:
        state, is_spare = self._state, self._launcher.has_spare_device
        will_train = not (is_training_over(state, self._job) or policy.takes_turns(state, is_spare))
        if not (state.attempt or will_train):
            return None
        peak = self._attempt.progress.peak_memory if self._attempt else 0
        return 0 if is_spare or has_own_gpu or not self._job.model else max(state.known.expected_memory, peak)

    def _write_task(self, path: str, **fields: Any) -> None:
        state = self._state
        task = Task(state.run_id, state.job, state.facts_for_workers, used_seconds=state.used_seconds, **fields)
        self._store.write_json(f"{path}/{layout.TASK}", task, durable=False)

    def _tell_ranks_to_stop(self) -> None:
        if (watch := self._attempt) and watch.group and watch.group.pids and self._told_to_stop is not watch.group:
            self._told_to_stop = watch.group
            watch.group.signal(signal.SIGUSR1)

    def fail(self, error: InputError) -> RunEnded:
        """End the run because the launcher cannot do what the job asks."""
        self.kill_all()
        if self._state.attempt:
            self._journal.append(entries.AttemptEnded("failed", Cause.INPUT, str(error)))
        for started in list(self._state.running):
            self._journal.append(self._in_view_of_the_folder(TryEnded(started.number, "interrupted")))
        self._journal.append(ended := RunEnded("failed", str(error), error.exit_status))
        return ended
