"""What is learned. Begin with `base.py`; each other file is one objective. This one finds a job's objective."""

from typing import Any

from outlast.data.tokenize.examples import Examples
from outlast.devices.base import Device
from outlast.job.resolved import DataSpec, ModelJob, ModelSpec
from outlast.models.precision import precision_for
from outlast.training.frozen_model import TEACHER_KEY
from outlast.training.objectives.base import Objective, Reference
from outlast.training.objectives.distill import Distill
from outlast.training.objectives.dpo import Dpo
from outlast.training.objectives.grpo import Grpo
from outlast.training.objectives.next_token import NextToken

AnyObjective = Objective[Any]
OBJECTIVES: dict[str, type[AnyObjective]] = {"grpo": Grpo, "distill": Distill, "dpo": Dpo, "next_token": NextToken}


def objective_name(job: ModelJob, has_pairs: bool) -> str:
    """Return the job's `train.objective`, or its default. `has_pairs` is whether the rows are preference pairs."""
    if job.train.objective:
        return job.train.objective
    if job.train.rewards:
        return "grpo"
    if job.train.teacher:
        return "distill"
    return "dpo" if has_pairs else "next_token"


def objective_of(job: ModelJob, has_pairs: bool = False) -> AnyObjective:
    """Return the job's objective. `has_pairs` matters only until planning has filled in `train.objective`."""
    return OBJECTIVES[objective_name(job, has_pairs)](job.train)


def data_spec(job: ModelJob) -> DataSpec:
    """Return the job's data settings, in which preference rows give both sides if the objective would use both."""
    return job.data_spec(pairs=objective_of(job, has_pairs=True).takes_pairs)


def frozen_models(job: ModelJob) -> dict[str, ModelSpec]:
    """Return the model that the job's objective needs loaded beside the trained one, if any, by the key that names it.

    It counts in the run's identity and in its memory.
    """
    match objective_of(job).reference:
        case Reference.TEACHER:
            return {TEACHER_KEY: job.model_spec.for_other_model(str(job.train.teacher))}
        case Reference.STARTING_MODEL:
            return {"model.pretrained": job.model_spec}
        case _:
            return {}


def training_precision(job: ModelJob, device: Device) -> str:
    """Resolve `train.precision` on a device, for the job's model and for any that its objective loads beside it."""
    return precision_for([job.model_spec, *frozen_models(job).values()], job.train.precision, device)


def longest_example(job: ModelJob, examples: Examples) -> int:
    """Return the most tokens that one training example can have, including any that will be generated."""
    if objective_of(job).on_policy:
        return examples.longest + job.train.max_new_tokens
    return examples.longest
