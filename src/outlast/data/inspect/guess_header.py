"""Guessing whether a table's first line is its header or its first row, for `outlast init`."""

import re
from enum import Enum, auto

from outlast.data.formats.catalog import (
    ANSWER_NAMES,
    CLASS_NAMES,
    DATASET_FORMATS,
    field_of,
    fields_read_by,
    normalized_name,
)
from outlast.data.formats.columns import label_key, quoted_names
from outlast.data.formats.source import Source
from outlast.data.readers.file_formats import first_rows
from outlast.data.readers.headers import COMMON_NAMES
from outlast.errors import InputError

_SAMPLE_ROWS = 5000
_MAX_LABELS = 100


class _Evidence(Enum):
    """What the first cell of one column seems to be, compared with the cells beneath it."""

    NAME = auto()
    VALUE = auto()
    PERHAPS_NAME = auto()
    PERHAPS_VALUE = auto()


def missing_header(source: Source, has_header: bool | None) -> list[str]:
    """Return names for the columns of a table that has no header, and an empty list for any other file.

    `has_header` is what the user has said, if anything. Raises `InputError` if they have not, and the rows do not show.
    """
    file = source.files[0]
    rows = [] if has_header else first_rows(file, source.key, source.read_options, _SAMPLE_ROWS)
    if not rows:
        return []
    first = [cell.strip() for cell in rows[0]]
    if has_header is None:
        has_header = _is_header(first, [row for row in rows[1:] if row != rows[0]])
    if has_header is None:
        cause = f"the first line ({quoted_names(first)}) may be a header or a row"
        raise InputError(f"{file.name}: {cause}. Say which, with --header or --no-header.")
    return [] if has_header else [f"column_{number}" for number in range(1, len(first) + 1)]


def _is_header(first: list[str], rows: list[list[str]]) -> bool | None:
    """Return whether the line `first` is a header over `rows`, or None if the columns disagree or show nothing.

    Weak evidence counts only where no column has strong evidence.
    """
    numbers = [str(number) for number in range(len(first))]
    has_pandas_names = len(first) > 1 and first in (numbers, ["", *numbers[:-1]])
    if not rows or has_pandas_names:
        return True
    evidence = set()
    for index, name in enumerate(first):
        cells = [row[index].strip() for row in rows if index < len(row) and row[index].strip()]
        evidence.add(_evidence_of_column(name, cells))
    for for_header, for_row in ((_Evidence.NAME, _Evidence.VALUE), (_Evidence.PERHAPS_NAME, _Evidence.PERHAPS_VALUE)):
        if for_header in evidence and for_row in evidence:
            return None
        if for_header in evidence or for_row in evidence:
            return for_header in evidence
    return None


def _evidence_of_column(first_cell: str, cells: list[str]) -> _Evidence | None:
    """Judge whether `first_cell` is the name of a column, or a value like the `cells` beneath it."""
    if not first_cell or not cells:
        return None
    values = set(map(label_key, cells))
    recurs = label_key(first_cell) in values
    are_labels = len(values) <= min(_MAX_LABELS, len(cells) / 3)
    if _is_usual_column_name(first_cell):
        return _Evidence.VALUE if are_labels and recurs else _Evidence.NAME
    if recurs or _with_numbers_masked(first_cell) in map(_with_numbers_masked, cells):
        return _Evidence.VALUE
    cells_have_letters = any(re.search(r"[^\W\d]", cell) for cell in cells)
    if not cells_have_letters and not re.search(r"\d", first_cell):
        return _Evidence.NAME
    is_sentence = len(first_cell.split()) > 3 or first_cell.endswith((".", "!", "?", "。", "？"))
    if is_sentence:
        return None if are_labels else _Evidence.PERHAPS_VALUE
    is_unlike_cells = (
        all(len(cell.split()) > len(first_cell.split()) for cell in cells)
        or all(len(cell) > 2 * len(first_cell) for cell in cells)
        or (first_cell[0].islower() and all(cell[0].isupper() for cell in cells))
        or ("_" in first_cell and not any("_" in cell for cell in cells))
    )
    return _Evidence.PERHAPS_NAME if are_labels or is_unlike_cells else None


def _is_usual_column_name(name: str) -> bool:
    is_field = field_of(name) in fields_read_by(DATASET_FORMATS)
    return is_field or normalized_name(name) in {*COMMON_NAMES, *ANSWER_NAMES, *CLASS_NAMES}


def _with_numbers_masked(cell: str) -> str:
    """Replace each number in a cell by 0, so that `row 1` and `row 25` compare equal."""
    return re.sub(r"\d+", "0", cell)
