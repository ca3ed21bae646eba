"""Compiling a learner's layers before the first step, in the same way in every attempt and on every rank."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from outlast.context import Context
from outlast.data.sampling.batches import Batch, split_step
from outlast.data.tokenize.examples import AnyExamples
from outlast.devices.failures import is_lost_peer, is_out_of_memory, nondeterministic_operation
from outlast.job.resolved import PlannedTrain
from outlast.kernels.cuda.compiler import COMPILER, has_compiled, warming_up
from outlast.models.configs import first_line
from outlast.models.sample import Sample
from outlast.runs.journal.fallbacks import TRAINING, Fallback, FallbackError
from outlast.runs.journal.metadata import RunMetadata
from outlast.training.learner import Learner
from outlast.training.objectives.base import Reference


def settle_gpu_kernels(ctx: Context, train: PlannedTrain, examples: AnyExamples, learner: Learner) -> None:
    """Compile the learner's layers if the run can, and only then record the kernels in use. Every rank must call this.

    If compiling fails on any rank, the attempt ends, and the run goes on without the compiler.
    """
    names = ctx.broadcast(learner.forward.gpu_kernels)
    if COMPILER in names and Fallback.COMPILER not in RunMetadata.load(ctx.facts).fallbacks_of(TRAINING):
        if COMPILER not in learner.forward.gpu_kernels:
            raise _without_compiler(f"rank {ctx.rank} cannot use it")
        try:
            with ctx.phase("compile"):
                warm_up(learner, _typical_samples(examples, train.batch_size, learner), train.temperature)
        except Exception as error:  # Compilers raise errors of every type. Any other fault will show again without one.
            if is_out_of_memory(error) or is_lost_peer(error) or nondeterministic_operation(error):
                raise
            cause = getattr(error, "inner_exception", error)
            raise _without_compiler(f"{type(cause).__name__}: {first_line(cause)}") from error
    ctx.record(gpu_kernels=", ".join(name for name in names if name != COMPILER or has_compiled()))


def warm_up(learner: Learner, samples: list[Sample], temperature: float) -> None:
    """Compile each kind of pass that the learner's objective makes, by making it on `samples`. No weight changes."""
    strategy = learner.strategy
    loss = partial(_loss_of, learner, samples, temperature)
    with warming_up(sum(len(sample.tokens) for sample in samples)):
        strategy.backward(strategy.call(loss), last=True)
        strategy.gradients()
        strategy.zero_gradients()
        if learner.objective.reference is Reference.STARTING_LOG_PROBS:
            with torch.no_grad():
                strategy.call(loss)


def _loss_of(learner: Learner, samples: list[Sample], temperature: float) -> Tensor:
    """Return a loss by the call that the objective makes, since a sum and a value for each token take other kernels."""
    if learner.objective.takes_pairs:
        return learner.forward.log_probs(samples).sum()
    if learner.objective.on_policy:
        return learner.forward.token_log_probs(samples, temperature).sum()
    return learner.forward.summed_loss(samples)


def _typical_samples(examples: AnyExamples, batch_size: int, learner: Learner) -> list[Sample]:
    """Return a micro-batch of the first examples, with a loss on every token. It does not depend on the step."""
    batch = Batch.of(examples, range(min(batch_size, len(examples))))
    by_rank = split_step(batch, learner.strategy.ranks, learner.plan.micro_batch_tokens, pads=False)
    micro_batch = max((each for of_rank in by_rank for each in of_rank), key=lambda each: each.tokens)
    return [Sample(sample.tokens, np.arange(len(sample.tokens)) > 0) for sample in micro_batch.samples]


def _without_compiler(reason: str) -> FallbackError:
    return FallbackError(Fallback.COMPILER, f"{COMPILER} failed ({reason}), so the run goes on without it.")
