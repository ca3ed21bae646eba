"""Where a run stands in its data: at its start, on a resume, or at a branch."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from outlast.context import Checkpoint, Context
from outlast.data.branching import Mix
from outlast.data.loading import TrainingData
from outlast.errors import InputError
from outlast.job.resolved import TrainingJob
from outlast.training.old_branches import first_claim, parent_data, reads_as_parent
from outlast.training.schedule import Counts, Start


@dataclass(frozen=True)
class DataPosition:
    """All that a run's order and schedule need beside its settings. Checkpoints hold it, for resumes and branches."""

    mix: Mix
    start: Start
    batch_size: int
    held_until: int = 0
    stable_until: int = 0
    """These two are the `Schedule`'s, in a `wsd` run."""

    @classmethod
    def of(cls, job: TrainingJob, data: TrainingData) -> Self:
        """Of a run that is no branch."""
        return cls(Mix.of(data), Start(position=_skipped(job)), job.train.batch_size)

    def branch(self, job: TrainingJob, data: TrainingData, progress: Counts) -> "DataPosition":
        if self.mix.is_read_as(Mix.of(data)) and (self.batch_size, 0) == (job.train.batch_size, job.data.skip_steps):
            return self
        mix = self.mix.branch(data, progress.position - (progress.examples - self.start.examples), progress.position)
        elsewhere = progress.examples - sum(mix.trained[member.id] for member in mix.members)
        start = Start(progress.step, progress.position + _skipped(job), progress.examples, progress.tokens, elsewhere)
        return replace(self, mix=mix, start=start, batch_size=job.train.batch_size)

    def saved(self) -> dict[str, Any]:
        return vars(self) | {"mix": self.mix.saved(), "start": asdict(self.start)}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        return replace(cls(**saved), mix=Mix.load(saved["mix"]), start=Start(**saved["start"]))


def first_position(job: TrainingJob, data: TrainingData) -> tuple[Counts, DataPosition]:
    return Counts(position=_skipped(job)), DataPosition.of(job, data)


def _skipped(job: TrainingJob) -> int:
    return job.data.skip_steps * job.train.batch_size


def starting_point(ctx: Context, job: TrainingJob, data: TrainingData) -> tuple[Counts, DataPosition, list[str]]:
    """The counts before this attempt's first step, the run's course, and warnings."""
    if not (checkpoint := ctx.checkpoint):
        return *first_position(job, data), []
    progress, course = saved_position(checkpoint)
    course, warnings = (course, []) if course else _of_old_checkpoint(ctx, job, data)
    if not checkpoint.branched:
        return progress, course or DataPosition.of(job, data), warnings
    progress, course, more = branched(progress, course, job, data)
    return progress, course, warnings + more


def saved_position(checkpoint: Checkpoint) -> tuple[Counts, DataPosition | None]:
    counts = checkpoint.load(keys=["progress"])["progress"]
    course = DataPosition.load(counts.pop("course")) if "course" in counts else None
    return Counts(**counts), course


def branched(
    progress: Counts, parent: DataPosition | None, job: TrainingJob, data: TrainingData
) -> tuple[Counts, DataPosition, list[str]]:
    """`starting_point` for a branch, from its parent's `saved_position`."""
    course = parent.branch(job, data, progress) if parent else DataPosition.of(job, data)
    warnings = course.mix.warnings(parent.mix) if parent and course is not parent else []
    return replace(progress, position=progress.position + _skipped(job)), course, warnings


def _of_old_checkpoint(ctx: Context, job: TrainingJob, data: TrainingData) -> tuple[DataPosition | None, list[str]]:
    """For a checkpoint of version 0.1.0: the parent's course, if a branch is to go on from that."""
    assert ctx.checkpoint
    claim = first_claim(ctx.checkpoint)
    if not claim["parent"] or "sources" not in claim["facts"]:  # 0.1.0 recorded none
        return None, [] if not claim["parent"] or reads_as_parent(claim) else [_BEGUN]
    found = parent_data(claim, job, data)
    if ctx.broadcast(bool(found)) != bool(found):
        raise InputError("The parent run, or the files that it read, can be found from only some of the nodes.")
    return (DataPosition.of(*found), []) if found else (None, [_UNKNOWN])


_BEGUN = (
    "Version 0.1.0 began this branch at its parent's position in an order of its own, and it goes on so. With other "
    "data or weights than the parent's, it may repeat some rows, miss others, and count the parent's examples as "
    "epochs of the new data. To avoid that, branch from the parent again."
)
_UNKNOWN = (
    "The parent run, or a file that it read, is not as version 0.1.0 left it, so the rows that it saw are unknown and "
    "this branch may repeat some. To avoid that, put the parent's files back and branch again."
)
