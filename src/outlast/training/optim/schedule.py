"""How many steps a run has, which examples each step takes, and its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from outlast.data.sampling.training_data import TrainingData
from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.resolved import PlannedTrain


@dataclass
class TrainState:
    """How far a run has come, counted over all ranks. Checkpoints store these fields."""

    step: int = 0
    position: int = 0
    """The next place in the data's order. It runs ahead of `examples` by what `data.skip_steps` passed over."""
    examples: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Start:
    """The counts at which a run's own order and batch size began. In a branch, they are its parent's counts."""

    step: int = 0
    position: int = 0
    examples: int = 0
    tokens: int = 0
    elsewhere: int = 0
    """How many of `examples` came from sources that this run does not read. They are no part of its epochs."""


@dataclass(frozen=True)
class Schedule:
    """The length of a run, with the examples and the learning rate of each step."""

    train: PlannedTrain
    steps: int
    examples: int
    """How many examples the run has seen at its end."""
    warmup_steps: int
    step_at: Callable[[Duration], int] = field(compare=False)
    """Returns the step with which a given amount of the run is over."""
    held_until: int = 0
    """In a branch from the stable phase of a `wsd` run, the step of the branch. The rate is at its peak until then."""

    @property
    def peak_lr(self) -> float:
        """The highest rate of the run."""
        assert self.train.lr != "auto", "the rate has not been settled"
        return self.train.lr

    @property
    def stable_until(self) -> int:
        """The last step that a `wsd` run takes at the peak rate."""
        return max(self.steps * 4 // 5, self.held_until or self.warmup_steps)

    def next_positions(self, progress: TrainState) -> range:
        """Return the places in the data's order that the next step takes. Only the last step can be short."""
        size = min(self.train.batch_size, self.examples - progress.examples)
        return range(progress.position, progress.position + size)

    def check_branch(self, step: int) -> None:
        """Raise InputError if a run that branches at `step` would have no step left to take."""
        if self.steps <= step:
            raise InputError(
                f"train.duration ({self.train.duration}) counts from the start of the parent run, and is over by step "
                f"{step}, where this run branches. Set a longer train.duration, or branch at an earlier step.",
                "train.duration",
            )

    def lr(self, step: int) -> float:
        """Return the learning rate of a step. Steps are counted from 1."""
        if self.held_until:
            return self._decayed(max(step - self.stable_until, 0) / max(self.steps - self.stable_until, 1))
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        # With no warm-up the peak is step 1, as it is with a warm-up of one step.
        peak_step = max(self.warmup_steps, 1)
        share_done = (step - peak_step) / max(self.steps - peak_step, 1)
        match self.train.schedule:
            case "constant":
                return self.peak_lr
            case "cosine":
                height = (1 + math.cos(math.pi * share_done)) / 2
            case "linear":
                height = 1 - share_done
            case "wsd":
                height = min(1, (self.steps - step) / (self.steps / 5)) if step > peak_step else 1
        return self._decayed(1 - height)

    def _decayed(self, share: float) -> float:
        """Return the learning rate that lies `share` of the way from the peak rate down to the final rate."""
        return self.peak_lr * (1 - (1 - self.train.final_lr_ratio) * share)


def is_timed(train: PlannedTrain) -> bool:
    """Return whether the duration or the warm-up is a time, so that the schedule needs the measured time of a step."""
    return any(span and span.unit == "seconds" for span in (train.duration, train.warmup))


def make_schedule(
    train: PlannedTrain,
    data: TrainingData,
    progress: TrainState,
    step_seconds: float | None,
    start: Start | None = None,
) -> Schedule:
    """Turn the job's duration and warm-up, in whatever units they are given, into a schedule in steps.

    Any `progress` of one run gives the same schedule. It is needed because a branch may change the batch size.
    """
    converter = _DurationConverter(train.batch_size, data, progress, step_seconds, start or Start())
    steps, examples = converter.end_of(train.duration)

    def step_at(span: Duration) -> int:
        if span.unit == "share":
            return math.ceil(round(span.amount * steps, 6))
        step, _ = converter.end_of(span)
        return step

    return Schedule(train, steps, examples, max(step_at(train.warmup), 0), step_at)


@dataclass(frozen=True)
class _DurationConverter:
    """Converts durations into steps. A duration counts from the start of the run, which in a branch is the parent's."""

    batch_size: int
    data: TrainingData
    progress: TrainState
    step_seconds: float | None
    start: Start

    def end_of(self, span: Duration) -> tuple[int, int]:
        """Return the step at which `span` is over, and the number of examples seen by then."""
        match span.unit:
            case "steps":
                step = int(span.amount)
            case "seconds":
                assert self.step_seconds
                step = math.ceil(span.amount / self.step_seconds)
            case "tokens":
                step = self._step_after_tokens(span.amount)
            case _:
                examples = self._examples_in(span)
                return self._step_after_examples(examples), examples
        return step, self.progress.examples + (step - self.progress.step) * self.batch_size

    def _examples_in(self, span: Duration) -> int:
        """Return the number of examples seen when a span in epochs or in examples is over."""
        # Round first, so that 0.07 epochs of 100 examples are 7 examples and not 8.
        if span.unit == "epochs":
            return math.ceil(round(span.amount * self.data.epoch, 6)) + self.start.elsewhere
        return math.ceil(round(span.amount, 6))

    def _step_after_examples(self, examples: int) -> int:
        if self.start.step and examples <= self.start.examples:
            # The point lies among the parent's steps, which may have had another size.
            return math.ceil(examples * self.start.step / self.start.examples)
        return self.progress.step + math.ceil((examples - self.progress.examples) / self.batch_size)

    def _step_after_tokens(self, tokens: float) -> int:
        start = self.start
        if tokens < start.tokens:
            # The point lies among the parent's steps, of which only the mean size is known.
            return math.ceil(tokens * start.step / start.tokens)
        stop = self.data.position_after(math.ceil(tokens) - start.tokens, start.position)
        return self._step_after_examples(start.examples + stop - start.position)
