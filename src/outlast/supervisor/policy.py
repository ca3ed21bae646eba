"""What the supervisor does next: a pure function of the run's state, what was observed, and the time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.runs import ranking
from outlast.runs.journal import entries
from outlast.runs.journal.entries import Cause, CheckpointCommitted, Entry, Outcome, TryEnded, Warned, Work
from outlast.runs.journal.messages import STOPPED, ExitReport, Progress
from outlast.runs.journal.state import Attempt, RunState
from outlast.storage.records import Json, fields_of
from outlast.supervisor.run_endings import ending_of, failure_of, has_learned_nothing, is_training_over
from outlast.text import clock_text

TRIES = 2
# Being killed is not a try's own error, but a worker that the system kills every time must end somewhere.
MOST_INTERRUPTIONS = 10
MOST_REMOTE_TRIES = 4
_OUTCOMES: dict[Cause, Outcome] = {
    Cause.COMPLETED: "completed",
    Cause.SIGNAL: "preempted",
    Cause.BUDGET: "stopped",
    Cause.OVER_BUDGET: "stopped",
    Cause.REWIND: "stopped",
    Cause.HUNG: "hung",
    Cause.LOST: "lost",
}


@dataclass(frozen=True)
class Seen:
    stop: str | None = None
    """Why the run must stop, if it must."""
    ranks: int = 1
    """How many a new attempt would have; 0 while there is no room for one."""
    spare_device: bool = False
    pids: list[int] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    commit: CheckpointCommitted | None = None
    """A checkpoint of the open attempt whose receipts are all there."""
    attempt: ExitReport | None = None
    tries: dict[int, ExitReport] = field(default_factory=dict)
    successor: Json | None = None
    """With a stop: the queued job that will continue the run."""


def decide(state: RunState, job: Job, seen: Seen, now: float) -> Entry | None:
    """The next entry for the journal, or None to wait."""
    return next(_decisions(state, job, seen, now), None)


def _decisions(state: RunState, job: Job, seen: Seen, now: float) -> Iterator[Entry]:
    """In order of urgency; only the first is taken."""
    yield from _damage(state, seen)
    yield from _crowding(state, job, seen)
    if state.attempt:
        yield from _about_the_attempt(state, state.attempt, job, seen)
    failure = failure_of(state, job)
    yield from _ended_tries(state, seen, cancel=bool(seen.stop or failure))
    yield from (entries.CheckpointRetired(checkpoint.step) for checkpoint in checkpoints_to_retire(state, job))
    over = not state.attempt and is_training_over(state, job)
    todo = list(_work_to_do(state, job, over))
    if over and not todo:
        yield ending_of(state, job)
    if not state.attempt and not failure and seen.successor:
        yield entries.Queued(state.run_id, state.job, seen.successor)
    if not state.attempt and (failure or seen.stop):
        yield failure or entries.RunEnded("stopped", f"{seen.stop}. Repeat the command to continue", STOPPED)
    if failure or seen.stop:
        return
    taking_turns = takes_turns(state, seen.spare_device)
    local = [work for work in todo if not _has_own_compute(job, work)]
    if not state.attempt and not over and seen.ranks and now >= _restart_time(state) and not (taking_turns and local):
        yield entries.AttemptStarted(len(state.attempts) + 1, seen.ranks, state.step)
    running = [started.work for started in state.running]
    remote = sum(_has_own_compute(job, work) for work in running)
    local_is_free = remote == len(running) and not (taking_turns and state.attempt)
    for work in todo:
        if work not in running and (remote < MOST_REMOTE_TRIES if _has_own_compute(job, work) else local_is_free):
            yield entries.TryStarted(state.tries + 1, work)


def ranks_should_stop(state: RunState, job: Job, seen: Seen) -> bool:
    """Whether the ranks should save and exit. Where memory cannot hold an eval beside them, they make way for it."""
    turn_is_over = takes_turns(state, seen.spare_device) and state.backlog() >= job.compute.eval_backlog
    return bool(seen.stop or turn_is_over or ranking.patience_ends(state))


def checkpoints_to_retire(state: RunState, job: Job) -> list[CheckpointCommitted]:
    keep_best = max(job.checkpoint.keep_best, bool(job.exports))
    keep = {checkpoint.step for checkpoint in state.checkpoints[-job.checkpoint.keep_last :]}
    keep |= {checkpoint.step for checkpoint in ranking.ranked(state)[:keep_best]}
    keep |= {started.work.step for started in state.running}
    return [c for c in state.checkpoints if c.step not in keep and not c.milestone and not state.unscored(c)]


def _damage(state: RunState, seen: Seen) -> Iterator[Entry]:
    for ending in filter(None, (seen.attempt, *seen.tries.values())):
        found = (c for c in state.checkpoints if f"{ending.damaged}/".startswith(f"{c.path}/"))
        yield from (entries.CheckpointDamaged(checkpoint.step, ending.message) for checkpoint in found)


def _crowding(state: RunState, job: Job, seen: Seen) -> Iterator[Entry]:
    """Memory that runs out while an eval is beside the ranks is held against neither. From then on they take turns."""
    beside = _local_tries(state, job)
    if not (job.model and state.attempt and beside):
        return
    starved = [number for number in beside if _is_out_of_memory(seen.tries.get(number))]
    if (starved or (_is_out_of_memory(seen.attempt) and not seen.spare_device)) and not state.known.takes_turns:
        yield entries.FactsRecorded({"takes_turns": True})
    yield from (TryEnded(number, "interrupted", message="ran out of memory beside the ranks") for number in starved)


def _local_tries(state: RunState, job: Job) -> list[int]:
    """The running ones that share the ranks' machine."""
    return [started.number for started in state.running if not _has_own_compute(job, started.work)]


