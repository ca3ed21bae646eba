"""`python -m outlast.job.reference` prints docs/settings.md."""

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

Durations and cadences are a number with a unit: `500steps`, `2epochs`, `1e5examples`, `3e8tokens`, `30s`, `45min`,
`1h30m`, or, as a share of the run, `10%`. A cadence fires at the first step that reaches each multiple of it.

| Variable | Meaning |
|---|---|
| `HF_TOKEN`, `HF_HUB_OFFLINE`, `HF_HOME` | As for any Hugging Face tool. |
| `OUTLAST_CACHE` | Holds [tokenized data and kernels](tidying.md#the-cache); `~/.cache/outlast` by default. |
| `OUTLAST_STORAGE_PATIENCE` | Seconds for which a failing storage call is retried; 900 by default. |
| `OUTLAST_HOST` | The name or address by which other nodes reach this one; its host name by default. |
| `OUTLAST_URL`, `OUTLAST_KEY` | A [team's server](team.md), and your key to it. |
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_section(Job, "")])


def _section(section: type[Section], key: str) -> Iterator[str]:
    inherited = Eval.model_fields if issubclass(section, Eval) and section is not Eval else {}
    fields = {name: field for name, field in section.model_fields.items() if name not in inherited}
    kind = f" of type `{get_args(fields['type'].annotation)[0]}`" if inherited else ""
    yield f"## `{key}`{kind}\n" if key else "## The top level\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in fields.items():
        choices = "" if name == "type" else _choices(field.annotation)
        meaning = " ".join(f"{field.description} {choices}".split()).replace("|", "\\|")
        yield f"| `{name}` | {_default(field)} | {meaning} |"
    yield ""
    for name, field in fields.items():
        inner_key = f"{key}.{name}".lstrip(".") + (".<name>" if get_origin(field.annotation) is dict else "")
        inner: list[type[Section]] = list(dict.fromkeys(sections_in(field.annotation)))
        if inner and issubclass(inner[0], Eval):
            inner.insert(0, Eval)
        for each in inner:
            yield from _section(each, inner_key)


def _choices(annotation: Any) -> str:
    values = get_args(annotation) if get_origin(annotation) is Literal else ()
    return f"One of {', '.join(f'`{value}`' for value in values)}." if len(values) > 1 else ""


def _default(field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if value is None or isinstance(value, Section) or value in ([], {}):
        return ""
    is_word = isinstance(value, Duration) or (isinstance(value, str) and value.isidentifier())
    return f"`{value if is_word else json.dumps(value)}`"


if __name__ == "__main__":
    print(reference(), end="")
