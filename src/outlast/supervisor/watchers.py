"""Watching the processes of an attempt and of a try. A `look` only reads."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from outlast.job.settings.compute import Resources
from outlast.launchers.interface import Group
from outlast.runs import layout
from outlast.runs.journal.entries import Cause, CheckpointCommitted
from outlast.runs.journal.messages import LOST, ExitReport, Progress
from outlast.runs.journal.state import Attempt
from outlast.runs.manifest import manifest_of, read_receipt
from outlast.runs.views.status import stored_progress
from outlast.storage.polling import Every, intervals
from outlast.storage.store import Store
from outlast.storage.streams import rows_in, segments
from outlast.supervisor import exits
from outlast.system.clock import AwakeClock

# A rank whose files are late may only have a slower disk or link, so it gets this and ten hang timeouts for each.
LATE_SAVE_SECONDS = 60


class AttemptWatch:
    """`group` is None for the attempt of an earlier supervisor, of which only complete checkpoints are wanted."""

    def __init__(
        self, store: Store, compute: Resources, attempt: Attempt, group: Group | None, clock: AwakeClock
    ) -> None:
        self._store, self._compute, self._attempt, self.group, self._clock = store, compute, attempt, group, clock
        self._path = layout.attempt(attempt.number)
        self._ended: dict[int, ExitReport] = {}
        self._first_end: float | None = None
        self._beat_at, self._partial_since = clock.seconds, clock.seconds
        self._late_ranks: list[int] = []
        self._files_seen: list[str] = []
        self._progress_reads = Every(intervals(store).progress)
        self._manifest = b""
        self.progress = Progress()
        self.killed_for_budget = False
        if not group:
            self._note_progress(stored_progress(store, attempt.number))
            self._note_stored_rows()

    def look(self, is_stopping: bool) -> tuple[CheckpointCommitted | None, ExitReport | None]:
        # A run that is stopping has a grace time, which waiting for a silent node would use up.
        news_time = time.monotonic() - (self.group.silent_seconds() if self.group and not is_stopping else 0)
        # Exits first: a rank that has exited has left all the receipts that it ever will.
        self._note_exits()
        if self._ended or self._progress_reads.is_due():
            self._note_progress(stored_progress(self._store, self._attempt.number))
        return self._complete_checkpoint(), self._ending(news_time)

    def write_manifest(self, commit: CheckpointCommitted) -> None:
        """Of the checkpoint that the last look found."""
        self._store.write(f"{commit.path}/{layout.MANIFEST}", self._manifest)

    def committed(self, step: int) -> None:
        """The manifest now stands for the step's receipts."""
        self._store.each(self._store.delete, self._receipts(step))

    def _receipts(self, step: int) -> list[str]:
        return [layout.receipt(self._attempt.number, step, rank) for rank in range(self._attempt.ranks)]

    def _note_exits(self) -> None:
        statuses = self.group.poll() if self.group else dict.fromkeys(range(self._attempt.ranks), LOST)
        if statuses.keys() <= self._ended.keys():
            return
        # A rank says why it fails before it exits, so this finds the first error even if we hear of its exit second.
        ranks = sorted(set(range(self._attempt.ranks)) - set(self._ended))
        words = self._store.each(lambda n: _own_word(self._store, self._path, f"rank-{n}", statuses.get(n)), ranks)
        for rank, said in zip(ranks, words, strict=True):
            if said and (rank in statuses or not said.cause.is_orderly):
                self._ended[rank] = said
                self._note_progress(said.progress if rank == 0 else None)
            elif rank in statuses:
                self._ended[rank] = exits.of_status(statuses[rank], bool(self.group and self.group.oom_killed()))
        if any(ending.cause is not Cause.COMPLETED for ending in self._ended.values()):
            self._first_end = self._first_end or time.monotonic()

    def _note_progress(self, progress: Progress | None) -> None:
        if progress and progress.time >= self.progress.time:
            if progress.beat != self.progress.beat or not self.progress:
                self._beat_at = self._clock.seconds
            self.progress = progress

    def _note_stored_rows(self) -> None:
        """A power cut takes the progress, or leaves an old one. The metrics are durable, and they have times too."""
        paths = segments(self._store, layout.metrics(self._attempt.number))
        rows = [row for path in paths[:1] + paths[-1:] for row in rows_in(self._store.read(path))]
        if rows and (last := rows[-1]["time"]) > self.progress.time:
            began = self.progress.began or rows[0]["time"]
            progress = replace(self.progress, began=began, time=last, step=rows[-1]["step"])
            self.progress = replace(progress, seconds=last - began, stepping_seconds=last - began)

    def _complete_checkpoint(self) -> CheckpointCommitted | None:
        number, everyone = self._attempt.number, set(range(self._attempt.ranks))
        arrived = defaultdict(set)
        for name in self._store.names(layout.receipts(number)):
            step, _, rank = name.removesuffix(".json").partition("-")
            if step.isdigit() and rank.isdigit() and int(step) > self._attempt.committed_step:
                arrived[int(step)].add(int(rank))
        if not arrived:
            self._late_ranks, self._files_seen = [], []
            return None
        first = min(arrived)
        self._late_ranks = sorted(everyone - arrived[first])
        files = [*map(str, sorted(arrived[first]))]
        files += self._store.names(layout.checkpoint(number, first)) if self._late_ranks else []
        if files != self._files_seen:
            self._partial_since, self._files_seen = self._clock.seconds, files
        if self._late_ranks:
            return None
        found = self._store.each(partial(read_receipt, self._store), self._receipts(first))
        self._late_ranks = [rank for rank, receipt in enumerate(found) if not receipt]
        if self._late_ranks:
            return None
        receipts = [receipt for receipt in found if receipt]
        self._note_progress(receipts[0].progress)
        commit, self._manifest = manifest_of(number, receipts)
        return commit

    def _ending(self, news_time: float) -> ExitReport | None:
        """`news_time` is when every node was last known to live. A silent one may be why a rank has failed."""
        since_first = news_time - self._first_end if self._first_end else 0
        ended = self._ended
        if self.progress.last_step is not None and self.progress.last_step <= self._attempt.committed_step:
            # Some loops leave by `os._exit(0)` after their last save, to skip a library's teardown.
            ended = {rank: ExitReport(Cause.COMPLETED) if v is exits.LEFT_EARLY else v for rank, v in ended.items()}
        ending = exits.of_attempt(self._attempt.ranks, ended, since_first)
        if self.killed_for_budget and not (ending and ending.cause is Cause.COMPLETED):
            # They were alive until we killed them, whatever they last wrote.
            self.progress = replace(self.progress, seconds=time.time() - (self.progress.began or 0))
            return ExitReport(Cause.OVER_BUDGET, "the ranks did not end inside the budget, and were killed")
        if not self.group:
            # Whatever its ranks did after losing their supervisor, only finishing counts.
            return ending if ending and ending.cause is Cause.COMPLETED else exits.ABANDONED
        return ending or self._hang()

    def _hang(self) -> ExitReport | None:
        """A rank's own watchdog comes first. This is for ranks so stuck that it cannot run."""
        assert self.group
        if not self.group.pids:
            self._beat_at = self._clock.seconds
        compute = self._compute
        limit = (compute.hang_timeout if self.progress.began else compute.setup_timeout).amount
        if self._clock.seconds - self._beat_at > 1.2 * limit + 4 + 2 * intervals(self._store).progress:
            return ExitReport(Cause.HUNG, f"no sign of progress for {limit:g} s; the ranks' stacks are in the log")
        late_limit = 10 * compute.hang_timeout.amount + LATE_SAVE_SECONDS
        if self._late_ranks and self._clock.seconds - self._partial_since > late_limit:
            return ExitReport(Cause.HUNG, f"the checkpoint files of rank {self._late_ranks[0]} never arrived")
        return None


