"""The built-in training loop, as each rank runs it. It uses only the public `Context`."""

from dataclasses import asdict
from functools import partial
from typing import Any

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.errors import OutlastError
from outlast.job.resolved import TrainingJob
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.messages import LOAD_MODEL, WAIT_FOR_DATA
from outlast.storage.cache import repairs
from outlast.training.data_position import holds_state_for, starting_point
from outlast.training.optim.optimizer import Optimizer
from outlast.training.optim.schedule import TrainState
from outlast.training.setup import deterministic_kernels, load_same_data, make_learner, report_warnings, settle_schedule
from outlast.training.spikes import SpikeGuard

MAX_SKIPPED_IN_A_ROW = 10


def train(ctx: Context, job: TrainingJob) -> None:
    """Train `job`, which `plan_training` has resolved, from `ctx.checkpoint` to its last step."""
    with deterministic_kernels(job.train.deterministic):
        _train(ctx, job)


def _train(ctx: Context, job: TrainingJob) -> None:
    with ctx.phase("load data"):
        tokenizer = load_tokenizer(job.model_spec)
        data = load_same_data(ctx, job, tokenizer)
        progress, course, warnings = starting_point(ctx, job, data)
    with ctx.phase(LOAD_MODEL):
        learner = make_learner(ctx, job, tokenizer, data, warnings)
    course, schedule, more = settle_schedule(ctx, job, learner, data, progress, course)
    saved_course, warnings = course.saved(), warnings + more
    optimizer = Optimizer(learner.layout.weights, job.train, ctx.device, learner.tuning.precision)

    state: dict[str, Any] = {"model": learner.layout.weights, "optimizer": optimizer.state}
    to_come = range(progress.position, progress.position + schedule.examples - progress.examples)
    state |= learner.objective.state(ctx, learner, data, to_come)
    if optimizer.loss_scale:
        state["loss_scale"] = optimizer.loss_scale.state
    guard = SpikeGuard(ctx, job.train, learner.layout, data, warnings) if job.train.on_spike == "replay" else None
    if guard:
        state["recent_range"] = guard.range.state
    if ctx.checkpoint:
        with ctx.phase("load checkpoint"):
            keys = set(state)
            if not holds_state_for(ctx.checkpoint, data):
                keys &= {"model", "optimizer", "loss_scale"}
            # Only fp16 checkpoints contain a loss scale.
            keys -= {"loss_scale"} - ctx.checkpoint.metrics.keys()
            ctx.checkpoint.load({key: state[key] for key in state if key in keys})
            learner.forward.weights_changed()

    patience = min(MAX_SKIPPED_IN_A_ROW, schedule.steps // 2 + 1)
    report_warnings(ctx, warnings)
    repairs.waiting = ctx.waiting
    ctx.start(schedule.steps)
    for step in range(progress.step + 1, schedule.steps + 1):
        start, stop = schedule.next_positions(progress)
        with ctx.phase(WAIT_FOR_DATA):
            batch = Batch.of(data.train, data.indices(start, stop))
        lr = schedule.lr(step)
        drawn = learner.objective.step_of(ctx, learner, step, batch)
        admits = partial(guard.admits, step, range(start, stop)) if guard else None
        metrics = learner.step(step, drawn.batch, optimizer, lr, admits) | drawn.metrics
        ctx.report_rollouts(step, drawn.rollouts)
        progress = TrainState(step, stop, progress.examples + stop - start, progress.tokens + drawn.tokens)

        last, epochs = step == schedule.steps, (progress.examples - course.start.elsewhere) / data.epoch
        due = ctx.checkpoint_due(step, last=last, examples=progress.examples, tokens=progress.tokens, epochs=epochs)
        if (last or step % patience == 0) and optimizer.is_stuck(patience, wait=last):
            raise OutlastError(_diverged(step, int(optimizer.skipped_in_a_row)))
        if last and int(optimizer.skipped) == step:
            raise OutlastError(_diverged(step, step))
        # A branch from here can go on for longer, or cool down otherwise.
        keep = step == course.stable_until and not last
        if due := due or keep:
            state["progress"] = asdict(progress) | {"course": saved_course}
        counts = {"lr": lr, "tokens": progress.tokens, "epoch": epochs}
        ctx.report(step, metrics | counts, checkpoint=state if due else None, keep=keep)
        if due:
            data.check_cache()
            report_warnings(ctx, warnings)


def _diverged(step: int, skipped: int) -> str:
    first = step - skipped + 1
    way = (
        "Lower train.lr. To keep the earlier steps, branch from a checkpoint before then with --from RUN@STEP."
        if first > 1
        else "No update came before that, so check the starting model's weights, and try train.precision=fp32."
    )
    return f"the loss or its gradient was not finite in steps {first} to {step}, so none of them was applied. {way}"
