"""Where a run stands in its data: at its start, on a resume, or at a branch."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Protocol, Self

from outlast.context import Checkpoint
from outlast.data.sampling.branches import Mix
from outlast.data.sampling.training_data import TrainingData
from outlast.job.resolved import TrainingJob
from outlast.storage.records import Json
from outlast.training.optim.schedule import Start, TrainState

# The key of the data position, within a checkpoint's `progress`.
_POSITION_KEY = "course"


@dataclass(frozen=True)
class DataPosition:
    """All that a run's order and schedule need beside its settings. Checkpoints hold it, for resumes and branches."""

    mix: Mix
    start: Start
    batch_size: int
    fingerprint: str
    """A hash of the examples that the run trains on."""
    held_until: int = 0
    """In a `wsd` run, the schedule's `held_until`."""
    stable_until: int = 0
    """In a `wsd` run, the schedule's `stable_until`."""

    @classmethod
    def of(cls, job: TrainingJob, data: TrainingData) -> Self:
        """Return the position at the start of a run that is not a branch."""
        return cls(Mix.of(data), Start(position=_skipped_examples(job)), job.train.batch_size, data.fingerprint)

    def branch(self, job: TrainingJob, data: TrainingData, progress: TrainState) -> "DataPosition":
        """Return the position of `job`, which branches from this position's run after `progress`.

        A branch that reads the same sources in the same way keeps its parent's order. Any other branch gets a new
        order, which goes on to the examples that the parent had not seen.
        """
        reads_alike = self.mix.is_read_as(Mix.of(data)) and self.batch_size == job.train.batch_size
        if reads_alike and not job.data.skip_steps:
            return replace(self, fingerprint=data.fingerprint)
        return replace(self._with_new_order(data, progress, _skipped_examples(job)), batch_size=job.train.batch_size)

    def on_other_rows(self, data: TrainingData, progress: TrainState, epochs: float) -> "DataPosition":
        """Return the position of a resumed run whose files now give other examples than they did.

        The run goes on to the examples that it has not seen, and its count of `epochs` carries on unchanged.
        """
        if self.mix.is_read_as(Mix.of(data)):
            position = replace(self, fingerprint=data.fingerprint)
        else:
            position = self._with_new_order(data, progress, 0)
        elsewhere = progress.examples - math.floor(round(epochs * data.epoch, 6))
        return replace(position, start=replace(position.start, elsewhere=elsewhere))

    def _with_new_order(self, data: TrainingData, progress: TrainState, skipped_examples: int) -> "DataPosition":
        """Return a position whose order begins at `progress`, with the examples of `data` that are still unseen."""
        first_trained = progress.position - (progress.examples - self.start.examples)
        mix = self.mix.branch(data, first_trained, progress.position)
        elsewhere = progress.examples - sum(mix.trained[member.id] for member in mix.members)
        position = progress.position + skipped_examples
        start = Start(progress.step, position, progress.examples, progress.tokens, elsewhere)
        return replace(self, mix=mix, start=start, fingerprint=data.fingerprint)

    def saved(self) -> Json:
        """Return this position in the form that a checkpoint stores, and `load` reads."""
        return vars(self) | {"mix": self.mix.saved(), "start": asdict(self.start)}

    @classmethod
    def load(cls, saved: Json) -> Self:
        return replace(cls(**saved), mix=Mix.load(saved["mix"]), start=Start(**saved["start"]))


@dataclass(frozen=True)
class StartingPoint:
    """Where an attempt stands before its first step."""

    progress: TrainState
    position: DataPosition
    warnings: list[str] = field(default_factory=list)


class UpgradeProgress(Protocol):
    """Brings a checkpoint's `progress` into today's form. The caller supplies it: training knows no older release."""

    def __call__(self, progress: Json, data: TrainingData, batch_size: int, facts: Json, is_parent: bool) -> Json: ...


def fresh_start(job: TrainingJob, data: TrainingData) -> StartingPoint:
    """Return the starting point of a run that has no checkpoint to continue from."""
    return StartingPoint(TrainState(position=_skipped_examples(job)), DataPosition.of(job, data))


def resumed_start(
    checkpoint: Checkpoint, job: TrainingJob, data: TrainingData, facts: Json, upgrade: UpgradeProgress
) -> StartingPoint:
    """Return the starting point of a run that continues from a checkpoint of its own."""
    saved = upgrade(_load_progress(checkpoint), data, job.train.batch_size, facts, is_parent=False)
    progress, position = _parse_progress(saved)
    if position.fingerprint != data.fingerprint:
        position = position.on_other_rows(data, progress, checkpoint.metrics["epoch"])
    return StartingPoint(progress, position)


def branched_start(
    parent: Checkpoint, job: TrainingJob, data: TrainingData, facts: Json, upgrade: UpgradeProgress
) -> StartingPoint:
    """Return the starting point of a run that branches from another run's checkpoint, `parent`."""
    saved = upgrade(_load_progress(parent), data, job.train.batch_size, facts, is_parent=True)
    progress, parent_position = _parse_progress(saved)
    position = parent_position.branch(job, data, progress)
    progress = replace(progress, position=progress.position + _skipped_examples(job))
    return StartingPoint(progress, position, position.mix.warnings(parent_position.mix))


def progress_to_save(progress: TrainState, saved_position: Json) -> Json:
    """Return what a checkpoint holds under `progress`. `saved_position` comes from `DataPosition.saved`."""
    return asdict(progress) | {_POSITION_KEY: saved_position}


def resumes_on_same_examples(checkpoint: Checkpoint | None, data: TrainingData) -> bool:
    """Return whether `checkpoint` is this run's own, and was trained on the examples that `data` has now.

    Only then does its state beyond weights and optimizer, such as a value for each example, fit the run.
    """
    if not checkpoint or checkpoint.branched:
        return False
    saved_position = _load_progress(checkpoint).get(_POSITION_KEY, {})
    return bool(saved_position.get("fingerprint") == data.fingerprint)


def _skipped_examples(job: TrainingJob) -> int:
    return job.data.skip_steps * job.train.batch_size


def _load_progress(checkpoint: Checkpoint) -> Json:
    return dict(checkpoint.load(keys=["progress"])["progress"])


def _parse_progress(saved: Json) -> tuple[TrainState, DataPosition]:
    counts = {name: count for name, count in saved.items() if name != _POSITION_KEY}
    return TrainState(**counts), DataPosition.load(saved[_POSITION_KEY])
