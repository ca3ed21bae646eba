"""Pure functions that tell the policy whether training is over, and how the run has ended."""

from itertools import takewhile

from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.job.settings.matches import LEARNING_STEPS
from outlast.runs import ranking
from outlast.runs.journal.entries import Cause, RunEnded
from outlast.runs.journal.messages import LOAD_MODEL, STOPPED
from outlast.runs.journal.state import Attempt, Result, RunState
from outlast.text import counted

_TOO_LARGE_TO_LOAD = (
    "\nMemory ran out while the data and the model were being loaded, so no smaller micro-batch can help. Use a "
    "machine with more memory, fewer ranks on it, model.lora with model.quantize=nf4, or compute.parallelism=fsdp."
)


def training_failure(state: RunState, job: Job) -> RunEnded | None:
    """Return the entry that fails the run if no further attempt should be made, and else None."""
    if state.attempt or not job.trains:
        return None
    if state.commits and not state.checkpoints:
        damage = next(text for topic, text in reversed(state.warnings.items()) if topic.startswith("damage"))
        return RunEnded("failed", f"No intact checkpoint is left, and nothing was deleted. {damage}", 1)
    failures: list[Attempt] = []
    for attempt in _attempts_of_this_claim(state):
        if attempt.cause and attempt.cause.is_final:
            return RunEnded("failed", attempt.message, 1 if attempt.cause is Cause.FATAL else 2)
        if attempt.commits:  # Kills count only until the next commit.
            failures = [failure for failure in failures if failure.cause is not Cause.KILLED]
        if _counts_as_failure(attempt, job):
            failures.append(attempt)
    if len(failures) <= job.compute.max_failures:
        return None
    return RunEnded("failed", _too_many_failures_text(failures, job), 1)


def _attempts_of_this_claim(state: RunState) -> list[Attempt]:
    """Return the attempts that the present supervisor has started, oldest first."""
    newest_first = takewhile(lambda attempt: attempt.claim == state.claim, reversed(state.attempts))
    return list(newest_first)[::-1]


def _counts_as_failure(attempt: Attempt, job: Job) -> bool:
    """Return whether an attempt counts towards `compute.max_failures`. One whose cause has a remedy does not."""
    if attempt.outcome not in ("failed", "hung"):
        return False
    if attempt.cause is Cause.DAMAGED and attempt.met_damage:  # The next attempt resumes from an older checkpoint.
        return False
    # The built-in loop answers a lack of memory with a smaller micro-batch, and says when it has none left.
    return not (job.model and needs_less_memory(attempt, job))


def _too_many_failures_text(failures: list[Attempt], job: Job) -> str:
    """Return the first failure's message, which is the likeliest cause, then the count and any other last message."""
    first = failures[0]
    last = failures[-1]
    details = f"{counted(len(failures), 'attempt')} failed; compute.max_failures is {job.compute.max_failures}"
    if last.message != first.message:
        details += f". The last: {last.message}"
    text = f"{first.message}\n({details})"
    if job.model and last.cause is Cause.OUT_OF_MEMORY:
        text += _TOO_LARGE_TO_LOAD
    return text


def needs_less_memory(attempt: Attempt, job: Job) -> bool:
    """Return whether an attempt ran out of memory where a smaller micro-batch may help.

    That is anywhere in a user's own loop, and in the built-in loop only once the model has been loaded.
    """
    has_loaded_model = attempt.progress.began is not None or LOAD_MODEL in attempt.progress.phases
    return attempt.cause is Cause.OUT_OF_MEMORY and (has_loaded_model or not job.model)


def is_training_over(state: RunState, job: Job) -> bool:
    """Return whether no more steps are to be taken: all are done, or patience or the budget has run out."""
    return not job.trains or state.trained or bool(ranking.early_stopping_step(state)) or _is_out_of_budget(state, job)


def _is_out_of_budget(state: RunState, job: Job) -> bool:
    """Return whether the time budget cannot hold one more step, or is no larger than one that has been used up."""
    if not job.budget.time or not state.attempts:
        return False
    step_seconds = state.attempts[-1].progress.step_seconds or 0
    exhausted_seconds = Duration.parse(state.exhausted_budget or 0).amount
    return max(state.used_seconds + step_seconds, exhausted_seconds) >= job.budget.time.amount


def has_learned_nothing(state: RunState, job: Job) -> bool:
    """Return whether training on rewards has reached its end without a gradient in any step.

    A run that is only out of budget has not reached its end: with more time it may yet find a gradient.
    """
    has_reached_end = state.trained or bool(ranking.early_stopping_step(state))
    if not (job.model and has_reached_end and state.checkpoints) or state.metadata.replay_until:
        return False
    return state.checkpoints[-1].metrics.get(LEARNING_STEPS) == 0


def final_entry(state: RunState, job: Job) -> RunEnded:
    """Return the entry that ends a run whose training, evals and exports are all over."""
    if has_learned_nothing(state, job):
        return RunEnded("failed", _learned_nothing_text(state, job), 1)
    for result in state.results.values():
        if _fails_the_run(result, state, job):
            work = result.work
            return RunEnded("failed", f"{work.kind} {work.name} of step {work.step} failed: {result.message}", 1)
    if job.best and state.checkpoints and not ranking.checkpoint_to_ship(state):
        return RunEnded("failed", f"No checkpoint has a value for best.metric, {job.best.metric}.", 1)
    if step := ranking.early_stopping_step(state):
        return RunEnded("completed", "" if state.trained else f"stopped early: best.patience ran out at step {step}")
    if job.trains and not state.trained:
        return RunEnded("out_of_budget", "Raise budget.time and repeat the command to continue", STOPPED)
    return RunEnded("completed")


def _fails_the_run(result: Result, state: RunState, job: Job) -> bool:
    """Return whether a result is a new failure of an export, of the eval that picks the best, or of a scoring job."""
    work = result.work
    if result.state != "failed" or not state.is_current(work) or result.number <= state.settled_tries:
        return False
    return work.kind == "export" or not job.trains or (work.name == ranking.best_eval(state) and work.step > 0)


def _learned_nothing_text(state: RunState, job: Job) -> str:
    last = state.checkpoints[-1]
    cause = "all the answers to each prompt got the same reward"
    way_out = (
        "Check train.rewards against the sampled answers, which the dashboard shows. If the task is too hard, "
        "fine-tune on some examples first, or reward a partly right answer; if it is too easy, use harder rows. "
        "A higher train.generations or train.temperature varies the answers."
    )
    if job.train.skip_truncated:
        cause += ", or were cut off and skipped"
    if last.metrics["truncated"] > 0.5:
        way_out = f"Most answers were cut off, so raise train.max_new_tokens. {way_out}"
    return (
        f"No step had a gradient, so the model has learned nothing: {cause} (a mean of {last.metrics['reward']:.3g} "
        f"in step {last.step}). {way_out} Then start a run with another name."
    )
