"""From the columns of a user's row to our fields: by their own names, by `data.columns` and by `data.format`."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from outlast.data.formats.catalog import field_of
from outlast.data.formats.conversions import QUESTIONS
from outlast.data.formats.row_errors import Unrecognised
from outlast.data.formats.turns import Verbatim, as_json, as_text, is_transcript
from outlast.job.settings.training import Data

_OPTIONAL = ("input", "system", "tools", "history", "good")
_ANSWERS = ("completion", "output", "chosen", "rejected")
_BRACES = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{([^{}]+)\}")
_NAME = re.compile(r"[^\W\d][\w .-]*")
_ABSENT: Any = object()
# NFKC would do this too, but it also makes x2 of x².
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}

Row = dict[str, Any]


class Found(NamedTuple):
    fields: dict[str, Any]
    """The row under our names."""
    mapped: set[str]
    """The fields that the job's settings gave."""
    columns: dict[str, str]
    """The file's own name for each other field."""


@dataclass(frozen=True)
class Columns:
    renamed: Mapping[str, str] = field(default_factory=dict)
    formats: Mapping[str, str] = field(default_factory=dict)
    strict: bool = False
    """Whether every row must have them. If not, a row with none is read under its own names."""
    ignored: Sequence[str] = ()
    header: Sequence[str] = ()
    """The names of the columns, for a table that has none."""
    spellings: Sequence[str] = ()
    has_template: bool = True
    """Without a chat template, the `Human:` and `Assistant:` in a prompt are all that marks its turns, and stay."""

    @classmethod
    def of(cls, data: Data) -> Self:
        return cls(
            data.columns,
            data.format,
            ignored=data.ignore,
            header=data.header,
            spellings=data.spellings,
            has_template=data.chat_template != "none",
        )

    @cached_property
    def named(self) -> list[tuple[str, str]]:
        """Each column that the job names, with the setting that does."""
        filled = [name for text in self.formats.values() for name in _names_in(text)]
        return [*((name, "columns") for name in self.renamed.values()), *((name, "format") for name in filled)]

    @cached_property
    def answers(self) -> list[str]:
        """The columns that the job names as the answer."""
        renamed = [theirs for ours, theirs in self.renamed.items() if ours in _ANSWERS]
        return renamed + [name for ours, text in self.formats.items() if ours in _ANSWERS for name in _names_in(text)]

    @cached_property
    def _spoken_for(self) -> set[str]:
        return {name.strip().lower() for name in (*self.ignored, *(name for name, _ in self.named))}

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {label_key(label): label for label in self.spellings}

    def is_free(self, column: str) -> bool:
        """Whether the job leaves a column to mean what its name says."""
        return column.strip().lower() not in self._spoken_for

    def column_of(self, ours: str) -> str:
        """What a message calls one of our fields: the user's column, where the job takes it from one."""
        names = [self.renamed[ours]] if ours in self.renamed else _names_in(self.formats.get(ours, ""))
        return names[0] if len(names) == 1 else ours

    def spelt(self, answer: str) -> str:
        """The answer as `data.spellings` has it."""
        return self._labels.get(label_key(answer), answer) if self._labels else answer

    def has(self, row: Row, name: str) -> bool:
        return self.cell(row, name) is not _ABSENT

    def cell(self, row: Row, name: str) -> Any:
        """By a name in any case, or by a path such as `answers.text.0`."""
        if name in row:
            return row[name]
        for column, value in row.items():
            if column.strip().lower() == name.lower():
                return value
        if "." not in name:
            return _ABSENT
        outer, _, key = name.rpartition(".")
        value = self.cell(row, outer)
        if isinstance(value, list) and key.isdecimal():
            return value[int(key)] if int(key) < len(value) else None
        if isinstance(value, dict):
            return value.get(key, _ABSENT)
        return None if value is None else _ABSENT

    def fields(self, row: Row, need_answer: bool) -> Found:
        given = {ours: self.cell(row, theirs) for ours, theirs in self.renamed.items() if self.has(row, theirs)}
        for ours, theirs in self.renamed.items():
            if self.strict and ours not in given and ours not in _OPTIONAL:
                raise Unrecognised(f"data.columns names {theirs!r}, but the row's fields are {listed(row)}")
        taken = [*self.ignored, *(theirs for ours, theirs in self.renamed.items() if ours in given)]
        filled = [name for name, setting in self.named if setting == "format"]
        if self.formats and (self.strict or not filled or any(self.has(row, name) for name in filled)):
            given |= self._built(row, need_answer)
            taken += filled

        lowered = {name.strip().lower() for name in taken}
        fields: dict[str, Any] = {}
        columns: dict[str, str] = {}
        for column, value in row.items():
            name = field_of(column)
            # Of two columns for one field, the one that has our own name wins.
            is_better = fields.get(name) is None or (column == name and value is not None)
            if is_better and column.strip().lower() not in lowered:
                fields[name] = _without_nan(value)
                columns[name] = column
        fields |= {name: _without_nan(value) for name, value in given.items()}
        if not self.has_template:
            fields |= {name: Verbatim(fields[name]) for name in QUESTIONS if is_transcript(fields.get(name))}
        if "prompt" in fields and "response" in fields:  # llm-foundry's name
            fields.setdefault("completion", fields["response"])
        if "rejected_response" in fields and ("chosen" in given or "chosen" in map(field_of, row)):
            fields.setdefault("rejected", fields.pop("rejected_response"))
        return Found(fields, set(given), columns)

    def unused(self, names: Iterable[str], fields: Iterable[str]) -> list[str]:
        """Of a file's columns, where its formats read `fields`."""
        own = set(fields) - self.renamed.keys() - self.formats.keys()
        return [
            name
            for name in names
            if (field_of(name) not in own or not self.is_free(name))
            and not any(names_column(given, name) for given, _ in self.named)
            and not any(f"{{{name}}}" in text for text in self.formats.values())
        ]

    def _built(self, row: Row, need_answer: bool) -> dict[str, str]:
        def filled(found: re.Match[str]) -> str:
            escaped, name = found.groups()
            if escaped and self.has(row, escaped):
                raise Unrecognised(f"data.format has {found[0]}. To fill the column in, write {{{escaped}}}")
            if escaped:
                return f"{{{escaped}}}"
            value = self.cell(row, name)
            if value is _ABSENT and _NAME.fullmatch(name):
                raise Unrecognised(f"data.format names {name!r}, but the row's fields are {listed(row)}")
            if isinstance(value, list | dict):
                return as_json(value)
            return found[0] if value is _ABSENT else as_text(_without_nan(value), name)

        built = {}
        for ours, text in self.formats.items():
            try:
                built[ours] = Verbatim(_BRACES.sub(filled, text))
            except Unrecognised:
                if need_answer or ours not in _ANSWERS:
                    raise
        return dict(built)


def label_key(label: str) -> str:
    """What is equal for labels that differ only in case, spacing, a full stop, or how their letters are encoded.

    Between digits a space counts, as in 1 1/2.
    """
    letters = unicodedata.normalize("NFC", label.translate(_FROM_FULL_WIDTH))
    key = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(letters.split())).casefold()
    return re.sub(r"(?<=[^.])[.。]\Z", "", key)


def names_column(given: str, column: str) -> bool:
    """Whether a name in the job is that column, or a part of it."""
    return f"{given}.".lower().startswith(f"{column.strip()}.".lower()) or given == column


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"


def _names_in(pattern: str) -> list[str]:
    return [name for _, name in _BRACES.findall(pattern) if _NAME.fullmatch(name)]


def _without_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
