"""From the columns of a user's row to our fields: by their own names, by `data.columns` and by `data.format`."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from outlast.data.formats.catalog import MappedRow, field_of
from outlast.data.formats.conversions import QUESTION_FIELDS, Fields
from outlast.data.formats.row_errors import UnrecognisedRow
from outlast.data.formats.turns import Verbatim, as_json, as_text, is_transcript
from outlast.data.readers.rows import Row
from outlast.job.settings.training import Data

_OPTIONAL_FIELDS = ("input", "system", "tools", "history", "good")
_ANSWER_FIELDS = ("completion", "output", "chosen", "rejected")
# In a pattern of data.format, `{{name}}` is the text `{name}`, and `{name}` stands for a column.
_PLACEHOLDER = re.compile(r"\{\{(\w[\w .-]*)\}\}|\{([^{}]+)\}")
_COLUMN_NAME = re.compile(r"[^\W\d][\w .-]*")
_ABSENT: Any = object()
# NFKC would do this too, but it also makes x2 of x².
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


@dataclass(frozen=True)
class Columns:
    """A job's settings for the columns of its rows, and the code that applies them to a row."""

    renamed: Mapping[str, str] = field(default_factory=dict)
    """The value of `data.columns`: for some of our fields, the column that holds it."""
    formats: Mapping[str, str] = field(default_factory=dict)
    """The value of `data.format`: for some of our fields, the pattern that builds it from columns."""
    strict: bool = False
    """Whether every row must have the named columns. If not, a row with none of them is read under its own names."""
    ignored: Sequence[str] = ()
    header: Sequence[str] = ()
    """The names of the columns, for a table that has no header."""
    spellings: Sequence[str] = ()
    """The labels as they are to be learned, where rows vary in their case or spacing."""
    has_template: bool = True
    """False under `chat_template: none`. A prompt's `Human:` and `Assistant:` then stay, to mark its turns."""

    @classmethod
    def of(cls, data: Data) -> Self:
        """Take the column settings from the `data` section of a job."""
        return cls(
            data.columns,
            data.format,
            ignored=data.ignore,
            header=data.header,
            spellings=data.spellings,
            has_template=data.chat_template != "none",
        )

    @cached_property
    def pattern_columns(self) -> list[str]:
        """The columns that the patterns of `data.format` fill in."""
        return [name for pattern in self.formats.values() for name in columns_in_pattern(pattern)]

    @cached_property
    def named_columns(self) -> list[str]:
        """The columns that the job names: first those of `data.columns`, then those of `data.format`."""
        return [*self.renamed.values(), *self.pattern_columns]

    @cached_property
    def answer_columns(self) -> list[str]:
        """The columns that the job names as the answer, or builds the answer from."""
        names = [column for field_name, column in self.renamed.items() if field_name in _ANSWER_FIELDS]
        for field_name, pattern in self.formats.items():
            if field_name in _ANSWER_FIELDS:
                names += columns_in_pattern(pattern)
        return names

    @property
    def mapped_fields(self) -> set[str]:
        """The fields that `data.columns` or `data.format` gives."""
        return {*self.renamed, *self.formats}

    @cached_property
    def _named_or_ignored(self) -> set[str]:
        return {name.strip().lower() for name in (*self.ignored, *self.named_columns)}

    @cached_property
    def _spelling_by_key(self) -> dict[str, str]:
        return {label_key(label): label for label in self.spellings}

    def is_unclaimed(self, column: str) -> bool:
        """Return whether the job neither names nor ignores a column, so that it means what its name says."""
        return column.strip().lower() not in self._named_or_ignored

    def reads(self, column: str) -> bool:
        """Return whether the job names a column, or a value within it such as `answers.text`."""
        return any(refers_to_column(name, column) for name in self.named_columns)

    def name_in_messages(self, field_name: str) -> str:
        """Return the user's column that a field is taken from, if there is exactly one, or else the field's name."""
        if field_name in self.renamed:
            return self.renamed[field_name]
        names = columns_in_pattern(self.formats.get(field_name, ""))
        return names[0] if len(names) == 1 else field_name

    def respell(self, answer: str) -> str:
        """Return the spelling that `data.spellings` has for an answer, or the answer itself if it is no such label."""
        if not self._spelling_by_key:
            return answer
        return self._spelling_by_key.get(label_key(answer), answer)

    def map_row(self, row: Row, need_answer: bool) -> MappedRow:
        """Put a row's values under the names of our fields. Raises `UnrecognisedRow` if it lacks a needed column.

        Unless `need_answer`, the row may lack the columns from which `data.format` builds the answer.
        """
        from_settings, used_columns = self._fields_from_settings(row, need_answer)
        skipped = {name.strip().lower() for name in (*self.ignored, *used_columns)}
        fields: Fields = {}
        column_names: dict[str, str] = {}
        for column, value in row.items():
            name = field_of(column)
            # Of two columns for one field, the one that has our own name wins.
            takes_field = fields.get(name) is None or (column == name and value is not None)
            if takes_field and column.strip().lower() not in skipped:
                fields[name] = _nan_as_none(value)
                column_names[name] = column
        fields |= {name: _nan_as_none(value) for name, value in from_settings.items()}

        if not self.has_template:
            fields |= {name: Verbatim(fields[name]) for name in QUESTION_FIELDS if is_transcript(fields.get(name))}
        if "prompt" in fields and "response" in fields:  # llm-foundry's name
            fields.setdefault("completion", fields["response"])
        if "rejected_response" in fields and ("chosen" in from_settings or "chosen" in map(field_of, row)):
            fields.setdefault("rejected", fields.pop("rejected_response"))
        return MappedRow(fields, set(from_settings), column_names)

    def unused_columns(self, columns: Iterable[str], read_fields: Iterable[str]) -> list[str]:
        """Return those of a file's `columns` that the model never sees. Its dataset formats read `read_fields`."""
        read_by_own_name = set(read_fields) - self.mapped_fields

        def is_used(column: str) -> bool:
            if field_of(column) in read_by_own_name and self.is_unclaimed(column):
                return True
            return self.reads(column) or any(f"{{{column}}}" in pattern for pattern in self.formats.values())

        return [column for column in columns if not is_used(column)]

    def _fields_from_settings(self, row: Row, need_answer: bool) -> tuple[Fields, list[str]]:
        """Return the fields that `data.columns` and `data.format` give a row, and the columns that they use up."""
        fields: Fields = {}
        used_columns = []
        for field_name, column in self.renamed.items():
            if has_cell(row, column):
                fields[field_name] = cell_of(row, column)
                used_columns.append(column)
            elif self.strict and field_name not in _OPTIONAL_FIELDS:
                raise UnrecognisedRow(f"data.columns names {column!r}, but the row's fields are {quoted_names(row)}")
        if not self.formats or not self.patterns_apply_to(row):
            return fields, used_columns

        for field_name, pattern in self.formats.items():
            try:
                fields[field_name] = Verbatim(_fill_pattern(pattern, row))
            except UnrecognisedRow:
                if need_answer or field_name not in _ANSWER_FIELDS:
                    raise
        return fields, used_columns + self.pattern_columns

    def patterns_apply_to(self, row: Row) -> bool:
        """Return whether `data.format` is meant for a row. Among several sources, it may be meant for only some."""
        return self.strict or not self.pattern_columns or any(has_cell(row, name) for name in self.pattern_columns)


