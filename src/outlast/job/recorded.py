"""A stored run keeps what it began with: later defaults, and later rules for reading data, reach only new runs."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Reading a run needs no pydantic.
    from outlast.job.settings import Job


def upgraded(recorded: dict[str, Any]) -> dict[str, Any]:
    """A journalled job, with the values that its release implied for the keys that it did not have."""
    if not recorded.get("model"):
        return recorded
    return recorded | {key: {k: v for k, v in recorded[key].items() if k != "rules"} for key in ("model", "data")}


def as_shown(recorded: dict[str, Any]) -> dict[str, Any]:
    """Without a trained tokenizer's thousands of merges."""
    if not isinstance(own := (recorded.get("model") or {}).get("tokenizer"), dict):
        return recorded
    return recorded | {"model": recorded["model"] | {"tokenizer": {"vocab_size": own["vocab_size"]}}}


def as_recorded(job: "Job", recorded: dict[str, Any]) -> "Job":
    """`job`, for continuing or branching from a run that began with the settings `recorded`."""
    if job.best and not job.best.mode and (best := recorded["best"]) and best["metric"] == job.best.metric:
        job = job.changed(best={"mode": best["mode"]})
    if not job.model or not (model := recorded["model"]):
        return job
    own = job.model.own_tokenizer
    # Whatever the hub's branch has moved to.
    if model["pretrained"] == job.model.pretrained and not re.fullmatch("[0-9a-f]{40}", job.model.revision or ""):
        job = job.changed(model={"revision": model["revision"]})
    if job.compute.parallelism == "auto":
        job = job.changed(compute={"parallelism": recorded["compute"]["parallelism"]})
    if job.train.optimizer == "auto":
        job = job.changed(train={"optimizer": recorded["train"]["optimizer"]})
    if own and isinstance(trained := model["tokenizer"], dict) and trained["vocab_size"] == own.vocab_size:
        job = job.changed(model={"tokenizer": own.model_copy(update=trained)})
    return job
