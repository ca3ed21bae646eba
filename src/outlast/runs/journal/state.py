"""A run's state: a pure fold over its journal. Snapshots store these classes, so their field names are a format."""

from dataclasses import dataclass, field
from typing import Any

from outlast.runs import layout
from outlast.runs.journal.entries import (
    AttemptEnded,
    AttemptStarted,
    Cause,
    CheckpointCommitted,
    CheckpointDamaged,
    CheckpointRetired,
    CheckpointsFreed,
    Claimed,
    Entry,
    FactsRecorded,
    Files,
    Holder,
    Outcome,
    Queued,
    RanksStarted,
    RunEnded,
    Score,
    TryEnded,
    TryStarted,
    UploadsLost,
    Warned,
    Work,
)
from outlast.runs.journal.messages import Progress
from outlast.runs.journal.metadata import EXACT_RESUME_FACTS, RunMetadata
from outlast.runs.journal.migrate import left_to_migrate, upgrade_job, upgrade_score
from outlast.storage.records import Json


@dataclass
class Attempt:
    """One start of a run's ranks, from a checkpoint or from the beginning, until they exit."""

    number: int
    claim: int
    """The claim of the supervisor that started the attempt."""
    ranks: int
    resumes: int
    """The step of the checkpoint that the attempt continued from, or 0."""
    started: float
    pids: list[int] = field(default_factory=list)
    pids_known: float = 0
    """When the ranks' process ids were recorded."""
    outcome: Outcome = "running"
    cause: Cause | None = None
    message: str = ""
    ended: float | None = None
    progress: Progress = field(default_factory=Progress)
    """The attempt's last progress. It is empty until the attempt has ended."""
    commits: int = 0
    committed_step: int = -1
    kept_seconds: float = 0
    """The time spent on those of its steps that a checkpoint still holds, not counting waits for saves."""
    committed_seconds: float = 0
    """The attempt's training time at its last commit."""
    void_after: int | None = None
    """The lowest step that a later attempt resumed from. This attempt's steps after it no longer count."""
    met_damage: bool = False
    """Whether a checkpoint was set aside as damaged while the attempt ran."""

    @property
    def seconds(self) -> float:
        """The training time of an ended attempt, and 0 for an open one.

        A power failure can lose the attempt's last progress but not its commits, so the later of the two counts.
        """
        return max(self.progress.seconds, self.committed_seconds if self.ended else 0)

    @property
    def is_wholly_discarded(self) -> bool:
        """Whether a later attempt went back to this attempt's first checkpoint or earlier, so no step of it counts."""
        return self.void_after is not None and self.void_after <= self.resumes


@dataclass
class Result:
    """The final outcome of an eval or an export of one model."""

    work: Work
    number: int
    """The number of the try that gave the result."""
    path: str
    """That try's folder."""
    state: str
    time: float
    message: str = ""
    score: Score = field(default_factory=Score)
    files: Files = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.score = upgrade_score(self.score)

    @property
    def metrics(self) -> Json:
        """The eval's metrics by name. An export or a failed eval has none."""
        return self.score.get("metrics", {})

    @property
    def score_files(self) -> Files:
        """The files that an eval stored beside its score, by their paths in the run folder."""
        files = {}
        if rows := self.score.get("rows"):
            files[layout.rows(self.path, self.work.name)] = rows
        if details := self.score.get("details"):
            files[layout.details(self.path, self.work.name)] = details
        return files


