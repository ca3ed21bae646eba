"""From the values that a sweep tries to its jobs, each with a name that says which values it has."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from xxhash import xxh3_64

from outlast.api.arguments import as_list
from outlast.errors import InputError
from outlast.job.loader import JobSource, read_job
from outlast.job.settings.job import Job
from outlast.job.stored.files import StoredFile
from outlast.job.stored.frames import is_frame, is_series, store_rows
from outlast.job.stored.objects import with_objects_stored

MAX_RUNS = 1000
_MAX_VALUE_CHARACTERS = 24
_MAX_SUFFIX_BYTES = 40
_MAX_NAME_BYTES = 150
# A run can continue under other values of these sections, so a value of theirs that does not vary is not in its name.
_CHANGEABLE_SECTIONS = ("budget", "checkpoint", "evals", "best", "exports", "trackers", "compute")
# A whole quoted string, where a value may begin, or else any one character.
_QUOTED_OR_CHARACTER = re.compile(r"""(?<![^,\[{:\s])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)

Axes = Mapping[str, object] | Sequence[str]
"""The values to try: `{"train.lr": [1e-4, 3e-4]}`, or as on the command line, `["train.lr=1e-4,3e-4"]`."""


class Point(NamedTuple):
    """One job of a sweep. `values` holds its value of each key that varies, as the sweep's table shows it."""

    values: dict[str, str]
    job: Job


def grid(source: JobSource, axes: Axes, existing: Collection[str] = ()) -> tuple[str, list[Point]]:
    """Return the sweep's name, and a checked job for each combination of values.

    `existing` holds the names of earlier runs. A job takes the name of the run that has its values, to continue it.
    """
    choices = _choices_of_mapping(axes) if isinstance(axes, Mapping) else _parse_arguments(as_list(axes))
    if len(choices.get("name", ())) > 1:
        raise InputError("command line: name is the sweep's, and each run's is made from it. Give one.")
    count = math.prod(map(len, choices.values()))
    if count > MAX_RUNS:
        raise InputError(f"command line: that is {count:,} runs, and the limit is {MAX_RUNS:,}. Try fewer values.")
    if isinstance(source, Mapping):
        source = with_objects_stored(source)  # Once, rather than for each job.
    varied_keys = [key for key, values in choices.items() if len(values) > 1]
    naming_keys = sorted(key for key in choices if key in varied_keys or _decides_the_run(key))
    points: dict[str, Point] = {}
    for combination in product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        job = read_job(source, [f"{key}={value}" for key, value in values.items()])
        name = _run_name(job.name, {key: values[key] for key in naming_keys}, varied_keys, existing)
        shown_values = {key: _shown_value(values[key], choices[key]) for key in varied_keys}
        point = Point(shown_values, job.model_copy(update={"name": name}))
        points.setdefault(job.model_dump_json(), point)  # 1e-4 and 0.0001 are one run.
    return job.name, list(points.values())


def _shown_value(value: str, axis: list[str]) -> str:
    """Return the text of an override, or for a frame, whose hash says little, its position on its axis."""
    file = StoredFile.named_by(value)
    return f"frame {axis.index(value)}" if file and file.extension == ".jsonl" else value


def is_named_for(sweep: str, run: str) -> bool:
    """Return whether a sweep called `sweep` could have given a run the name `run`."""
    prefix = re.escape(_safe_name(sweep, _MAX_NAME_BYTES))
    return bool(re.fullmatch(rf"{prefix}(_.*|-[0-9a-f]{{6}})?", run))


def _decides_the_run(key: str) -> bool:
    """Return whether another value of a setting needs another run, rather than continuing the same run."""
    return key.partition(".")[0] not in (*_CHANGEABLE_SECTIONS, "name")


def _parse_arguments(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return the values of each `key=a,b,c` argument, by its key."""
    choices: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        values = _split_values(text)
        if not equals or key in choices or "" in values:
            raise InputError(f"command line: {argument!r} must be a new key and its values, as in train.lr=1e-4,3e-4.")
        choices[key] = values
    return choices


def _split_values(text: str) -> list[str]:
    """Split a text at the commas that are outside brackets and quotes."""
    values = [""]
    depth = 0
    for piece in _QUOTED_OR_CHARACTER.findall(text):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _choices_of_mapping(axes: Mapping[str, object]) -> dict[str, list[str]]:
    """Return each key's values as the text of overrides. Anything but a list or the like is the key's only value."""
    choices = {}
    for key, given in axes.items():
        is_table = is_frame(given) and not is_series(given)
        if isinstance(given, Iterable) and not isinstance(given, str | Mapping) and not is_table:
            values = list(given)
        else:
            values = [given]
        if not values:
            raise InputError(f"{key} has no values to try. Give at least one, as in {{'train.lr': [1e-4, 3e-4]}}.")
        choices[key] = [_override_text(key, value) for value in values]
    return choices


def _override_text(key: str, value: object) -> str:
    """Return a Python value as it would be written after `key=` on the command line. Text is taken as written."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if is_frame(value):
        return store_rows(value, key)
    try:
        return json.dumps(value, default=_json_stand_in)
    except (TypeError, ValueError):
        cause = f"{key}: {value!r:.60} cannot be swept."
        raise InputError(f"{cause} Give text, numbers, lists, dicts or frames.") from None


def _json_stand_in(value: object) -> object:
    """Return a NumPy number or array as plain Python values, and a path as text. Raises `TypeError` for the rest."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(type(value).__name__)


def _run_name(sweep: str, values: dict[str, str], varied_keys: Collection[str], existing: Collection[str]) -> str:
    """Return a run's name, such as `job_seed=1_lr=1e-4`, or the name of an `existing` run with the same values.

    If all the values make too long or too odd a name, it has only the ends of those that vary, and a hash of all.
    """
    full_name = _joined_name(sweep, values)
    hash_suffix = "-" + xxh3_64(repr([sweep, values]).encode()).hexdigest()[:6]
    for name in existing:
        if name == full_name or name.endswith(hash_suffix):
            return name
    max_bytes = min(len(sweep.encode()) + _MAX_SUFFIX_BYTES, _MAX_NAME_BYTES)
    if _safe_name(full_name, max_bytes) == full_name:
        return full_name
    value_ends = {}
    for key, value in values.items():
        if key in varied_keys:
            last_of_path = value.rstrip("/").rpartition("/")[2]
            value_ends[key] = last_of_path[-_MAX_VALUE_CHARACTERS:]
    return _safe_name(_joined_name(sweep, value_ends), max_bytes).rstrip("-") + hash_suffix


def _joined_name(sweep: str, values: dict[str, str]) -> str:
    """Return the sweep's name followed by `_key=value` for each value, with only the last part of a dotted key."""
    return "_".join([sweep, *(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())])


def _safe_name(name: str, max_bytes: int) -> str:
    """Return a name that suits a folder: odd characters become `-`, and it is cut to `max_bytes` of UTF-8."""
    return re.sub(r"[^\w.=+-]+", "-", name).encode()[:max_bytes].decode(errors="ignore")
