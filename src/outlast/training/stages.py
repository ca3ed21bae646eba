"""What is settled once, where a run or a branch begins: when the mix of sources changes, and when `wsd` decays."""

import math
from dataclasses import replace
from typing import NamedTuple

from outlast.data.sampling.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.resolved import TrainingJob
from outlast.training.data_position import DataPosition
from outlast.training.optim.schedule import Schedule, TrainState, make_schedule

# The steps in so many tokens depend on the mix, and the mix on the steps, so the two are worked out in turns.
_STAGING_ROUNDS = 3


class Scheduled(NamedTuple):
    """A run's schedule, the data position that records what was settled for it, and warnings."""

    position: DataPosition
    schedule: Schedule
    warnings: list[str]


def schedule_of(
    job: TrainingJob,
    data: TrainingData,
    progress: TrainState,
    position: DataPosition,
    step_seconds: float | None = None,
) -> Schedule:
    """Return the schedule of a run whose `position` is settled already, and put `data` into that position's order."""
    data.order = position.mix.order
    schedule = make_schedule(job.train, data, progress, step_seconds, position.start)
    return replace(schedule, held_until=position.held_until)


def build_schedule(
    job: TrainingJob,
    data: TrainingData,
    progress: TrainState,
    position: DataPosition,
    step_seconds: float | None = None,
    parent_lr: float | None = None,
) -> Scheduled:
    """Settle the schedule of a new run or branch, with the stages of its mix, and put `data` into the resulting order.

    In a branch, `parent_lr` is the learning rate of the parent's last step.
    """
    schedule = schedule_of(job, data, progress, position, step_seconds)
    has_stages = any(len(source.stages) > 1 for source in job.data.train) or bool(position.mix.stages)
    if has_stages and len(position.mix.tracks) > 1:
        for _ in range(_STAGING_ROUNDS):
            mix = position.mix.with_stages(progress.position, _mix_stages(job, schedule, progress))
            position = replace(position, mix=mix)
            schedule = schedule_of(job, data, progress, position, step_seconds)
    if progress.step:
        schedule.check_branch(progress.step)
    if job.train.schedule != "wsd":
        return Scheduled(replace(position, held_until=0, stable_until=0), replace(schedule, held_until=0), [])
    warnings: list[str] = []
    if parent_lr is not None:
        schedule, warnings = _continue_wsd(schedule, position, progress.step, parent_lr)
    position = replace(position, held_until=schedule.held_until, stable_until=schedule.stable_until)
    return Scheduled(position, schedule, warnings)


def _continue_wsd(
    schedule: Schedule, parent_position: DataPosition, branch_step: int, parent_lr: float
) -> tuple[Schedule, list[str]]:
    """Return a form of a branch's `wsd` schedule whose rate goes on from the parent's without a jump.

    If there is none, return the usual form, with a warning.
    """
    for held_until in (parent_position.held_until, 0, branch_step):
        candidate = replace(schedule, held_until=held_until)
        if math.isclose(candidate.lr(branch_step), parent_lr):
            return candidate, []
    schedule = replace(schedule, held_until=0)
    stable_step = parent_position.stable_until if 0 < parent_position.stable_until < branch_step else "STEP"
    warning = (
        f"The rate jumps from {parent_lr:.3g} to {schedule.lr(branch_step + 1):.3g} at the branch. To avoid "
        f"that, keep the parent's train.lr, and branch from its stable phase with --from RUN@{stable_step}."
    )
    return schedule, [warning]


def _mix_stages(job: TrainingJob, schedule: Schedule, progress: TrainState) -> list[tuple[int, list[float]]]:
    """Return each place in the data's order at which the mix changes, with every source's weight from there on."""
    changes = []
    for source_index, source in enumerate(job.data.train):
        for beginning, weight in source.stages:
            step = schedule.step_at(beginning) if beginning.amount else -1
            changes.append((step, source_index, weight))

    weights = [0.0] * len(job.data.train)
    weights_by_step = {}
    for step, source_index, weight in sorted(changes, key=lambda change: change[0]):
        weights[source_index] = weight
        weights_by_step[step] = list(weights)

    stages = []
    for step, stage_weights in weights_by_step.items():
        if not any(stage_weights):
            raise InputError(f"Every source has a weight of 0 after step {step}. Give one of them more.", "data.train")
        stages.append((progress.position + (step - progress.step) * job.train.batch_size, stage_weights))
    return stages
