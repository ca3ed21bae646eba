"""Giving a job the choices that its run began with, whatever a later default or another machine would choose."""

import re
from typing import TYPE_CHECKING, Any

from outlast.storage.records import Json

if TYPE_CHECKING:  # Reading a run needs no pydantic.
    from outlast.job.settings.job import Job


def without_bulky_settings(recorded: Json) -> Json:
    """Return a run's settings without their bulky parts: a trained tokenizer's merges, and the held-out rows."""
    shown = dict(recorded)
    if "data" in recorded:
        shown["data"] = {key: value for key, value in recorded["data"].items() if key != "split"}
    tokenizer = (recorded.get("model") or {}).get("tokenizer")
    if isinstance(tokenizer, dict):
        shown["model"] = recorded["model"] | {"tokenizer": {"vocab_size": tokenizer["vocab_size"]}}
    return shown


def as_continued(job: "Job", recorded: Json) -> "Job":
    """Return the job that continues the run whose settings are `recorded`.

    Beyond what `as_recorded` keeps, it takes the run's choices about its data and its learning rate.
    """
    recorded_data = type(job.data).model_validate(recorded["data"])
    kept: dict[str, Any] = {"split": recorded_data.split, "ignore": job.data.ignore or recorded_data.ignore}
    if not job.data.seq_len:  # The default depended on the memory of the first machine.
        kept["seq_len"] = recorded_data.seq_len
        kept["window"] = job.data.window or recorded_data.window
    if job.train.lr == "auto":  # A branch has recorded its parent's rate.
        job = job.changed(train={"lr": recorded["train"]["lr"]})
    return as_recorded(job.changed(data=kept), recorded)


def as_recorded(job: "Job", recorded: Json) -> "Job":
    """Return the job with what it leaves open taken from `recorded`, the settings of the run or of its parent."""
    best = recorded["best"] if job.best and not job.best.mode else None
    if job.best and best and best["metric"] == job.best.metric:
        job = job.changed(best={"mode": best["mode"]})
    if job.train.deterministic == "auto":
        job = job.changed(train={"deterministic": recorded["train"]["deterministic"]})
    if not job.model or not recorded["model"]:
        return job
    if job.compute.parallelism == "auto":
        job = job.changed(compute={"parallelism": recorded["compute"]["parallelism"]})
    if job.train.optimizer == "auto":
        job = job.changed(train={"optimizer": recorded["train"]["optimizer"]})
    return job.changed(model=_recorded_model_settings(job, recorded["model"]))


def _recorded_model_settings(job: "Job", recorded_model: Json) -> dict[str, Any]:
    """Return the settings of `model` that the job takes from a run: its revision, tokenizer and adapted weights."""
    model = job.model
    assert model
    settings: dict[str, Any] = {}
    names_a_commit = re.fullmatch("[0-9a-f]{40}", model.revision or "")
    if recorded_model["pretrained"] == model.pretrained and not names_a_commit:
        # The run stays on its commit, wherever the hub's branch has moved.
        settings["revision"] = recorded_model["revision"]
    if model.own_tokenizer:
        trained = recorded_model["tokenizer"]
        if isinstance(trained, dict) and trained["vocab_size"] == model.own_tokenizer.vocab_size:
            settings["tokenizer"] = model.own_tokenizer.model_copy(update=trained)
    if model.lora and recorded_model["lora"]:
        # The checkpoints hold the weights that were chosen then.
        adapted = {
            "layers": recorded_model["lora"].get("layers") or model.lora.layers,
            "tokens": recorded_model["lora"].get("tokens") or [],
        }
        settings["lora"] = model.lora.model_copy(update=adapted)
    if recorded_model.get("text_only"):
        settings["text_only"] = True
    return settings
