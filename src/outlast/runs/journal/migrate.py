"""Reading what earlier releases wrote into a run folder, as far as that needs no torch."""

import json
import math
from contextlib import suppress

from outlast.runs.journal.entries import Score
from outlast.stats import intervals
from outlast.storage.records import Json

_SECTIONS_WITH_RULES = ("model", "data")


def upgrade_job(job: Json) -> Json:
    """Return a stored job without the `rules` settings, by which 0.2.0 repeated the behaviour of 0.1.0."""
    job = dict(job)
    for name in _SECTIONS_WITH_RULES:
        if isinstance(job.get(name), dict):
            job[name] = {key: value for key, value in job[name].items() if key != "rules"}
    return job


def left_to_migrate(job: Json) -> Json | None:
    """Return the version of the `model` and `data` rules that an earlier release ran a claimed job under.

    Returns None for a job that needs no migration: a user's own loop, or a job that records its split as today's do.
    """
    if not job.get("model") or "split" in job["data"]:
        return None
    return {name: job[name].get("rules", 1) for name in _SECTIONS_WITH_RULES}


def may_lack_its_update(unmigrated: Json | None, export: Json, precision: str | None) -> bool:
    """Return whether an earlier release may have rounded away what training changed in this export.

    Those releases rounded an `hf` export to the nearest 16-bit values, which are often the starting model's own.
    `export` is the export's settings, and `precision` is the run's.
    """
    return bool(unmigrated) and export["format"] == "hf" and (export.get("dtype") or precision) != "fp32"


def upgrade_score(score: Score) -> Score:
    """Return a score with the interval of each metric. Earlier releases stored only its rows and standard error."""
    spread = score.get("spread", {})
    if all("low" in statistics for statistics in spread.values()):
        return score
    upgraded = {}
    for metric, statistics in spread.items():
        estimate = _estimate(score["metrics"][metric], statistics["stderr"], statistics["rows"])
        upgraded[metric] = statistics | {"low": estimate.low, "high": estimate.high}
    return score | {"spread": upgraded}


def _estimate(value: float | None, stderr: float | None, rows: int) -> intervals.Estimate:
    """Return the interval of a stored metric, whose value is None if it was not finite."""
    if value is None:
        return intervals.Estimate(math.nan, rows)
    return intervals.from_stderr(value, stderr, rows)


def upgrade_receipt(data: bytes) -> bytes:
    """Return a receipt's bytes in today's envelope. In 0.1.0 it had no format number, and another key for its body."""
    if not data.startswith(b'{"checksum":'):
        return data
    return b'{"format":1,' + data[1:].replace(b',"receipt":', b',"body":', 1)


def without_null_metrics(segment: bytes) -> bytes:
    """Return a segment of metrics without its null values, which 0.1.0 left out of its cache of columns."""
    lines = []
    for line in segment.splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            lines.append(json.dumps({name: value for name, value in row.items() if value is not None}))
    return "\n".join(lines).encode()
