"""Which of a job's cadences have come round since the last checkpoint."""

import math

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.settings.job import Job

_HOW_TO_COUNT = {"share": "Call ctx.start(steps) before the first step", "flops": "Give it in tokens"}
_SAVE = "checkpoint.every"
_ASSUMED_LIFE_SECONDS, _ASSUMED_COST_SECONDS = 600, 1.0


def best_interval(cost: float | None, seconds: float, failures: int) -> float:
    """The seconds between saves that waste least (Young 1974; Daly 2006), after so much training and so many failures.

    One failure in ten minutes is assumed on top of those, so a run that meets none saves ever more rarely.
    """
    cost = _ASSUMED_COST_SECONDS if cost is None else cost
    life = (seconds + _ASSUMED_LIFE_SECONDS) / (failures + 1)
    return max(math.sqrt(2 * cost * life) - 2 * cost / 3, min(cost, life))


class Cadences:
    """A cadence is known by its key in the job, such as `evals.val.every`."""

    def __init__(self, job: Job, counts: dict[str, float], seconds: float, failures: int = 0) -> None:
        self._is_auto, self._failures = job.checkpoint.every == "auto", failures
        every = {_SAVE: job.checkpoint.every, "checkpoint.keep_every": job.checkpoint.keep_every}
        every |= {f"evals.{name}.every": spec.every for name, spec in job.evals.items()}
        known = {key: cadence for key, cadence in every.items() if isinstance(cadence, Duration)}
        self._clocked = {key: cadence for key, cadence in known.items() if cadence.unit == "seconds"}
        self._counted = {key: cadence for key, cadence in known.items() if cadence.unit != "seconds"}
        self.timed = [*self._clocked, *[_SAVE] * self._is_auto]
        self.counts, self._seconds, self.saved_at = dict(counts), seconds, seconds

    def by_clock(self, seconds: float, save_cost: float | None = None, is_saving: bool = False) -> set[str]:
        """One rank's opinion, which the others must be told. `save_cost` is the time that the last save cost."""
        before, self._seconds = self._seconds, seconds
        due = {key for key, cadence in self._clocked.items() if cadence.crossed(before, seconds)}
        is_time = seconds - self.saved_at >= best_interval(save_cost, seconds, self._failures)
        if self._is_auto and is_time and not is_saving:
            self.saved_at = seconds
            due.add(_SAVE)
        return due

    def by_count(self, counts: dict[str, float], strict: bool) -> set[str]:
        """The same on every rank."""
        due = set()
        for key, cadence in self._counted.items():
            if cadence.unit in counts:
                if cadence.crossed(self.counts.get(cadence.unit, 0), counts[cadence.unit]):
                    due.add(key)
            elif strict:
                fix = _HOW_TO_COUNT.get(cadence.unit, f"Pass {cadence.unit}=<the count so far> to checkpoint_due")
                raise InputError(f"{key} is {cadence}, which the loop does not count. {fix}, or use steps.")
        self.counts |= counts
        return due
