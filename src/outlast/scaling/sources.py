"""Choosing the runs that a law is fitted to, and reading them from run folders."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from outlast.errors import InputError
from outlast.runs.views.comparison import ComparedRun, eval_bases
from outlast.runs.views.reader import RunReader
from outlast.scaling.law import Runs
from outlast.storage.records import Json
from outlast.storage.store import open_to_read

MAX_RUNS = 5000


class RunPoint(NamedTuple):
    """One run, as the law sees it."""

    parameters: float
    tokens: float
    flops: float
    loss: float


def best_runs(points: Iterable[RunPoint]) -> Runs:
    """Keep the lowest loss among runs of the same size and tokens, such as a sweep over learning rates makes."""
    best: dict[tuple[float, float], RunPoint] = {}
    for count, point in enumerate(map(RunPoint._make, points), 1):
        if count > MAX_RUNS:
            raise InputError(f"The limit is {MAX_RUNS:,} runs. Give each run's last loss, and not its curve.")
        key = (point.parameters, point.tokens)
        if key not in best or point.loss < best[key].loss:
            best[key] = point
    table = np.array(sorted(best.values()), float).reshape(-1, 4)
    return Runs(*table.T)


def points_in_folders(locations: Mapping[str, str], notes: list[str]) -> list[RunPoint]:
    """Return the completed runs with their last validation loss. `locations` maps each run's name to its folder.

    Losses compare only on the same tokens and under the same objective, so only the largest group of comparable runs
    is returned. A sentence is appended to `notes` for each run that is left out.
    """
    groups: dict[str, dict[str, RunPoint]] = defaultdict(dict)
    for name, location in locations.items():
        run = RunReader(open_to_read(location))
        status = run.status()
        result = _last_validation_result(status)
        loss = result.get("metrics", {}).get("loss")
        metadata = status["facts"]
        tokens = status["latest"].get("tokens")
        if status["state"] != "completed" or not loss or not tokens or "flops_per_token" not in metadata:
            notes.append(f"{name} is left out: it has not completed with a val/loss.")
            continue
        # The work key holds the eval's settings too, and no path, which may differ between equal files.
        entrant = ComparedRun(status, run.read_state().keys, {"val": {"type": "loss"}})
        group = repr(eval_bases(entrant, result, "loss"))
        groups[group][name] = RunPoint(metadata["parameters"], tokens, tokens * metadata["flops_per_token"], loss)
    if not groups:
        return []
    largest, *others = sorted(groups.values(), key=len, reverse=True)
    cause = "its val/loss is of other rows, or has another tokenizer or objective"
    for other in others:
        notes.extend(f"{name} is left out: {cause}." for name in other)
    return list(largest.values())


def _last_validation_result(status: Json) -> Json:
    """Return the completed result of the eval `val` at the run's last step, or an empty dict if there is none."""
    for result in status["evals"]:
        if result["name"] == "val" and result["step"] == status["step"] and result["state"] == "completed":
            return result
    return {}
