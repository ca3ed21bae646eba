"""Where a checkpoint of an earlier release stands in its data, in today's form."""

from dataclasses import replace
from typing import Any

import numpy as np

from outlast.data.sampling.branches import Member, Mix, Track
from outlast.data.sampling.order import Order, Stream
from outlast.data.sampling.split import spread_over
from outlast.data.training_data import TrainingData

Saved = dict[str, Any]


def upgraded_progress(progress: Saved, data: TrainingData, batch_size: int, facts: Saved, is_parents: bool) -> Saved:
    """A checkpoint's `progress`, for a run on `data`. `is_parents` says that the run branches from it."""
    course = progress.get("course")
    if course and "fingerprint" in course:
        return progress
    if course:
        todays = {member.id: member for member in Mix.of(data).members}
        mix = {"stages": []} | course["mix"]
        mix |= {name: [_with_withheld(track, todays) for track in mix[name]] for name in ("tracks", "past")}
        return progress | {"course": course | {"mix": mix, "fingerprint": ""}}
    # 0.1.0 saved only counts.
    order = facts.get("parent_order") if is_parents else None
    mix = _parents_mix(data, order, progress["position"]) if is_parents else Mix.of(data)
    course = {"mix": mix.saved(), "start": {"position": progress["position"] - progress["examples"]}, "fingerprint": ""}
    return progress | {"course": course | {"batch_size": order["batch_size"] if order else batch_size}}


def _with_withheld(track: Saved, todays: dict[str, Member]) -> Saved:
    """0.2.0 saved how many examples were held out, and not which."""
    members = []
    for member in track["members"]:
        same = todays.get(member["id"])
        if same and (same.size, len(same.withheld)) == (member["size"], member["withheld"]):
            withheld = same.withheld
        else:
            withheld = spread_over(member["size"] + member["withheld"], member["withheld"])
        members.append(member | {"withheld": withheld})
    return track | {"members": members}


def _parents_mix(data: TrainingData, order: Saved | None, position: int) -> Mix:
    """With no `order`, the parent read other data, and all of the branch's sources are new."""
    if not order:
        none = np.empty(0, np.int64)
        unknown = Member("", "", position + 1, none, 0, none)
        return Mix([Track([unknown], Stream(unknown.size, 0, False, 0))], [1.0])
    sizes = [len(part) for part in data.train.parts] if order["weights"] else [len(data.train)]
    return Mix.of(replace(data, order=Order(sizes, order["weights"] or [1.0], order["seed"], order["shuffle"])))
