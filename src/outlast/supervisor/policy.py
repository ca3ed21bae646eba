"""What the supervisor does next: a pure function of the run's state, what was observed, and the time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.runs import ranking, turns
from outlast.runs.journal import entries
from outlast.runs.journal.entries import Cause, CheckpointCommitted, Entry, Outcome, TryEnded, Warned, Work
from outlast.runs.journal.fallbacks import TRAINING, Fallback
from outlast.runs.journal.messages import STOPPED, ExitReport, Progress
from outlast.runs.journal.state import Attempt, RunState
from outlast.runs.maintenance.late_uploads import spare_steps
from outlast.storage.records import Json, fields_of
from outlast.supervisor.run_endings import final_entry, has_learned_nothing, is_training_over, training_failure
from outlast.text import duration_text

MAX_FAILED_TRIES = 2
# Being killed is not a try's own error, but a worker that the system kills every time must end somewhere.
MAX_INTERRUPTED_TRIES = 10
MAX_REMOTE_TRIES = 4
"""How many evals with resources of their own may run at once."""
_LONGEST_RESTART_DELAY_SECONDS = 30
# An eval that ends so on a rank might do better in a process of its own.
_FAULTS_OF_RANK_SCORING = (Cause.ERROR, Cause.OUT_OF_MEMORY, Cause.HUNG)
# An attempt that ends for any other cause has failed.
_OUTCOMES: dict[Cause, Outcome] = {
    Cause.COMPLETED: "completed",
    Cause.SIGNAL: "preempted",
    Cause.BUDGET: "stopped",
    Cause.OVER_BUDGET: "stopped",
    Cause.REWIND: "stopped",
    Cause.FALLBACK: "stopped",
    Cause.HUNG: "hung",
    Cause.LOST: "lost",
}


@dataclass(frozen=True)
class Observations:
    """What the supervisor has observed of the run's processes, and is not yet in the journal."""

    stop: str | None = None
    """Why the run must stop, if it must."""
    ranks: int = 1
    """How many ranks a new attempt would have; 0 while there is no room for one."""
    spare_device: bool = False
    """Whether workers have a GPU that no rank uses."""
    pids: list[int] = field(default_factory=list)
    """The process ids of the open attempt's ranks, once all have started."""
    progress: Progress = field(default_factory=Progress)
    commit: CheckpointCommitted | None = None
    """A checkpoint of the open attempt whose receipts are all there."""
    attempt: ExitReport | None = None
    """How the open attempt ended, if it has."""
    tries: dict[int, ExitReport] = field(default_factory=dict)
    """How tries have ended, by their numbers."""
    uploads_late: bool = False
    """Whether the run folder is on a cloud drive, which the latest checkpoints may not have reached yet."""
    successor: Json | None = None
    """With a stop: the handle of the queued job that will continue the run."""


def decide(state: RunState, job: Job, seen: Observations, now: float) -> Entry | None:
    """Return the next entry for the journal, or None to wait."""
    return next(_decisions(state, job, seen, now), None)