def _is_out_of_memory(ending: ExitReport | None) -> bool:
    return bool(ending and ending.cause is Cause.OUT_OF_MEMORY)


def _about_the_attempt(state: RunState, attempt: Attempt, job: Job, seen: Seen) -> Iterator[Entry]:
    if seen.pids and not attempt.pids:
        yield entries.RanksStarted(seen.pids)
    facts = dict(seen.progress.facts)
    if (warning := facts.pop("warning", None)) and state.warnings.get("loop") != warning:
        yield Warned("loop", warning)
    if news := {name: value for name, value in facts.items() if name not in state.facts or state.facts[name] != value}:
        yield entries.FactsRecorded(news)
    if seen.commit:
        yield seen.commit
    if ending := seen.attempt:
        if _is_out_of_memory(ending) and state.known.takes_turns and _local_tries(state, job):
            ending = replace(ending, cause=Cause.SIGNAL, message="ran out of memory beside an eval")
        outcome = _OUTCOMES.get(ending.cause, "failed")
        if (seen.stop and not seen.successor and ending.cause in (Cause.SIGNAL, Cause.KILLED)) or (
            outcome == "preempted" and ranking.patience_ends(state)
        ):
            outcome = "stopped"
        said = fields_of(seen.progress) if seen.progress else {}
        progress = {name: value for name, value in said.items() if name not in ("facts", "beat")}
        message = f"rank {ending.rank}: " * (ending.rank is not None and bool(ending.message)) + ending.message
        cause = Cause.BUDGET if ending.cause is Cause.OVER_BUDGET else ending.cause
        yield entries.AttemptEnded(outcome, cause, message, progress)
    if job.budget.time and "budget" not in state.warnings:
        yield from _budget_warning(state, job.budget.time, seen.progress)


def _budget_warning(state: RunState, budget: Duration, progress: Progress) -> Iterator[Entry]:
    steps, pace = state.known.steps, progress.step_seconds
    if steps and pace and progress.seconds >= min(60, budget.amount / 4):
        needed = state.used_seconds + progress.seconds + (steps - progress.step) * pace
        if needed > budget.amount:
            cause = f"At this speed {steps} steps take {clock_text(needed)}, and budget.time is {budget}."
            fix = "Training will stop early; raise the budget and repeat the command to continue."
            yield Warned("budget", f"{cause} {fix}")


def _ended_tries(state: RunState, seen: Seen, cancel: bool) -> Iterator[Entry]:
    for started in state.running:
        work, ending = started.work, seen.tries.get(started.number)
        setbacks = state.setbacks.get(work.id, [])
        if work.step and not state.checkpoint(work.step) and not work.of_export:
            yield TryEnded(started.number, "failed", True, f"checkpoint {work.step} is damaged")
        elif ending and ending.cause is Cause.COMPLETED:
            yield TryEnded(started.number, "completed", True, "", ending.scores, ending.files)
        elif cancel or not state.is_current(work):
            yield TryEnded(started.number, "interrupted")
        elif ending and ending.cause in (Cause.SIGNAL, Cause.KILLED, Cause.LOST):
            final = setbacks.count("interrupted") + 1 >= MOST_INTERRUPTIONS
            yield TryEnded(started.number, "failed" if final else "interrupted", final, ending.message)
        elif ending:
            final = ending.cause.is_final or setbacks.count("failed") + 1 >= TRIES
            yield TryEnded(started.number, "failed", final, ending.message or "exited without a result")


def _restart_time(state: RunState) -> float:
    """At once, unless attempts keep ending with nothing committed."""
    barren = list(takewhile(lambda a: a.claim == state.claim and not a.commits, reversed(state.attempts)))
    if len(barren) < 2 or barren[0].ended is None:
        return 0
    return barren[0].ended + min(30, 0.25 * 2 ** min(len(barren) - 1, 10))


def takes_turns(state: RunState, has_spare_device: bool) -> bool:
    return state.known.takes_turns or (state.known.evals_fit is False and not has_spare_device)


def _has_own_compute(job: Job, work: Work) -> bool:
    return work.kind == "eval" and work.name in job.eval_compute


def _can_score_the_start(state: RunState, job: Job, over: bool) -> bool:
    if job.model:
        return bool(job.model.pretrained) and (over or "evals_fit" in state.facts)
    # Only a checkpoint says what a Trainer's model is, and only the last is sure to stay.
    return bool(over and state.known.trainers_start and state.checkpoints)


def _work_to_do(state: RunState, job: Job, over: bool) -> Iterator[Work]:
    """Evals and exports that have no result yet, running or not."""
    wanted = []
    if not job.trains:
        wanted += [state.work("eval", name, 0) for name in job.evals]
    elif _can_score_the_start(state, job, over):
        wanted += [state.work("eval", name, 0) for name, spec in job.model_evals.items() if spec.baseline]
    wanted += [work for checkpoint in state.checkpoints for work in state.unscored(checkpoint)]
    shipped = ranking.chosen(state)
    if over:
        steps = sorted({checkpoint.step for checkpoint in (*state.checkpoints[-1:], shipped) if checkpoint})
        wanted += [state.work("eval", name, step) for step in steps for name in job.evals]
    missing = [work for work in dict.fromkeys(wanted) if work.id not in state.results]
    yield from missing
    if missing or not over or (job.trains and not shipped) or has_learned_nothing(state, job):
        return
    for name in job.exports:
        export = state.work("export", name, shipped.step if shipped else 0)
        if not (result := state.results.get(export.id)):
            yield export
        elif result.state == "completed":
            added = (state.work("eval", eval_name, export.step, result.number) for eval_name in job.model_evals)
            yield from (work for work in added if work.id not in state.results)
