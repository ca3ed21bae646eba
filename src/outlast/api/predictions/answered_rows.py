"""Each row's own cells with its answer beside them, as dicts, as CSV or as JSON Lines."""

import base64
import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import NamedTuple

from outlast.data.prompting.rows_to_answer import RowToAnswer
from outlast.data.readers.json_rows import FloatWithText
from outlast.runs.views.spreadsheets import Unguarded, write_csv
from outlast.storage.records import Json

AnsweredRows = Sequence[tuple[RowToAnswer, Sequence[str | float | None]]]
"""Rows, each with its new cells: its answer, and its confidence or whether it was finished. A blank cell is None."""


class Column(NamedTuple):
    """A column of the user's file. A table may have several columns of one name."""

    name: str
    repeat: int
    """How many columns before this one have the same name."""


def cells_by_column(cells: Iterable[tuple[str, object]]) -> dict[Column, object]:
    """Return a row's (name, value) pairs as a dict in which repeated names stay apart."""
    repeats: Counter[str] = Counter()
    values = {}
    for name, value in cells:
        values[Column(name, repeats[name])] = value
        repeats[name] += 1
    return values


def csv_text(answered: AnsweredRows, columns: Sequence[Column], new_columns: Sequence[str], with_header: bool) -> str:
    """Return the rows as CSV with all of `columns`, and then the new columns."""
    lines = []
    for row, new_cells in answered:
        cells = cells_by_column(row.cells)
        is_from_csv = row.file.file_format == "csv"
        lines.append([*(_csv_cell(cells.get(column), is_from_csv) for column in columns), *new_cells])
    header = [*(column.name for column in columns), *new_columns]
    text = io.StringIO()
    write_csv(header if with_header else None, lines, text)
    return text.getvalue()


def json_lines_text(answered: AnsweredRows, columns: Sequence[Column], new_columns: Sequence[str]) -> str:
    """Return the rows as JSON Lines, each with its own cells and then the new columns."""
    return "".join(f"{_json_text(row)}\n" for row in _as_dicts(answered, columns, new_columns))


def plain_dicts(answered: AnsweredRows, columns: Sequence[Column], new_columns: Sequence[str]) -> list[Json]:
    """Return the rows as dicts of ordinary Python values, each with its own cells and then the new columns."""
    rows = _as_dicts(answered, columns, new_columns)
    return [{key: _with_plain_floats(value) for key, value in row.items()} for row in rows]


def _as_dicts(answered: AnsweredRows, columns: Sequence[Column], new_columns: Sequence[str]) -> list[Json]:
    keys = _unique_keys(columns, new_columns)
    rows = []
    for row, new_cells in answered:
        cells = {keys[column]: value for column, value in cells_by_column(row.cells).items()}
        rows.append(cells | dict(zip(new_columns, new_cells, strict=True)))
    return rows


def _unique_keys(columns: Sequence[Column], new_columns: Sequence[str]) -> dict[Column, str]:
    """Return a distinct key for each column. A repeated name gets a number, as in pandas: `note`, `note.1`."""
    taken = {*new_columns, *(column.name for column in columns)}
    keys = {}
    for column in columns:
        key = column.name
        if column.repeat:
            numbered = (f"{column.name}.{number}" for number in count(1))
            key = next(candidate for candidate in numbered if candidate not in taken)
        keys[column] = key
        taken.add(key)
    return keys


def _with_plain_floats(value: object) -> object:
    """Return a copy of a cell's value in which each number that remembers its spelling is an ordinary float."""
    if isinstance(value, dict):
        return {key: _with_plain_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_plain_floats(item) for item in value]
    return float(value) if isinstance(value, FloatWithText) else value


def _json_text(value: object) -> str:
    """Return a value as JSON, with each number spelt as the user's file spelt it."""
    if isinstance(value, dict):
        pairs = [f"{_json_text(str(key))}: {_json_text(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    if isinstance(value, FloatWithText):
        return value.text
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_fallback_text)


def _fallback_text(value: object) -> str:
    """Return text for a value that JSON has no type for: base64 for bytes, and `str` for dates and the like."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _csv_cell(value: object, is_from_csv: bool) -> str:
    """Return a cell's text for a CSV file, marked `Unguarded` if it must not be guarded against running as a formula.

    Text that came from a CSV file is no more of a danger in ours, so it is given back exactly as it was.
    """
    if value is None:
        return ""
    if isinstance(value, str):
        return Unguarded(value) if is_from_csv else value
    if isinstance(value, int | float | Decimal | list | dict):
        return Unguarded(_json_text(value))
    return _fallback_text(value)
