"""The job's objective, measured for each example without training."""

from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from outlast.job.settings import Job
from outlast.training.batches import Batch, split_step
from outlast.training.data import Example, Examples
from outlast.training.forward import Forward
from outlast.training.kernels.paths import choose_path
from outlast.training.model import load_trained
from outlast.training.objectives import Dpo, NextToken, Objective, make_objective, pair_log_probs
from outlast.training.reference import reference_table

EVAL_TOKENS = 1024


@torch.no_grad()
def evaluate_examples(
    job: Job,
    tokenizer: PreTrainedTokenizerBase,
    model: nn.Module,
    examples: Examples | Sequence[Example],
    precision: str,
    device: torch.device,
    batch_size: int | None = None,
) -> list[dict[str, float]]:
    """The objective's values for each example. Each is a sum: its mean is its total over the total of "weight"."""
    objective: Objective
    if _has_reference(job, examples):
        objective = Dpo(job.train, cache_reference(job, tokenizer, examples, precision, device))
    elif job.train.teacher:
        objective = make_objective(job, tokenizer, model, len(examples), precision, device)
    else:
        objective = NextToken()
    kernels = choose_path(model.config, job)[0]
    forward = Forward(model, precision, kernels)
    scores = {}
    for batch in _eval_batches(examples, batch_size, kernels):
        values = {name: column.tolist() for name, column in objective.measure_each(forward, batch).items()}
        for place, (index, example) in enumerate(zip(batch.indices, batch.examples, strict=True)):
            scores[index] = {name: values[name][place] for name in values} | {"weight": objective.weight(example)}
    return [scores[index] for index in range(len(examples))]


@torch.no_grad()
def cache_reference(
    job: Job,
    tokenizer: PreTrainedTokenizerBase,
    examples: Examples | Sequence[Example],
    precision: str,
    device: torch.device,
) -> Tensor:
    """DPO's reference for an eval. Call it before loading the model to score, and the two never share memory."""
    if not _has_reference(job, examples):
        return torch.zeros(0, 2)

    @cache
    def starting_model() -> tuple[Forward, str]:
        model = load_trained(job, tokenizer, None, precision, device)
        kernels = choose_path(model.config, job)[0]
        return Forward(model, precision, kernels), kernels

    def log_probs(batch: Batch) -> Tensor:
        forward, kernels = starting_model()
        values: dict[int, Tensor] = {}
        for part in split_step(batch, 1, EVAL_TOKENS, kernels)[0]:
            values |= zip(part.indices, pair_log_probs(forward, part), strict=True)
        return torch.stack([values[index] for index in batch.indices])

    conditions = ["eval", precision, torch.device(device).type, job.train.kernels]
    return reference_table(job, examples, range(len(examples)), log_probs, conditions)


def _eval_batches(examples: Examples | Sequence[Example], batch_size: int | None, kernels: str) -> Iterator[Batch]:
    for start in range(0, len(examples), size := batch_size or 256):
        batch = Batch.of(examples, range(start, min(start + size, len(examples))))
        yield from [batch] if batch_size else split_step(batch, 1, EVAL_TOKENS, kernels)[0]


def _has_reference(job: Job, examples: Examples | Sequence[Example]) -> bool:
    return job.train.objective == "dpo" and len(examples) > 0 and len(examples[0]) == 2
