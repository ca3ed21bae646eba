"""From `key=a,b,c` arguments to a sweep's jobs."""

import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from outlast.errors import InputError
from outlast.job.reading import read_job
from outlast.job.settings import Job

MOST_RUNS = 1000
# A run can continue under other values of these, so a single value of one stays out of its name.
_CHANGEABLE = ("budget", "checkpoint", "evals", "best", "exports", "trackers", "compute")


class Point(NamedTuple):
    values: dict[str, str]
    """Of the keys that have several."""
    job: Job


def grid(file: Path, arguments: Sequence[str]) -> tuple[str, list[Point]]:
    """The sweep's name, and its jobs, all checked. A job's name depends on its own values and not on the others."""
    axes: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or key in axes or "" in (values := _values(text)):
            raise InputError(f"command line: {argument!r} must be a new key and its values, as in train.lr=1e-4,3e-4.")
        axes[key] = values
    if len(axes.get("name", "1")) > 1:
        raise InputError("command line: name is the sweep's, and each run's is made from it. Give one.")
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"command line: that is {count:,} runs, and the limit is {MOST_RUNS:,}. Try fewer values.")
    varied = [key for key in axes if len(axes[key]) > 1]
    named = sorted(key for key in axes if key in varied or key.partition(".")[0] not in (*_CHANGEABLE, "name"))
    points: dict[str, Point] = {}
    for combination in product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        job = read_job(file, [f"{key}={value}" for key, value in chosen.items()])
        renamed = job.model_copy(update={"name": _name(job.name, {key: chosen[key] for key in named})})
        # 1e-4 and 0.0001 are one run.
        points.setdefault(job.model_dump_json(), Point({key: chosen[key] for key in varied}, renamed))
    return job.name, list(points.values())


def _values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for part in re.findall(r"""(?<![^,\[{:\s])(?:"[^"]*"|'[^']*')|.""", text, re.S):
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if part == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += part
    return [value.strip() for value in values]


def _name(base: str, values: dict[str, str]) -> str:
    name = "_".join([base, *(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())])
    tidy = re.sub(r"[^\w.=+-]+", "-", name).encode()[:150].decode(errors="ignore")
    return name if tidy == name else f"{tidy}-{xxh3_64(repr([base, values]).encode()).hexdigest()[:6]}"