class TryWatch:
    """Runs a try's stages one after another, each as a new process."""

    def __init__(
        self, store: Store, path: str, stages: list[str], start: Callable[[str], Group], limit: float, clock: AwakeClock
    ) -> None:
        self._store, self._path, self._stages, self._start = store, path, stages, start
        self._limit, self._clock, self._began = limit, clock, clock.seconds
        self.group, self._is_between_stages = start(stages[0]), False

    def look(self) -> ExitReport | None:
        statuses = self.group.poll()
        if not statuses:
            if not self.group.pids:  # still in a queue
                self._began = self._clock.seconds
            timed_out = self._clock.seconds - self._began > self._limit
            return (
                ExitReport(Cause.HUNG, f"ran for longer than its timeout of {self._limit:g} s") if timed_out else None
            )
        said = _own_word(self._store, self._path, self._stages[0], statuses[0])
        ending = said or exits.of_status(statuses[0], self.group.oom_killed())
        self._is_between_stages = ending.cause is Cause.COMPLETED and len(self._stages) > 1
        return None if self._is_between_stages else ending

    def advance(self) -> None:
        """Start the next stage, if the last look found it due."""
        if self._is_between_stages:
            self.group.kill()
            self._stages, self._is_between_stages = self._stages[1:], False
            self.group = self._start(self._stages[0])


def _own_word(store: Store, path: str, process: str, status: int | None) -> ExitReport | None:
    """A process that exits with 0 or 1 has as a rule left one, which a network file system may be slow to show."""
    if status in (0, 1):
        store.appears(layout.ending(path, process))
    return store.read_message(layout.ending(path, process), ExitReport)
