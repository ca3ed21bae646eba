"""What makes two jobs the same run, and two evals or exports the same work."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from xxhash import xxh3_64

from outlast.job.code_files import files_used_by, functions_by_key
from outlast.job.paths import PathKind, map_paths
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section

_IDENTITY_SECTIONS = {"seed", "model", "data", "train", "entrypoint", "params"}
# A run takes these from its own record, so a job need not repeat them.
_RECORDED_BY_RUN: Any = {"data": {"split"}, "model": {"text_only": True, "lora": {"layers", "tokens"}}}
# These change when or how fast an eval or export is done, but never its result.
_INCIDENTAL = {"every", "timeout", "compute", "baseline", "batch_size"}
# An identity names a stored function by the hash of its source, and then its name.
_STORED_FUNCTION = re.compile(r"\b([0-9a-f]{32})\.py:(\w+)")
_CODE_MARK = "-code"
_ADAPTER_SCORING_VERSION = "2"
"""The version of the way in which adapters are scored in 16 bits."""
_LABEL_SCORING_MARK = "-labels2"
"""Marks scores in which an answer that is no label counts as the model's likeliest label."""


def identity(job: Job, content: Mapping[str, str]) -> dict[str, Any]:
    """Return the settings that may not change during a run, by dotted key.

    The hashes in `content` stand in for the paths of data and models, so those files may move.
    """
    settings = job.model_dump(mode="json", include=_IDENTITY_SECTIONS, exclude=_RECORDED_BY_RUN)
    without_paths = map_paths(settings, lambda _key, kind, path: _file_name(path) if kind == "code" else "given")
    flat = dict(_flatten(without_paths))
    merges = flat.pop("model.tokenizer.merges", None)
    if merges:
        flat["model.tokenizer.merges"] = xxh3_64(merges.encode()).hexdigest()
    return flat | {f"the content of {label}": value for label, value in content.items()}


def name_from_settings(job: Job) -> str:
    """Return a name such as `run-3fa85f64` that changes whenever the job's settings make it another run.

    It also changes with the user's own source files that the job trains with.
    """

    def portable(_key: str, _kind: PathKind, path: str) -> str:
        return _file_name(path) if path.startswith("/") else path

    settings = job.model_dump(mode="json", include=_IDENTITY_SECTIONS, exclude=_RECORDED_BY_RUN, exclude_defaults=True)
    text = json.dumps(map_paths(settings, portable), sort_keys=True)
    functions = functions_by_key(settings).values()
    if files := [file for function in functions for file in files_used_by(function, job.workdir)]:
        text += _hash_of_files(files)
    return f"run-{xxh3_64(text.encode()).hexdigest()[:8]}"


def is_name_from_settings(name: str) -> bool:
    """Return whether a run's name has the form that `name_from_settings` gives."""
    return bool(re.fullmatch("run-[0-9a-f]{8}", name))


