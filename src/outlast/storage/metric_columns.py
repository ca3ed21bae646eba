"""A cache of one full segment of metrics, as arrays of doubles that a chart can use without parsing.

The file begins with a line of JSON that gives the number of values of each metric, `step` first. Then come each
metric's values. If a metric is missing at some steps, its values are followed by the steps that it has.
"""

import json
import math
import struct
from contextlib import suppress

DOUBLE = "<f8"
"""The NumPy dtype of the numbers in the file."""
_DOUBLE_BYTES = 8


def columns_path(segment: str) -> str:
    """Return the path of the cache for the segment of metrics at the path `segment`."""
    return segment.replace("/metrics/", "/columns/").removesuffix(".jsonl") + ".f64"


def to_columns(data: bytes) -> bytes:
    """Convert a segment's JSON Lines to the cache's format.

    Text values are left out, and null becomes NaN. If a metric has two values at one step, the later one is kept.
    """
    columns: dict[str, dict[int, float]] = {"step": {}}
    for line in data.splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            for name, value in row.items():
                if isinstance(value, int | float) and abs(value) < 1e308:
                    columns.setdefault(name, {})[row["step"]] = value
                elif value is None:
                    columns.setdefault(name, {})[row["step"]] = math.nan
    lengths = {name: len(value_by_step) for name, value_by_step in columns.items()}
    parts = [json.dumps(lengths).encode() + b"\n"]
    for value_by_step in columns.values():
        numbers = list(value_by_step.values())
        if len(value_by_step) < lengths["step"]:
            numbers.extend(value_by_step.keys())
        parts.append(struct.pack(f"<{len(numbers)}d", *numbers))
    return b"".join(parts)


def from_columns(data: bytes) -> dict[str, tuple[memoryview, memoryview]]:
    """Return, for each metric in a cache file, the bytes of its steps and the bytes of its values.

    Raises ValueError for a file that a power failure cut short.
    """
    position = data.index(b"\n") + 1
    lengths = json.loads(data[:position])
    view = memoryview(data)
    all_steps = view[position : position + _DOUBLE_BYTES * lengths["step"]]
    columns = {}
    for name, length in lengths.items():
        size = _DOUBLE_BYTES * length
        values = view[position : position + size]
        position += size
        steps = all_steps
        if 0 < length < lengths["step"]:
            steps = view[position : position + size]
            position += size
        columns[name] = (steps, values)
    if position != len(data):
        raise ValueError("cut short")
    return columns
