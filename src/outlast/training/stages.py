"""What is settled once, where a run or a branch begins: when the mix changes, and when `wsd` decays."""

import math
from dataclasses import replace

from outlast.data.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.resolved import TrainingJob
from outlast.training.data_position import DataPosition
from outlast.training.optim.schedule import Schedule, TrainState, make_schedule


def schedule_of(
    job: TrainingJob, data: TrainingData, progress: TrainState, course: DataPosition, step_seconds: float | None = None
) -> Schedule:
    """It also puts `data` into the course's order."""
    data.order = course.mix.order
    return replace(make_schedule(job.train, data, progress, step_seconds, course.start), held_until=course.held_until)


def chart(
    job: TrainingJob,
    data: TrainingData,
    progress: TrainState,
    course: DataPosition,
    step_seconds: float | None = None,
    parents_lr: float | None = None,
) -> tuple[DataPosition, Schedule, list[str]]:
    """The course with its stages, its schedule, and warnings."""
    schedule = schedule_of(job, data, progress, course, step_seconds)
    is_staged = any(len(source.stages) > 1 for source in job.data.train) or course.mix.stages
    # The steps in so many tokens depend on the mix, and the mix on the steps.
    for _ in range(3 if is_staged and len(course.mix.tracks) > 1 else 0):
        course = replace(course, mix=course.mix.staged(progress.position, _stages(job, schedule, progress)))
        schedule = schedule_of(job, data, progress, course, step_seconds)
    if progress.step:
        schedule.check_branch(progress.step)
    if job.train.schedule != "wsd":
        return replace(course, held_until=0, stable_until=0), replace(schedule, held_until=0), []
    warnings = []
    if parents_lr is not None:
        choices = [replace(schedule, held_until=step) for step in (course.held_until, 0, progress.step)]
        smooth = (it for it in choices if math.isclose(it.lr(progress.step), parents_lr))
        if not math.isclose((schedule := next(smooth, choices[1])).lr(progress.step), parents_lr):
            stable = f"@{course.stable_until}" if 0 < course.stable_until < progress.step else "@STEP"
            warnings.append(
                f"The rate jumps from {parents_lr:.3g} to {schedule.lr(progress.step + 1):.3g} at the branch. To avoid "
                f"that, keep the parent's train.lr, and branch from its stable phase with --from RUN{stable}."
            )
    return replace(course, held_until=schedule.held_until, stable_until=schedule.stable_until), schedule, warnings


def _stages(job: TrainingJob, schedule: Schedule, progress: TrainState) -> list[tuple[int, list[float]]]:
    changes = [
        (schedule.step_at(span) if span.amount else -1, index, weight)
        for index, source in enumerate(job.data.train)
        for span, weight in source.stages
    ]
    weights, by_step = [0.0] * len(job.data.train), {}
    for step, index, weight in sorted(changes, key=lambda change: change[0]):
        weights[index] = weight
        by_step[step] = list(weights)
    for step in (step for step, each in by_step.items() if not any(each)):
        raise InputError(f"Every source has a weight of 0 after step {step}. Give one of them more.", "data.train")
    return [(progress.position + (step - progress.step) * job.train.batch_size, it) for step, it in by_step.items()]