def _decisions(state: RunState, job: Job, seen: Observations, now: float) -> Iterator[Entry]:
    """Yield the entries that are due, most urgent first. Only the first is taken, so each assumes none came before."""
    yield from _damaged_checkpoints(state, seen)
    yield from _requested_fallbacks(state, seen)
    yield from _failed_rank_scoring(state, seen)
    yield from _memory_conflicts(state, job, seen)
    if state.attempt:
        yield from _news_of_attempt(state, state.attempt, job, seen)
    failure = training_failure(state, job)
    must_end = bool(seen.stop or failure)
    yield from _ended_tries(state, seen, cancel=must_end)
    for checkpoint in checkpoints_to_retire(state, job):
        if not (seen.uploads_late and checkpoint.step in spare_steps(state)):
            yield entries.CheckpointRetired(checkpoint.step)
    training_is_over = not state.attempt and is_training_over(state, job)
    pending = list(_pending_work(state, job, training_is_over))
    if training_is_over and not pending:
        yield final_entry(state, job)
    if not state.attempt and not failure and seen.successor:
        yield entries.Queued(state.run_id, state.job, seen.successor)
    if not state.attempt and must_end:
        yield failure or entries.RunEnded("stopped", f"{seen.stop}. Repeat the command to continue", STOPPED)
    if must_end:
        return
    if not training_is_over and _may_start_attempt(state, job, seen, pending, now):
        yield entries.AttemptStarted(len(state.attempts) + 1, seen.ranks, state.step)
    for work in _startable_work(state, job, seen, pending):
        yield entries.TryStarted(state.tries + 1, work)
    if state.attempt and seen.progress.awaits_evals and not _rank_try(state):
        running = [started.work for started in state.running]
        for work in pending:
            if turns.is_left_to_ranks(state, job, work, seen.spare_device) and work not in running:
                yield entries.TryStarted(state.tries + 1, work, state.attempt.number)


def ranks_should_stop(state: RunState, job: Job, seen: Observations) -> bool:
    """Return whether the ranks should save and exit: for a stop, for early stopping, or to make way for evals."""
    is_backlog_full = turns.backlog_of_workers(state, job, seen.spare_device) >= job.compute.eval_backlog
    turn_is_over = is_backlog_full and turns.takes_turns(state.metadata, seen.spare_device)
    return bool(seen.stop or turn_is_over or ranking.early_stopping_step(state))


def work_for_ranks(state: RunState, job: Job) -> list[Work]:
    """Return the evals that ranks which score between steps wait for, before they train on."""
    return [work for work in _pending_work(state, job, training_is_over=False) if turns.suits_ranks(job, work.name)]


def checkpoints_to_retire(state: RunState, job: Job) -> list[CheckpointCommitted]:
    """Return the checkpoints that are not among the last or the best, not milestones, and needed by no eval."""
    # An export needs the best checkpoint, whatever keep_best says.
    keep_best = max(job.checkpoint.keep_best, 1 if job.exports else 0)
    kept_steps = {checkpoint.step for checkpoint in state.checkpoints[-job.checkpoint.keep_last :]}
    kept_steps |= {checkpoint.step for checkpoint in ranking.ranked(state)[:keep_best]}
    kept_steps |= {started.work.step for started in state.running}
    return [
        checkpoint
        for checkpoint in state.checkpoints
        if checkpoint.step not in kept_steps and not checkpoint.milestone and not state.unscored(checkpoint)
    ]


def _damaged_checkpoints(state: RunState, seen: Observations) -> Iterator[Entry]:
    """Yield an entry for each checkpoint in which a rank or a worker has found a damaged file."""
    for report in (seen.attempt, *seen.tries.values()):
        if not report:
            continue
        for checkpoint in state.checkpoints:
            if f"{report.damaged}/".startswith(f"{checkpoint.path}/"):
                yield entries.CheckpointDamaged(checkpoint.step, report.message)


def _requested_fallbacks(state: RunState, seen: Observations) -> Iterator[Entry]:
    """Yield the entries for each fallback that the ranks or a try have asked for as they ended."""
    reports = [(started.work.part, seen.tries.get(started.number)) for started in state.running]
    for part, report in [(TRAINING, seen.attempt), *reports]:
        if report and report.fallback:
            yield from _fall_back(state, part, report.fallback, f"In {part.replace('/', ' ')}, {report.message}")


def _fall_back(state: RunState, part: str, fallback: Fallback, warning: str) -> Iterator[Entry]:
    """Yield a warning and then the fact that `part` does without `fallback`, unless the journal has them already."""
    metadata = state.metadata
    earlier = metadata.fallbacks_of(part)
    if fallback in earlier:
        return
    topic = f"{part} without {fallback}"
    if topic not in state.warnings:
        yield Warned(topic, warning)
    yield entries.FactsRecorded({"fallbacks": metadata.fallbacks | {part: [*earlier, fallback]}})


