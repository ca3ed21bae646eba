"""Telling a classifier's metrics for single labels from its others. A thousand labels have two thousand of them."""

from collections.abc import Mapping

from outlast.storage.records import Json

_PREFIXES = ("precision/", "recall/")


def is_of_one_label(metric: str) -> bool:
    """Return whether one of a classifier's metrics is about a single label."""
    return metric.startswith(_PREFIXES)


def overall_metrics(metrics: Mapping[str, object]) -> list[str]:
    """Return the names of one result's metrics, without any that are about a single label."""
    is_classifier = "macro_f1" in metrics
    return [name for name in metrics if not (is_classifier and is_of_one_label(name))]


def scores_by_label(metrics: Json, spread: Json) -> list[Json]:
    """Return each label with its `recall` and `precision`, as a value with its statistics. The worst comes first."""
    overall = set(overall_metrics(metrics))
    by_label: dict[str, Json] = {}
    for name, value in metrics.items():
        if name not in overall:
            kind, _, label = name.partition("/")
            by_label.setdefault(label, {"label": label})[kind] = {"value": value} | spread.get(name, {})
    return sorted(by_label.values(), key=lambda scores: (scores["recall"]["value"], scores["label"]))
