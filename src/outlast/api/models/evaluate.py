"""`outlast.evaluate`: a job's evals on any model, with no training and no run folder."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypedDict

from outlast.api.arguments import PathLike, model_location
from outlast.api.display import Display, default_display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.errors import InputError
from outlast.job.loader import JobSource, Overrides, read_job
from outlast.job.settings.job import Job
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json
from outlast.wording import worded_for_python

if TYPE_CHECKING:
    from outlast.grading.results import EvalResult


class EvalScore(TypedDict):
    """One metric of one eval."""

    eval: str
    metric: str
    value: float | None
    """None stands for a value that is not finite."""
    rows: int
    low: float | None
    """With `high`, the value's 95% interval. None where the rows cannot tell."""
    high: float | None
    stderr: float | None


class Evaluation(list[EvalScore]):
    """A list with one dict for each score. `predictions` holds each eval's scored rows, by the eval's name."""

    def __init__(self, results: Mapping[str, "EvalResult"]) -> None:
        super().__init__()
        self.predictions: dict[str, list[Json]] = {name: result.rows for name, result in results.items()}
        for name, result in results.items():
            for metric, value in result.metrics.items():
                statistics = result.spread[metric]
                self.append(
                    EvalScore(
                        eval=name,
                        metric=metric,
                        value=float(value) if math.isfinite(value) else None,
                        rows=statistics["rows"],
                        low=statistics["low"],
                        high=statistics["high"],
                        stderr=statistics["stderr"],
                    )
                )


@worded_for_python
def evaluate(
    job: JobSource,
    overrides: Overrides = (),
    *,
    model: RunReader | PathLike | None = None,
    display: Display | None = None,
) -> Evaluation:
    """Run a job's evals on a model, and return one dict for each score.

    Each has `eval`, `metric`, `value`, `rows`, the `low` and `high` of the 95% interval, and `stderr`.
    By default the model is the job's `model.pretrained`. `model` is a model's or adapter's folder, a run or a hub
    name, and with it the job needs only its evals. A run also lends its way of reading rows to a job that has none.
    """
    display = display or default_display()
    location = model_location(model)
    settings = read_job(job, overrides, default_model=location)
    unload_model()
    with in_callers_process(display):
        from outlast.api.models.scoring import score_model

        try:
            results = score_model(settings, location, lambda warning: display.note(f"Warning: {warning}"))
        except InputError as error:
            if error.key == "--model":
                raise
            raise settings.located(error) from None
    _report_notes(settings, results, display)
    return Evaluation(results)


def _report_notes(job: Job, results: Mapping[str, "EvalResult"], display: Display) -> None:
    """Show each eval's notes, and name the evals that were skipped because they need a run's checkpoint."""
    for name, settings in job.evals.items():
        if name in results:
            for note in results[name].notes:
                display.note(f"{name}: {note}")
        elif settings.type in ("python", "command"):
            display.note(f"{name}: skipped: a {settings.type} eval takes a run's checkpoint.")
