"""Watching the processes of an attempt and of a try."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from outlast.job.settings import Job
from outlast.runs import layout
from outlast.runs.entries import CheckpointCommitted, Json
from outlast.runs.manifest import read_receipt, write_manifest
from outlast.runs.polling import Every, intervals
from outlast.runs.state import Attempt
from outlast.runs.store import Store
from outlast.runs.streams import rows_in, segments
from outlast.runs.tasks import LOST
from outlast.supervisor import verdicts
from outlast.supervisor.clock import AwakeClock
from outlast.supervisor.launchers.interface import Group
from outlast.supervisor.verdicts import Verdict

# A rank whose files are late may only have a slower disk or link, so it gets this and ten hang timeouts for each.
LATE_SAVE_SECONDS = 60


class AttemptWatch:
    """`group` is None for the attempt of an earlier supervisor, of which only complete checkpoints are wanted."""

    def __init__(self, store: Store, job: Job, attempt: Attempt, group: Group | None, clock: AwakeClock) -> None:
        self._store, self._job, self._attempt, self.group, self._clock = store, job, attempt, group, clock
        self._path = layout.attempt(attempt.number)
        self._ended: dict[int, Verdict] = {}
        self._first_end: float | None = None
        self._beat_at, self._partial_since = clock.seconds, clock.seconds
        self._late_ranks: list[int] = []
        self._files_seen: list[str] = []
        self._progress_reads = Every(intervals(store).progress)
        self.progress: Json = {}
        self.killed_for_budget = False
        if not group:
            self._note_progress(store.read_json(layout.progress(attempt.number)))
            self._note_stored_rows()

    def look(self, is_stopping: bool) -> tuple[CheckpointCommitted | None, Verdict | None]:
        # A run that is stopping has a grace time, which waiting for a silent node would use up.
        news_time = time.monotonic() - (self.group.silent_seconds() if self.group and not is_stopping else 0)
        # Exits first: a rank that has exited has left all the receipts that it ever will.
        self._note_exits()
        if self._ended or self._progress_reads.is_due():
            self._note_progress(self._store.read_json(layout.progress(self._attempt.number)))
        return self._complete_checkpoint(), self._verdict(news_time)

    def committed(self, step: int) -> None:
        """The manifest now stands for the step's receipts."""
        for rank in range(self._attempt.ranks):
            self._store.delete(layout.receipt(self._attempt.number, step, rank))

    def _note_exits(self) -> None:
        exits = self.group.poll() if self.group else dict.fromkeys(range(self._attempt.ranks), LOST)
        if exits.keys() <= self._ended.keys():
            return
        # A rank says why it fails before it exits, so this finds the first error even if we hear of its exit second.
        for rank in set(range(self._attempt.ranks)) - set(self._ended):
            ending = _ending(self._store, self._path, f"rank-{rank}", exits.get(rank))
            if rank in exits or (ending and ending["cause"] not in ("completed", "signal", "budget")):
                oom_killed = bool(self.group and self.group.oom_killed())
                self._ended[rank] = verdicts.of_process(exits.get(rank), ending, oom_killed)
                self._note_progress(ending and rank == 0 and ending.get("progress"))
        if any(verdict.cause != "completed" for verdict in self._ended.values()):
            self._first_end = self._first_end or time.monotonic()

    def _note_progress(self, progress: object) -> None:
        if isinstance(progress, dict) and progress["time"] >= self.progress.get("time", 0):
            if progress["beat"] != self.progress.get("beat"):
                self._beat_at = self._clock.seconds
            self.progress = progress

    def _note_stored_rows(self) -> None:
        """A power cut takes the progress, or leaves an old one. The metrics are durable, and they have times too."""
        paths = segments(self._store, layout.metrics(self._attempt.number))
        rows = [row for path in paths[:1] + paths[-1:] for row in rows_in(self._store.read(path))]
        if rows and rows[-1]["time"] > self.progress.get("time", 0):
            began, last = self.progress.get("began", rows[0]["time"]), rows[-1]
            seconds = {"seconds": last["time"] - began, "stepping_seconds": last["time"] - began}
            known = {"beat": 0, "blocked_seconds": 0} | self.progress
            self.progress = known | seconds | {"began": began, "time": last["time"], "step": last["step"]}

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
        found = [read_receipt(self._store, layout.receipt(number, first, rank)) for rank in sorted(everyone)]
        self._late_ranks = [rank for rank, receipt in enumerate(found) if not receipt]
        if self._late_ranks:
            return None
        receipts = [receipt for receipt in found if receipt]
        self._note_progress(receipts[0]["progress"])
        return write_manifest(self._store, number, receipts)

    def _verdict(self, news_time: float) -> Verdict | None:
        """`news_time` is when every node was last known to live. A silent one may be why a rank has failed."""
        since_first = news_time - self._first_end if self._first_end else 0
        ended = self._ended
        if self.progress.get("last_step", math.inf) <= self._attempt.committed_step:
            # Some loops leave by `os._exit(0)` after their last save, to skip a library's teardown.
            ended = {rank: Verdict("completed") if v is verdicts.LEFT_EARLY else v for rank, v in ended.items()}
        verdict = verdicts.of_attempt(self._attempt.ranks, ended, since_first)
        if self.killed_for_budget and not (verdict and verdict.cause == "completed"):
            # They were alive until we killed them, whatever they last wrote.
            self.progress = self.progress | {"seconds": time.time() - self.progress["began"]}
            return Verdict("over_budget", "the ranks did not end inside the budget, and were killed")
        if not self.group:
            # Whatever its ranks did after losing their supervisor, only finishing counts.
            return verdict if verdict and verdict.cause == "completed" else Verdict("lost", "its supervisor went away")
        return verdict or self._hang()

    def _hang(self) -> Verdict | None:
        """A rank's own watchdog comes first. This is for ranks so stuck that it cannot run."""
        assert self.group
        if not self.group.pids:
            self._beat_at = self._clock.seconds
        compute = self._job.compute
        limit = (compute.hang_timeout if "began" in self.progress else compute.setup_timeout).amount
        if self._clock.seconds - self._beat_at > 1.2 * limit + 4 + 2 * intervals(self._store).progress:
            return Verdict("hung", f"no sign of progress for {limit:g} s; the ranks' stacks are in the log")
        late_limit = 10 * compute.hang_timeout.amount + LATE_SAVE_SECONDS
        if self._late_ranks and self._clock.seconds - self._partial_since > late_limit:
            return Verdict("hung", f"the checkpoint files of rank {self._late_ranks[0]} never arrived")
        return None


