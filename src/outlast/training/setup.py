"""What a rank does before the built-in loop's first step."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedTokenizerBase

from outlast.context import Context
from outlast.data.sampling.batches import Batch
from outlast.data.training_data import TrainingData, load_data
from outlast.errors import InputError, OutlastError
from outlast.job.resolved import Recipe, TrainingJob
from outlast.kernels.forward import Forward
from outlast.runs.journal.metadata import RunMetadata
from outlast.storage.cache import repairs
from outlast.training.data_position import DataPosition
from outlast.training.learner import Learner
from outlast.training.objectives import data_spec, objective_of
from outlast.training.optim.optimizer import Optimizer
from outlast.training.optim.schedule import Schedule, TrainState, is_timed
from outlast.training.parallel.strategies import parallelize
from outlast.training.planning.execution import settle_tuning
from outlast.training.planning.plan import models_of
from outlast.training.stages import chart, schedule_of

MAX_WARNINGS = 20


def load_same_data(ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase) -> TrainingData:
    """A file can change between attempts, and another node can have another copy, or another cache."""
    facts = RunMetadata.load(ctx.facts)
    began, recorded = facts.content, facts.sources
    data = load_data(data_spec(job), tokenizer, [source["date"] for source in recorded])
    pairs = zip(data.sources, recorded, strict=True)
    others = [now.prepared.source.path for now, then in pairs if now.prepared.tokens_hash != then["tokens"]]
    if changed := [label for label, digest in (data.content | models_of(job)).items() if began.get(label) != digest]:
        files = {"data.train": others or [source.path for source in job.data.train]}
        files["data.validation"] = job.data.validation if isinstance(job.data.validation, list) else []
        named = [f"{label} ({', '.join(files[label])})" if label in files else label for label in changed]
        cause = f"{' and '.join(named)}: the content that rank {ctx.rank} finds is not what this run began with."
        raise InputError(f"{cause} Put the original back, or start a new run with another name.", changed[0])
    if others:
        raise OutlastError(
            f"{others[0]}: rank {ctx.rank} gets other tokens from it than this run began with, though the file is the "
            "same. Use the versions of tokenizers and transformers that it began with, or branch from it with --from."
        )
    return data


def report_warnings(ctx: Context, warnings: list[str]) -> None:
    """Add every rank's repairs of the cache to this attempt's `warnings`, and journal those. All ranks call it."""
    notes = repairs.take()
    if ctx.world_size > 1:
        has_notes = torch.zeros(ctx.world_size)  # in main memory, so that nothing waits for a GPU
        has_notes[ctx.rank] = len(notes)
        dist.all_reduce(has_notes)
        ranks = has_notes.nonzero().flatten().tolist()
        notes = [note for rank in ranks for note in ctx.broadcast(notes, rank)]
    warnings[:] = list(dict.fromkeys(warnings + notes))[:MAX_WARNINGS]
    if warnings:
        ctx.record(warning="\n".join(warnings))


@contextmanager
def deterministic_kernels(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def make_learner(ctx: Context, job: TrainingJob, tokenizer: Any, data: TrainingData, warnings: list[str]) -> Learner:
    """It adds to `warnings` for each kernel that failed its trial."""
    objective = objective_of(job)
    tuning = settle_tuning(ctx, job, tokenizer, objective.longest(data.train), warnings)
    if tuning.sharding and not objective.may_shard:
        cause = f"train.objective {job.train.objective} needs the whole model on each rank, and it does not fit."
        raise InputError(f"{cause} Use model.lora, and model.quantize if need be.", "model")
    objective.bind(tokenizer, data)
    place = ctx.device, ctx.rank, ctx.world_size
    layout = parallelize(job.model_spec, tokenizer, tuning.precision, *place, tuning.sharding, draws=not ctx.checkpoint)
    objective.before_training(layout.model, len(data.train))
    forward = Forward(layout.model, tuning.precision, tuning.kernels, tuning.activation_checkpointing, tuning.matmuls)
    ctx.record(gpu_kernels=", ".join(forward.gpu_kernels))
    warnings += forward.warnings
    objective.load(tokenizer, layout.model.config, tuning.precision, ctx.device, layout)
    return Learner(layout, forward, objective, tuning, ctx.device, job.seed, job.trackers.layer_grad_norms)


def settle_schedule(
    ctx: Context, job: TrainingJob, learner: Learner, data: TrainingData, progress: TrainState, course: DataPosition
) -> tuple[DataPosition, Schedule, list[str]]:
    step_seconds, checkpoint = RunMetadata.load(ctx.facts).step_seconds, ctx.checkpoint
    if is_timed(job.train) and not step_seconds:
        data.order = course.mix.order
        with ctx.phase("time a step"):
            step_seconds = ctx.broadcast(_time_a_step(ctx, job.train, learner, data))
        ctx.record(step_seconds=step_seconds)
    if checkpoint and not checkpoint.branched:
        return course, schedule_of(job, data, progress, course, step_seconds), []
    return chart(job, data, progress, course, step_seconds, checkpoint.metrics.get("lr") if checkpoint else None)


def _time_a_step(ctx: Context, train: Recipe, learner: Learner, data: TrainingData) -> float:
    """Take some of the first steps at a rate of zero, which leaves the weights as they are."""
    size, optimizer = train.batch_size, Optimizer(learner.layout.weights, train, ctx.device, learner.tuning.precision)
    times: list[float] = []
    while len(times) < 4 or ctx.broadcast(sum(times[1:]) < 2 and len(times) < 100):
        began, start = time.perf_counter(), data.order.origin + len(times) * size
        batch = Batch.of(data.train, data.indices(start, start + size))
        learner.step(0, learner.objective.step_of(ctx, learner, 0, batch).batch, optimizer, 0.0)["skipped"].item()
        times.append(time.perf_counter() - began)
    # The first step also pays for allocating and compiling.
    return statistics.mean(times[1:])
