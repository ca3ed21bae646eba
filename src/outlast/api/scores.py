"""Scores as flat dicts, which `pandas.DataFrame` takes."""

from collections.abc import Iterator, Mapping
from typing import NotRequired, TypedDict

from outlast.storage.records import Json


class Score(TypedDict):
    """One metric of one eval, for a checkpoint or for an export."""

    eval: str
    metric: str
    step: int
    """The checkpoint's step, or the step that the export was made from. Step 0 is the starting model."""
    export: str | None
    """The export's name, or None for a checkpoint's score."""
    value: float | None
    """None stands for NaN."""
    rows: int | None
    """How many rows were scored. None for an eval of the user's own that does not say."""
    low: float | None
    """With `high`, the value's 95% interval. None where the rows cannot tell, or the eval does not say."""
    high: float | None
    stderr: NotRequired[float | None]


def scores_in(status: Json) -> Iterator[Score]:
    """Yield every score in a run's status, with its stderr: the checkpoints' by rising step, then the exports'."""
    for result in status["evals"]:
        if result["state"] == "completed":
            yield from scores_of_result(result["name"], result, result["step"], None)
    for export in status["exports"]:
        for full_name, value in export["metrics"].items():
            eval_name, _, metric = full_name.partition("/")
            statistics = export["spread"].get(full_name, {})
            yield _score(eval_name, metric, export["step"], export["name"], value, statistics)


def scores_of_result(eval_name: str, result: Mapping[str, object], step: int, export: str | None) -> Iterator[Score]:
    """Yield a score for each metric of one eval's stored result, which holds `metrics` and their `spread`."""
    stored: Json = dict(result)
    for metric, value in stored.get("metrics", {}).items():
        yield _score(eval_name, metric, step, export, value, stored.get("spread", {}).get(metric, {}))


def _score(eval_name: str, metric: str, step: int, export: str | None, value: float | None, statistics: Json) -> Score:
    return {
        "eval": eval_name,
        "metric": metric,
        "step": step,
        "export": export,
        "value": value,
        "rows": statistics.get("rows"),
        "low": statistics.get("low"),
        "high": statistics.get("high"),
        "stderr": statistics.get("stderr"),
    }