def _rank_try(state: RunState) -> entries.TryStarted | None:
    """Return the running try that was given to a rank, if there is one."""
    return next((started for started in state.running if started.attempt), None)


def _fault_of_rank_try(state: RunState, seen: Observations) -> ExitReport | None:
    """Return the report of an error in the try that rank 0 is doing, whether the rank has survived it or not."""
    started = _rank_try(state)
    if not started:
        return None
    report = seen.tries.get(started.number)
    if not report and seen.attempt and not seen.attempt.rank:
        report = seen.attempt
    return report if report and report.cause in _FAULTS_OF_RANK_SCORING else None


def _failed_rank_scoring(state: RunState, seen: Observations) -> Iterator[Entry]:
    """Handle an eval that fails on a rank: neither is blamed, and workers do this eval and all later ones."""
    started = _rank_try(state)
    fault = _fault_of_rank_try(state, seen)
    if not (started and fault):
        return
    warning = f"Eval {started.work.name} failed between steps ({fault.message}), so workers run the evals from now on."
    yield from _fall_back(state, TRAINING, Fallback.RANK_SCORING, warning)
    if fault is not seen.attempt:
        yield TryEnded(started.number, "interrupted", message=fault.message)


def _memory_conflicts(state: RunState, job: Job, seen: Observations) -> Iterator[Entry]:
    """Handle memory that runs out while an eval is beside the ranks: neither is blamed, and they then take turns."""
    local_tries = _local_tries(state, job)
    if not (job.model and state.attempt and local_tries):
        return
    starved_tries = [number for number in local_tries if _is_out_of_memory(seen.tries.get(number))]
    ranks_are_starved = _is_out_of_memory(seen.attempt) and not seen.spare_device
    if (starved_tries or ranks_are_starved) and not state.metadata.takes_turns:
        yield entries.FactsRecorded({"takes_turns": True})
    for number in starved_tries:
        yield TryEnded(number, "interrupted", message="ran out of memory beside the ranks")


def _local_tries(state: RunState, job: Job) -> list[int]:
    """Return the numbers of the running tries whose workers share the ranks' machine."""
    return [started.number for started in state.running if not (started.attempt or _is_remote(job, started.work))]


def _is_remote(job: Job, work: Work) -> bool:
    """Return whether the work is an eval with resources of its own, which therefore runs away from the ranks."""
    return work.kind == "eval" and work.name in job.eval_compute


def _is_out_of_memory(report: ExitReport | None) -> bool:
    return report is not None and report.cause is Cause.OUT_OF_MEMORY


def _news_of_attempt(state: RunState, attempt: Attempt, job: Job, seen: Observations) -> Iterator[Entry]:
    """Yield entries for what the open attempt has done: its start, its warning and facts, a checkpoint, its end."""
    if seen.pids and not attempt.pids:
        yield entries.RanksStarted(seen.pids)
    facts = dict(seen.progress.facts)
    warning = facts.pop("warning", None)
    if warning and state.warnings.get("loop") != warning:
        yield Warned("loop", warning)
    new_facts = {name: value for name, value in facts.items() if name not in state.facts or state.facts[name] != value}
    if new_facts:
        yield entries.FactsRecorded(new_facts)
    if seen.commit:
        yield seen.commit
    if seen.attempt:
        yield _attempt_ended(state, job, seen, seen.attempt)
    if job.budget.time and "budget" not in state.warnings:
        yield from _budget_warning(state, job.budget.time, seen.progress)


