"""What earlier releases wrote into a run folder, in today's form."""

import json
from contextlib import suppress
from typing import Any

Json = dict[str, Any]
_VERSIONED = ("model", "data")


def upgraded(job: Json) -> Json:
    """A stored job without the `rules` by which 0.2.0 repeated the behaviour of 0.1.0."""
    sections = {name: job[name] for name in _VERSIONED if isinstance(job.get(name), dict)}
    return job | {name: {key: section[key] for key in section if key != "rules"} for name, section in sections.items()}


def left_to_migrate(job: Json) -> Json | None:
    """The versions of the rules that a claimed job ran under, if it lacks the values that today's runs record."""
    if not job.get("model") or "split" in job["data"]:
        return None
    return {name: job[name].get("rules", 1) for name in _VERSIONED}


def may_lack_its_update(unmigrated: Json | None, export: Json, precision: str | None) -> bool:
    """Earlier releases rounded an export to the nearest 16-bit values, which are often the starting model's."""
    return bool(unmigrated) and export["format"] == "hf" and (export.get("dtype") or precision) != "fp32"


def with_envelope(data: bytes) -> bytes:
    """A receipt of 0.1.0 has no format, and another name for its body."""
    if not data.startswith(b'{"checksum":'):
        return data
    return b'{"format":1,' + data[1:].replace(b',"receipt":', b',"body":', 1)


def as_first_cached(segment: bytes) -> bytes:
    """Rows of metrics without their nulls, which 0.1.0 left out of its cache of columns."""
    lines = []
    for line in segment.splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            lines.append(json.dumps({name: value for name, value in row.items() if value is not None}))
    return "\n".join(lines).encode()
