"""Which one of a run's scores stands for the run: the task's own metric, on the rows that say most."""

from collections.abc import Collection, Mapping
from typing import Literal

from outlast.storage.records import Json

RowsKind = Literal["test", "validation", "own"]
"""Whose rows an eval scores: those of `data.test`, those of `data.validation`, or files of its own."""

ROW_NOUNS = {"test": "test row", "validation": "validation row", "own": "row"}
"""What a sentence calls one row of each `RowsKind`."""
_ROWS_BY_PREFERENCE: tuple[RowsKind, ...] = ("test", "validation", "own")
# Whether answers are right says more about a task than a loss does.
_METRICS_BY_PREFERENCE = (
    ("generate", "accuracy"),
    ("generate", "reward"),
    ("generate", "score"),
    ("loss", "reward_accuracy"),
    ("loss", "loss"),
)


def rows_kind(settings: Json) -> RowsKind:
    """Return whose rows an eval of type `loss` or `generate` scores, given the eval's settings."""
    if settings.get("data") or settings.get("prompts"):
        return "own"
    return "test" if settings.get("split") == "test" else "validation"


def main_metric(
    evals: Mapping[str, Json], metrics: Mapping[str, Collection[str]], split: RowsKind | None = None
) -> tuple[str, str] | None:
    """Return the eval and the metric that best say how well a model does its task, or None if no eval says that.

    `evals` has each eval's settings, and `metrics` the names that each has reported. `split` admits only such rows.
    """
    for eval_type, metric in _METRICS_BY_PREFERENCE:
        for kind in (split,) if split else _ROWS_BY_PREFERENCE:
            for name, settings in evals.items():
                if settings["type"] == eval_type and rows_kind(settings) == kind and metric in metrics.get(name, ()):
                    return name, metric
    return None


def quoted_score(evals: Mapping[str, Json], results: list[Json], step: int) -> Json | None:
    """Return a status's `quoted`: the main metric of the model at `step`, with its rows and its interval.

    `results` are the status's `evals`.
    """
    completed = {
        result["name"]: result for result in results if result["step"] == step and result["state"] == "completed"
    }
    found = main_metric(evals, {name: result["metrics"] for name, result in completed.items()})
    if not found:
        return None
    name, metric = found
    spread = completed[name]["spread"][metric]
    return {
        "eval": name,
        "metric": metric,
        "step": step,
        "split": rows_kind(evals[name]),
        "value": completed[name]["metrics"][metric],
        "rows": spread["rows"],
        "low": spread["low"],
        "high": spread["high"],
    }
