"""Where a checkpoint of an earlier release stands in its data, in today's form."""

from dataclasses import replace

import numpy as np

from outlast.data.sampling.branches import Mix, Track, TrackedSource
from outlast.data.sampling.order import Order, Stream, spaced_indices
from outlast.data.sampling.training_data import TrainingData
from outlast.storage.records import Json


def upgrade_progress(progress: Json, data: TrainingData, batch_size: int, facts: Json, is_parent: bool) -> Json:
    """Return a checkpoint's `progress` in today's form, for a run that trains on `data`.

    `is_parent` says that the run branches from the checkpoint. The data position is stored under `course`. An upgraded
    position gets an empty fingerprint, so that the run takes its examples to have changed.
    """
    position = progress.get("course")
    if not position:
        return progress | {"course": _position_of_first_release(progress, data, batch_size, facts, is_parent)}
    if "fingerprint" not in position:
        return progress | {"course": _position_of_second_release(position, data)}
    return progress


def _position_of_first_release(
    progress: Json, data: TrainingData, batch_size: int, facts: Json, is_parent: bool
) -> Json:
    """Return a data position for a checkpoint of 0.1.0, which saved only counts."""
    if is_parent:
        order = facts.get("parent_order")
        mix = _parent_mix(data, order, progress["position"])
        batch_size = order["batch_size"] if order else batch_size
    else:
        mix = Mix.of(data)
    start = {"position": progress["position"] - progress["examples"]}
    return {"mix": mix.saved(), "start": start, "fingerprint": "", "batch_size": batch_size}


def _position_of_second_release(position: Json, data: TrainingData) -> Json:
    """Return the data position that 0.2.0 saved, with what that release left out."""
    todays_members = {member.id: member for member in Mix.of(data).members}
    mix = {"stages": []} | position["mix"]
    for key in ("tracks", "past"):
        mix[key] = [_with_withheld_examples(track, todays_members) for track in mix[key]]
    return position | {"mix": mix, "fingerprint": ""}


def _with_withheld_examples(track: Json, todays_members: dict[str, TrackedSource]) -> Json:
    """Return a saved track that lists each source's held-out examples, of which 0.2.0 saved only the number."""
    members = []
    for member in track["members"]:
        today = todays_members.get(member["id"])
        if today and today.size == member["size"] and len(today.withheld) == member["withheld"]:
            withheld = today.withheld
        else:
            withheld = spaced_indices(member["size"] + member["withheld"], member["withheld"])
        members.append(member | {"withheld": withheld})
    return track | {"members": members}


def _parent_mix(data: TrainingData, order: Json | None, position: int) -> Mix:
    """Return the mix that a parent run of 0.1.0 had read up to `position`, from the fact `parent_order`.

    With no `order` the parent read other data. It then gets one nameless source, so that all of the branch's are new.
    """
    if not order:
        nothing = np.empty(0, np.int64)
        unknown = TrackedSource("", "", position + 1, nothing, 0, nothing)
        return Mix([Track([unknown], Stream(unknown.size, 0, False, 0))], [1.0])
    sizes = [len(part) for part in data.train.parts] if order["weights"] else [len(data.train)]
    return Mix.of(replace(data, order=Order(sizes, order["weights"] or [1.0], order["seed"], order["shuffle"])))
