"""Whether training or the run is over, and how it ended. Pure, like the policy that asks."""

from itertools import takewhile

from outlast.job.durations import Duration
from outlast.job.settings.job import Job
from outlast.job.settings.matches import LEARNING_STEPS
from outlast.runs import ranking
from outlast.runs.journal.entries import Cause, RunEnded
from outlast.runs.journal.messages import LOAD_MODEL, STOPPED
from outlast.runs.journal.state import Attempt, RunState
from outlast.text import counted

_TOO_LARGE = (
    "\nMemory ran out while the data and the model were being loaded, so no smaller micro-batch can help. Use a "
    "machine with more memory, fewer ranks on it, model.lora with model.quantize=nf4, or compute.parallelism=fsdp."
)


def failure_of(state: RunState, job: Job) -> RunEnded | None:
    """Why training cannot go on."""
    if state.attempt or not job.trains:
        return None
    if state.commits and not state.checkpoints:
        problem = next(text for topic, text in reversed(state.warnings.items()) if topic.startswith("damage"))
        return RunEnded("failed", f"No intact checkpoint is left, and nothing was deleted. {problem}", 1)
    failures: list[Attempt] = []
    for attempt in reversed(list(takewhile(lambda a: a.claim == state.claim, reversed(state.attempts)))):
        if attempt.cause and attempt.cause.is_final:
            return RunEnded("failed", attempt.message, 1 if attempt.cause is Cause.FATAL else 2)
        if attempt.commits:
            failures = [failure for failure in failures if failure.cause is not Cause.KILLED]
        # The built-in loop answers a lack of memory with a smaller micro-batch, and says when it has none left.
        is_set_aside = attempt.cause is Cause.DAMAGED and attempt.met_damage
        handled = is_set_aside or (job.model and needs_less_memory(attempt, job))
        if attempt.outcome in ("failed", "hung") and not handled:
            failures.append(attempt)
    if len(failures) <= job.compute.max_failures:
        return None
    first, last = failures[0].message, failures[-1].message
    count = f"{counted(len(failures), 'attempt')} failed; compute.max_failures is {job.compute.max_failures}"
    message = f"{first}\n({count}" + f". The last: {last}" * (last != first) + ")"
    return RunEnded("failed", message + _TOO_LARGE * bool(job.model and failures[-1].cause is Cause.OUT_OF_MEMORY), 1)


def needs_less_memory(attempt: Attempt, job: Job) -> bool:
    """Whether it ran out of memory where a smaller micro-batch may help: in the built-in loop, after loading."""
    is_loaded = attempt.progress.began is not None or LOAD_MODEL in attempt.progress.phases
    return attempt.cause is Cause.OUT_OF_MEMORY and (is_loaded or not job.model)


def _is_out_of_budget(state: RunState, job: Job) -> bool:
    if not job.budget.time or not state.attempts:
        return False
    one_step = state.attempts[-1].progress.step_seconds or 0
    spent = max(state.used_seconds + one_step, Duration.parse(state.exhausted_budget or 0).amount)
    return spent >= job.budget.time.amount


def is_training_over(state: RunState, job: Job) -> bool:
    return not job.trains or state.trained or bool(ranking.patience_ends(state)) or _is_out_of_budget(state, job)


def has_learned_nothing(state: RunState, job: Job) -> bool:
    """Whether training has reached its end, and no step's rewards gave a gradient. A larger budget may yet find one."""
    has_ended = state.trained or bool(ranking.patience_ends(state))
    if not (job.model and has_ended and state.checkpoints) or state.known.replay_until:
        return False
    return state.checkpoints[-1].metrics.get(LEARNING_STEPS) == 0


def _why_nothing_was_learned(state: RunState, job: Job) -> str:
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


def ending_of(state: RunState, job: Job) -> RunEnded:
    if has_learned_nothing(state, job):
        return RunEnded("failed", _why_nothing_was_learned(state, job), 1)
    for result in state.results.values():
        work = result.work
        decisive = work.kind == "export" or not job.trains or (work.name == ranking.best_eval(state) and work.step > 0)
        if result.state == "failed" and decisive and state.is_current(work) and result.number > state.settled_tries:
            return RunEnded("failed", f"{work.kind} {work.name} of step {work.step} failed: {result.message}", 1)
    if job.best and state.checkpoints and not ranking.chosen(state):
        return RunEnded("failed", f"No checkpoint has a value for best.metric, {job.best.metric}.", 1)
    if step := ranking.patience_ends(state):
        return RunEnded("completed", "" if state.trained else f"stopped early: best.patience ran out at step {step}")
    if job.trains and not state.trained:
        return RunEnded("out_of_budget", "Raise budget.time and repeat the command to continue", STOPPED)
    return RunEnded("completed")