def has_cell(row: Row, name: str) -> bool:
    """Return whether `cell_of` finds that name in the row, even if the cell is empty."""
    return cell_of(row, name) is not _ABSENT


def cell_of(row: Row, name: str) -> Any:
    """Return a row's cell by its column's name in any case, or a value within one by a path such as `answers.text.0`.

    Where `has_cell` is false, the result is a placeholder object.
    """
    if name in row:
        return row[name]
    for column, value in row.items():
        if column.strip().lower() == name.lower():
            return value
    if "." not in name:
        return _ABSENT
    outer_name, _, key = name.rpartition(".")
    outer = cell_of(row, outer_name)
    if isinstance(outer, list) and key.isdecimal():
        return outer[int(key)] if int(key) < len(outer) else None
    if isinstance(outer, dict):
        return outer.get(key, _ABSENT)
    return None if outer is None else _ABSENT


def columns_in_pattern(pattern: str) -> list[str]:
    """Return the columns that a pattern of `data.format` names in braces."""
    return [name for _, name in _PLACEHOLDER.findall(pattern) if _COLUMN_NAME.fullmatch(name)]


def _fill_pattern(pattern: str, row: Row) -> str:
    """Put a row's cells into a pattern of `data.format`. Braces around what cannot be a column's name stay as text."""

    def replacement(placeholder: re.Match[str]) -> str:
        escaped, name = placeholder.groups()
        if escaped and has_cell(row, escaped):
            raise UnrecognisedRow(f"data.format has {placeholder[0]}. To fill the column in, write {{{escaped}}}")
        if escaped:
            return f"{{{escaped}}}"
        value = cell_of(row, name)
        if value is _ABSENT and _COLUMN_NAME.fullmatch(name):
            raise UnrecognisedRow(f"data.format names {name!r}, but the row's fields are {quoted_names(row)}")
        if value is _ABSENT:
            return placeholder[0]
        if isinstance(value, list | dict):
            return as_json(value)
        return as_text(_nan_as_none(value), name)

    return _PLACEHOLDER.sub(replacement, pattern)


def label_key(label: str) -> str:
    """Return a key that is equal for labels which differ only in case, spacing, a full stop or their Unicode form.

    A space between digits does count, as in 1 1/2.
    """
    text = unicodedata.normalize("NFC", label.translate(_FROM_FULL_WIDTH))
    key = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split())).casefold()
    return re.sub(r"(?<=[^.])[.。]\Z", "", key)


def refers_to_column(name: str, column: str) -> bool:
    """Return whether a name in the job is `column`, or a path into it such as `answers.text` for `answers`."""
    return name == column or f"{name}.".lower().startswith(f"{column.strip()}.".lower())


def quoted_names(names: Iterable[str]) -> str:
    """Quote the first few of some columns' names for a message, as in `'a', 'b'`."""
    return ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"


def _nan_as_none(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
