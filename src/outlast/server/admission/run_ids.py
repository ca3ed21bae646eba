"""A server names a run by its settings. These keep the names that earlier releases gave, whose defaults differed."""

from typing import Any

from outlast.job.directions import usual_mode

Json = dict[str, Any]


def as_first_named(settings: Json, given: Json) -> Json:
    """`settings` are those of the job `given` that differ from today's defaults."""
    settings = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
    best = settings.get("best", {})
    if best.get("mode") == "min" and usual_mode(best["metric"]) == "min":
        del best["mode"]
    compute = settings.get("compute", {})
    if compute.get("parallelism") == "ddp":
        del compute["parallelism"]

    # `adamw` was the default from scratch too. A job that names no optimizer keeps its id, and one that names it has
    # another.
    train = settings.pop("train", {})
    chosen = given.get("train", {})
    is_from_scratch = "architecture" in settings.get("model", {})
    if train.get("optimizer") == "auto":
        del train["optimizer"]
    elif is_from_scratch and "optimizer" in chosen and not chosen.keys() & {"betas", "eps"}:
        train["optimizer"] = chosen["optimizer"]
    return settings | ({"train": train} if train else {})
