"""What is learned. Each objective's file owns its rows, defaults, loss, metrics and further models."""

from outlast.data.tokenize.examples import Examples
from outlast.job.resolved import DataSpec, ModelJob
from outlast.training.objectives.base import Objective
from outlast.training.objectives.distill import Distill
from outlast.training.objectives.dpo import Dpo
from outlast.training.objectives.grpo import Grpo
from outlast.training.objectives.next_token import NextToken

# A job that names none gets the first that suits it.
OBJECTIVES: dict[str, type[Objective]] = {"grpo": Grpo, "distill": Distill, "dpo": Dpo, "next_token": NextToken}


def objective_name(job: ModelJob, has_pairs: bool) -> str:
    return job.train.objective or next(name for name, kind in OBJECTIVES.items() if kind.suits(job.train, has_pairs))


def objective_of(job: ModelJob, has_pairs: bool = False) -> Objective:
    return OBJECTIVES[objective_name(job, has_pairs)](job.train, job.model_spec)


def data_spec(job: ModelJob) -> DataSpec:
    return job.data_spec(pairs=objective_of(job, has_pairs=True).takes_pairs)


def longest_example(job: ModelJob, examples: Examples) -> int:
    """Return the most tokens that one training example can have, including any that will be generated."""
    return objective_of(job).longest(examples)
