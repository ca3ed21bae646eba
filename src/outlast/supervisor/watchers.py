"""Watching the processes of an attempt and of a try. A `look` only reads."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from outlast.job.settings.compute import Resources
from outlast.launchers.interface import TaskProcesses
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, CheckpointCommitted
from outlast.runs.journal.messages import LOST, ExitReport, Progress
from outlast.runs.journal.state import Attempt
from outlast.runs.manifest import manifest_of, read_receipt
from outlast.runs.views.status import stored_progress
from outlast.storage.polling import Every, intervals
from outlast.storage.records import Json
from outlast.storage.store import Store
from outlast.storage.streams import rows_in, segments
from outlast.supervisor import exits
from outlast.system.clock import AwakeClock

# A rank whose files are late may only have a slower disk or link, so for each file it gets this and ten hang timeouts.
LATE_SAVE_SECONDS = 60
# A rank's own watchdog should fire first, so the supervisor waits this much longer than the rank's limit.
HANG_MARGIN_SECONDS = 4


class AttemptWatch:
    """Follows an attempt's ranks through their exit statuses and the files that they write.

    `group` is None for the attempt of an earlier supervisor, from which only complete checkpoints are wanted.
    """

    def __init__(
        self, store: Store, compute: Resources, attempt: Attempt, group: TaskProcesses | None, clock: AwakeClock
    ) -> None:
        self.group = group
        self.progress = Progress()
        self.killed_for_budget = False
        self._store = store
        self._compute = compute
        self._attempt = attempt
        self._clock = clock
        self._path = layout.attempt(attempt.number)
        self._reports: dict[int, ExitReport] = {}
        self._first_failure_at: float | None = None
        """When a rank was first seen to end without completing, on the monotonic clock."""
        self._heartbeat_at = clock.seconds
        self._late_ranks: list[int] = []
        """The ranks whose receipts the oldest unfinished checkpoint lacks."""
        self._save_files: list[str] = []
        self._save_changed_at = clock.seconds
        """When that checkpoint last gained a file or a receipt."""
        self._progress_reads = Every(intervals(store).progress)
        self._manifest = b""
        if not group:
            self._note_progress(stored_progress(store, attempt.number))
            self._note_stored_metrics()

    def look(self, is_stopping: bool) -> tuple[CheckpointCommitted | None, ExitReport | None]:
        """Return the next checkpoint that is ready to be committed, and how the attempt ended. Either may be None."""
        all_alive_at = time.monotonic()
        # A run that is stopping has a grace time, which waiting for a silent node would use up.
        if self.group and not is_stopping:
            all_alive_at -= self.group.silent_seconds()
        # Exits come first: a rank that has exited has left all the receipts that it ever will.
        self._note_exits()
        if self._reports or self._progress_reads.is_due():
            self._note_progress(stored_progress(self._store, self._attempt.number))
        return self._complete_checkpoint(), self._attempt_report(all_alive_at)

    def write_manifest(self, commit: CheckpointCommitted) -> None:
        """Store the manifest of the checkpoint that the last `look` returned."""
        self._store.write(f"{commit.path}/{layout.MANIFEST}", self._manifest)

    def delete_receipts(self, step: int) -> None:
        """Delete the receipts of a committed checkpoint, whose manifest now holds their content."""
        self._store.map_in_parallel(self._store.delete, self._receipt_paths(step))

    def _receipt_paths(self, step: int) -> list[str]:
        return [layout.receipt(self._attempt.number, step, rank) for rank in range(self._attempt.ranks)]

    def _note_exits(self) -> None:
        """If a rank has newly exited, collect the reports of all ranks that have exited or have reported a failure."""
        all_ranks = range(self._attempt.ranks)
        statuses = self.group.poll() if self.group else dict.fromkeys(all_ranks, LOST)
        if statuses.keys() <= self._reports.keys():
            return

        def read_report(rank: int) -> ExitReport | None:
            return _read_exit_report(self._store, self._path, f"rank-{rank}", statuses.get(rank))

        # A rank says why it fails before it exits, so this finds the first error even if its exit is heard of second.
        ranks = [rank for rank in all_ranks if rank not in self._reports]
        for rank, report in zip(ranks, self._store.map_in_parallel(read_report, ranks), strict=True):
            if report and (rank in statuses or not report.cause.is_orderly):
                self._reports[rank] = report
                if rank == 0:
                    self._note_progress(report.progress)
            elif rank in statuses:
                self._reports[rank] = exits.report_from_status(
                    statuses[rank], bool(self.group and self.group.oom_killed())
                )
        if any(report.cause is not Cause.COMPLETED for report in self._reports.values()):
            self._first_failure_at = self._first_failure_at or time.monotonic()

    def _note_progress(self, progress: Progress | None) -> None:
        """Keep a progress report unless a newer one is known, and note the time if it shows a new heartbeat."""
        if not progress or progress.time < self.progress.time:
            return
        if progress.beat != self.progress.beat or not self.progress:
            self._heartbeat_at = self._clock.seconds
        self.progress = progress

    def _note_stored_metrics(self) -> None:
        """Bring the progress up to the last stored row of metrics.

        A power cut loses the progress file or leaves an old one, but the metrics are durable and have times too.
        """
        paths = segments(self._store, layout.metrics(self._attempt.number))
        rows: list[Json] = []
        for path in paths[:1] + paths[-1:]:
            rows += rows_in(self._store.read(path))
        if not rows or rows[-1]["time"] <= self.progress.time:
            return
        last = rows[-1]
        began = self.progress.began or rows[0]["time"]
        seconds = last["time"] - began - self.progress.scoring_seconds
        self.progress = replace(
            self.progress, began=began, time=last["time"], step=last["step"], seconds=seconds, stepping_seconds=seconds
        )

    def _complete_checkpoint(self) -> CheckpointCommitted | None:
        """Return the commit of the oldest uncommitted checkpoint if every rank's receipt is there, and else None."""
        ranks_by_step = self._ranks_with_receipts()
        if not ranks_by_step:
            self._late_ranks = []
            self._save_files = []
            return None
        step = min(ranks_by_step)
        self._note_save_progress(step, ranks_by_step[step])
        if self._late_ranks:
            return None
        found = self._store.map_in_parallel(partial(read_receipt, self._store), self._receipt_paths(step))
        self._late_ranks = [rank for rank, receipt in enumerate(found) if not receipt]
        if self._late_ranks:
            return None
        receipts = [receipt for receipt in found if receipt]
        self._note_progress(receipts[0].progress)
        commit, self._manifest = manifest_of(self._attempt.number, receipts)
        return commit

    def _ranks_with_receipts(self) -> dict[int, set[int]]:
        """Return the ranks that have written a receipt, for each step after the attempt's last commit."""
        ranks_by_step = defaultdict(set)
        for name in self._store.names(layout.receipts(self._attempt.number)):
            step, _, rank = name.removesuffix(".json").partition("-")
            if step.isdigit() and rank.isdigit() and int(step) > self._attempt.committed_step:
                ranks_by_step[int(step)].add(int(rank))
        return ranks_by_step

    def _note_save_progress(self, step: int, finished_ranks: set[int]) -> None:
        """Note which ranks a checkpoint still waits for, and the time if it has gained a receipt or a file."""
        self._late_ranks = sorted(set(range(self._attempt.ranks)) - finished_ranks)
        files = [str(rank) for rank in sorted(finished_ranks)]
        if self._late_ranks:
            files += self._store.names(layout.checkpoint(self._attempt.number, step))
        if files != self._save_files:
            self._save_files = files
            self._save_changed_at = self._clock.seconds

    def _attempt_report(self, all_alive_at: float) -> ExitReport | None:
        """Return how the attempt ended, or None if it goes on.

        `all_alive_at` is when every node was last known to be alive. A node that has been silent since then may be why
        a rank has failed, so only the time before that counts as waiting for the other ranks' reports.
        """
        waited_seconds = all_alive_at - self._first_failure_at if self._first_failure_at else 0
        report = exits.attempt_report(self._attempt.ranks, self._reports_allowing_early_exit(), waited_seconds)
        has_completed = report is not None and report.cause is Cause.COMPLETED
        if self.killed_for_budget and not has_completed:
            # The ranks were alive until they were killed, whatever they last wrote.
            seconds = time.time() - (self.progress.began or 0) - self.progress.scoring_seconds
            self.progress = replace(self.progress, seconds=seconds)
            return ExitReport(Cause.OVER_BUDGET, "the ranks did not end inside the budget, and were killed")
        if not self.group:
            # Whatever the ranks did after losing their supervisor, only finishing counts, or a lack of memory, which
            # may have killed the supervisor too.
            ran_out_of_memory = report is not None and report.cause is Cause.OUT_OF_MEMORY
            return report if has_completed or ran_out_of_memory else exits.ABANDONED
        return report or self._hang_report(self.group)

    def _reports_allowing_early_exit(self) -> dict[int, ExitReport]:
        """Return the ranks' reports, with a silent exit after the last step's commit counted as completing.

        Some loops leave by `os._exit(0)` after their last save, to skip a library's teardown.
        """
        reports = dict(self._reports)
        last_step = self.progress.last_step
        if last_step is not None and last_step <= self._attempt.committed_step:
            for rank, report in self._reports.items():
                if report is exits.LEFT_EARLY:
                    reports[rank] = ExitReport(Cause.COMPLETED)
        return reports

    def _hang_report(self, group: TaskProcesses) -> ExitReport | None:
        """Return a report if the ranks are so stuck that their own watchdogs cannot run, or a save never finishes."""
        if not group.pids:  # No timeout runs until all ranks have started.
            self._heartbeat_at = self._clock.seconds
        compute = self._compute
        limit = (compute.hang_timeout if self.progress.began else compute.setup_timeout).amount
        allowed_silence = 1.2 * limit + HANG_MARGIN_SECONDS + 2 * intervals(self._store).progress
        if self._clock.seconds - self._heartbeat_at > allowed_silence:
            return ExitReport(Cause.HUNG, f"no sign of progress for {limit:g} s; the ranks' stacks are in the log")
        allowed_lateness = 10 * compute.hang_timeout.amount + LATE_SAVE_SECONDS
        if self._late_ranks and self._clock.seconds - self._save_changed_at > allowed_lateness:
            return ExitReport(Cause.HUNG, f"the checkpoint files of rank {self._late_ranks[0]} never arrived")
        return None


