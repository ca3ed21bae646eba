"""From the columns of a user's row to our fields: by their own names, by `data.columns` and by `data.format`."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outlast.data.readers.rows import BadRow
from outlast.data.turns import Verbatim, as_text

_ALIASES = {"chosen_conversations": "chosen", "rejected_conversations": "rejected", "functions": "tools"}
_OPTIONAL = ("input", "system", "tools", "history")
_ANSWERS = ("completion", "output", "chosen", "rejected")
_BRACES = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w .-]*")
_ABSENT: Any = object()


class Unrecognised(BadRow):
    """The row's fields fit no shape."""


@dataclass(frozen=True)
class Columns:
    renamed: Mapping[str, str] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    strict: bool = False
    """Whether every row must have them. If not, a row with none is read under its own names."""

    @property
    def named(self) -> list[tuple[str, str]]:
        """Each column that the job names, with the setting that does."""
        filled = [name for text in self.formats.values() for _, name in _BRACES.findall(text) if _NAME.fullmatch(name)]
        return [*((name, "columns") for name in self.renamed.values()), *((name, "format") for name in filled)]

    def fields(self, row: dict[str, Any], need_answer: bool) -> tuple[dict[str, Any], set[str]]:
        """The row under our names, and those of them that the job's settings gave."""
        lowered = {name.strip().lower(): value for name, value in row.items()}

        def cell(name: str) -> Any:
            value = row.get(name, lowered.get(name.lower(), _ABSENT))
            return _nested(name, cell) if value is _ABSENT and "." in name else value

        given = {ours: value for ours, theirs in self.renamed.items() if (value := cell(theirs)) is not _ABSENT}
        taken = {theirs for ours, theirs in self.renamed.items() if ours in given}
        for ours, theirs in self.renamed.items():
            if self.strict and ours not in given and ours not in _OPTIONAL:
                raise Unrecognised(f"data.columns names {theirs!r}, but the row's fields are {listed(row)}")
        if self.formats:
            filled = [name for name, setting in self.named if setting == "format"]
            if self.strict or not filled or any(cell(name) is not _ABSENT for name in filled):
                given |= self._built(row, cell, need_answer)
                taken |= set(filled)
        fields = {_ALIASES.get(name, name): value for name, value in (lowered | row).items()}
        fields = {name: value for name, value in fields.items() if name not in taken}
        if "prompt" in fields and "response" in fields:  # llm-foundry's name
            fields.setdefault("completion", fields["response"])
        return {name: None if _is_nan(value) else value for name, value in (fields | given).items()}, set(given)

    def unused(self, names: Iterable[str], fields: Iterable[str]) -> list[str]:
        """Of a file's columns, where its shapes read `fields`."""
        own = set(fields) - self.renamed.keys() - self.formats.keys()
        own |= {"response"} if "completion" in own else set()
        return [
            name
            for name in names
            if _ALIASES.get(name.strip().lower(), name.strip().lower()) not in own
            and not any(names_column(given, name) for given, _ in self.named)
            and not any(f"{{{name}}}" in text for text in self.formats.values())
        ]

    def _built(self, row: dict[str, Any], cell: Any, need_answer: bool) -> dict[str, str]:
        def filled(found: re.Match[str]) -> str:
            escaped, name = found.groups()
            if escaped and cell(escaped) is not _ABSENT:
                raise Unrecognised(f"data.format has {found[0]}. To fill the column in, write {{{escaped}}}")
            if escaped:
                return f"{{{escaped}}}"
            if (value := cell(name)) is _ABSENT and _NAME.fullmatch(name):
                raise Unrecognised(f"data.format names {name!r}, but the row's fields are {listed(row)}")
            if isinstance(value, list | dict):
                return json.dumps(value, ensure_ascii=False, default=str)
            return found[0] if value is _ABSENT else as_text(None if _is_nan(value) else value, name)

        built = {}
        for ours, text in self.formats.items():
            try:
                built[ours] = Verbatim(_BRACES.sub(filled, text))
            except Unrecognised:
                if need_answer or ours not in _ANSWERS:
                    raise
        return dict(built)


def names_column(given: str, column: str) -> bool:
    """Whether a name in the job is that column, or a part of it."""
    return f"{given}.".lower().startswith(f"{column.strip()}.".lower()) or given == column


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"


def _nested(path: str, cell: Any) -> Any:
    """As in `answers.text.0`."""
    outer, _, key = path.rpartition(".")
    value = cell(outer)
    if isinstance(value, list) and key.isdecimal():
        return value[int(key)] if int(key) < len(value) else None
    return value.get(key, _ABSENT) if isinstance(value, dict) else None if value is None else _ABSENT


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
