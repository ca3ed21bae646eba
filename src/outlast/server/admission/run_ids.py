"""Keeping the ids of a server's runs the same across releases.

A run's id is a hash of the settings that differ from their defaults, and some defaults have changed since the first
release. Submitting an old job again must still find its run.
"""

from outlast.job.directions import usual_mode
from outlast.storage.records import Json


def with_first_release_defaults(non_defaults: Json, given_job: Json) -> Json:
    """Return a job's non-default settings as the first release would have listed them.

    `non_defaults` are the settings of `given_job` that differ from today's defaults.
    """
    settings = {name: dict(value) if isinstance(value, dict) else value for name, value in non_defaults.items()}

    best = settings.get("best", {})
    if best.get("mode") == "min" and usual_mode(best["metric"]) == "min":
        del best["mode"]

    compute = settings.get("compute", {})
    if compute.get("parallelism") == "ddp":
        del compute["parallelism"]

    # `adamw` was the default from scratch too. A job that names no optimizer keeps its id, and a job that names one
    # gets another id.
    train = settings.pop("train", {})
    given_train = given_job.get("train", {})
    is_from_scratch = "architecture" in settings.get("model", {})
    if train.get("optimizer") == "auto":
        del train["optimizer"]
    elif is_from_scratch and "optimizer" in given_train and not given_train.keys() & {"betas", "eps"}:
        train["optimizer"] = given_train["optimizer"]
    if train:
        settings["train"] = train
    return settings