def _attempt_ended(state: RunState, job: Job, seen: Observations, report: ExitReport) -> entries.AttemptEnded:
    """Return the entry that ends the open attempt, whose decisive rank gave `report`."""
    if _is_out_of_memory(report) and state.metadata.takes_turns and _local_tries(state, job):
        # The eval is the cause, so this counts as a preemption and not as a failure.
        report = replace(report, cause=Cause.SIGNAL, message="ran out of memory beside an eval")
    if report is _fault_of_rank_try(state, seen):
        report = replace(report, cause=Cause.SIGNAL, message=f"ended in an eval: {report.message}")
    outcome = _OUTCOMES.get(report.cause, "failed")
    was_asked_to_stop = seen.stop and not seen.successor and report.cause in (Cause.SIGNAL, Cause.KILLED)
    if was_asked_to_stop or (outcome == "preempted" and ranking.early_stopping_step(state)):
        outcome = "stopped"
    progress_fields = fields_of(seen.progress) if seen.progress else {}
    progress = {name: value for name, value in progress_fields.items() if name not in ("facts", "beat")}
    message = report.message
    if message and report.rank is not None:
        message = f"rank {report.rank}: {message}"
    cause = Cause.BUDGET if report.cause is Cause.OVER_BUDGET else report.cause
    return entries.AttemptEnded(outcome, cause, message, progress)


def _budget_warning(state: RunState, budget: Duration, progress: Progress) -> Iterator[Entry]:
    """Yield a warning if, at the speed measured over a while, the remaining steps will not fit the budget."""
    steps = state.metadata.steps
    if not steps or not progress.step_seconds or progress.seconds < min(60, budget.amount / 4):
        return
    needed_seconds = state.used_seconds + progress.seconds + (steps - progress.step) * progress.step_seconds
    if needed_seconds > budget.amount:
        cause = f"At this speed {steps} steps take {duration_text(needed_seconds)}, and budget.time is {budget}."
        fix = "Training will stop early; raise the budget and repeat the command to continue."
        yield Warned("budget", f"{cause} {fix}")


def _ended_tries(state: RunState, seen: Observations, cancel: bool) -> Iterator[Entry]:
    """Yield the end of each running try that has exited or is no longer wanted. With `cancel`, none is wanted."""
    for started in state.running:
        work = started.work
        report = seen.tries.get(started.number)
        earlier_outcomes = state.setbacks.get(work.id, [])
        if work.step and not state.checkpoint(work.step) and not work.of_export:
            yield TryEnded(started.number, "failed", True, f"checkpoint {work.step} is damaged")
        elif report and report.cause is Cause.COMPLETED:
            yield TryEnded(started.number, "completed", True, "", report.scores, report.files)
        elif cancel or not state.is_current(work) or (started.attempt and not state.attempt and not report):
            yield TryEnded(started.number, "interrupted")
        elif report and report.cause in (Cause.SIGNAL, Cause.KILLED, Cause.LOST, Cause.FALLBACK):
            is_final = earlier_outcomes.count("interrupted") + 1 >= MAX_INTERRUPTED_TRIES
            yield TryEnded(started.number, "failed" if is_final else "interrupted", is_final, report.message)
        elif report:
            is_final = report.cause.is_final or earlier_outcomes.count("failed") + 1 >= MAX_FAILED_TRIES
            yield TryEnded(started.number, "failed", is_final, report.message or "exited without a result")


def _may_start_attempt(state: RunState, job: Job, seen: Observations, pending: list[Work], now: float) -> bool:
    """Return whether a run that has more to train may start its ranks now."""
    if state.attempt or not seen.ranks or now < _restart_time(state):
        return False
    has_local_work = any(not _is_remote(job, work) for work in pending)
    return not (has_local_work and turns.takes_turns(state.metadata, seen.spare_device))


def _restart_time(state: RunState) -> float:
    """Return the earliest time for the next attempt: at once, or with a backoff if attempts keep committing nothing."""

    def is_fruitless(attempt: Attempt) -> bool:
        return attempt.claim == state.claim and not attempt.commits

    fruitless = list(takewhile(is_fruitless, reversed(state.attempts)))
    if len(fruitless) < 2 or fruitless[0].ended is None:
        return 0
    delay = 0.25 * 2 ** min(len(fruitless) - 1, 10)
    return fruitless[0].ended + min(_LONGEST_RESTART_DELAY_SECONDS, delay)


