"""A run's state: a pure fold over its journal."""

from dataclasses import dataclass, field
from typing import Any

from outlast.runs import layout
from outlast.runs.journal import entries as kinds
from outlast.runs.journal.entries import Cause, CheckpointCommitted, Files, Holder, RunEnded, Score, TryStarted, Work
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.metadata import EXACTNESS, RunMetadata
from outlast.runs.journal.migrate import left_to_migrate, upgraded
from outlast.storage.records import Json


@dataclass
class Attempt:
    number: int
    claim: int
    ranks: int
    resumes: int
    started: float
    pids: list[int] = field(default_factory=list)
    pids_known: float = 0
    outcome: kinds.Outcome = "running"
    cause: Cause | None = None
    message: str = ""
    ended: float | None = None
    progress: Progress = field(default_factory=Progress)
    commits: int = 0
    committed_step: int = -1
    kept_seconds: float = 0
    """The time of its steps that a checkpoint holds, without the waits for saves."""
    committed_seconds: float = 0
    void_after: int | None = None
    met_damage: bool = False
    """Whether a checkpoint was set aside while it ran."""

    @property
    def seconds(self) -> float:
        """Once it has ended. A power cut can take its progress, but not its commits."""
        return max(self.progress.seconds, self.committed_seconds if self.ended else 0)


@dataclass
class Result:
    work: Work
    number: int
    """The try that gave it."""
    path: str
    state: str
    time: float
    message: str = ""
    score: Score = field(default_factory=Score)
    files: Files = field(default_factory=dict)

    @property
    def metrics(self) -> Json:
        return self.score.get("metrics", {})


