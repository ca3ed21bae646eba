"""How many steps a run has, which examples each takes, and its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.data.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.resolved import Recipe


@dataclass
class TrainState:
    """Counts over all ranks. `position` runs ahead of `examples` by what `data.skip_steps` passed over."""

    step: int = 0
    position: int = 0
    examples: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Start:
    """The counts at which a run's own order and batch size began: in a branch, its parent's."""

    step: int = 0
    position: int = 0
    examples: int = 0
    tokens: int = 0
    elsewhere: int = 0
    """Those of `examples` that came from sources which this run does not read. They are no part of its epochs."""


@dataclass(frozen=True)
class Schedule:
    train: Recipe
    steps: int
    examples: int
    warmup_steps: int
    step_at: Callable[[Duration], int] = field(compare=False)
    """The step with which that much of the run is over."""
    held_until: int = 0
    """In a branch from a `wsd` run's stable phase, its step: the rate stays at the peak until then."""

    @property
    def stable_until(self) -> int:
        """The last step that `wsd` takes at the peak."""
        return max(self.steps * 4 // 5, self.held_until or self.warmup_steps)

    def next_positions(self, progress: TrainState) -> tuple[int, int]:
        """Where in the data's order the next step starts and stops. Only the last step can be short."""
        return progress.position, progress.position + min(self.train.batch_size, self.examples - progress.examples)

    def check_branch(self, step: int) -> None:
        if self.steps <= step:
            raise InputError(
                f"train.duration ({self.train.duration}) counts from the start of the parent run, and is over by step "
                f"{step}, where this run branches. Set a longer train.duration, or branch at an earlier step.",
                "train.duration",
            )

    def lr(self, step: int) -> float:
        """The rate of a step, counted from 1."""
        if self.held_until:
            fallen = max(step - self.stable_until, 0) / max(self.steps - self.stable_until, 1)
            return self.train.lr * (1 - (1 - self.train.final_lr_ratio) * fallen)
        if step <= self.warmup_steps:
            return self.train.lr * step / self.warmup_steps
        # With no warm-up the peak is step 1, as it is with a warm-up of one step.
        peak = max(self.warmup_steps, 1)
        done = (step - peak) / max(self.steps - peak, 1)
        match self.train.schedule:
            case "constant":
                return self.train.lr
            case "cosine":
                height = (1 + math.cos(math.pi * done)) / 2
            case "linear":
                height = 1 - done
            case "wsd":
                height = min(1, (self.steps - step) / (self.steps / 5)) if step > peak else 1
        return self.train.lr * (1 - (1 - self.train.final_lr_ratio) * (1 - height))


def is_timed(train: Recipe) -> bool:
    """Whether the schedule depends on the measured time of a step."""
    return any(span and span.unit == "seconds" for span in (train.duration, train.warmup))


def make_schedule(
    train: Recipe, data: TrainingData, progress: TrainState, step_seconds: float | None, start: Start | None = None
) -> Schedule:
    """The schedule is the same from any `progress` of one run. It is needed because a branch may change batch_size."""
    batch_size, seen, start = train.batch_size, progress.examples, start or Start()

    def step_of(examples: int) -> int:
        if start.step and examples <= start.examples:  # in the parent's steps, whose size may have been another
            return math.ceil(examples * start.step / start.examples)
        return progress.step + math.ceil((examples - seen) / batch_size)

    def end_of(span: Duration) -> tuple[int, int]:
        """The step at which `span` is over, and the examples seen by then."""
        match span.unit:
            case "steps":
                steps = int(span.amount)
            case "seconds":
                assert step_seconds
                steps = math.ceil(span.amount / step_seconds)
            case "tokens" if span.amount < start.tokens:
                steps = math.ceil(span.amount * start.step / start.tokens)
            case "tokens":
                stop = data.position_after(math.ceil(span.amount) - start.tokens, start.position)
                steps = step_of(start.examples + stop - start.position)
            case _:
                # Rounded first, so that 0.07 epochs of 100 examples are 7.
                examples = math.ceil(round(span.amount * (data.epoch if span.unit == "epochs" else 1), 6))
                examples += start.elsewhere if span.unit == "epochs" else 0
                return step_of(examples), examples
        return steps, seen + (steps - progress.step) * batch_size

    steps, examples = end_of(train.duration)

    def step_at(span: Duration) -> int:
        return math.ceil(round(span.amount * steps, 6)) if span.unit == "share" else end_of(span)[0]

    return Schedule(train, steps, examples, max(step_at(train.warmup), 0), step_at)