def _hash_of_files(files: Iterable[Path]) -> str:
    """Return a hash of the files' contents, wherever they lie and in whatever order they come."""
    digests = sorted({xxh3_64(file.read_bytes()).hexdigest() for file in files})
    return xxh3_64("".join(digests).encode()).hexdigest()


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Compare two identities, and return a sentence for each key whose value differs."""
    sentences = {}
    for key in {**old, **new}:
        if old.get(key) == new.get(key):
            continue
        if key.startswith("the content"):
            sentences[key] = f"{key} has changed"
        elif edited := _edited_functions(str(old.get(key)), str(new.get(key))):
            sentences[key] = f"{key}: the code of {' and '.join(edited)} has changed"
        else:
            sentences[key] = f"{key} was {old.get(key)}, and is now {new.get(key)}"
    return sentences


def _edited_functions(old: str, new: str) -> list[str]:
    """Return the names of the stored functions whose code differs in two values of a setting, if nothing else does."""
    if _STORED_FUNCTION.sub(r"\2", old) != _STORED_FUNCTION.sub(r"\2", new):
        return []
    old_functions = _STORED_FUNCTION.findall(old)
    return [name for digest, name in _STORED_FUNCTION.findall(new) if (digest, name) not in old_functions]


def stored_function_names(job: Job) -> list[str]:
    """Return the names of the stored functions, such as a notebook's, whose code is a part of the run's identity."""
    return [name for _, name in _STORED_FUNCTION.findall(str(identity(job, {})))]


def work_keys(job: Job, content: Mapping[str, str]) -> dict[str, str]:
    """Return a hash for each `eval/<name>` and `export/<name>`. A stored result is valid while its hash is unchanged.

    `content` has a hash of the files that each one reads, under an eval's name or under `export/<name>`.
    """
    keys = {}
    for name, spec in job.evals.items():
        keys[f"eval/{name}"] = work_key("eval", name, spec, content.get(name)) + _scoring_suffix(job, name)
    for name, export in job.exports.items():
        keys[f"export/{name}"] = work_key("export", name, export, content.get(f"export/{name}"))
    return keys


def work_key(kind: str, name: str, spec: Section, content: str | None) -> str:
    """Return a hash of one eval's or export's name, its settings and the `content` of its files."""
    # Defaults are left out, so that a key added in a later release invalidates no result.
    settings = spec.model_dump(mode="json", exclude=_INCIDENTAL, exclude_defaults=True)
    without_folders = map_paths({f"{kind}s": {name: settings}}, lambda _key, _kind, path: _file_name(path))
    return xxh3_64(json.dumps([without_folders, content], sort_keys=True).encode()).hexdigest()


def with_code_hashes(job: Job, keys: Mapping[str, str], recorded: Mapping[str, str]) -> dict[str, str]:
    """Return the work keys, with a hash of the user's files that an eval's functions use at the end of its key.

    An edit of a file that defines such a function, or that it imports, then voids the eval's results. A key that the
    run has `recorded` without a hash stays as it is, since nothing says which code gave its results.
    """
    hashed = dict(keys)
    for name, spec in job.evals.items():
        work = f"eval/{name}"
        functions = functions_by_key({"evals": {name: spec.model_dump(mode="json")}}).values()
        files = [file for function in functions for file in files_used_by(function, job.workdir)]
        if files and recorded.get(work) != keys[work]:
            hashed[work] += _CODE_MARK + _hash_of_files(files)
    return hashed


def has_code_hash(key: str) -> bool:
    """Return whether an eval's key covers the user's files that its functions use."""
    return _CODE_MARK in key


def rows_key(key: str) -> str:
    """Return the part of an eval's key that stands for its settings and rows, whatever kind of model is scored."""
    return key.partition("-")[0]


def is_scored_as_now(job: Job, name: str, key: str) -> bool:
    """Return whether the scores that the eval `name` stored under `key` were computed as new ones would be."""
    return key.partition(_CODE_MARK)[0] == rows_key(key) + _scoring_suffix(job, name)


def _scoring_suffix(job: Job, name: str) -> str:
    """Return the end of an eval's key that marks how labels are scored, and adapters in 16 bits, if any are."""
    spec = job.model_evals.get(name)
    if not spec:
        return ""
    for_labels = _LABEL_SCORING_MARK if spec.type == "generate" and spec.match == "label" else ""
    # A job without a model may be a Trainer's, whose adapters and precision are not among the job's settings.
    if job.model and not job.model.lora:
        return for_labels
    is_in_fp32 = spec.precision == "fp32" or (spec.precision == "auto" and job.train.precision == "fp32")
    return for_labels if is_in_fp32 else f"-{_ADAPTER_SCORING_VERSION}{for_labels}"


def _file_name(path: str) -> str:
    return PurePosixPath(path).name


def _flatten(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested dicts. A list is one leaf."""
    if isinstance(tree, dict) and tree:
        for name, value in tree.items():
            yield from _flatten(value, f"{key}.{name}" if key else name)
    else:
        yield key, tree
