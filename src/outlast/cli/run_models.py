"""The models that a run holds, for the commands that use one."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from outlast.context.checkpoint import lazy_tensors
from outlast.errors import InputError
from outlast.job.resolved import ModelJob
from outlast.job.settings import Job
from outlast.runs import Facts
from outlast.runs.reader import Run, journal_of
from outlast.workers.run_inputs import as_it_began


@dataclass(frozen=True)
class RunModel:
    job: ModelJob
    facts: Facts
    step: int
    weights: Mapping[str, Tensor] | None
    """None for the starting model."""
    keys: Mapping[str, str]
    """The run's work keys."""


def job_and_facts(run: Run) -> tuple[ModelJob, Facts]:
    state = journal_of(run).state
    job = Job.model_validate(state.job)
    if not job.model:
        raise InputError(f"{run.path} ran a loop of your own, so only your code knows its model. Use its checkpoints.")
    if not state.claim:
        raise InputError(f"{run.path} has not started yet. Wait for it to leave the queue.")
    return ModelJob.of(job), state.known


def model_at(run: Run, step: int | None) -> RunModel:
    """At `step`, where 0 is the starting model; by default the best checkpoint, or else the last."""
    job, facts = job_and_facts(run)
    job, keys = as_it_began(job, facts.content), journal_of(run).state.keys
    if step == 0 or (step is None and not job.trains):
        return RunModel(job, facts, 0, None, keys)
    checkpoint = run.checkpoint(step)
    return RunModel(job, facts, checkpoint.step, lazy_tensors(checkpoint, "model"), keys)
