"""How much memory training takes, and the micro-batch and activation checkpointing that make it fit."""

from dataclasses import dataclass

import torch

from outlast.job.settings import Job
from outlast.training.hardware import DTYPES, Device, available_memory
from outlast.training.kernels.losses import chunk_size
from outlast.training.model_facts import ModelFacts

# Python with torch and transformers, or on CUDA the context and the libraries' workspaces.
PROCESS_BYTES = 600 * 2**20
USABLE_SHARE = 0.85


@dataclass(frozen=True)
class Tuning:
    micro_batch_tokens: int
    activation_checkpointing: bool
    kernels: str
    expected_memory: int
    """One rank's peak on its device, in bytes."""
    evals_fit: bool
    """Whether a process that scores checkpoints fits beside the ranks."""


def choose_tuning(
    job: Job, facts: ModelFacts, longest_row: int, precision: str, device: Device, ranks: int, local_ranks: int
) -> Tuning:
    """The fastest choice that fits and that the job allows. If none fits, the smallest."""
    on_gpu = torch.device(device).type == "cuda"
    available, sharers = available_memory(device) * USABLE_SHARE, 1 if on_gpu else local_ranks
    fixed = PROCESS_BYTES + state_bytes(job, facts, precision, ranks, staged_here=not on_gpu)

    sizes = [job.train.micro_batch_tokens or _preferred_size(job, precision, on_gpu)]
    while not job.train.micro_batch_tokens and sizes[-1] > longest_row:
        sizes.append(sizes[-1] // 2)
    setting = job.train.activation_checkpointing
    choices = [(again, size) for again in ((False, True) if setting == "auto" else (setting,)) for size in sizes]
    step_tokens = longest_row * -(-job.train.batch_size // ranks) if job.train.batch_size else sizes[0]
    for again, size in choices:
        tokens = max(longest_row, min(size, step_tokens))
        expected = fixed + activation_bytes(job, facts, precision, tokens, longest_row, again, on_gpu)
        if expected * sharers <= available:
            break

    scored = facts.parameters + facts.teacher_parameters
    scoring = PROCESS_BYTES + scored * DTYPES[precision].itemsize + 12 * longest_row * facts.vocab_size
    return Tuning(
        micro_batch_tokens=job.train.micro_batch_tokens or max(size, longest_row),
        activation_checkpointing=again,
        kernels=facts.kernels,
        expected_memory=expected,
        evals_fit=expected * sharers + scoring <= available,
    )


def state_bytes(job: Job, facts: ModelFacts, precision: str, ranks: int, staged_here: bool) -> int:
    """Weights, gradients, optimizer state, a teacher, and the copy that a checkpoint is written from."""
    assert job.model
    size = DTYPES[precision].itemsize
    moments = 2 if job.train.optimizer == "adamw" else int(job.train.momentum > 0)
    saved = 4 * (1 + moments)
    total = facts.trained_parameters * (saved + 4 + (saved if staged_here else 0) + (2 if precision == "bf16" else 0))
    if job.model.lora:
        in_layers = facts.parameters - facts.embedding_parameters
        # nf4 keeps an fp32 scale for each 64 weights.
        total += facts.embedding_parameters * size + int(in_layers * (0.5 + 4 / 64 if job.model.quantize else size))
    if job.compute.parallelism == "fsdp":
        whole = facts.embedding_parameters + 2 * (facts.parameters - facts.embedding_parameters) // facts.layers
        total = total // ranks + 8 * whole
    return total + size * facts.teacher_parameters


def activation_bytes(
    job: Job, facts: ModelFacts, precision: str, tokens: int, longest_row: int, checkpointing: bool, on_gpu: bool
) -> int:
    """What one micro-batch of `tokens` holds at its peak. The factors are fitted to what autograd saves."""
    size = DTYPES[precision].itemsize
    assert job.model
    lora = job.model.lora
    if facts.kernels == "fused" and not (job.model.quantize or (lora and (lora.dora or lora.dropout))):
        layer = tokens * 1.4 * size * facts.layer_outputs
    else:
        layer = tokens * (
            3 * size * facts.layer_outputs + 24 * facts.width + 12 * facts.heads_with_scores * longest_row
        )
    kept = tokens * 4 * facts.width if checkpointing else layer
    predicted = tokens if facts.kernels == "plain" else chunk_size(tokens, facts.vocab_size, on_gpu)
    per_logit = size if facts.kernels == "fused" else 14
    return int(facts.layers * kept + 2 * layer + per_logit * predicted * facts.vocab_size)


def _preferred_size(job: Job, precision: str, on_gpu: bool) -> int:
    """Beyond this, a larger micro-batch takes more memory and gains little."""
    assert job.model
    if on_gpu:
        return 16384
    # Each micro-batch adds a gradient to every trained weight, so training them all pays for a larger one.
    return 2048 if not job.model.lora else 1024 if precision == "bf16" else 768
