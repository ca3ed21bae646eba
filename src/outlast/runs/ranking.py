"""Which checkpoint is the best, and when patience has run out."""

from outlast.runs.journal.entries import CheckpointCommitted
from outlast.runs.journal.state import RunState


def best_eval(state: RunState) -> str | None:
    """The eval that `best` names; None if it names a reported metric, or there is no `best`."""
    name = state.job["best"]["metric"].partition("/")[0] if state.job.get("best") else None
    return name if name in state.job["evals"] else None


def score(state: RunState, checkpoint: CheckpointCommitted) -> float | None:
    """Its value of the `best` metric. NaN is stored as null, so it is no score."""
    metric = state.job["best"]["metric"]
    if name := best_eval(state):
        result = state.results.get(state.work("eval", name, checkpoint.step).id)
        value = result.metrics.get(metric.partition("/")[2]) if result else None
    else:
        value = checkpoint.metrics.get(metric)
    return value if isinstance(value, int | float) else None


def ranked(state: RunState) -> list[CheckpointCommitted]:
    """The kept checkpoints that have a score, best first; of equal ones, the earlier."""
    if not state.job.get("best"):
        return []
    # Training goes on while scores arrive. What came after patience ran out is ignored, so timing picks nothing.
    last = patience_ends(state) or state.step
    scored = [(value, c) for c in state.checkpoints if c.step <= last and (value := score(state, c)) is not None]
    return [checkpoint for _, checkpoint in sorted(scored, key=lambda pair: _sign(state) * pair[0])]


def chosen(state: RunState) -> CheckpointCommitted | None:
    """The checkpoint to ship: the best, or the last where no best is named."""
    return next(iter(ranked(state) if state.job.get("best") else state.checkpoints[::-1]), None)


def patience_ends(state: RunState) -> int | None:
    """The step of the score that used up `best.patience`, once every earlier score is known."""
    patience, name = (state.job.get("best") or {}).get("patience"), best_eval(state)
    if not patience:
        return None
    history = state.reported_scores
    if name:
        metric = state.job["best"]["metric"].partition("/")[2]
        waiting = [c.step for c in state.checkpoints if any(work.name == name for work in state.unscored(c))]
        history = sorted(
            [work.step, result.metrics.get(metric)]
            for result in state.results.values()
            if (work := result.work) == state.work("eval", name, work.step)
            if 0 < work.step < min(waiting, default=state.step + 1)
        )
    lowest, misses = float("inf"), 0
    for step, value in history:
        improved = value is not None and _sign(state) * value < lowest
        lowest, misses = (_sign(state) * value, 0) if improved else (lowest, misses + 1)
        if misses >= patience:
            return int(step)
    return None


def _sign(state: RunState) -> int:
    return -1 if state.job["best"]["mode"] == "max" else 1
