"""A full segment of metrics as arrays of doubles, which are read with no parsing. Only a cache.

The file is a line of JSON with each metric's length, `step` first. Then come each metric's values and, for one that
some steps lack, its own steps.
"""

import json
import math
import struct
from contextlib import suppress

DOUBLE = "<f8"


def columns_path(segment: str) -> str:
    return segment.replace("/metrics/", "/columns/").removesuffix(".jsonl") + ".f64"


def to_columns(data: bytes) -> bytes:
    """Text is left out. Null is NaN. Of two values at one step, the later stands."""
    found: dict[str, dict[int, float]] = {"step": {}}
    for line in data.splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            for name, value in row.items():
                if isinstance(value, int | float) and abs(value) < 1e308:
                    found.setdefault(name, {})[row["step"]] = value
                elif value is None:
                    found.setdefault(name, {})[row["step"]] = math.nan
    parts = [json.dumps({name: len(values) for name, values in found.items()}).encode() + b"\n"]
    for values in found.values():
        numbers = [*values.values(), *(values if len(values) < len(found["step"]) else ())]
        parts.append(struct.pack(f"<{len(numbers)}d", *numbers))
    return b"".join(parts)


def from_columns(data: bytes) -> dict[str, tuple[memoryview, memoryview]]:
    """The bytes of each metric's steps and values. A file that a power failure cut short raises ValueError."""
    start = data.index(b"\n") + 1
    lengths, body, columns = json.loads(data[:start]), memoryview(data), {}
    every_step = body[start : start + 8 * lengths["step"]]
    for name, length in lengths.items():
        end = start + 8 * length
        own = 8 * length * (length < lengths["step"])
        columns[name], start = (body[end : end + own] if own else every_step, body[start:end]), end + own
    if start != len(data):
        raise ValueError("cut short")
    return columns
