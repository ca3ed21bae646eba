"""Fallbacks: what a run goes on without, once a rank or a worker has found that it does not work.

A rank cannot change course in the middle of a step, because the others are waiting for it there. So it exits and names
the fallback, the supervisor records that, and all ranks of the next attempt start without the thing.
"""

from enum import StrEnum, auto

from outlast.errors import OutlastError

TRAINING = "training"
"""The part of a run that its ranks do. The other parts are named `eval/<name>` and `export/<name>`."""


class Fallback(StrEnum):
    """Something that a part of a run can do without. The values are a stored format."""

    DETERMINISM = auto()  # refusing operations that have no deterministic kernel
    COMPILER = auto()
    RANK_SCORING = auto()  # scoring checkpoints on the ranks, between steps


class FallbackError(OutlastError):
    """Ends a process so that its work starts again without `fallback`. The message becomes a warning of the run."""

    def __init__(self, fallback: Fallback, message: str) -> None:
        super().__init__(message)
        self.fallback = fallback