def _startable_work(state: RunState, job: Job, seen: Observations, pending: list[Work]) -> Iterator[Work]:
    """Yield the pending work for which a worker has room: one on the ranks' machine, and a few remote ones."""
    running = [started.work for started in state.running]
    remote_count = sum(_is_remote(job, work) for work in running)
    ranks_hold_device = turns.takes_turns(state.metadata, seen.spare_device) and state.attempt is not None
    has_local_room = remote_count == len(running) and not ranks_hold_device
    for work in pending:
        has_room = remote_count < MAX_REMOTE_TRIES if _is_remote(job, work) else has_local_room
        if has_room and work not in running and not turns.is_left_to_ranks(state, job, work, seen.spare_device):
            yield work


def _pending_work(state: RunState, job: Job, training_is_over: bool) -> Iterator[Work]:
    """Yield the evals and exports that are due and have no result yet, running or not. Exports wait for all evals."""
    pending_evals = [work for work in _due_evals(state, job, training_is_over) if work.id not in state.results]
    if training_is_over and not pending_evals:
        pending_evals = [work for work in _due_tests(state, job) if work.id not in state.results]
    if pending_evals:
        yield from pending_evals
    elif training_is_over:
        yield from _pending_exports(state, job)


def _due_tests(state: RunState, job: Job) -> list[Work]:
    """Return the evals of the test rows, on the start and on the checkpoint that all other scores have chosen."""
    tests = {name: spec for name, spec in job.evals.items() if spec.on_test_rows}
    if not job.trains:
        return [state.work("eval", name, 0) for name in tests]
    chosen = ranking.checkpoint_to_ship(state)
    if not chosen:
        return []
    due = [state.work("eval", name, chosen.step) for name in tests]
    if _can_score_starting_model(state, job, training_is_over=True):
        due += [state.work("eval", name, 0) for name, spec in tests.items() if spec.baseline]
    return due


def _due_evals(state: RunState, job: Job, training_is_over: bool) -> list[Work]:
    """Return the evals that are due, in order: of the starting model, at their cadences, and of the final models.

    The evals of the test rows are not among them.
    """
    due = []
    if not job.trains:
        due += [state.work("eval", name, 0) for name in job.evals]
    elif _can_score_starting_model(state, job, training_is_over):
        due += [state.work("eval", name, 0) for name, spec in job.model_evals.items() if spec.baseline]
    for checkpoint in state.checkpoints:
        due += state.unscored(checkpoint)
    if training_is_over:
        last_and_best = (*state.checkpoints[-1:], ranking.checkpoint_to_ship(state))
        for step in sorted({checkpoint.step for checkpoint in last_and_best if checkpoint}):
            due += [state.work("eval", name, step) for name in job.evals]
    return [work for work in dict.fromkeys(due) if not state.is_test(work.name)]


def _can_score_starting_model(state: RunState, job: Job, training_is_over: bool) -> bool:
    """Return whether the run has a pretrained model to score as step 0, and enough is known to do so now."""
    if job.model:
        return bool(job.model.pretrained) and (training_is_over or "evals_fit" in state.facts)
    # Only a checkpoint says what a Trainer's model is, and only the last one is sure to stay.
    return bool(training_is_over and state.metadata.trainers_start and state.checkpoints)


def _pending_exports(state: RunState, job: Job) -> Iterator[Work]:
    """Yield each export of the chosen checkpoint that has no result, and the evals that a finished export lacks."""
    chosen = ranking.checkpoint_to_ship(state)
    if (job.trains and not chosen) or has_learned_nothing(state, job):
        return
    for name in job.exports:
        export = state.work("export", name, chosen.step if chosen else 0)
        result = state.results.get(export.id)
        if not result:
            yield export
        elif result.state == "completed":
            for eval_name in job.model_evals:
                work = state.work("eval", eval_name, export.step, result.number)
                if work.id not in state.results:
                    yield work
