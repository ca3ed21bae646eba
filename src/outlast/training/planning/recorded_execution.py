"""A run's execution plan over its attempts: chosen once, recorded, reused, and made smaller if memory runs out."""

import math
from dataclasses import asdict, replace

from transformers import PreTrainedTokenizerBase

from outlast.context import Context
from outlast.devices.gpus import visible_gpu_count
from outlast.devices.hardware import CPU, DTYPES, available_memory, hardware_of, is_gpu, peak_flops
from outlast.errors import OutlastError
from outlast.job.resolved import TrainingJob
from outlast.kernels.backends import BACKENDS, BackendChoice, backend_for_job
from outlast.kernels.trial import backend_after_trial
from outlast.models.configs import load_config
from outlast.models.sizes import model_sizes
from outlast.runs.journal.metadata import RunMetadata
from outlast.training.objectives import training_precision
from outlast.training.planning.execution import ExecutionPlan, RankResources, choose_execution_plan, shard_ranks_for
from outlast.training.validation import check_scoring_fits
from outlast.training.warning_log import WarningLog

# The words for `compute.parallelism` in the fact `tuned_for`, where they differ from the setting's.
_RECORDED_PARALLELISM = {"ddp": "whole", "fsdp": "sharded"}


def settle_execution_plan(
    ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase, longest_example: int, warnings: WarningLog
) -> ExecutionPlan:
    """Return this attempt's execution plan, and record it. Rank 0 decides, and every rank must call this."""
    fields = asdict(_recall_or_choose(ctx, job, tokenizer, longest_example, warnings)) if ctx.rank == 0 else {}
    plan = ExecutionPlan(**ctx.broadcast(fields))
    ctx.record(**asdict(plan))
    return plan


def _recall_or_choose(
    ctx: Context, job: TrainingJob, tokenizer: PreTrainedTokenizerBase, longest_example: int, warnings: WarningLog
) -> ExecutionPlan:
    """Return the recorded plan if it was chosen for this kind of device, precision and parallelism, or else a new one.

    After memory has run out, the recorded plan is made smaller. If it cannot be, the model is sharded over all ranks,
    and where that is not possible either, the run fails.
    """
    facts = RunMetadata.load(ctx.facts)
    precision = _precision_of_run(ctx, job, facts)
    parallelism = job.compute.parallelism if ctx.world_size > 1 else "ddp"
    tuned_for = f"{ctx.device.type}, {precision}, {_RECORDED_PARALLELISM.get(parallelism, parallelism)}"
    if facts.tuned_for == tuned_for:
        recorded = _recorded_plan(ctx, job, parallelism)
        if not ctx.after_out_of_memory:
            return recorded
        if smaller := _next_smaller_plan(recorded, job, longest_example, ctx.world_size):
            return smaller
        can_shard_further = parallelism == "auto" and not job.model.quantize and recorded.shard_ranks < ctx.world_size
        if not can_shard_further:
            raise OutlastError(_out_of_memory_message(recorded, job, longest_example))
        plan = _choose_anew(ctx, job, tokenizer, longest_example, precision, warnings, shard_fully=True)
    else:
        plan = _choose_anew(ctx, job, tokenizer, longest_example, precision, warnings, shard_fully=False)
    if is_gpu(ctx.device):
        check_scoring_fits(job, tokenizer, precision, hardware_of(ctx.device).total_memory(), visible_gpu_count())
        warnings.add(*_pinned_memory_warnings(plan, ctx.local_world_size))
    ctx.record(tuned_for=tuned_for, matrix_rate=peak_flops(ctx.device, precision), **asdict(plan))
    return plan


def _precision_of_run(ctx: Context, job: TrainingJob, facts: RunMetadata) -> str:
    """Return the precision that the run has had so far, unless it has had none or this device would emulate it."""
    if facts.precision == "fp32" or (facts.precision == "fp16" and is_gpu(ctx.device)):
        return facts.precision
    return training_precision(job, ctx.device)


