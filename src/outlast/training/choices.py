"""How a run uses its hardware: chosen once, recorded, and reused, because another choice gives other bits."""

import math
from dataclasses import asdict, dataclass, fields, replace

from transformers import PreTrainedTokenizerBase

from outlast.context import Context
from outlast.errors import OutlastError
from outlast.job.settings import Job
from outlast.training.hardware import choose_precision, matrix_rate
from outlast.training.memory import choose_tuning
from outlast.training.model_facts import describe
from outlast.training.parallel import is_sharded


@dataclass(frozen=True)
class Choices:
    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool
    kernels: str


def settle_choices(ctx: Context, job: Job, tokenizer: PreTrainedTokenizerBase, longest: int) -> Choices:
    """Rank 0's choices, on every rank. `longest` is the tokens in the longest example."""
    chosen = asdict(_choose(ctx, job, tokenizer, longest)) if ctx.rank == 0 else {}
    choices = Choices(**ctx.broadcast(chosen))
    ctx.record(**asdict(choices))
    return choices


def _choose(ctx: Context, job: Job, tokenizer: PreTrainedTokenizerBase, longest: int) -> Choices:
    facts = ctx.facts
    # A run in fp32 stays there. One that chose bf16 leaves it on a processor that would have to emulate it.
    precision = "fp32" if facts.get("precision") == "fp32" else choose_precision(job.train.precision, ctx.device)
    tuned_for = f"{ctx.device.type}, {precision}, {'sharded' if is_sharded(job, ctx.world_size) else 'whole'}"
    if facts.get("tuned_for") == tuned_for:
        choices = Choices(**{field.name: facts[field.name] for field in fields(Choices)})
        return after_out_of_memory(choices, job, longest, ctx.world_size) if ctx.after_out_of_memory else choices
    model = describe(job, tokenizer)
    tuning = choose_tuning(job, model, longest, precision, ctx.device, ctx.world_size, ctx.local_world_size)
    choices = Choices(precision, tuning.micro_batch_tokens, tuning.activation_checkpointing, tuning.kernels)
    ctx.record(
        tuned_for=tuned_for,
        expected_memory=tuning.expected_memory,
        evals_fit=tuning.evals_fit,
        matrix_rate=matrix_rate(ctx.device, precision),
        **asdict(choices),
    )
    return choices


def after_out_of_memory(choices: Choices, job: Job, longest: int, ranks: int) -> Choices:
    """The next thing to try: half the micro-batch, down to one example, and then activation checkpointing."""
    assert job.model and job.train.batch_size
    # Halving a micro-batch that a rank's share of a step never fills would change nothing.
    used = min(choices.micro_batch_tokens, longest * math.ceil(job.train.batch_size / ranks))
    if used > longest:
        return replace(choices, micro_batch_tokens=max(used // 2, longest))
    if not choices.activation_checkpointing and job.train.activation_checkpointing == "auto":
        return replace(choices, activation_checkpointing=True)
    ways = {
        "set train.activation_checkpointing=auto": not choices.activation_checkpointing,
        "lower data.seq_len": True,
        "train adapters with model.lora": job.model.pretrained and not job.model.lora,
        "set model.quantize=nf4": job.model.lora and not job.model.quantize,
        "shard the model over more ranks with compute.parallelism=fsdp": not job.model.quantize,
    }
    raise OutlastError(
        f"out of memory with micro-batches no larger than the longest example ({longest:,} tokens) and activation "
        f"checkpointing {'on' if choices.activation_checkpointing else 'off'}. Use a machine with more memory, or "
        f"{', or '.join(way for way, helps in ways.items() if helps)}."
    )
