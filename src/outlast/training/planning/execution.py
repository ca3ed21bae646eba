"""How a run uses its hardware: chosen once, recorded, and reused, because another choice gives other bits."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from outlast.context import Context
from outlast.devices.hardware import DTYPES, USABLE_SHARE, Device, available_memory, choose_precision, peak_flops
from outlast.errors import OutlastError
from outlast.job.resolved import TrainingJob
from outlast.job.settings.compute import Resources
from outlast.kernels.cpu.matmul_timing import fastest_matmuls
from outlast.kernels.trial import working_path
from outlast.models.configs import load_config, read_config
from outlast.models.loading.starting_model import empty_model
from outlast.models.sizes import ModelSizes, describe
from outlast.runs.journal.metadata import EXACTNESS, RunMetadata
from outlast.storage.records import Message
from outlast.training.objectives import objective_of
from outlast.training.parallel.strategies import Sharding
from outlast.training.planning import memory
from outlast.training.validation import check_scoring_fits


@dataclass(frozen=True)
class ExecutionPlan(Message):
    precision: str
    micro_batch_tokens: int
    activation_checkpointing: bool
    kernels: str
    expected_memory: int = 0
    """One rank's peak on its device, in bytes."""
    evals_fit: bool = True
    """Whether a process that scores checkpoints fits beside the ranks."""
    pinned_memory: int = 0
    """What one rank on a GPU locks of main memory, to write checkpoints from."""
    parallelism: str = "ddp"
    shard_ranks: int = 1
    mixed_precision: bool = False
    reduces_once: bool = False
    matmuls: str = ""
    """Which library makes each kind on the fused path. With none named, our kernel makes all."""

    @property
    def exactness(self) -> dict[str, Any]:
        """The part that decides the bits."""
        return {name: value for name, value in asdict(self).items() if name in EXACTNESS}

    @property
    def sharding(self) -> Sharding | None:
        return Sharding(self.shard_ranks, self.mixed_precision, self.reduces_once) if self.shard_ranks > 1 else None


def settle_tuning(ctx: Context, job: TrainingJob, tokenizer: Any, longest: int, warnings: list[str]) -> ExecutionPlan:
    """Rank 0's, on every rank. `longest` is the tokens in the longest example."""
    own = asdict(_recall_or_choose(ctx, job, tokenizer, longest, warnings)) if ctx.rank == 0 else {}
    tuning = ExecutionPlan(**ctx.broadcast(own))
    ctx.record(**asdict(tuning))
    return tuning


def _recall_or_choose(
    ctx: Context, job: TrainingJob, tokenizer: Any, longest: int, warnings: list[str]
) -> ExecutionPlan:
    facts, spec, ranks = RunMetadata.load(ctx.facts), job.model_spec, (ctx.world_size, ctx.local_world_size)
    precision = choose_precision(job.train.precision, ctx.device)
    # A run keeps its precision, unless this device would have to emulate it.
    if facts.precision == "fp32" or (facts.precision == "fp16" and ctx.device.type == "cuda"):
        precision = facts.precision
    asked = job.compute.parallelism if ctx.world_size > 1 else "ddp"
    tuned_for = f"{ctx.device.type}, {precision}, { {'ddp': 'whole', 'fsdp': 'sharded'}.get(asked, asked) }"
    if facts.tuned_for == tuned_for:
        tuning = ExecutionPlan.load(ctx.facts)
        kind = tuning.parallelism if asked == "auto" else asked
        tuning = replace(tuning, parallelism=kind, shard_ranks=_shard_ranks(kind, job.compute, *ranks))
        if not ctx.after_out_of_memory:
            return tuning
        if smaller := _smaller(tuning, job, longest, ctx.world_size):
            return smaller
        if asked != "auto" or spec.quantize or tuning.shard_ranks == ctx.world_size:
            raise OutlastError(_too_large(tuning, job, longest))
        job = job.changed(compute={"parallelism": "fsdp"})
    sizes = describe(spec, tokenizer)
    tuning = choose_execution_plan(job, sizes, longest, precision, ctx.device, *ranks)
    path, failures = working_path(spec, load_config(spec, tokenizer), tuning.kernels, precision, ctx.device)
    if failures:
        tuning = choose_execution_plan(job, replace(sizes, kernels=path), longest, precision, ctx.device, *ranks)
        warnings += failures
    if tuning.kernels == "fused":
        tuning = replace(tuning, matmuls=fastest_matmuls(DTYPES[precision], sizes.width))
    if ctx.device.type == "cuda":
        check_scoring_fits(job, tokenizer, precision, torch.cuda.mem_get_info(ctx.device)[1], torch.cuda.device_count())
        if (pinned := tuning.pinned_memory * ctx.local_world_size) > (free := available_memory("cpu")):
            warnings.append(
                f"A save will pin {pinned / 1e9:,.0f} GB of main memory on each node, and rank 0's has "
                f"{free / 1e9:,.0f} GB free. Ask for more, or spread the ranks over more nodes."
            )
    ctx.record(tuned_for=tuned_for, matrix_rate=peak_flops(ctx.device, precision), **asdict(tuning))
    return tuning


def _shard_ranks(parallelism: str, compute: Resources, ranks: int, local_ranks: int) -> int:
    """A group must divide the ranks, also after some are lost."""
    return {"ddp": 1, "fsdp": ranks, "hsdp": math.gcd(compute.shard_ranks or local_ranks, ranks)}[parallelism]


