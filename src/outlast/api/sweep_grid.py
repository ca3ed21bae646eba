"""From `key=a,b,c` arguments to a sweep's jobs."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.job.settings.job import Job

MOST_RUNS = 1000
_VALUE_CHARS, _MORE_BYTES = 24, 40
# A run can continue under other values of these, so a single value of one stays out of its name.
_CHANGEABLE = ("budget", "checkpoint", "evals", "best", "exports", "trackers", "compute")


class Point(NamedTuple):
    values: dict[str, str]
    """Of the keys that have several."""
    job: Job


def grid(file: Path, arguments: Sequence[str], existing: Collection[str] = ()) -> tuple[str, list[Point]]:
    """The sweep's name, and its jobs, all checked. A job takes the name of the `existing` run that has its values."""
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
        name = _name(job.name, {key: chosen[key] for key in named}, varied, existing)
        renamed = job.model_copy(update={"name": name})
        # 1e-4 and 0.0001 are one run.
        points.setdefault(job.model_dump_json(), Point({key: chosen[key] for key in varied}, renamed))
    return job.name, list(points.values())


def is_named_for(sweep: str, run: str) -> bool:
    """Whether a sweep of this name could have given a run that name."""
    return bool(re.fullmatch(rf"{re.escape(_tidy(sweep, 150))}(_.*|-[0-9a-f]{{6}})?", run))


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


def _name(base: str, values: dict[str, str], varied: Collection[str], existing: Collection[str]) -> str:
    """All its values, if that is short. If not, those that vary, and a hash of all."""
    whole, mark = _spelt(base, values), f"-{xxh3_64(repr([base, values]).encode()).hexdigest()[:6]}"
    for name in existing:
        if name == whole or name.endswith(mark):
            return name
    room = min(len(base.encode()) + _MORE_BYTES, 150)
    ends = {key: value.rstrip("/").rpartition("/")[2][-_VALUE_CHARS:] for key, value in values.items() if key in varied}
    return whole if _tidy(whole, room) == whole else _tidy(_spelt(base, ends), room).rstrip("-") + mark


def _spelt(base: str, values: dict[str, str]) -> str:
    return "_".join([base, *(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())])


def _tidy(name: str, most_bytes: int) -> str:
    return re.sub(r"[^\w.=+-]+", "-", name).encode()[:most_bytes].decode(errors="ignore")
