"""`train.lr: auto`: choosing the learning rate by a few short trials before the first step."""

import math
from collections.abc import Callable
from dataclasses import replace

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import TrainingData
from outlast.job.resolved import TrainingJob
from outlast.runs.journal.metadata import RunMetadata
from outlast.stats.paired import paired_means
from outlast.storage.records import Json
from outlast.training.batch_source import BatchSource
from outlast.training.learner import Learner
from outlast.training.optim.optimizer import Optimizer
from outlast.training.optim.schedule import Schedule
from outlast.training.parallel.tensors import local_part
from outlast.training.planning.defaults import default_lr

Losses = list[float]
"""The loss of each step in the second half of a trial. Each is taken before the model has learned that step's rows."""

_FACTOR = 3
"""How far apart the rates are that are tried."""
_MOST_MOVES = 2
_SHARE_OF_RUN = 0.05
_FEWEST_STEPS = 12
_MOST_STEPS = 100
_LENGTH_EXPONENT = 1 / 3
"""The best rate falls as a run gets longer, by about this power of its length."""


def settle_lr(
    ctx: Context, job: TrainingJob, schedule: Schedule, data: TrainingData, learner: Learner, source: BatchSource
) -> Schedule:
    """Return the schedule with a number for `auto`: the rate that the run has recorded, or else one found now."""
    if job.train.lr != "auto":
        return schedule
    search = RunMetadata.load(ctx.facts).lr_search
    if not search:
        default = default_lr(job, str(job.train.objective), learner.strategy.model.config)
        search = _search(ctx, default, schedule, data, learner, source)
        ctx.record(lr_search=search)
    return replace(schedule, train=schedule.train.model_copy(update={"lr": search["lr"]}))


def _search(
    ctx: Context, default: float, schedule: Schedule, data: TrainingData, learner: Learner, source: BatchSource
) -> Json:
    """Try rates around the default, and return the best with the figures of all. The weights are left as they were.

    Every trial takes the run's first rows, so the choice follows from the job alone, and not from any timing.
    """
    wanted_steps = min(max(round(_SHARE_OF_RUN * schedule.steps), _FEWEST_STEPS), _MOST_STEPS)
    steps = min(wanted_steps, max(schedule.steps - 1, 1))  # The run's last step may be short of rows.
    # A trial stands for the whole run, so it takes the higher rate that suits its own length.
    boost = (schedule.steps / steps) ** _LENGTH_EXPONENT
    weights = [local_part(weight).detach() for weight in learner.strategy.weights.values()]
    starting_weights = [weight.to("cpu", copy=True) for weight in weights]

    def run_trial(lr: float) -> Losses:
        train = schedule.train.model_copy(update={"lr": lr * boost, "schedule": "linear"})
        trial = replace(schedule, train=train, steps=steps, warmup_steps=math.ceil(steps / 4))
        with ctx.phase("try learning rates"):
            losses = _losses_of(ctx, trial, data, learner, source)
        for weight, starting_weight in zip(weights, starting_weights, strict=True):
            weight.copy_(starting_weight)
        learner.forward.weights_changed()
        return losses[steps // 2 :]

    best, trials = climb(default, run_trial)
    figures = [{"lr": lr, "loss": sum(losses) / len(losses)} for lr, losses in sorted(trials.items())]
    return {"lr": best, "steps": steps, "trials": figures}


def climb(default: float, run_trial: Callable[[float], Losses]) -> tuple[float, dict[float, Losses]]:
    """Return the best rate, and the losses of every rate that was tried.

    The search goes up from the default, or else down, for as long as the next rate is clearly better. So where the
    trials cannot tell rates apart, the default stays.
    """
    trials = {default: run_trial(default)}
    best = default
    for factor in (_FACTOR, 1 / _FACTOR):
        for _ in range(_MOST_MOVES):
            lr = float(f"{best * factor:.2g}")
            trials[lr] = run_trial(lr)
            has_to_go_down = factor < 1 and not _is_finite(trials[best])
            if not (has_to_go_down or _is_clearly_lower(trials[lr], trials[best])):
                break
            best = lr
        if best != default:
            break
    return best, trials


def _losses_of(ctx: Context, trial: Schedule, data: TrainingData, learner: Learner, source: BatchSource) -> list[float]:
    """Train by a trial's schedule with a new optimizer, and return the loss of each step."""
    optimizer = Optimizer(learner.strategy.weights, trial.train, learner.device, learner.plan.precision)
    batch_size = trial.train.batch_size
    losses = []
    for step in range(1, trial.steps + 1):
        position = data.order.origin + (step - 1) * batch_size
        rows = Batch.of(data.train, data.indices(position, position + batch_size))
        batch = source.draw(step, rows).batch
        # fp16 skips updates while it finds its loss scale. A short trial would lose many, so it takes those rows again.
        has_overflowed = True
        while has_overflowed:
            skipped_before = int(optimizer.skipped)
            metrics = learner.step(step, batch, optimizer, trial.lr(step))
            has_overflowed = int(optimizer.skipped) > skipped_before and not optimizer.skipped_in_a_row
            with ctx.waiting():  # This is a sign of life, since all the trials may take longer than the hang timeout.
                pass
        losses.append(metrics["loss"].item())
    return losses


def _is_finite(losses: Losses) -> bool:
    return math.isfinite(sum(losses))


def _is_clearly_lower(losses: Losses, others: Losses) -> bool:
    """Return whether the 95% interval of the difference, with each step's two losses as a pair, lies below zero."""
    if not (_is_finite(losses) and _is_finite(others)):
        return False
    return paired_means(others, losses).better(lower_is_better=True) == "b"