def choose_execution_plan(
    job: TrainingJob,
    sizes: ModelSizes,
    longest_row: int,
    precision: str,
    device: Device,
    ranks: int,
    local_ranks: int,
    free_bytes: int | None = None,
) -> ExecutionPlan:
    """The fastest choice that fits and that the job allows. If none fits, the smallest."""
    spec, train, on_gpu = job.model_spec, job.train, torch.device(device).type == "cuda"
    sharers, size = 1 if on_gpu else local_ranks, DTYPES[precision].itemsize
    room = (free_bytes or available_memory(device)) * USABLE_SHARE / sharers
    others = objective_of(job).other_models.items()
    frozen = [empty_model(other, read_config(other, key), DTYPES[precision]) for key, other in others]
    frozen_bytes = sum(size * each.num_parameters() for each in frozen)
    moments, gradients = memory.moments_of(train, spec, sizes), 4 * sizes.trained_parameters
    saved = memory.saved_bytes(sizes, moments)
    state = memory.state_bytes(spec, sizes, precision, moments) + frozen_bytes + (0 if on_gpu else saved)
    share = longest_row * -(-train.batch_size // ranks)
    scoring = memory.PROCESS_BYTES + frozen_bytes + sizes.parameters * size + 12 * longest_row * sizes.vocab_size

    def tuning(parallelism: str, limit: int, again: bool) -> ExecutionPlan:
        group, tokens = _shard_ranks(parallelism, job.compute, ranks, local_ranks), max(longest_row, min(limit, share))
        model = replace(sizes, kernels="packed") if sizes.kernels == "fused" and (on_gpu or group > 1) else sizes
        held = memory.activation_bytes(
            spec.changed(is_sharded=group > 1), model, precision, tokens, longest_row, again, on_gpu
        )
        expected, once = memory.PROCESS_BYTES + state // group, False
        if group == 1:
            expected += memory.whole_bytes(sizes, precision, held)
        else:
            expected += sum(map(memory.gathered_bytes, frozen))
            one_pass = expected + memory.sharded_bytes(spec, sizes, precision, held, unmade=gradients // group)
            once = tokens < share and one_pass + gradients <= room
            several = one_pass + gradients if once else expected + memory.sharded_bytes(spec, sizes, precision, held, 0)
            expected = several if tokens < share else one_pass
        return ExecutionPlan(
            *(precision, train.micro_batch_tokens or max(limit, longest_row), again, model.kernels, expected),
            evals_fit=expected + scoring / sharers <= room,
            pinned_memory=saved // (ranks if group == 1 else group) if on_gpu else 0,
            parallelism=parallelism,
            shard_ranks=group,
            mixed_precision=group > 1 and precision != "fp32",
            reduces_once=once,
        )

    def seconds(each: ExecutionPlan) -> float:
        """For a token, in proportion. Every pass costs as much as some more tokens would, and more if it gathers."""
        overhead = (2048 if each.shard_ranks > 1 else 512) if on_gpu else 64
        return (4 / 3 if each.activation_checkpointing else 1) * (1 + overhead / min(each.micro_batch_tokens, share))

    # Beyond this, a larger micro-batch takes more memory and gains little. Each one adds a gradient to every trained
    # weight, so training them all pays for a larger one. So does bf16, where a token takes half the room and less time.
    preferred = 16384 if on_gpu else 1024 if spec.lora and precision == "fp32" else 2048
    limits = [train.micro_batch_tokens or preferred]
    while not train.micro_batch_tokens and limits[-1] > longest_row:
        limits.append(limits[-1] // 2)
    agains = (False, True) if train.activation_checkpointing == "auto" else (train.activation_checkpointing,)
    for parallelism in _parallelisms(job, ranks, local_ranks):
        choices = [tuning(parallelism, limit, again) for again in agains for limit in limits]
        if fitting := [each for each in choices if each.expected_memory <= room]:
            return min(fitting, key=seconds)
    return choices[-1]


def _parallelisms(job: TrainingJob, ranks: int, local_ranks: int) -> list[str]:
    """From the least traffic between ranks to the least memory."""
    if ranks == 1 or job.model.quantize:
        return ["ddp"]
    if job.compute.parallelism != "auto":
        return [job.compute.parallelism]
    return (
        ["ddp", "hsdp", "fsdp"]
        if 1 < _shard_ranks("hsdp", job.compute, ranks, local_ranks) < ranks
        else ["ddp", "fsdp"]
    )


def _smaller(tuning: ExecutionPlan, job: TrainingJob, longest: int, ranks: int) -> ExecutionPlan | None:
    """After memory ran out: no whole gradients, half the micro-batch down to one example, activation checkpointing."""
    if tuning.reduces_once:
        return replace(tuning, reduces_once=False)
    # Halving a micro-batch that a rank's share of a step never fills would change nothing.
    used = min(tuning.micro_batch_tokens, longest * math.ceil(job.train.batch_size / ranks))
    if used > longest:
        return replace(tuning, micro_batch_tokens=max(used // 2, longest))
    if not tuning.activation_checkpointing and job.train.activation_checkpointing == "auto":
        return replace(tuning, activation_checkpointing=True)
    return None


def _too_large(tuning: ExecutionPlan, job: TrainingJob, longest: int) -> str:
    ways = {
        "set train.activation_checkpointing=auto": not tuning.activation_checkpointing,
        "lower data.seq_len": True,
        "train adapters with model.lora": job.model.pretrained and not job.model.lora,
        "set model.quantize=nf4": job.model.lora and not job.model.quantize,
        "shard the model over more ranks with compute.parallelism=fsdp": not job.model.quantize,
    }
    return (
        f"out of memory with micro-batches no larger than the longest example ({longest:,} tokens) and activation "
        f"checkpointing {'on' if tuning.activation_checkpointing else 'off'}. Use a machine with more memory, or "
        f"{', or '.join(way for way, helps in ways.items() if helps)}."
    )
