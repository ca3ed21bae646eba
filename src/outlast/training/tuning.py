"""How a run uses its hardware: chosen once, recorded, and reused, because another choice gives other bits."""

import math
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import torch

from outlast.context import Context
from outlast.errors import OutlastError
from outlast.job.resolved import TrainingJob
from outlast.models.configs import read_config
from outlast.models.hardware import DTYPES, Device, available_memory, choose_precision, peak_flops
from outlast.models.loading import empty_model
from outlast.models.sizes import ModelSizes, describe
from outlast.runs import Facts, Message
from outlast.runs.facts import EXACTNESS
from outlast.training.memory import PROCESS_BYTES, activation_bytes, state_bytes
from outlast.training.objectives import objective_of
from outlast.training.optimizer import OPTIMIZERS

USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Tuning(Message):
    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool
    kernels: str
    expected_memory: int = 0
    """One rank's peak on its device, in bytes."""
    evals_fit: bool = True
    """Whether a process that scores checkpoints fits beside the ranks."""

    @property
    def exactness(self) -> dict[str, Any]:
        """The part that decides the bits."""
        return {name: value for name, value in asdict(self).items() if name in EXACTNESS}


def settle_tuning(ctx: Context, job: TrainingJob, tokenizer: Any, longest: int) -> Tuning:
    """Rank 0's, on every rank. `longest` is the tokens in the longest example."""
    tuning = Tuning(**ctx.broadcast(asdict(_recall_or_choose(ctx, job, tokenizer, longest)) if ctx.rank == 0 else {}))
    ctx.record(**asdict(tuning))
    return tuning


def _recall_or_choose(ctx: Context, job: TrainingJob, tokenizer: Any, longest: int) -> Tuning:
    facts, is_sharded = Facts.load(ctx.facts), job.model_spec.is_sharded and ctx.world_size > 1
    # A run in fp32 stays there. One that chose bf16 leaves it on a processor that would have to emulate it.
    precision = "fp32" if facts.precision == "fp32" else choose_precision(job.train.precision, ctx.device)
    tuned_for = f"{ctx.device.type}, {precision}, {'sharded' if is_sharded else 'whole'}"
    if facts.tuned_for == tuned_for:
        tuning = Tuning.load(ctx.facts)
        return after_out_of_memory(tuning, job, longest, ctx.world_size) if ctx.after_out_of_memory else tuning
    sizes = describe(job.model_spec, tokenizer)
    tuning = choose_tuning(job, sizes, longest, precision, ctx.device, ctx.world_size, ctx.local_world_size)
    ctx.record(tuned_for=tuned_for, matrix_rate=peak_flops(ctx.device, precision), **asdict(tuning))
    return tuning


def choose_tuning(
    job: TrainingJob, sizes: ModelSizes, longest_row: int, precision: str, device: Device, ranks: int, local_ranks: int
) -> Tuning:
    """The fastest choice that fits and that the job allows. If none fits, the smallest."""
    spec, train, on_gpu = job.model_spec, job.train, torch.device(device).type == "cuda"
    available, sharers = available_memory(device) * USABLE_SHARE, 1 if on_gpu else local_ranks
    others = objective_of(job).other_models.items()
    frozen = sum(empty_model(other, read_config(other, key), torch.float32).num_parameters() for key, other in others)
    always = PROCESS_BYTES + frozen * DTYPES[precision].itemsize
    moments = len(OPTIMIZERS[train.optimizer].moments(train))
    fixed = always + state_bytes(spec, sizes, precision, moments, ranks, staged_here=not on_gpu)

    # Beyond this, a larger micro-batch takes more memory and gains little. Each one adds a gradient to every trained
    # weight, so training them all pays for a larger one.
    preferred = 16384 if on_gpu else 2048 if not spec.lora else 1024 if precision == "bf16" else 768
    limits = [train.micro_batch_tokens or preferred]
    while not train.micro_batch_tokens and limits[-1] > longest_row:
        limits.append(limits[-1] // 2)
    setting = train.activation_checkpointing
    for again, limit in product((False, True) if setting == "auto" else (setting,), limits):
        tokens = max(longest_row, min(limit, longest_row * -(-train.batch_size // ranks)))
        expected = fixed + activation_bytes(spec, sizes, precision, tokens, longest_row, again, on_gpu)
        if expected * sharers <= available:
            break

    scoring = always + sizes.parameters * DTYPES[precision].itemsize + 12 * longest_row * sizes.vocab_size
    limit = train.micro_batch_tokens or max(limit, longest_row)
    return Tuning(precision, limit, again, sizes.kernels, expected, expected * sharers + scoring <= available)


def after_out_of_memory(tuning: Tuning, job: TrainingJob, longest: int, ranks: int) -> Tuning:
    """The next thing to try: half the micro-batch, down to one example, and then activation checkpointing."""
    # Halving a micro-batch that a rank's share of a step never fills would change nothing.
    used = min(tuning.micro_batch_tokens, longest * math.ceil(job.train.batch_size / ranks))
    if used > longest:
        return replace(tuning, micro_batch_tokens=max(used // 2, longest))
    if not tuning.activation_checkpointing and job.train.activation_checkpointing == "auto":
        return replace(tuning, activation_checkpointing=True)
    ways = {
        "set train.activation_checkpointing=auto": not tuning.activation_checkpointing,
        "lower data.seq_len": True,
        "train adapters with model.lora": job.model.pretrained and not job.model.lora,
        "set model.quantize=nf4": job.model.lora and not job.model.quantize,
        "shard the model over more ranks with compute.parallelism=fsdp": not job.model.quantize,
    }
    raise OutlastError(
        f"out of memory with micro-batches no larger than the longest example ({longest:,} tokens) and activation "
        f"checkpointing {'on' if tuning.activation_checkpointing else 'off'}. Use a machine with more memory, or "
        f"{', or '.join(way for way, helps in ways.items() if helps)}."
    )
