"""Where a run stands in its data: at its start, on a resume, or at a branch."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from outlast.context import Checkpoint, Context
from outlast.data.sampling.branches import Mix
from outlast.data.training_data import TrainingData
from outlast.job.resolved import TrainingJob
from outlast.migration.checkpoints import upgraded_progress
from outlast.training.optim.schedule import Start, TrainState


@dataclass(frozen=True)
class DataPosition:
    """All that a run's order and schedule need beside its settings. Checkpoints hold it, for resumes and branches."""

    mix: Mix
    start: Start
    batch_size: int
    fingerprint: str
    """Of the examples that the run trains on."""
    held_until: int = 0
    stable_until: int = 0
    """These two are the `Schedule`'s, in a `wsd` run."""

    @classmethod
    def of(cls, job: TrainingJob, data: TrainingData) -> Self:
        """Of a run that is no branch."""
        return cls(Mix.of(data), Start(position=_skipped(job)), job.train.batch_size, data.fingerprint)

    def branch(self, job: TrainingJob, data: TrainingData, progress: TrainState) -> "DataPosition":
        if self.mix.is_read_as(Mix.of(data)) and (self.batch_size, 0) == (job.train.batch_size, job.data.skip_steps):
            return replace(self, fingerprint=data.fingerprint)
        return replace(self._moved(data, progress, _skipped(job)), batch_size=job.train.batch_size)

    def on_other_rows(self, data: TrainingData, progress: TrainState, epochs: float) -> "DataPosition":
        """For a run whose files now give other examples. It goes on to those not yet seen, after as many `epochs`."""
        moved = replace(self, fingerprint=data.fingerprint)
        if not self.mix.is_read_as(Mix.of(data)):
            moved = self._moved(data, progress, 0)
        elsewhere = progress.examples - math.floor(round(epochs * data.epoch, 6))
        return replace(moved, start=replace(moved.start, elsewhere=elsewhere))

    def _moved(self, data: TrainingData, progress: TrainState, skipped: int) -> "DataPosition":
        mix = self.mix.branch(data, progress.position - (progress.examples - self.start.examples), progress.position)
        elsewhere = progress.examples - sum(mix.trained[member.id] for member in mix.members)
        start = Start(progress.step, progress.position + skipped, progress.examples, progress.tokens, elsewhere)
        return replace(self, mix=mix, start=start, fingerprint=data.fingerprint)

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"mix": self.mix.saved(), "start": asdict(self.start)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), mix=Mix.load(saved["mix"]), start=Start(**saved["start"]))


def first_position(job: TrainingJob, data: TrainingData) -> tuple[TrainState, DataPosition]:
    return TrainState(position=_skipped(job)), DataPosition.of(job, data)


def _skipped(job: TrainingJob) -> int:
    return job.data.skip_steps * job.train.batch_size


def starting_point(ctx: Context, job: TrainingJob, data: TrainingData) -> tuple[TrainState, DataPosition, list[str]]:
    """The counts before this attempt's first step, the run's position in its data, and warnings."""
    checkpoint = ctx.checkpoint
    if not checkpoint:
        return *first_position(job, data), []
    if checkpoint.branched:
        return branched(checkpoint, job, data, ctx.facts)
    progress, course = _saved_position(checkpoint, job, data, ctx.facts, is_parents=False)
    if course.fingerprint != data.fingerprint:
        course = course.on_other_rows(data, progress, checkpoint.metrics["epoch"])
    return progress, course, []


def branched(
    parent: Checkpoint, job: TrainingJob, data: TrainingData, facts: dict[str, Any]
) -> tuple[TrainState, DataPosition, list[str]]:
    """`starting_point` for a branch from that checkpoint."""
    progress, theirs = _saved_position(parent, job, data, facts, is_parents=True)
    course = theirs.branch(job, data, progress)
    warnings = course.mix.warnings(theirs.mix)
    return replace(progress, position=progress.position + _skipped(job)), course, warnings


def holds_state_for(checkpoint: Checkpoint | None, data: TrainingData) -> bool:
    """Whether the checkpoint's state beyond weights and optimizer, such as a value for each example, fits this run."""
    if not checkpoint or checkpoint.branched:
        return False
    return bool(_progress(checkpoint).get("course", {}).get("fingerprint") == data.fingerprint)


def _saved_position(
    checkpoint: Checkpoint, job: TrainingJob, data: TrainingData, facts: dict[str, Any], is_parents: bool
) -> tuple[TrainState, DataPosition]:
    counts = upgraded_progress(_progress(checkpoint), data, job.train.batch_size, facts, is_parents)
    course = DataPosition.load(counts.pop("course"))
    return TrainState(**counts), course


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    return dict(checkpoint.load(keys=["progress"])["progress"])