class TryWatch:
    """Runs a try's stages one after another, each as a new process."""

    def __init__(
        self, store: Store, path: str, stages: list[str], start: Callable[[str], Group], limit: float, clock: AwakeClock
    ) -> None:
        self._store, self._path, self._stages, self._start = store, path, stages, start
        self._limit, self._clock, self._began = limit, clock, clock.seconds
        self.group = start(stages[0])

    def look(self) -> Verdict | None:
        exits = self.group.poll()
        if not exits:
            if not self.group.pids:  # still in a queue
                self._began = self._clock.seconds
            timed_out = self._clock.seconds - self._began > self._limit
            return Verdict("hung", f"ran for longer than its timeout of {self._limit:g} s") if timed_out else None
        ending = _ending(self._store, self._path, self._stages[0], exits[0])
        verdict = verdicts.of_process(exits[0], ending, self.group.oom_killed())
        if verdict.cause != "completed" or len(self._stages) == 1:
            return verdict
        self.group.kill()
        self._stages = self._stages[1:]
        self.group = self._start(self._stages[0])
        return None


def _ending(store: Store, path: str, process: str, status: int | None) -> Json | None:
    """A process that exits with 0 or 1 has as a rule left one, which a network file system may be slow to show."""
    if status in (0, 1):
        store.appears(layout.ending(path, process))
    return store.read_json(layout.ending(path, process))