def _recorded_plan(ctx: Context, job: TrainingJob, parallelism: str) -> ExecutionPlan:
    """Return the plan in the run's facts, with its sharding fitted to this attempt's number of ranks."""
    plan = ExecutionPlan.load(ctx.facts)
    if parallelism == "auto":
        parallelism = plan.parallelism
    shard_ranks = shard_ranks_for(parallelism, job.compute, ctx.world_size, ctx.local_world_size)
    return replace(plan, parallelism=parallelism, shard_ranks=shard_ranks)


def _choose_anew(
    ctx: Context,
    job: TrainingJob,
    tokenizer: PreTrainedTokenizerBase,
    longest_example: int,
    precision: str,
    warnings: WarningLog,
    shard_fully: bool,
) -> ExecutionPlan:
    """Choose a plan for the memory that is free now, and try its backend on this device before relying on it."""
    spec = job.model_spec
    if shard_fully:
        job = job.changed(compute={"parallelism": "fsdp"})
    sizes = model_sizes(spec, tokenizer)
    config = load_config(spec, tokenizer)

    def choose(backend_choice: BackendChoice) -> ExecutionPlan:
        free_bytes = available_memory(ctx.device)
        resources = RankResources(precision, is_gpu(ctx.device), ctx.world_size, ctx.local_world_size, free_bytes)
        return choose_execution_plan(job, sizes, backend_choice, longest_example, resources)

    plan = choose(backend_for_job(config, spec))
    tried = backend_after_trial(spec, config, plan.kernels, precision, ctx.device)
    if tried.warnings:
        warnings.add(*tried.warnings)
        plan = choose(tried)
    return replace(plan, matmuls=BACKENDS[plan.kernels].choose_matmuls(DTYPES[precision], sizes.width))


def _pinned_memory_warnings(plan: ExecutionPlan, local_ranks: int) -> list[str]:
    """Return a warning if this node lacks the main memory that its ranks on GPUs lock in order to save."""
    pinned = plan.pinned_memory * local_ranks
    free = available_memory(CPU)
    if pinned <= free:
        return []
    return [
        f"A save will pin {pinned / 1e9:,.0f} GB of main memory on each node, and rank 0's has "
        f"{free / 1e9:,.0f} GB free. Ask for more, or spread the ranks over more nodes."
    ]


def _next_smaller_plan(plan: ExecutionPlan, job: TrainingJob, longest_example: int, ranks: int) -> ExecutionPlan | None:
    """Return the plan to try after `plan` ran out of memory, or None if there is none with the same sharding.

    In turn, it stops holding whole gradients, halves the micro-batch down to one example, and recomputes activations.
    """
    if plan.reduces_once:
        return replace(plan, reduces_once=False)
    # Halving a micro-batch that a rank's share of a step never fills would change nothing.
    used_tokens = min(plan.micro_batch_tokens, longest_example * math.ceil(job.train.batch_size / ranks))
    if used_tokens > longest_example:
        return replace(plan, micro_batch_tokens=max(used_tokens // 2, longest_example))
    if not plan.activation_checkpointing and job.train.activation_checkpointing == "auto":
        return replace(plan, activation_checkpointing=True)
    return None


def _out_of_memory_message(plan: ExecutionPlan, job: TrainingJob, longest_example: int) -> str:
    """Return the error for a run whose smallest plan ran out of memory, with the changes to the job that would help."""
    remedies = []
    if not plan.activation_checkpointing:
        remedies.append("set train.activation_checkpointing=auto")
    remedies.append("lower data.seq_len")
    if job.model.pretrained and not job.model.lora:
        remedies.append("train adapters with model.lora")
    if job.model.lora and not job.model.quantize:
        remedies.append("set model.quantize=nf4")
    if not job.model.quantize:
        remedies.append("shard the model over more ranks with compute.parallelism=fsdp")
    return (
        f"out of memory with micro-batches no larger than the longest example ({longest_example:,} tokens) and "
        f"activation checkpointing {'on' if plan.activation_checkpointing else 'off'}. Use a machine with more memory, "
        f"or {', or '.join(remedies)}."
    )
