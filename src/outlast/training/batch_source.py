"""`BatchSource`: where a step's samples come from, be it the job's files or the model's own answers."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from outlast.data.sampling.batches import Batch
from outlast.storage.records import Json


@dataclass(frozen=True)
class StepSamples:
    """What one step learns from, and what is reported about it."""

    batch: Batch
    tokens: int
    """How many tokens the step adds to the run's count. That includes any samples that `batch` leaves out."""
    metrics: dict[str, float] = field(default_factory=dict)
    rollouts: list[Json] = field(default_factory=list)
    """Some of the step's generated answers, for the dashboard."""


class BatchSource(Protocol):
    """Turns the rows that the data's order gives a step into the samples that an objective learns from."""

    def prepare(self, positions: range) -> dict[str, Tensor]:
        """Do any work that needs the model's starting weights, and return the state that checkpoints must hold.

        `positions` are the places in the data's order that are still to be trained on. Every rank calls this once,
        before a checkpoint is loaded into the model and into the returned tensors.
        """

    def draw(self, step: int, rows: Batch) -> StepSamples:
        """Return a step's samples. Every rank calls this, and gets the same samples. Step 0 is only being timed."""


class FileSource:
    """The `BatchSource` whose samples are the rows of the job's files, as they are."""

    def prepare(self, positions: range) -> dict[str, Tensor]:
        return {}

    def draw(self, step: int, rows: Batch) -> StepSamples:
        return StepSamples(rows, rows.tokens)
