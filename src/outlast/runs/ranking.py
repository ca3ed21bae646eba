"""Ranking a run's checkpoints by the job's `best.metric`, and early stopping by `best.patience`."""

import math

from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.state import RunState


def best_eval(state: RunState) -> str | None:
    """Return the name of the eval that gives `best.metric`, or None if the loop reports it or the job has no `best`."""
    if not state.job.get("best"):
        return None
    name = state.job["best"]["metric"].partition("/")[0]
    return name if name in state.job["evals"] else None


def score(state: RunState, checkpoint: CheckpointCommitted) -> float | None:
    """Return a checkpoint's value of `best.metric`, or None if it has none yet or the value was NaN."""
    metric = state.job["best"]["metric"]
    if eval_name := best_eval(state):
        result = state.results.get(state.work("eval", eval_name, checkpoint.step).id)
        value = result.metrics.get(metric.partition("/")[2]) if result else None
    else:
        value = checkpoint.metrics.get(metric)
    return value if isinstance(value, int | float) else None


def ranked(state: RunState) -> list[CheckpointCommitted]:
    """Return the kept checkpoints that have a score, best first. Of two with equal scores, the earlier comes first."""
    if not state.job.get("best"):
        return []
    # Training goes on while scores arrive. Checkpoints after the step where patience ran out are ignored, so that the
    # speed of the evals cannot change which checkpoint is best.
    last_step = early_stopping_step(state) or state.step
    scored = []
    for checkpoint in state.checkpoints:
        value = score(state, checkpoint)
        if checkpoint.step <= last_step and value is not None:
            scored.append((_lower_is_better(state, value), checkpoint))
    scored.sort(key=lambda pair: pair[0])
    return [checkpoint for _, checkpoint in scored]


def checkpoint_to_ship(state: RunState) -> CheckpointCommitted | None:
    """Return the checkpoint to ship: the best, or the last if the job has no `best`. None if there is no such one."""
    candidates = ranked(state) if state.job.get("best") else state.checkpoints[-1:]
    return candidates[0] if candidates else None


def early_stopping_step(state: RunState) -> int | None:
    """Return the step at which `best.patience` scores in a row had failed to improve, or None if there is none yet."""
    patience = (state.job.get("best") or {}).get("patience")
    if not patience:
        return None
    lowest = math.inf
    scores_without_gain = 0
    for step, value in _score_history(state):
        if value is not None and _lower_is_better(state, value) < lowest:
            lowest = _lower_is_better(state, value)
            scores_without_gain = 0
        else:
            scores_without_gain += 1
        if scores_without_gain >= patience:
            return int(step)
    return None


def _score_history(state: RunState) -> list[tuple[int, float | None]]:
    """Return the step and value of each `best.metric` score in order, up to the first that is still awaited.

    The starting model's score, at step 0, is left out.
    """
    eval_name = best_eval(state)
    if not eval_name:
        return [(step, value) for step, value in state.reported_scores]
    first_awaited = state.step + 1
    for checkpoint in state.checkpoints:
        if any(work.name == eval_name for work in state.unscored(checkpoint)):
            first_awaited = min(first_awaited, checkpoint.step)
    metric = state.job["best"]["metric"].partition("/")[2]
    history = []
    for result in state.results.values():
        step = result.work.step
        if result.work == state.work("eval", eval_name, step) and 0 < step < first_awaited:
            history.append((step, result.metrics.get(metric)))
    return sorted(history)


def _lower_is_better(state: RunState, value: float) -> float:
    """Return a score with its sign flipped if `best.mode` is `max`, so that a lower number is always better."""
    return -value if state.job["best"]["mode"] == "max" else value
