"""The models that a run holds, for the commands that use one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from outlast.errors import InputError
from outlast.evals.kept_inputs import as_it_began
from outlast.job.settings import Job
from outlast.runs.reader import Run


@dataclass(frozen=True)
class RunModel:
    job: Job
    facts: dict[str, Any]
    step: int
    weights: Mapping[str, Tensor] | None
    """None for the starting model."""
    keys: Mapping[str, str]
    """The run's work keys."""


def job_and_facts(run: Run) -> tuple[Job, dict[str, Any]]:
    state = run._refreshed()
    job = Job.model_validate(state.job)
    if not job.model:
        raise InputError(f"{run.path} ran a loop of your own, so only your code knows its model. Use its checkpoints.")
    if not state.claim:
        raise InputError(f"{run.path} has not started yet. Wait for it to leave the queue.")
    return job, state.facts_for_workers


def model_at(run: Run, step: int | None) -> RunModel:
    """At `step`, where 0 is the starting model; by default the best checkpoint, or else the last."""
    job, facts = job_and_facts(run)
    job, keys = as_it_began(job, facts["content"]), run._refreshed().keys
    if step == 0 or (step is None and not job.trains):
        return RunModel(job, facts, 0, None, keys)
    checkpoint = run.checkpoint(step)
    return RunModel(job, facts, checkpoint.step, checkpoint._tensors("model"), keys)
