"""`outlast.evaluate`: a job's evals on any model, with no training and no run folder."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from outlast.api.arguments import PathLike, as_list, model_location
from outlast.api.display import Display, default_display
from outlast.api.models.kept_model import unload_model
from outlast.api.process_state import in_callers_process
from outlast.errors import InputError
from outlast.job.loader import JobSource, read_job
from outlast.job.settings.job import Job
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json

if TYPE_CHECKING:
    from outlast.grading.results import EvalResult

    pass


class EvalScore(TypedDict):
    """One metric of one eval."""

    eval: str
    metric: str
    value: float | None
    """None stands for a value that is not finite."""
    rows: int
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
                        stderr=statistics["stderr"],
                    )
                )


def evaluate(
    job: JobSource,
    overrides: Sequence[str] = (),
    *,
    model: RunReader | PathLike | None = None,
    display: Display | None = None,
) -> Evaluation:
    """Run a job's evals on a model, and return one dict for each score: `eval`, `metric`, `value`, `rows`, `stderr`.

    By default the model is the job's `model.pretrained`. `model` is a model's or adapter's folder, a run or a hub
    name, and with it the job needs only its evals.
    """
    display = display or default_display()
    location = model_location(model)
    all_overrides = as_list(overrides)
    if location and _lacks_model(job):
        all_overrides.insert(0, f"model.pretrained={json.dumps(location)}")
    settings = read_job(job, all_overrides)
    unload_model()
    with in_callers_process(display):
        from outlast.api.models.scoring import score_model

        try:
            results = score_model(settings, location)
        except InputError as error:
            if error.key == "--model":
                raise
            raise settings.located(error) from None
    _report_notes(settings, results, display)
    return Evaluation(results)


def _lacks_model(job: JobSource) -> bool:
    """Return whether a job dict or job file has no `model` section."""
    if isinstance(job, Mapping):
        return not job.get("model")
    tree, _ = parse_yaml(read_text(Path(job)), str(job))
    return isinstance(tree, dict) and not tree.get("model")


def _report_notes(job: Job, results: Mapping[str, "EvalResult"], display: Display) -> None:
    """Show each eval's notes, and name the evals that were skipped because they need a run's checkpoint."""
    for name, settings in job.evals.items():
        if name in results:
            for note in results[name].notes:
                display.note(f"{name}: {note}")
        elif settings.type in ("python", "command"):
            display.note(f"{name}: skipped: a {settings.type} eval takes a run's checkpoint.")
