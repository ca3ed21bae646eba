"""What makes two jobs the same run, and two evals or exports the same work."""

import json
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from xxhash import xxh3_64

from outlast.job.paths import map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section

_IDENTITY = {"seed", "model", "data", "train", "entrypoint", "params"}
# A run is given these from its own record.
_KEPT: Any = {"data": {"split"}, "model": {"text_only": True, "lora": {"layers", "tokens"}}}
# These change when or how fast a piece of work is done, never its result.
_INCIDENTAL = {"every", "timeout", "compute", "baseline", "batch_size"}
_ADAPTER_SCORING = "2"
"""The version of the way in which adapters are scored in 16 bits."""


def identity(job: Job, content: Mapping[str, str]) -> dict[str, Any]:
    """The settings that a run must keep, by dotted key. Hashes of content stand in for paths, so files may move."""
    given = job.model_dump(mode="json", include=_IDENTITY, exclude=_KEPT)
    tree = map_paths(given, lambda _, kind, path: _name(path) if kind == "code" else "given")
    settings = dict(_flat(tree))
    if merges := settings.pop("model.tokenizer.merges", None):
        settings["model.tokenizer.merges"] = xxh3_64(merges.encode()).hexdigest()
    return settings | {f"the content of {label}": value for label, value in content.items()}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each key whose value differs, a sentence."""
    changed = {k: f"was {old.get(k)}, and is now {new.get(k)}" for k in {**old, **new} if old.get(k) != new.get(k)}
    return {key: f"{key} {'has changed' if key.startswith('the content') else how}" for key, how in changed.items()}


def work_keys(job: Job, content: Mapping[str, str]) -> dict[str, str]:
    """A hash for each `eval/<name>` and `export/<name>`. A result stands while its hash does.

    `content` is of what each reads: under an eval's name, or `export/<name>`.
    """
    evals = {
        f"eval/{name}": work_key("eval", name, spec, content.get(name)) + _scoring_suffix(job, name)
        for name, spec in job.evals.items()
    }
    exports = {f"export/{name}": (name, spec) for name, spec in job.exports.items()}
    return evals | {key: work_key("export", *each, content.get(key)) for key, each in exports.items()}


def rows_key(key: str) -> str:
    """The part of an eval's key that stands for its settings and rows, whatever kind of model is scored."""
    return key.partition("-")[0]


def is_scored_as_now(job: Job, name: str, key: str) -> bool:
    """Whether the scores that a run stored under that key were made in the way that new ones are."""
    return key == rows_key(key) + _scoring_suffix(job, name)


def _scoring_suffix(job: Job, name: str) -> str:
    spec = job.model_evals.get(name)
    # A Trainer's adapters and precision are not among the job's settings.
    if not spec or (job.model and not job.model.lora):
        return ""
    is_in_fp32 = spec.precision == "fp32" or (spec.precision == "auto" and job.train.precision == "fp32")
    return "" if is_in_fp32 else f"-{_ADAPTER_SCORING}"


def work_key(kind: str, name: str, spec: Section, content: str | None) -> str:
    # Defaults are left out, so that a key added in a later release voids no result.
    given = spec.model_dump(mode="json", exclude=_INCIDENTAL, exclude_defaults=True)
    named = map_paths({f"{kind}s": {name: given}}, lambda _, __, path: _name(path))
    return xxh3_64(json.dumps([named, content], sort_keys=True).encode()).hexdigest()


def _name(path: str) -> str:
    return PurePosixPath(path).name


def _flat(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict) and tree:
        for name, value in tree.items():
            yield from _flat(value, f"{key}.{name}" if key else name)
    else:
        yield key, tree
