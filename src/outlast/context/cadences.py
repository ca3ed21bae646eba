"""Telling which of a job's cadences have come due.

A cadence is a setting that says how often to save or to evaluate. It is known by its key, such as `evals.val.every`.
"""

import math

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.settings.job import Job

KEEP_EVERY = "checkpoint.keep_every"
_SAVE_EVERY = "checkpoint.every"
_HOW_TO_COUNT = {"share": "Call ctx.start(steps) before the first step", "flops": "Give it in tokens"}
_ASSUMED_SECONDS_TO_FAILURE = 600
_ASSUMED_SAVE_SECONDS = 1.0


def eval_cadence(eval_name: str) -> str:
    """Return the key of the cadence on which an eval runs."""
    return f"evals.{eval_name}.every"


def best_interval(save_seconds: float | None, trained_seconds: float, failures: int) -> float:
    """Return the seconds between saves that waste the least time on saves and lost steps (Young 1974; Daly 2006).

    The mean time between failures is estimated from the run so far, plus one assumed failure in ten minutes. So a run
    that meets no failure saves ever more rarely. `save_seconds` is what a save costs the loop, if that is known.
    """
    if save_seconds is None:
        save_seconds = _ASSUMED_SAVE_SECONDS
    seconds_to_failure = (trained_seconds + _ASSUMED_SECONDS_TO_FAILURE) / (failures + 1)
    optimum = math.sqrt(2 * save_seconds * seconds_to_failure) - 2 * save_seconds / 3
    return max(optimum, min(save_seconds, seconds_to_failure))


class Cadences:
    """Tracks a job's cadences from the `counts` and the training `seconds` at which an attempt begins."""

    def __init__(self, job: Job, counts: dict[str, float], seconds: float, failures: int = 0) -> None:
        settings = {_SAVE_EVERY: job.checkpoint.every, KEEP_EVERY: job.checkpoint.keep_every}
        for name, eval_settings in job.evals.items():
            settings[eval_cadence(name)] = eval_settings.every
        cadences = {key: value for key, value in settings.items() if isinstance(value, Duration)}
        self._in_seconds = {key: cadence for key, cadence in cadences.items() if cadence.unit == "seconds"}
        self._in_counts = {key: cadence for key, cadence in cadences.items() if cadence.unit != "seconds"}
        self._saves_automatically = job.checkpoint.every == "auto"
        self._failures = failures
        self._last_seconds = seconds
        self.timed = list(self._in_seconds)
        """The keys of the cadences that go by the clock."""
        if self._saves_automatically:
            self.timed.append(_SAVE_EVERY)
        self.counts = dict(counts)
        """The latest count in each unit, such as steps or tokens. Checkpoints store these."""
        self.saved_at = seconds
        """The run's training time at the last save."""

    def by_clock(self, seconds: float, save_cost: float | None = None, is_saving: bool = False) -> set[str]:
        """Return the timed cadences that have come due since the last call, given the run's training time.

        Clocks differ between ranks, so only one rank asks, and tells the others. `save_cost` is the time that the last
        save cost the loop.
        """
        due = {key for key, cadence in self._in_seconds.items() if cadence.crossed(self._last_seconds, seconds)}
        self._last_seconds = seconds
        if not self._saves_automatically or is_saving:
            return due
        if seconds - self.saved_at >= best_interval(save_cost, seconds, self._failures):
            self.saved_at = seconds
            due.add(_SAVE_EVERY)
        return due

    def by_count(self, counts: dict[str, float], strict: bool) -> set[str]:
        """Return the counted cadences that have come due since the last counts. Every rank gets the same answer.

        If `strict`, a cadence in a unit that `counts` lacks raises InputError.
        """
        due = set()
        for key, cadence in self._in_counts.items():
            if cadence.unit in counts:
                if cadence.crossed(self.counts.get(cadence.unit, 0), counts[cadence.unit]):
                    due.add(key)
            elif strict:
                fix = _HOW_TO_COUNT.get(cadence.unit, f"Pass {cadence.unit}=<the count so far> to checkpoint_due")
                raise InputError(f"{key} is {cadence}, which the loop does not count. {fix}, or use steps.")
        self.counts |= counts
        return due
