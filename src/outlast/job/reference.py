"""`python -m outlast.job.reference` prints the manual's page of settings, from the settings' own docstrings."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from outlast.job.durations import Duration
from outlast.job.settings.evals import Eval
from outlast.job.settings.job import Job
from outlast.job.settings.section import Section, sections_in

_INTRODUCTION = """# Settings

<!-- Generated from the settings' own descriptions by `make docs`. -->

A job file is YAML or JSON. An unknown or repeated key is an error. Paths are relative to the file; in a `key=value`
override, to the working directory. A file may hold 256 KiB, and 50,000 values in 40 levels with its aliases expanded.

From Python, a job may also be a dict. It may then hold a pandas or Polars frame, a `datasets.Dataset` or a list of
dicts wherever a setting takes a file of rows, and a function wherever a setting names one.

Durations and cadences are a number with a unit: `500steps`, `2epochs`, `1e5examples`, `3e8tokens`, `30s`, `45min`,
`1h30m`, or, as a share of the run, `10%`. A cadence fires at the first step that reaches each multiple of it.

| Variable | Meaning |
|---|---|
| `HF_TOKEN`, `HF_HUB_OFFLINE`, `HF_HOME` | As for any Hugging Face tool. |
| `OUTLAST_CACHE` | Holds [tokenized data and kernels](cleanup.md#the-cache); `~/.cache/outlast` by default. |
| `OUTLAST_STORAGE_PATIENCE` | Seconds for which a failing storage call is retried; 900 by default. |
| `OUTLAST_HOST` | The name or address by which other nodes reach this one; its host name by default. |
| `OUTLAST_URL`, `OUTLAST_KEY` | A [team's server](server.md), and your key to it. |
| `OUTLAST_API_KEY` | The key that clients of [`outlast host`](hosting.md) must give. |
"""


def reference() -> str:
    """Return the manual's page of settings as Markdown."""
    return "\n".join([_INTRODUCTION, *_section_lines(Job, "")])


def _section_lines(section: type[Section], key: str) -> Iterator[str]:
    """Yield the heading and table of the section at a dotted key, and then those of the sections inside it."""
    fields = dict(section.model_fields)
    heading = f"`{key}`" if key else "The top level"
    if issubclass(section, Eval) and section is not Eval:
        # The settings that all evals share have a table of their own.
        fields = {name: field for name, field in fields.items() if name not in Eval.model_fields}
        heading += f" of type `{get_args(fields['type'].annotation)[0]}`"
    yield f"## {heading}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in fields.items():
        choices = "" if name == "type" else _choices_text(field.annotation)
        meaning = " ".join(f"{field.description} {choices}".split()).replace("|", "\\|")
        yield f"| `{name}` | {_default_text(field)} | {meaning} |"
    yield ""
    for name, field in fields.items():
        inner_key = f"{key}.{name}".lstrip(".")
        if get_origin(field.annotation) is dict:
            inner_key += ".<name>"
        for inner in _inner_sections(field):
            yield from _section_lines(inner, inner_key)


def _inner_sections(field: FieldInfo) -> list[type[Section]]:
    """Return each class of section that a field can hold, with what all evals share before the types of eval."""
    sections: list[type[Section]] = list(dict.fromkeys(sections_in(field.annotation)))
    if sections and issubclass(sections[0], Eval):
        sections.insert(0, Eval)
    return sections


def _choices_text(annotation: Any) -> str:
    """Return a sentence that lists the values of a `Literal`, or "" for any other type."""
    values = get_args(annotation) if get_origin(annotation) is Literal else ()
    if len(values) < 2:
        return ""
    listed = ", ".join(f"`{value}`" for value in values)
    return f"It is one of {listed}."


def _default_text(field: FieldInfo) -> str:
    """Return a field's default as the user would write it, or "" if it is empty or a section."""
    if field.is_required():
        return "required"
    value = field.default
    if value is None or isinstance(value, Section) or value in ([], {}):
        return ""
    is_word = isinstance(value, Duration) or (isinstance(value, str) and value.isidentifier())
    return f"`{value if is_word else json.dumps(value)}`"


if __name__ == "__main__":
    print(reference(), end="")