class TryWatch:
    """Runs the stages of an eval's or export's try one after another, each as a new process, under one timeout.

    `start` starts the process of the stage that it is given, and the first stage starts at once.
    """

    def __init__(
        self,
        store: Store,
        path: str,
        stages: list[str],
        start: Callable[[str], TaskProcesses],
        limit: float,
        clock: AwakeClock,
    ) -> None:
        self._store = store
        self._path = path
        self._stages = stages
        self._start = start
        self._timeout_seconds = limit
        self._clock = clock
        self._started_at = clock.seconds
        self._is_between_stages = False
        self.group = start(stages[0])

    def look(self) -> ExitReport | None:
        """Return how the try ended, or None while a stage is running or another is due."""
        statuses = self.group.poll()
        if not statuses:
            return self._timeout_report()
        report = _read_exit_report(self._store, self._path, self._stages[0], statuses[0])
        report = report or exits.report_from_status(statuses[0], self.group.oom_killed())
        self._is_between_stages = report.cause is Cause.COMPLETED and len(self._stages) > 1
        return None if self._is_between_stages else report

    def advance(self) -> None:
        """Start the next stage, if the last `look` found it due."""
        if self._is_between_stages:
            self.group.kill()
            self._stages = self._stages[1:]
            self._is_between_stages = False
            self.group = self._start(self._stages[0])

    def _timeout_report(self) -> ExitReport | None:
        if not self.group.pids:  # Time in a queue does not count.
            self._started_at = self._clock.seconds
        if self._clock.seconds - self._started_at > self._timeout_seconds:
            return ExitReport(Cause.HUNG, f"ran for longer than its timeout of {self._timeout_seconds:g} s")
        return None


def _read_exit_report(store: Store, path: str, process: str, status: int | None) -> ExitReport | None:
    """Return the report that a process has written, or None. `status` is its exit status, if it has exited."""
    # A process that exits with 0 or 1 has as a rule left a report, which a network file system may be slow to show.
    if status in (0, 1):
        store.appears(layout.exit_report(path, process))
    return store.read_message(layout.exit_report(path, process), ExitReport)
