"""Which of a job's cadences have come round since the last checkpoint."""

from outlast.errors import InputError
from outlast.job.durations import Duration
from outlast.job.settings import Job

_HOW_TO_COUNT = {"share": "Call ctx.start(steps) before the first step"}


class Cadences:
    """A cadence is known by its key in the job, such as `evals.val.every`."""

    def __init__(self, job: Job, counts: dict[str, float], seconds: float) -> None:
        every = {"checkpoint.every": job.checkpoint.every, "checkpoint.keep_every": job.checkpoint.keep_every}
        every |= {f"evals.{name}.every": spec.every for name, spec in job.evals.items()}
        known: dict[str, Duration] = {key: cadence for key, cadence in every.items() if cadence}
        self.timed = {key: cadence for key, cadence in known.items() if cadence.unit == "seconds"}
        self._counted = {key: cadence for key, cadence in known.items() if cadence.unit != "seconds"}
        self.counts, self._seconds = dict(counts), seconds

    def by_clock(self, seconds: float) -> set[str]:
        """One rank's opinion, which the others must be told."""
        before, self._seconds = self._seconds, seconds
        return {key for key, cadence in self.timed.items() if cadence.crossed(before, seconds)}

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
