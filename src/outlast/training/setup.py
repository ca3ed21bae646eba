"""What a rank does before the built-in loop's first step."""

import statistics
import time

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import TrainingData, load_data
from outlast.devices.hardware import DTYPES, is_gpu
from outlast.errors import InputError, OutlastError
from outlast.inference.local import make_sampler
from outlast.job.resolved import PlannedTrain, TrainingJob
from outlast.kernels.forward import Forward
from outlast.runs.journal.metadata import RunMetadata
from outlast.training.batch_source import BatchSource, FileSource
from outlast.training.data_position import StartingPoint, UpgradeProgress, branched_start, fresh_start, resumed_start
from outlast.training.frozen_model import load_for_training
from outlast.training.learner import Learner
from outlast.training.objectives import data_spec, frozen_models, longest_example, objective_of
from outlast.training.objectives.base import Reference
from outlast.training.optim.optimizer import Optimizer
from outlast.training.optim.schedule import is_timed
from outlast.training.parallel.strategies import ParallelStrategy, parallelize
from outlast.training.planning.execution import ExecutionPlan
from outlast.training.planning.plan import model_hashes
from outlast.training.planning.recorded_execution import settle_execution_plan
from outlast.training.reference_source import ReferenceSource
from outlast.training.rl.environment import Environment
from outlast.training.rl.source import RolloutSource
from outlast.training.stages import Scheduled, build_schedule, schedule_of
from outlast.training.warning_log import WarningLog

_MIN_TIMED_STEPS = 4
_MAX_TIMED_STEPS = 100
_TIMING_SECONDS = 2


def load_same_data(ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase) -> TrainingData:
    """Load the job's data, and raise an error unless it and the job's models are what the run began with.

    A file can change between attempts, and another node can have another copy of it, or another cache.
    """
    recorded = RunMetadata.load(ctx.facts)
    data = load_data(data_spec(job), tokenizer, [source["date"] for source in recorded.sources])
    names_with_other_tokens = [
        source.name
        for source, recorded_source in zip(data.sources, recorded.sources, strict=True)
        if source.prepared.tokens_hash != recorded_source["tokens"]
    ]
    content = data.content | model_hashes(job)
    changed = [label for label, found in content.items() if recorded.content.get(label) != found]
    if changed:
        files = {
            "data.train": names_with_other_tokens or [source.name for source in data.sources],
            "data.validation": job.data.files_of("validation"),
            "data.test": job.data.files_of("test"),
        }
        named = [f"{label} ({', '.join(files[label])})" if label in files else label for label in changed]
        cause = f"{' and '.join(named)}: the content that rank {ctx.rank} finds is not what this run began with."
        raise InputError(f"{cause} Put the original back, or start a new run with another name.", changed[0])
    if names_with_other_tokens:
        raise OutlastError(
            f"{names_with_other_tokens[0]}: rank {ctx.rank} gets other tokens from it than this run began with, though "
            "the file is the same. Use the versions of tokenizers and transformers that it began with, or branch from "
            "it with --from."
        )
    return data


def starting_point(ctx: Context, job: TrainingJob, data: TrainingData, upgrade: UpgradeProgress) -> StartingPoint:
    """Return where this attempt stands before its first step: at the start, at a checkpoint, or at a branch."""
    if not ctx.checkpoint:
        return fresh_start(job, data)
    if ctx.checkpoint.branched:
        return branched_start(ctx.checkpoint, job, data, ctx.facts, upgrade)
    return resumed_start(ctx.checkpoint, job, data, ctx.facts, upgrade)


def make_learner(
    ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase, data: TrainingData, warnings: WarningLog
) -> Learner:
    """Settle how the run uses its hardware, and build this rank's model, with its starting weights."""
    objective = objective_of(job)
    plan = settle_execution_plan(ctx, job, tokenizer, longest_example(job, data.train), warnings)
    if plan.sharding and objective.on_policy:
        cause = f"train.objective {job.train.objective} needs the whole model on each rank, and it does not fit."
        raise InputError(f"{cause} Use model.lora, and model.quantize if need be.", "model")
    strategy = parallelize(
        job.model_spec,
        tokenizer,
        plan.precision,
        ctx.device,
        ctx.rank,
        ctx.world_size,
        plan.sharding,
        draws=not ctx.checkpoint,
    )
    learner = learner_for(job, tokenizer, strategy, plan, ctx.device)
    warnings.add(*learner.forward.warnings)
    return learner


