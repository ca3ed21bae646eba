"""A run keeps the choices that it began with, whatever a later default or another machine would choose."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Reading a run needs no pydantic.
    from outlast.job.settings.job import Job


def as_shown(recorded: dict[str, Any]) -> dict[str, Any]:
    """Without a trained tokenizer's thousands of merges, and the numbers of the held-out rows."""
    shown = dict(recorded)
    if "data" in recorded:
        shown["data"] = {key: value for key, value in recorded["data"].items() if key != "split"}
    if isinstance(own := (recorded.get("model") or {}).get("tokenizer"), dict):
        shown["model"] = recorded["model"] | {"tokenizer": {"vocab_size": own["vocab_size"]}}
    return shown


def as_continued(job: "Job", recorded: dict[str, Any]) -> "Job":
    """`job`, for continuing the run that has the settings `recorded`. A branch chooses these again for its own data."""
    began = type(job.data).model_validate(recorded["data"])
    kept: dict[str, Any] = {"split": began.split, "ignore": job.data.ignore or began.ignore}
    if not job.data.seq_len:  # It depended on the memory of the first machine.
        kept |= {"seq_len": began.seq_len, "window": job.data.window or began.window}
    return as_recorded(job.changed(data=kept), recorded)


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
    if job.model and job.model.lora and model["lora"]:
        # The checkpoints hold the weights that were chosen then.
        kept = {
            "layers": model["lora"].get("layers") or job.model.lora.layers,
            "tokens": model["lora"].get("tokens") or [],
        }
        job = job.changed(model={"lora": job.model.lora.model_copy(update=kept)})
    return job.changed(model={"text_only": True}) if model.get("text_only") else job