@dataclass
class RunState:
    """All that the journal says about a run. `apply` adds one entry; every other method only reads."""

    entries: int = 0
    """The number of journal entries that have been applied."""
    run_id: str = ""
    created: float = 0
    updated: float = 0
    job: Json = field(default_factory=dict)
    unmigrated: Json | None = None
    """Set while the job lacks values that `outlast.migration` has yet to work out. Only that package reads it."""
    content: dict[str, str] = field(default_factory=dict)
    """Hashes of the data, tokenizer and model."""
    keys: dict[str, str] = field(default_factory=dict)
    """For each `eval/<name>` and `export/<name>`, a hash of its current settings and files."""
    facts: Json = field(default_factory=dict)
    """What set-up and the ranks have recorded: the fields of `RunMetadata`, and a loop's own values."""
    changes: list[Json] = field(default_factory=list)
    """Each change, between attempts, of a fact on which an exact resume depends."""
    warnings: dict[str, str] = field(default_factory=dict)
    """The latest warning on each topic."""
    parent: Json | None = None
    """For a branch, the run and checkpoint that it began from."""
    queued: Json | None = None
    """The scheduler's handle for the job, while the run waits for its supervisor to start."""
    claim: int = 0
    """How many times a supervisor has claimed the run, which is also the number of the current claim."""
    claimed: float = 0
    holder: Holder = field(default_factory=lambda: Holder(host="", machine="", pid=0, born=None))
    ended: RunEnded | None = None
    attempts: list[Attempt] = field(default_factory=list)
    trained: bool = False
    """Whether training has reached its end. Evals and exports may still be due."""
    exhausted_budget: str | None = None
    """The value of `budget.time` under which the last attempt ran out of time."""
    commits: int = 0
    last_commit: float | None = None
    checkpoints: list[CheckpointCommitted] = field(default_factory=list)
    """The checkpoints that are kept, by rising step."""
    freed: list[int] = field(default_factory=list)
    """The steps of the kept checkpoints whose files `outlast gc` or `rm` has deleted."""
    damaged: list[CheckpointCommitted] = field(default_factory=list)
    """The checkpoints that were set aside as damaged. Their files stay."""
    reported_scores: list[list[Any]] = field(default_factory=list)
    """The step and value of a reported `best.metric` at each commit, while `best.patience` is set."""
    tries: int = 0
    """The number of the latest try of an eval or export."""
    settled_tries: int = 0
    """The failures of tries up to this number have already failed the run once, and do not fail it again."""
    running: list[TryStarted] = field(default_factory=list)
    setbacks: dict[str, list[str]] = field(default_factory=dict)
    """For the id of each work that has no result yet, the outcomes of its tries under the current claim."""
    results: dict[str, Result] = field(default_factory=dict)
    """The results of evals and exports, by the id of their work."""
    published: list[str] = field(default_factory=list)
    """The folder of every export's try that was ever published. These may be in use, so they are never deleted."""
    unscored_exports: dict[str, str] = field(default_factory=dict)
    """For the id of each export that is not published, the folder of the last try that wrote all its files."""

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that has started and not ended, if there is one."""
        if self.attempts and self.attempts[-1].outcome == "running":
            return self.attempts[-1]
        return None

    @property
    def step(self) -> int:
        """The step of the last kept checkpoint, or 0."""
        return self.checkpoints[-1].step if self.checkpoints else 0

    @property
    def stored(self) -> list[CheckpointCommitted]:
        """The kept checkpoints whose files have not been freed, so that they can be loaded."""
        return [checkpoint for checkpoint in self.checkpoints if checkpoint.step not in self.freed]

    @property
    def used_seconds(self) -> float:
        """The training time of all ended attempts, which counts against `budget.time`."""
        return sum(attempt.seconds for attempt in self.attempts)

    @property
    def metadata(self) -> RunMetadata:
        """The recorded facts that outlast itself acts on, as typed fields."""
        return RunMetadata.load(self.facts_for_workers)

    @property
    def fair_evals(self) -> dict[str, Json]:
        """The settings of the evals that may stand for the run: all but those whose own files hold trained prompts."""
        unfair = self.metadata.evals_of_trained_rows
        return {name: settings for name, settings in self.job["evals"].items() if name not in unfair}

    @property
    def facts_for_workers(self) -> Json:
        """The recorded facts together with the content hashes, as a `Task` carries them."""
        return self.facts | {"content": self.content}

    def checkpoint(self, step: int) -> CheckpointCommitted | None:
        """Return the kept checkpoint at `step`, or None."""
        return next((checkpoint for checkpoint in reversed(self.checkpoints) if checkpoint.step == step), None)

    def work(self, kind: Any, name: str, step: int, of_export: int | None = None) -> Work:
        """Return the work of an `eval` or `export` (the `kind`) on the model at `step`, under the current settings."""
        return Work(kind, name, self.keys.get(f"{kind}/{name}", ""), step, of_export)

    def is_current(self, work: Work) -> bool:
        """Return whether the job still has this eval or export, with the settings and files that the work was for."""
        return self.keys.get(f"{work.kind}/{work.name}") == work.key

    def is_test(self, eval_name: str) -> bool:
        """Return whether the job has an eval of this name on the test rows, which only the chosen checkpoint gets."""
        return bool(self.job.get("evals", {}).get(eval_name, {}).get("split") == "test")

    def unscored(self, checkpoint: CheckpointCommitted) -> list[Work]:
        """Return the evals that are due on a checkpoint, are still in the job, and have no result yet."""
        due = [self.work("eval", name, checkpoint.step) for name in checkpoint.due if not self.is_test(name)]
        return [work for work in due if work.key and work.id not in self.results]

    def scores(self, step: int) -> dict[str, Score]:
        """Return the score of each eval that has completed on the checkpoint at `step`, by the eval's name."""
        scores = {}
        for name in self.job["evals"]:
            result = self.results.get(self.work("eval", name, step).id)
            if result and result.state == "completed":
                scores[name] = result.score
        return scores

    def backlog(self) -> int:
        """Return the number of kept checkpoints that are waiting for an eval."""
        return sum(1 for checkpoint in self.checkpoints if self.unscored(checkpoint))

    def dead_checkpoints(self, attempt: Attempt, names: list[str]) -> dict[str, int]:
        """Return the step, by path, of each checkpoint of an attempt that the journal can never use again.

        `names` is the listing of the attempt's `checkpoints/` folder.
        """
        live_paths = {checkpoint.path for checkpoint in (*self.checkpoints, *self.damaged)}
        dead = {}
        for step in (int(name) for name in names if name.isdigit()):
            path = layout.checkpoint(attempt.number, step)
            may_yet_be_committed = attempt.outcome == "running" and step > attempt.committed_step
            if path not in live_paths and not may_yet_be_committed:
                dead[path] = step
        return dead

    def apply(self, entry: Entry, time: float) -> None:
        """Update the state in place with the next journal entry, which was written at `time`."""
        self.entries += 1
        self.created = self.created or time
        self.updated = time
        match entry:
            case Queued():
                self._reopen()
                self.run_id = entry.run_id
                self.job = self.job or upgrade_job(entry.job)
                self.queued = entry.handle
            case Claimed():
                self._claim(entry, time)
            case AttemptStarted():
                self._void_steps_after(entry.resumes)
                self.attempts.append(Attempt(entry.number, self.claim, entry.ranks, entry.resumes, time))
            case RanksStarted():
                self.attempts[-1].pids = entry.pids
                self.attempts[-1].pids_known = time
            case FactsRecorded():
                self._record_facts(entry.facts)
            case CheckpointCommitted():
                self._commit(entry, time)
            case CheckpointRetired():
                self.checkpoints = [kept for kept in self.checkpoints if kept.step != entry.step]
            case CheckpointsFreed():
                self.freed += entry.steps
            case CheckpointDamaged():
                self._set_aside(entry)
            case UploadsLost():
                self._forget_lost_uploads(entry)
            case AttemptEnded():
                self._end_attempt(entry, time)
            case TryStarted():
                self.tries = entry.number
                self.running.append(entry)
            case TryEnded():
                self._end_try(entry, time)
            case Warned():
                self.warnings[entry.topic] = entry.message
            case RunEnded():
                self.ended = entry
                self.queued = None

    def _claim(self, entry: Claimed, time: float) -> None:
        """Hand the run to a new supervisor, whose job and hashes replace the earlier ones."""
        self._reopen()
        self.claim += 1
        self.claimed = time
        self.holder = entry.holder
        self.queued = None
        self.run_id = entry.run_id
        self.job = upgrade_job(entry.job)
        self.unmigrated = left_to_migrate(entry.job)
        self.content = entry.content
        self.keys = entry.keys
        self.facts = self.facts | entry.facts
        self.parent = self.parent or entry.parent
        self.setbacks = {}
        self.warnings.pop("budget", None)

    def _reopen(self) -> None:
        """Mark the run as no longer ended, because its command has been repeated.

        After a completed or failed run, the user may have mended whatever went wrong. So failed evals and exports get
        another try, and so do damaged checkpoints if no intact checkpoint is left.
        """
        if self.ended and self.ended.state in ("completed", "failed"):
            if not self.checkpoints:
                latest_at_step = {checkpoint.step: checkpoint for checkpoint in self.damaged}
                self.checkpoints = [latest_at_step[step] for step in sorted(latest_at_step)]
                self.damaged = [checkpoint for checkpoint in self.damaged if checkpoint not in self.checkpoints]
            steps_with_a_model = {0, *(checkpoint.step for checkpoint in self.checkpoints)}
            self.results = {
                work_id: result
                for work_id, result in self.results.items()
                if not (result.state == "failed" and result.work.step in steps_with_a_model)
            }
            self.settled_tries = self.tries
        self.ended = None

    def _record_facts(self, facts: Json) -> None:
        """Merge new facts in, noting each change to a fact on which an exact resume depends."""
        for name, value in facts.items():
            if name in EXACT_RESUME_FACTS and name in self.facts and self.facts[name] != value:
                change = {"attempt": len(self.attempts), "name": name, "old": self.facts[name], "new": value}
                self.changes.append(change)
        self.facts = self.facts | facts

    def _commit(self, entry: CheckpointCommitted, time: float) -> None:
        """Keep a new checkpoint, in place of any at the same step or later."""
        if self.checkpoints and entry.step <= self.step:
            self._forget_steps_after(entry.step - 1)
        self.checkpoints.append(entry)
        self.commits += 1
        self.last_commit = time
        best = self.job.get("best")
        if best and best["patience"] and best["metric"] in entry.metrics:
            self.reported_scores.append([entry.step, entry.metrics[best["metric"]]])
        if attempt := self.attempt:
            attempt.commits += 1
            attempt.committed_step = entry.step
            attempt.kept_seconds = entry.seconds - entry.blocked_seconds
            attempt.committed_seconds = entry.seconds

    def _set_aside(self, entry: CheckpointDamaged) -> None:
        """Move a checkpoint from the kept ones to the damaged ones. Without its last checkpoint, a run trains again."""
        if entry.step == self.step:
            self.trained = False
        if self.attempt:
            self.attempt.met_damage = True
        self.damaged += [kept for kept in self.checkpoints if kept.step == entry.step]
        self.checkpoints = [kept for kept in self.checkpoints if kept.step != entry.step]
        self.warnings[f"damage {entry.step}"] = f"Checkpoint {entry.step} is set aside: {entry.problem}."

    def _forget_lost_uploads(self, entry: UploadsLost) -> None:
        """Go on as if the lost checkpoints and results had never been made. With no checkpoint left, start again."""
        self._reopen()
        self.results = {work_id: result for work_id, result in self.results.items() if work_id not in entry.results}
        self.running = [started for started in self.running if started.work.step not in entry.steps]
        has_lost_the_last = self.step in entry.steps
        self.checkpoints = [kept for kept in self.checkpoints if kept.step not in entry.steps]
        if has_lost_the_last:
            self.trained = False
            self._forget_steps_after(self.step)
        if has_lost_the_last and not self.checkpoints:
            self.commits = 0

    def _end_attempt(self, entry: AttemptEnded, time: float) -> None:
        """Close the open attempt. Training is over if the attempt completed and its last checkpoint is intact."""
        attempt = self.attempts[-1]
        attempt.outcome = entry.outcome
        attempt.cause = entry.cause
        attempt.message = entry.message
        attempt.ended = time
        attempt.progress = Progress.load(entry.progress)
        self.exhausted_budget = self.job["budget"]["time"] if entry.cause is Cause.BUDGET else None
        last_is_damaged = any(
            checkpoint.attempt == attempt.number and checkpoint.step > self.step for checkpoint in self.damaged
        )
        self.trained = entry.outcome == "completed" and not last_is_damaged
        if self.trained:
            attempt.kept_seconds = attempt.progress.stepping_seconds

    def _end_try(self, entry: TryEnded, time: float) -> None:
        """Close a try of an eval or export. A final try gives its work a result, and any other counts as a setback."""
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
        if work.kind == "export":
            # The try that writes an export also scores it, so the evals of the export get their results here too.
            for eval_name, score in entry.scores.items():
                scoring = self.work("eval", eval_name, work.step, of_export=entry.number)
                self.results[scoring.id] = Result(scoring, entry.number, started.path, "completed", time, score=score)

    def _void_steps_after(self, step: int) -> None:
        """Discard what earlier attempts did after `step`, because a new attempt resumes from there."""
        resumed = self.checkpoint(step)
        for attempt in self.attempts:
            if attempt.void_after is None or step < attempt.void_after:
                attempt.void_after = step
                if not resumed or attempt.number > resumed.attempt:
                    attempt.kept_seconds = 0
                elif attempt.number == resumed.attempt:
                    attempt.kept_seconds = resumed.seconds - resumed.blocked_seconds
        self._forget_steps_after(step)

    def _forget_steps_after(self, step: int) -> None:
        """Drop the checkpoints, results and reported scores of all steps after `step`."""
        self.checkpoints = [checkpoint for checkpoint in self.checkpoints if checkpoint.step <= step]
        self.results = {work_id: result for work_id, result in self.results.items() if result.work.step <= step}
        self.reported_scores = [[scored_at, value] for scored_at, value in self.reported_scores if scored_at <= step]
