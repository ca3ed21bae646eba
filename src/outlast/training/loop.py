"""The built-in training loop, as each rank runs it. It uses only the public `Context`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from outlast.context import Checkpoint, Context
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import TrainingData
from outlast.devices.reproducibility import dependable_kernels
from outlast.errors import OutlastError
from outlast.job.resolved import TrainingJob
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.fallbacks import TRAINING
from outlast.runs.journal.messages import LOAD_MODEL, WAIT_FOR_DATA
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.cache import repairs
from outlast.training.batch_source import BatchSource
from outlast.training.compiling import settle_gpu_kernels
from outlast.training.data_position import DataPosition, UpgradeProgress, progress_to_save, resumes_on_same_examples
from outlast.training.learner import Learner
from outlast.training.lr_search import settle_lr
from outlast.training.optim.optimizer import Optimizer
from outlast.training.optim.schedule import Schedule, TrainState
from outlast.training.parallel.tensors import local_part
from outlast.training.setup import load_same_data, make_batch_source, make_learner, settle_schedule, starting_point
from outlast.training.spikes import SpikeGuard
from outlast.training.warning_log import WarningLog

MAX_SKIPPED_IN_A_ROW = 10
Score = Callable[[list[Tensor]], None]
"""Runs any evals that the ranks are to run between steps. It is given the tensors whose memory it may borrow."""


@dataclass(frozen=True)
class _Attempt:
    """All that one rank has set up when it is ready for its first step."""

    data: TrainingData
    source: BatchSource
    learner: Learner
    optimizer: Optimizer
    guard: SpikeGuard | None
    schedule: Schedule
    position: DataPosition
    first_progress: TrainState
    state: dict[str, object]
    """The live tensors that a checkpoint saves."""
    warnings: WarningLog

    @torch.no_grad()
    def resident_tensors(self) -> list[Tensor]:
        """Return this rank's part of the weights, gradients and optimizer state, which stay in memory between steps."""
        tensors: list[Tensor] = list(self.learner.strategy.model.parameters())
        tensors += [weight.grad for weight in tensors if weight.grad is not None]
        for by_name in self.optimizer.buffers.values():
            tensors += by_name.values()
        if self.learner.frozen:
            tensors += self.learner.frozen.model.parameters()
        return list(map(local_part, tensors))


def train(ctx: Context, job: TrainingJob, upgrade_progress: UpgradeProgress, score: Score) -> None:
    """Train `job`, which `plan_training` has resolved, from `ctx.checkpoint` to its last step."""
    fallbacks = RunMetadata.load(ctx.facts).fallbacks_of(TRAINING)
    with dependable_kernels(ctx.device, job.train.deterministic, fallbacks):
        _take_steps(ctx, _set_up(ctx, job, upgrade_progress), score)


def _take_steps(ctx: Context, attempt: _Attempt, score: Score) -> None:
    """Take the steps that are left. Each one draws its samples, updates the weights, and reports, saving if due."""
    data = attempt.data
    schedule = attempt.schedule
    progress = attempt.first_progress
    saved_position = attempt.position.saved()

    score(attempt.resident_tensors())
    ctx.start(schedule.steps)
    for step in range(progress.step + 1, schedule.steps + 1):
        positions = schedule.next_positions(progress)
        with ctx.phase(WAIT_FOR_DATA):
            rows = Batch.of(data.train, data.indices(positions.start, positions.stop))
        samples = attempt.source.draw(step, rows)

        lr = schedule.lr(step)
        admits = partial(attempt.guard.admits, step, positions) if attempt.guard else None
        metrics = attempt.learner.step(step, samples.batch, attempt.optimizer, lr, admits)
        progress = TrainState(
            step, positions.stop, progress.examples + len(positions), progress.tokens + samples.tokens
        )
        epochs = (progress.examples - attempt.position.start.elsewhere) / data.epoch
        ctx.report_rollouts(step, samples.rollouts)

        is_last = step == schedule.steps
        is_due = ctx.checkpoint_due(step, is_last, examples=progress.examples, tokens=progress.tokens, epochs=epochs)
        _fail_if_diverged(attempt.optimizer, step, schedule.steps)
        # The end of `wsd`'s stable phase is kept for good, so that a branch can go on for longer or decay otherwise.
        keep = step == attempt.position.stable_until and not is_last
        checkpoint = None
        if is_due or keep:
            checkpoint = attempt.state | {"progress": progress_to_save(progress, saved_position)}

        counts = {"lr": lr, "tokens": progress.tokens, "epoch": epochs}
        ctx.report(step, {**metrics, **samples.metrics, **counts}, checkpoint=checkpoint, keep=keep)
        if checkpoint:
            data.check_cache()
            attempt.warnings.report()
        if checkpoint and not is_last:
            score(attempt.resident_tensors())