def learner_for(
    job: TrainingJob,
    tokenizer: PreTrainedTokenizerBase,
    strategy: ParallelStrategy,
    plan: ExecutionPlan,
    device: torch.device,
) -> Learner:
    """Return the learner of the model in `strategy`, loading any frozen model that the job's objective needs."""
    objective = objective_of(job)
    if objective.on_policy or objective.reference in (Reference.STARTING_MODEL, Reference.STARTING_LOG_PROBS):
        _disable_dropout(strategy.model)
    forward = Forward(strategy.model, plan.precision, plan.kernels, plan.activation_checkpointing, plan.matmuls)
    frozen = None
    if specs := frozen_models(job):
        ((key, spec),) = specs.items()
        frozen = load_for_training(key, spec, tokenizer, plan.precision, device, strategy)
    return Learner(strategy, forward, objective, plan, device, job.seed, frozen, job.trackers.layer_grad_norms)


def _disable_dropout(model: nn.Module) -> None:
    """Turn off the model's own dropout, which would pass for a difference from its starting weights or its samples.

    The dropout of adapters stays, because the job has asked for it.
    """
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0
        for attribute, value in vars(module).items():
            if attribute.endswith("dropout") and isinstance(value, float):
                setattr(module, attribute, 0.0)


def make_batch_source(
    ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase, data: TrainingData, learner: Learner
) -> BatchSource:
    """Return the source of the samples that the learner's objective needs."""
    objective = learner.objective
    plan = learner.plan
    if objective.on_policy:
        sampler = make_sampler(
            learner.strategy.model,
            tokenizer,
            backend=plan.kernels,
            dtype=DTYPES[plan.precision],
            batch_bytes=plan.rollout_memory,
        )
        return RolloutSource(
            ctx,
            Environment(job.train, data, tokenizer),
            sampler,
            max_example_tokens=plan.micro_batch_tokens,
            skip_truncated=job.train.skip_truncated,
            # A comparison with another model gives a gradient even where the rewards give none.
            keep_zero_advantages=objective.reference is not None,
        )
    if objective.reference is Reference.STARTING_LOG_PROBS:
        return ReferenceSource(ctx, job.model_spec, data, learner)
    return FileSource()


def settle_schedule(
    ctx: Context, job: TrainingJob, data: TrainingData, start: StartingPoint, learner: Learner, source: BatchSource
) -> Scheduled:
    """Return the run's schedule: a resumed run's own, or else a new one. It also puts `data` into the run's order.

    If the job gives a duration as a time, the first attempt times a step and records the result for all later ones.
    """
    step_seconds = RunMetadata.load(ctx.facts).step_seconds
    if is_timed(job.train) and not step_seconds:
        data.order = start.position.mix.order
        with ctx.phase("time a step"):
            step_seconds = ctx.broadcast(_time_a_step(ctx, job.train, data, learner, source))
        ctx.record(step_seconds=step_seconds)
    checkpoint = ctx.checkpoint
    if checkpoint and not checkpoint.branched:
        return Scheduled(start.position, schedule_of(job, data, start.progress, start.position, step_seconds), [])
    parent_lr = checkpoint.metrics.get("lr") if checkpoint else None
    return build_schedule(job, data, start.progress, start.position, step_seconds, parent_lr)


def _time_a_step(ctx: Context, train: PlannedTrain, data: TrainingData, learner: Learner, source: BatchSource) -> float:
    """Return the mean seconds of a step, from some steps at a learning rate of zero, which changes no weight."""
    optimizer = Optimizer(learner.strategy.weights, train, ctx.device, learner.plan.precision)
    times: list[float] = []

    def wants_more() -> bool:
        if len(times) < _MIN_TIMED_STEPS:
            return True
        return ctx.broadcast(sum(times[1:]) < _TIMING_SECONDS and len(times) < _MAX_TIMED_STEPS)

    def seconds_of_step(position: int) -> float:
        began = time.perf_counter()
        rows = Batch.of(data.train, data.indices(position, position + train.batch_size))
        metrics = learner.step(0, source.draw(0, rows).batch, optimizer, lr=0.0)
        metrics["skipped"].item()  # This waits until the device has finished the step.
        return time.perf_counter() - began

    while wants_more():
        position = data.order.origin + len(times) * train.batch_size
        if times and is_gpu(ctx.device):
            # A GPU's libraries build a kernel for each new kind of shape. Rows that come again bring none.
            seconds_of_step(position)
        times.append(seconds_of_step(position))
    # The first step also pays for allocating.
    return statistics.mean(times[1:])
