"""How ranks and evals share a device: side by side, with rank 0 scoring between steps, or in turns.

The supervisor and the ranks both decide by these pure functions. `has_spare_device` is whether workers have a GPU that
no rank uses.
"""

from typing import TYPE_CHECKING

from outlast.runs.journal.entries import Work
from outlast.runs.journal.fallbacks import TRAINING, Fallback
from outlast.runs.journal.metadata import RunMetadata
from outlast.runs.journal.state import RunState

if TYPE_CHECKING:  # Reading a run needs no pydantic.
    from outlast.job.settings.job import Job


def takes_turns(metadata: RunMetadata, has_spare_device: bool) -> bool:
    """Return whether ranks and workers must run one after the other, because memory cannot hold both."""
    return metadata.takes_turns or (metadata.evals_fit is False and not has_spare_device)


def ranks_score(metadata: RunMetadata, job: "Job", has_spare_device: bool) -> bool:
    """Return whether rank 0 runs the built-in evals between two steps, for as long as an attempt is open.

    By default it does so only in place of taking turns, which costs a new start of all ranks each time.
    """
    # Only the built-in loop records what scoring takes, and only that loop pauses for it.
    if not metadata.scoring_memory or Fallback.RANK_SCORING in metadata.fallbacks_of(TRAINING):
        return False
    if job.compute.score_on == "auto":
        return takes_turns(metadata, has_spare_device)
    return job.compute.score_on == "ranks"


def suits_ranks(job: "Job", eval_name: str) -> bool:
    """Return whether a rank can run an eval: a built-in one that asks for no resources of its own."""
    return eval_name in job.model_evals and eval_name not in job.eval_compute


def is_left_to_ranks(state: RunState, job: "Job", work: Work, has_spare_device: bool) -> bool:
    """Return whether the open attempt's rank 0 is to do this work, so that no worker may."""
    is_eval_of_checkpoint = work.kind == "eval" and not work.of_export
    if not (state.attempt and is_eval_of_checkpoint and suits_ranks(job, work.name)):
        return False
    return ranks_score(state.metadata, job, has_spare_device)


def backlog_of_workers(state: RunState, job: "Job", has_spare_device: bool) -> int:
    """Return the number of kept checkpoints that are waiting for an eval by a worker."""
    return sum(
        not all(is_left_to_ranks(state, job, work, has_spare_device) for work in state.unscored(checkpoint))
        for checkpoint in state.checkpoints
    )