@dataclass
class RunState:
    entries: int = 0
    run_id: str = ""
    created: float = 0
    updated: float = 0
    job: Json = field(default_factory=dict)
    unmigrated: Json | None = None
    """Set while the job lacks values that `outlast.migration` has yet to work out. Only that package reads it."""
    content: dict[str, str] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    facts: Json = field(default_factory=dict)
    changes: list[Json] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)
    parent: Json | None = None
    queued: Json | None = None
    claim: int = 0
    claimed: float = 0
    holder: Holder = field(default_factory=lambda: Holder(host="", machine="", pid=0, born=None))
    ended: RunEnded | None = None
    attempts: list[Attempt] = field(default_factory=list)
    trained: bool = False
    exhausted_budget: str | None = None
    """The `budget.time` under which the last attempt ran out."""
    commits: int = 0
    last_commit: float | None = None
    checkpoints: list[CheckpointCommitted] = field(default_factory=list)
    """Those that are kept, by rising step."""
    freed: list[int] = field(default_factory=list)
    """The steps of those among them whose files `outlast gc` or `rm` has deleted."""
    damaged: list[CheckpointCommitted] = field(default_factory=list)
    reported_scores: list[list[Any]] = field(default_factory=list)
    """Step and value of a reported `best` metric, for each commit while `best.patience` is set."""
    tries: int = 0
    settled_tries: int = 0
    """Failures of tries up to this one have already failed the run once."""
    running: list[TryStarted] = field(default_factory=list)
    setbacks: dict[str, list[str]] = field(default_factory=dict)
    """For work with no result yet, the outcomes of its tries under this claim."""
    results: dict[str, Result] = field(default_factory=dict)
    published: list[str] = field(default_factory=list)
    """The tries of every export that was ever published. People may be using them, so they are never deleted."""
    unscored_exports: dict[str, str] = field(default_factory=dict)
    """For work that has none published, the last try that wrote its export whole."""

    @property
    def attempt(self) -> Attempt | None:
        """The open attempt."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].outcome == "running" else None

    @property
    def step(self) -> int:
        return self.checkpoints[-1].step if self.checkpoints else 0

    @property
    def stored(self) -> list[CheckpointCommitted]:
        """The checkpoints that can be loaded."""
        return [checkpoint for checkpoint in self.checkpoints if checkpoint.step not in self.freed]

    @property
    def used_seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def known(self) -> RunMetadata:
        return RunMetadata.load(self.facts_for_workers)

    @property
    def facts_for_workers(self) -> Json:
        return self.facts | {"content": self.content}

    def checkpoint(self, step: int) -> CheckpointCommitted | None:
        return next((checkpoint for checkpoint in reversed(self.checkpoints) if checkpoint.step == step), None)

    def work(self, kind: Any, name: str, step: int, of_export: int | None = None) -> Work:
        """That work under the job's present settings."""
        return Work(kind, name, self.keys.get(f"{kind}/{name}", ""), step, of_export)

    def is_current(self, work: Work) -> bool:
        return self.keys.get(f"{work.kind}/{work.name}") == work.key

    def unscored(self, checkpoint: CheckpointCommitted) -> list[Work]:
        """The evals that its commit named and that have no result yet."""
        due = (self.work("eval", name, checkpoint.step) for name in checkpoint.due)
        return [work for work in due if work.key and work.id not in self.results]

    def scores(self, step: int) -> dict[str, Score]:
        """Of the evals that have completed on that checkpoint."""
        results = (self.results.get(self.work("eval", name, step).id) for name in self.job["evals"])
        return {result.work.name: result.score for result in results if result and result.state == "completed"}

    def backlog(self) -> int:
        return sum(bool(self.unscored(checkpoint)) for checkpoint in self.checkpoints)

    def apply(self, entry: kinds.Entry, time: float) -> None:
        self.entries, self.created, self.updated = self.entries + 1, self.created or time, time
        match entry:
            case kinds.Queued():
                self._reopen()
                self.run_id, self.job, self.queued = entry.run_id, self.job or upgraded(entry.job), entry.handle
            case kinds.Claimed():
                self._claim(entry, time)
            case kinds.AttemptStarted():
                self._void_after(entry.resumes)
                self.attempts.append(Attempt(entry.number, self.claim, entry.ranks, entry.resumes, time))
            case kinds.RanksStarted():
                self.attempts[-1].pids, self.attempts[-1].pids_known = entry.pids, time
            case kinds.FactsRecorded():
                for name, value in entry.facts.items():
                    if name in EXACTNESS and self.facts.get(name, value) != value:
                        change = {"attempt": len(self.attempts), "name": name, "old": self.facts[name], "new": value}
                        self.changes.append(change)
                self.facts = self.facts | entry.facts
            case CheckpointCommitted():
                self._commit(entry, time)
            case kinds.CheckpointRetired():
                self.checkpoints = [kept for kept in self.checkpoints if kept.step != entry.step]
            case kinds.CheckpointsFreed():
                self.freed += entry.steps
            case kinds.CheckpointDamaged():
                if entry.step == self.step:
                    self.trained = False
                if self.attempt:
                    self.attempt.met_damage = True
                self.damaged += [kept for kept in self.checkpoints if kept.step == entry.step]
                self.checkpoints = [kept for kept in self.checkpoints if kept.step != entry.step]
                self.warnings[f"damage {entry.step}"] = f"Checkpoint {entry.step} is set aside: {entry.problem}."
            case kinds.AttemptEnded():
                self._end_attempt(entry, time)
            case TryStarted():
                self.tries = entry.number
                self.running.append(entry)
            case kinds.TryEnded():
                self._end_try(entry, time)
            case kinds.Warned():
                self.warnings[entry.topic] = entry.message
            case RunEnded():
                self.ended, self.queued = entry, None

    def _claim(self, entry: kinds.Claimed, time: float) -> None:
        self._reopen()
        self.claim, self.claimed, self.holder, self.queued = self.claim + 1, time, entry.holder, None
        self.run_id, self.job, self.content, self.keys = entry.run_id, upgraded(entry.job), entry.content, entry.keys
        self.facts, self.parent, self.setbacks = self.facts | entry.facts, self.parent or entry.parent, {}
        self.unmigrated = left_to_migrate(entry.job)
        self.warnings.pop("budget", None)

    def _reopen(self) -> None:
        """Repeating the command after an ending tries again what failed, since its cause may have been mended."""
        if self.ended and self.ended.state in ("completed", "failed"):
            if not self.checkpoints:
                self.checkpoints = sorted({c.step: c for c in self.damaged}.values(), key=lambda c: c.step)
                self.damaged = [checkpoint for checkpoint in self.damaged if checkpoint not in self.checkpoints]
            steps = {0, *(checkpoint.step for checkpoint in self.checkpoints)}
            self.results = {id: r for id, r in self.results.items() if r.state != "failed" or r.work.step not in steps}
            self.settled_tries = self.tries
        self.ended = None

    def _commit(self, entry: CheckpointCommitted, time: float) -> None:
        if self.checkpoints and entry.step <= self.step:
            self._drop_after(entry.step - 1)
        self.checkpoints.append(entry)
        self.commits, self.last_commit = self.commits + 1, time
        if (best := self.job.get("best")) and best["patience"] and best["metric"] in entry.metrics:
            self.reported_scores.append([entry.step, entry.metrics[best["metric"]]])
        if self.attempt:
            self.attempt.commits, self.attempt.committed_step = self.attempt.commits + 1, entry.step
            self.attempt.kept_seconds = entry.seconds - entry.blocked_seconds
            self.attempt.committed_seconds = entry.seconds

    def _end_attempt(self, entry: kinds.AttemptEnded, time: float) -> None:
        attempt = self.attempts[-1]
        attempt.outcome, attempt.cause, attempt.message = entry.outcome, entry.cause, entry.message
        attempt.ended, attempt.progress = time, Progress.load(entry.progress)
        self.exhausted_budget = self.job["budget"]["time"] if entry.cause is Cause.BUDGET else None
        last_is_damaged = any(c.attempt == attempt.number and c.step > self.step for c in self.damaged)
        self.trained = entry.outcome == "completed" and not last_is_damaged
        if self.trained:
            attempt.kept_seconds = attempt.progress.stepping_seconds

    def _end_try(self, entry: kinds.TryEnded, time: float) -> None:
        started = next(started for started in self.running if started.number == entry.number)
        self.running.remove(started)
        work = started.work
        if entry.unscored:
            self.unscored_exports[work.id] = started.path
        if not entry.final:
            self.setbacks.setdefault(work.id, []).append(entry.outcome)
            return
        self.setbacks.pop(work.id, None)
        if entry.files:
            self.published.append(started.path)
            self.unscored_exports.pop(work.id, None)
        score = entry.scores.get(work.name, {}) if work.kind == "eval" else {}
        result = Result(work, entry.number, started.path, entry.outcome, time, entry.message, score, entry.files)
        self.results[work.id] = result
        for name, score in entry.scores.items() if work.kind == "export" else ():
            scored = self.work("eval", name, work.step, entry.number)
            self.results[scored.id] = Result(scored, entry.number, started.path, "completed", time, score=score)

    def _void_after(self, step: int) -> None:
        source = self.checkpoint(step)
        for attempt in self.attempts:
            if attempt.void_after is None or step < attempt.void_after:
                attempt.void_after = step
                if not source or attempt.number > source.attempt:
                    attempt.kept_seconds = 0
                elif attempt.number == source.attempt:
                    attempt.kept_seconds = source.seconds - source.blocked_seconds
        self._drop_after(step)

    def _drop_after(self, step: int) -> None:
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.step <= step]
        self.results = {id: result for id, result in self.results.items() if result.work.step <= step}
        self.reported_scores = [pair for pair in self.reported_scores if pair[0] <= step]

    def dead_checkpoints(self, attempt: Attempt, names: list[str]) -> dict[str, int]:
        """Of the folders in an attempt's `checkpoints/`, the paths and steps that this journal can never use again."""
        live = {checkpoint.path for checkpoint in (*self.checkpoints, *self.damaged)}
        steps = [int(name) for name in names if name.isdigit()]
        # An open attempt may still be writing past the last commit.
        steps = [step for step in steps if attempt.outcome != "running" or step <= attempt.committed_step]
        return {path: step for step in steps if (path := layout.checkpoint(attempt.number, step)) not in live}
