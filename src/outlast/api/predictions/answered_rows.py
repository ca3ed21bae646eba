"""The text of `predict`'s file: each row's own cells and its answer, as CSV or JSON Lines."""

import base64
import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple

from outlast.data.readers.json_rows import Written
from outlast.data.rows_to_answer import RowToAnswer
from outlast.runs.views.spreadsheets import Unguarded, write_csv

Answered = Sequence[tuple[RowToAnswer, str | None]]


class Column(NamedTuple):
    name: str
    repeat: int
    """How many columns before it have the same name."""


def by_column(cells: Iterable[tuple[str, Any]]) -> dict[Column, Any]:
    seen: Counter[str] = Counter()
    found = {}
    for name, value in cells:
        found[Column(name, seen[name])] = value
        seen[name] += 1
    return found


def csv_text(answered: Answered, columns: Sequence[Column], answer_column: str, with_header: bool) -> str:
    lines = []
    for row, answer in answered:
        cells = by_column(row.cells)
        # What a CSV file held is no more of a danger in ours, so it is given back as it was.
        is_from_csv = row.file.container == "csv"
        lines.append([*(_csv_cell(cells.get(column), is_from_csv) for column in columns), answer])
    text = io.StringIO()
    write_csv([*(column.name for column in columns), answer_column] if with_header else None, lines, text)
    return text.getvalue()


def json_text(answered: Answered, columns: Sequence[Column], answer_column: str) -> str:
    keys = _json_keys(columns, answer_column)
    lines = []
    for row, answer in answered:
        cells = {keys[column]: value for column, value in by_column(row.cells).items()}
        lines.append(_json(cells | {answer_column: answer}) + "\n")
    return "".join(lines)


def _json_keys(columns: Sequence[Column], answer_column: str) -> dict[Column, str]:
    """An object has each key once, so a repeated name gets a number, as in pandas: `note`, `note.1`."""
    taken = {answer_column, *(column.name for column in columns)}
    keys = {}
    for column in columns:
        numbered = (f"{column.name}.{number}" for number in count(1))
        keys[column] = next(key for key in numbered if key not in taken) if column.repeat else column.name
        taken.add(keys[column])
    return keys


def _json(value: Any) -> str:
    """With each number as the file spelt it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(str(key))}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Written):
        return value.text
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=_plain_text)


def _plain_text(value: Any) -> str:
    """For what JSON has no type for, such as Parquet's bytes and dates."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _csv_cell(value: Any, is_from_csv: bool) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return Unguarded(value) if is_from_csv else value
    if isinstance(value, int | float | Decimal | list | dict):
        return Unguarded(_json(value))
    return _plain_text(value)