def _set_up(ctx: Context, job: TrainingJob, upgrade_progress: UpgradeProgress) -> _Attempt:
    """Load the data and the model, settle the schedule, and load the checkpoint that this attempt continues from."""
    warnings = WarningLog(ctx)
    with ctx.phase("load data"):
        tokenizer = load_tokenizer(job.model_spec)
        data = load_same_data(ctx, job, tokenizer)
        start = starting_point(ctx, job, data, upgrade_progress)
        warnings.add(*start.warnings)
    with ctx.phase(LOAD_MODEL):
        learner = make_learner(ctx, job, tokenizer, data, warnings)
        source = make_batch_source(ctx, job, tokenizer, data, learner)
    settle_gpu_kernels(ctx, job.train, data.train, learner)
    position, schedule, schedule_warnings = settle_schedule(ctx, job, data, start, learner, source)
    warnings.add(*schedule_warnings)
    examples_left = schedule.examples - start.progress.examples
    source_state = source.prepare(range(start.progress.position, start.progress.position + examples_left))
    schedule = settle_lr(ctx, job, schedule, data, learner, source)
    optimizer = Optimizer(learner.strategy.weights, job.train, ctx.device, learner.plan.precision)

    state: dict[str, object] = {"model": learner.strategy.weights, "optimizer": optimizer.state, **source_state}
    if optimizer.loss_scale:
        state["loss_scale"] = optimizer.loss_scale.state
    guard = None
    if job.train.on_spike == "replay":
        guard = SpikeGuard(ctx, job.train, learner.strategy, data, warnings)
        state["recent_range"] = guard.recent.state

    if ctx.checkpoint:
        with ctx.phase("load checkpoint"):
            _load_state(ctx.checkpoint, state, data)
            learner.forward.weights_changed()
    warnings.report()
    repairs.waiting = ctx.waiting
    return _Attempt(data, source, learner, optimizer, guard, schedule, position, start.progress, state, warnings)


def _load_state(checkpoint: Checkpoint, state: dict[str, object], data: TrainingData) -> None:
    """Load the parts of `state` that the checkpoint has and that fit this run, in place."""
    keys = list(state)
    if not resumes_on_same_examples(checkpoint, data):
        keys = [key for key in keys if key in ("model", "optimizer", "loss_scale")]
    # Only fp16 checkpoints contain a loss scale.
    if "loss_scale" in keys and "loss_scale" not in checkpoint.metrics:
        keys.remove("loss_scale")
    checkpoint.load({key: state[key] for key in keys})


def _fail_if_diverged(optimizer: Optimizer, step: int, last_step: int) -> None:
    """Raise OutlastError if many updates in a row were not finite, or if the run ends without having applied any.

    The count is looked at only every few steps, because reading it may wait for a GPU.
    """
    is_last = step == last_step
    patience = min(MAX_SKIPPED_IN_A_ROW, last_step // 2 + 1)
    if (is_last or step % patience == 0) and optimizer.is_stuck(patience, wait=is_last):
        skipped = int(optimizer.skipped_in_a_row)
    elif is_last and int(optimizer.skipped) == step:
        skipped = step
    else:
        return
    first = step - skipped + 1
    if first > 1:
        fix = "Lower train.lr. To keep the earlier steps, branch from a checkpoint before then with --from RUN@STEP."
    else:
        fix = "No update came before that, so check the starting model's weights, and try train.precision=fp32."
    raise OutlastError(
        f"the loss or its gradient was not finite in steps {first} to {step}, so none of them was applied. {fix}"
    )
