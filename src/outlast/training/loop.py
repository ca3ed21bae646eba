"""The built-in training loop, as each rank runs it. It uses only the public `Context`."""

from dataclasses import asdict
from typing import Any

from outlast.context import Context
from outlast.errors import OutlastError
from outlast.job.settings import Job
from outlast.training.batches import Batch
from outlast.training.cache import repairs
from outlast.training.course import starting_point
from outlast.training.objectives import Dpo
from outlast.training.optimizer import Optimizer
from outlast.training.schedule import Progress
from outlast.training.setup import load_same_data, make_learner, report_warnings, score_reference, settle_schedule
from outlast.training.tokenizer import load_tokenizer

MAX_SKIPPED_IN_A_ROW = 10


def train(ctx: Context, job: Job) -> None:
    """Train `job`, which `plan_training` has resolved, from `ctx.checkpoint` to its last step."""
    with ctx.phase("load data"):
        tokenizer = load_tokenizer(job)
        data = load_same_data(ctx, job, tokenizer)
        progress, course, warnings = starting_point(ctx, job, data)
        data.order, saved_course = course.mix.order, course.saved()
    with ctx.phase("load model"):
        learner = make_learner(ctx, job, tokenizer, data)
    schedule = settle_schedule(ctx, learner, data, progress, course.start)
    optimizer = Optimizer(learner.layout.weights, job.train, ctx.device)

    state: dict[str, Any] = {"model": learner.layout.weights, "optimizer": optimizer.state}
    if isinstance(learner.objective, Dpo):
        # Checkpoints carry it, so an attempt on another machine does not compute it again.
        state["reference"] = learner.objective.reference
        if not ctx.checkpoint or ctx.checkpoint.branched:
            with ctx.phase("reference"):
                state["reference"].copy_(score_reference(learner, data, schedule, progress))
    if ctx.checkpoint:
        with ctx.phase("load checkpoint"):
            keys = ("model", "optimizer") if ctx.checkpoint.branched else state
            ctx.checkpoint.load({key: state[key] for key in keys})
            learner.forward.weights_changed()

    patience = min(MAX_SKIPPED_IN_A_ROW, schedule.steps // 2 + 1)
    report_warnings(ctx, learner, warnings)
    repairs.waiting = ctx.waiting
    ctx.start(schedule.steps)
    for step in range(progress.step + 1, schedule.steps + 1):
        start, stop = schedule.next_positions(progress)
        batch = Batch.of(data.train, data.indices(start, stop))
        lr = schedule.lr(step)
        metrics = learner.step(step, batch, optimizer, lr)
        progress = Progress(step, stop, progress.examples + stop - start, progress.tokens + batch.tokens)

        last, epochs = step == schedule.steps, (progress.examples - course.start.elsewhere) / data.epoch
        due = ctx.checkpoint_due(step, last=last, examples=progress.examples, tokens=progress.tokens, epochs=epochs)
        if (last or step % patience == 0) and optimizer.is_stuck(patience, wait=last):
            raise OutlastError(_diverged(step, int(optimizer.skipped_in_a_row)))
        if due:
            state["progress"] = asdict(progress) | {"course": saved_course}
        counts = {"lr": lr, "tokens": progress.tokens, "epoch": epochs}
        ctx.report(step, metrics | counts, checkpoint=state if due else None)
        if due:
            data.check_cache()
            report_warnings(ctx, learner, warnings)


def _diverged(step: int, skipped: int) -> str:
    first = step - skipped + 1
    way = (
        "Lower train.lr. To keep the earlier steps, branch from a checkpoint before then with --from RUN@STEP."
        if first > 1
        else "No update came before that, so check the starting model's weights, and try train.precision=fp32."
    )
    return f"the loss or its gradient was not finite in steps {first} to {step}, so none of them was applied. {way}"
