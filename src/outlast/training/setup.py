"""What a rank does before the built-in loop's first step."""

import os
import statistics
import time
from dataclasses import asdict

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from outlast.context import Context
from outlast.errors import InputError, OutlastError
from outlast.job.settings import Job
from outlast.training.batches import Batch
from outlast.training.cache import repairs
from outlast.training.choices import settle_choices
from outlast.training.data import TrainingData, load_data
from outlast.training.forward import Forward
from outlast.training.learner import Learner
from outlast.training.objectives import make_objective
from outlast.training.optimizer import Optimizer
from outlast.training.parallel import lay_out
from outlast.training.planning import content_of
from outlast.training.reference import reference_table
from outlast.training.schedule import Progress, Schedule, Start, is_timed, make_schedule

MAX_WARNINGS = 20


def load_same_data(ctx: Context, job: Job, tokenizer: PreTrainedTokenizerBase) -> TrainingData:
    """A file can change between attempts, and another node can have another copy, or another cache."""
    began, recorded = ctx.facts["content"], ctx.facts["sources"]
    data = load_data(job, tokenizer, [source["date"] for source in recorded])
    pairs = zip(data.sources, recorded, strict=True)
    others = [now.prepared.source.path for now, then in pairs if now.prepared.tokens_hash != then["tokens"]]
    if changed := [label for label, digest in content_of(job, data).items() if began.get(label) != digest]:
        files = {"data.train": others or [source.path for source in job.data.train]}
        files["data.validation"] = job.data.validation if isinstance(job.data.validation, list) else []
        named = [f"{label} ({', '.join(files[label])})" if label in files else label for label in changed]
        raise InputError(
            f"{' and '.join(named)}: the content that rank {ctx.rank} finds is not what this run began with. "
            "Put the original back, or start a new run with another name.",
            changed[0],
        )
    if others:
        raise OutlastError(
            f"{others[0]}: rank {ctx.rank} gets other tokens from it than this run began with, though the file is the "
            "same. Use the versions of tokenizers and transformers that it began with, or branch from it with --from."
        )
    return data


def report_warnings(ctx: Context, learner: Learner, warnings: list[str]) -> None:
    """Add every rank's repairs of the cache to this attempt's `warnings`, and journal those. All ranks call it."""
    notes = repairs.take()
    if ctx.world_size > 1:
        has_notes = torch.zeros(ctx.world_size, device=learner.device)
        has_notes[ctx.rank] = len(notes)
        ranks = learner.over_ranks(has_notes).nonzero().flatten().tolist()
        notes = [note for rank in ranks for note in ctx.broadcast(notes, rank)]
    warnings[:] = list(dict.fromkeys(warnings + notes))[:MAX_WARNINGS]
    if warnings:
        ctx.record(warning="\n".join(warnings))


def make_learner(ctx: Context, job: Job, tokenizer: PreTrainedTokenizerBase, data: TrainingData) -> Learner:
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


def settle_schedule(ctx: Context, learner: Learner, data: TrainingData, progress: Progress, start: Start) -> Schedule:
    train = learner.job.train
    step_seconds = ctx.facts.get("step_seconds")
    if is_timed(train) and not step_seconds:
        with ctx.phase("time a step"):
            step_seconds = ctx.broadcast(_time_a_step(ctx, learner, data))
        ctx.record(step_seconds=step_seconds)
    schedule = make_schedule(train, data, progress, step_seconds, start)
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
        began, start = time.perf_counter(), data.order.origin + len(times) * size
        batch = Batch.of(data.train, data.indices(start, start + size))
        learner.step(0, batch, optimizer, 0.0)["skipped"].item()
        times.append(time.perf_counter() - began)
    # The first step also pays for allocating and compiling.
    return statistics.mean(times[1:])


def score_reference(learner: Learner, data: TrainingData, schedule: Schedule, progress: Progress) -> torch.Tensor:
    """Score the pairs that the run will see, while the model still has its starting weights."""
    stop = progress.position + schedule.examples - progress.examples
    many = stop - progress.position >= 2 * data.epoch
    indices = range(len(data.train)) if many else sorted(set(data.indices(progress.position, stop)))

    def on_all_ranks(true: bool) -> bool:
        return not learner.over_ranks(torch.tensor(float(not true), device=learner.device))

    conditions = [asdict(learner.choices), learner.device.type, learner.layout.ranks]
    return reference_table(learner.job, data.train, indices, learner.log_probs, conditions, on_all_ranks)
