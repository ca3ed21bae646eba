"""Finding which of a table's first rows is its header. Any rows above the header are a title.

A row that was wrongly taken for a title would be lost, so the first row is the header unless the rows show otherwise.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import median_high

from outlast.job.settings.columns import FIELDS

SAMPLE_ROWS = 200
"""How many of a table's first rows are looked at."""
COMMON_NAMES = frozenset({
    *FIELDS,
    *("id", "label", "labels", "label_text", "category", "class", "intent", "sentiment", "target", "tag", "topic"),
    *("question", "query", "answer", "response", "reply", "solution", "summary", "translation", "context"),
    *("body", "message", "subject", "sentence", "content", "description", "review", "comment", "utterance"),
})  # fmt: skip
_MAX_TITLE_ROWS = 12
_MAX_WIDE_TITLE_ROWS = 4
_COLUMN_NAME = re.compile(r"(?=.*[^\W\d])[\w#(][\w #()/%.-]{0,39}(?<!\.)")
_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,:/ T-]*\d%?")
# A year, a date, a colon or a Markdown heading.
_SIGN_OF_TITLE = re.compile(r"\b(19|20)\d\d\b|\d[./-]\d+[./-]\d|:$|: |^# ")

Cells = Sequence[str]
"""The cells of one row."""


def find_header(rows: Sequence[Cells], named_columns: Collection[str] = ()) -> int:
    """Return the index of the header among a table's first rows, which include blank rows.

    `named_columns` are the columns that the job reads. A first row that has all of them is the header.
    """
    filled_indices = [index for index, row in enumerate(rows) if _filled_cells(row)]
    if not filled_indices:
        return 0
    first = filled_indices[0]
    wanted = {_normalized(name) for name in named_columns}
    if wanted and wanted <= {_normalized(cell) for cell in rows[first]}:
        return first

    filled_rows = [rows[index] for index in filled_indices]
    for title_rows, index in enumerate(filled_indices[1 : _MAX_TITLE_ROWS + 1], 1):
        above = filled_rows[:title_rows]
        below = filled_rows[title_rows + 1 :]
        follows_gap = index - 1 not in filled_indices and index + 1 in filled_indices
        if _is_header_under_title(rows[index], above, below, COMMON_NAMES | wanted, follows_gap):
            # This row may itself be a wider line of the title.
            return index + find_header(rows[index:], named_columns)
    return first


def find_unexpected_header(rows: Sequence[Cells], given_names: Collection[str]) -> int | None:
    """Return the index of the header in a table that `data.header` says has none, or None if it really has none.

    `given_names` is the value of `data.header`. A job may read some tables with a header and some without.
    """
    index = find_header(rows, given_names)
    names = [_normalized(cell) for cell in _filled_cells(rows[index])] if rows else []
    wanted = {_normalized(name) for name in given_names}
    if not names or not _can_be_header(rows[index], rows[index + 1 :]):
        return None
    if set(names) <= wanted | COMMON_NAMES:
        return index
    if wanted.intersection(names) and all(map(_COLUMN_NAME.fullmatch, names)):
        return index
    return None


def count_known_names(row: Cells, known: Collection[str]) -> int:
    """Count the cells of a row that are among the lowercase column names `known`."""
    return sum(_normalized(cell) in known for cell in row)


def _is_header_under_title(
    row: Cells, above: list[Cells], below: list[Cells], known: Collection[str], follows_gap: bool
) -> bool:
    """Return whether `row` is the table's header, and the rows `above` it only a title.

    `known` are the usual names of columns. `follows_gap` says that the row before it is blank, and the next is not.
    """
    known_in_row = count_known_names(row, known)
    known_above = max(count_known_names(line, known) for line in above)
    if (known_above and known_above >= known_in_row) or not _can_be_header(row, below):
        return False
    # The median row shows how wide the table is. A row with an empty cell, or with a note beside it, does not.
    usual_cells = median_high([len(_filled_cells(line)) for line in below] or [0])
    if _width(row) < usual_cells and known_in_row < 2:
        return False
    title_cells = max(len(_filled_cells(line)) for line in above)
    # A header whose first names are missing, as pandas' is, still reaches as far to the right as its rows.
    is_title_narrower = title_cells < len(_filled_cells(row)) and all(_width(line) < _width(row) for line in above)
    if is_title_narrower and (title_cells < usual_cells or known_in_row):
        return True
    return _is_header_under_wide_title(row, above, below, known, follows_gap)


def _is_header_under_wide_title(
    row: Cells, above: list[Cells], below: list[Cells], known: Collection[str], follows_gap: bool
) -> bool:
    """Return whether `row` is plainly the header, though a row `above` it is wide enough to be the header itself."""
    names = _filled_cells(row)
    wide_rows_above = sum(_width(line) >= _width(row) for line in above)
    if wide_rows_above > _MAX_WIDE_TITLE_ROWS or not all(map(_COLUMN_NAME.fullmatch, names)):
        return False

    cells_above = [cell for line in above for cell in _filled_cells(line)]
    table_width = max(map(_width, [row, *below]))
    has_other_width = any(_width(line) > table_width or len(_filled_cells(line)) < len(names) - 1 for line in above)
    above_looks_like_title = follows_gap or has_other_width or any(map(_SIGN_OF_TITLE.search, cells_above))

    columns = [index for index, cell in enumerate(row) if cell.strip()]
    with_known_name = {index for index in columns if _normalized(row[index]) in known}
    unlike_their_cells = {index for index in columns if _is_unlike_cells(row[index], _column(below, index))}
    if len(with_known_name) >= min(2, len(names)):
        return above_looks_like_title or bool(unlike_their_cells) or any(" " in cell for cell in cells_above)
    return above_looks_like_title and len(with_known_name | unlike_their_cells) >= max(2, len(names) * 2 / 3)


def _can_be_header(row: Cells, below: Sequence[Cells]) -> bool:
    """Return False if the row holds only numbers and dates, or if one of its cells recurs in the same column below.

    A repetition of the whole row does not count, since tables that were joined repeat their header.
    """
    if all(_NUMBER_OR_DATE.fullmatch(cell) for cell in _filled_cells(row)):
        return False
    other_rows = [line for line in below if line != row]
    return not any(cell.strip() in _column(other_rows, index) for index, cell in enumerate(row) if cell.strip())


def _is_unlike_cells(name: str, column: list[str]) -> bool:
    """Return whether `name` stands out from the cells beneath it: it is over numbers, sentences or a few labels."""
    if len(column) < 3:
        return False
    numbers = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in column)
    longer = sum(len(cell.split()) > len(name.split()) for cell in column)
    repeated = sum(count for count in Counter(column).values() if count > 1)
    return max(numbers, longer, repeated) >= 0.8 * len(column)


def _column(rows: Sequence[Cells], index: int) -> list[str]:
    """Return the cells of one column that are not blank."""
    return [row[index].strip() for row in rows if index < len(row) and row[index].strip()]


def _filled_cells(row: Cells) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _width(row: Cells) -> int:
    """Count a row's cells up to the last that is not blank."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _normalized(name: str) -> str:
    return name.strip().lower()
