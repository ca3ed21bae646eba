"""A job's settings while `init` chooses them, each with the comment that explains it, and their text as YAML."""

import json
import re
from collections import defaultdict
from typing import NamedTuple

from outlast.storage.records import Json
from outlast.text import escape_invisible

_LONGEST_LINE = 110
_YAML_KEYWORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
_NEEDS_NO_QUOTES = re.compile(r"(\.*/|[A-Za-z])[\w./-]*|\d+(epochs|min|%)")


class Setting(NamedTuple):
    """A value in the job, and the comment that the job file shows beside it."""

    value: object
    comment: str = ""


Draft = dict[str, Setting]
"""Settings by keys of the form `section.name`, in the order that the job file lists them."""


def as_job_dict(draft: Draft) -> Json:
    """Return the draft as the nested dict that `outlast.run` takes, without the comments."""
    job: Json = {}
    for key, setting in draft.items():
        section, name = key.split(".")
        job.setdefault(section, {})[name] = setting.value
    return job


def as_yaml(draft: Draft) -> str:
    """Return the draft as YAML with one line for each setting, and its comment beside it or, if long, above it."""
    sections: dict[str, list[str]] = defaultdict(list)
    for key, (value, comment) in draft.items():
        section, name = key.split(".")
        line = f"  {name}: {_flow_style(value)}"
        if not comment:
            sections[section].append(line)
        elif len(line) + len(comment) > _LONGEST_LINE:
            sections[section] += [f"  # {escape_invisible(comment)}", line]
        else:
            sections[section].append(f"{line}  # {escape_invisible(comment)}")
    return "".join(f"{section}:\n" + "\n".join(lines) + "\n" for section, lines in sections.items())


def _flow_style(value: object) -> str:
    """Return a value as YAML on one line. Text is quoted unless it is a simple word, path or duration."""
    if isinstance(value, dict):
        pairs = [f"{name}: {_flow_style(item)}" for name, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow_style, value))}]"
    if not isinstance(value, str):
        return repr(value)
    if value.lower() not in _YAML_KEYWORDS and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in quoted)
