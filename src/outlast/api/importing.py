"""`outlast.import_job`: a job from the config files of torchtune, llm-foundry or CS336, or from OpenAI's JSON."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outlast.api.arguments import PathLike
from outlast.errors import InputError
from outlast.job.importers.convert import convert
from outlast.job.yaml_files import parse_yaml
from outlast.storage.records import Json
from outlast.wording import worded, worded_for_python


@dataclass(frozen=True)
class ImportedJob:
    """A job that was made from another tool's configs."""

    job: Json
    """The settings, as a dict that `outlast.check` and `outlast.run` take."""
    text: str
    """The same job as YAML. A comment at its end lists every setting that was not carried over."""
    warnings: list[str]


@worded_for_python
def import_job(files: PathLike | Sequence[PathLike], *, set: Mapping[str, object] | None = None) -> ImportedJob:
    """Turn config files of torchtune, llm-foundry or CS336, or an OpenAI fine-tuning job's JSON, into one job.

    Nothing that the files name is run. `set` gives the values of their placeholders, `{{NAME}}` and `${NAME}`.
    """
    paths = [Path(files)] if isinstance(files, str | os.PathLike) else [Path(file) for file in files]
    if not paths:
        raise InputError("There is no file to import. Give at least one config.")
    text, warnings = convert(paths, {name: str(value) for name, value in (set or {}).items()})
    job, _ = parse_yaml(text, f"{paths[0]}, as imported")
    return ImportedJob(job, text, [worded(warning) for warning in warnings])
