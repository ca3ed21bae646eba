"""The built-in training loop, as each rank runs it. It uses only the public `Context`."""

import os
import statistics
import time
from dataclasses import asdict
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from outlast.context import Checkpoint, Context
from outlast.errors import InputError, OutlastError
from outlast.job.settings import Job
from outlast.training.choices import settle_choices
from outlast.training.data import TrainingData, load_data
from outlast.training.forward import Forward
from outlast.training.learner import Learner
from outlast.training.objectives import Dpo, make_objective
from outlast.training.optimizer import Optimizer
from outlast.training.parallel import Batch, lay_out
from outlast.training.planning import content_of
from outlast.training.reference import reference_table
from outlast.training.schedule import Progress, Schedule, is_timed, make_schedule
from outlast.training.tokenizer import load_tokenizer

MAX_SKIPPED_IN_A_ROW = 10


def train(ctx: Context, job: Job) -> None:
    """Train `job`, which `plan_training` has resolved, from `ctx.checkpoint` to its last step."""
    with ctx.phase("load data"):
        tokenizer = load_tokenizer(job)
        data = load_data(job, tokenizer)
        _check_content(ctx, job, data)
    with ctx.phase("load model"):
        learner = _make_learner(ctx, job, tokenizer, data)
    progress = _starting_point(ctx.checkpoint, job)
    schedule = _settle_schedule(ctx, learner, data, progress)
    optimizer = Optimizer(learner.layout.weights, job.train, ctx.device)

    state: dict[str, Any] = {"model": learner.layout.weights, "optimizer": optimizer.state}
    if isinstance(learner.objective, Dpo):
        # Checkpoints carry it, so an attempt on another machine does not compute it again.
        state["reference"] = learner.objective.reference
        if not ctx.checkpoint or ctx.checkpoint.branched:
            with ctx.phase("reference"):
                state["reference"].copy_(_reference(learner, data, schedule, progress))
    if ctx.checkpoint:
        with ctx.phase("load checkpoint"):
            keys = ("model", "optimizer") if ctx.checkpoint.branched else state
            ctx.checkpoint.load({key: state[key] for key in keys})
            learner.forward.weights_changed()

    patience = min(MAX_SKIPPED_IN_A_ROW, schedule.steps // 2 + 1)
    ctx.start(schedule.steps)
    for step in range(progress.step + 1, schedule.steps + 1):
        start, stop = schedule.next_positions(progress)
        batch = Batch.of(data.train, data.indices(start, stop))
        lr = schedule.lr(step)
        metrics = learner.step(step, batch, optimizer, lr)
        progress = Progress(step, stop, progress.examples + stop - start, progress.tokens + batch.tokens)

        last, epochs = step == schedule.steps, progress.examples / data.epoch
        due = ctx.checkpoint_due(step, last=last, examples=progress.examples, tokens=progress.tokens, epochs=epochs)
        # Reading the count waits for the device, so it is not read at every step.
        if (last or step % patience == 0) and optimizer.skipped_in_a_row >= patience:
            raise OutlastError(_diverged(step, int(optimizer.skipped_in_a_row)))
        state["progress"] = progress
        counts = {"lr": lr, "tokens": progress.tokens, "epoch": epochs}
        ctx.report(step, metrics | counts, checkpoint=state if due else None)


def _check_content(ctx: Context, job: Job, data: TrainingData) -> None:
    """A file can change between attempts, and another node can have another copy."""
    began = ctx.facts["content"]
    if changed := [label for label, digest in content_of(job, data).items() if began.get(label) != digest]:
        raise InputError(
            f"{' and '.join(changed)}: the content that rank {ctx.rank} finds is not what this run began with. "
            "Put the original back, or start a new run with another name.",
            changed[0],
        )


def _make_learner(ctx: Context, job: Job, tokenizer: PreTrainedTokenizerBase, data: TrainingData) -> Learner:
    if job.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    choices = settle_choices(ctx, job, tokenizer, data.train.longest)
    layout = lay_out(job, tokenizer, choices.precision, ctx.device, ctx.rank, ctx.world_size)
    if job.train.objective == "dpo":
        _stop_dropout(layout.model)
    forward = Forward(layout.model, choices.precision, choices.kernels, choices.activation_checkpointing)
    objective = make_objective(job, tokenizer, layout.model, len(data.train), choices.precision, ctx.device)
    return Learner(job, layout, forward, objective, choices, ctx.device)


def _stop_dropout(model: nn.Module) -> None:
    """In DPO the model's own dropout would pass for a difference from the reference. The adapters' is asked for."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0
        for attribute, value in vars(module).items():
            if attribute.endswith("dropout") and isinstance(value, float):
                setattr(module, attribute, 0.0)


def _starting_point(checkpoint: Checkpoint | None, job: Job) -> Progress:
    assert job.train.batch_size
    progress = Progress(**checkpoint.load(keys=["progress"])["progress"]) if checkpoint else Progress()
    if not checkpoint or checkpoint.branched:
        progress.position += job.data.skip_steps * job.train.batch_size
    return progress


def _settle_schedule(ctx: Context, learner: Learner, data: TrainingData, progress: Progress) -> Schedule:
    train = learner.job.train
    step_seconds = ctx.facts.get("step_seconds")
    if is_timed(train) and not step_seconds:
        with ctx.phase("time a step"):
            step_seconds = ctx.broadcast(_time_a_step(ctx, learner, data))
        ctx.record(step_seconds=step_seconds)
    schedule = make_schedule(train, data, progress, step_seconds)
    if ctx.checkpoint and ctx.checkpoint.branched and schedule.steps <= progress.step:
        raise InputError(
            f"train.duration ({train.duration}) counts from the start of the parent run, and is over by step "
            f"{progress.step}, where this run branches. Set a longer train.duration, or branch at an earlier step.",
            "train.duration",
        )
    return schedule


def _time_a_step(ctx: Context, learner: Learner, data: TrainingData) -> float:
    """Take some of the first steps at a rate of zero, which leaves the weights as they are."""
    size = learner.job.train.batch_size
    assert size
    optimizer = Optimizer(learner.layout.weights, learner.job.train, ctx.device)
    times: list[float] = []
    while len(times) < 4 or ctx.broadcast(sum(times[1:]) < 2 and len(times) < 100):
        began, start = time.perf_counter(), len(times) * size
        batch = Batch.of(data.train, data.indices(start, start + size))
        learner.step(0, batch, optimizer, 0.0)["skipped"].item()
        times.append(time.perf_counter() - began)
    # The first step also pays for allocating and compiling.
    return statistics.mean(times[1:])


def _reference(learner: Learner, data: TrainingData, schedule: Schedule, progress: Progress) -> torch.Tensor:
    """Score the pairs that the run will see, while the model still has its starting weights."""
    stop = progress.position + schedule.examples - progress.examples
    many = stop - progress.position >= 2 * data.epoch
    indices = range(len(data.train)) if many else sorted(set(data.indices(progress.position, stop)))

    def on_all_ranks(true: bool) -> bool:
        return not learner.over_ranks(torch.tensor(float(not true), device=learner.device))

    conditions = [asdict(learner.choices), learner.device.type, learner.layout.ranks]
    return reference_table(learner.job, data.train, indices, learner.log_probs, conditions, on_all_ranks)


def _diverged(step: int, skipped: int) -> str:
    first = step - skipped + 1
    way = (
        "Lower train.lr. To keep the earlier steps, branch from a checkpoint before then with --from RUN@STEP."
        if first > 1
        else "No update came before that, so check the starting model's weights, and try train.precision=fp32."
    )
    return f"the loss or its gradient was not finite in steps {first} to {step}, so none of them was applied. {way}"
