"""Which of a table's first rows is its header. Any rows above it are a title.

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
_MOST_TITLE_ROWS = 12
_MOST_WIDE_TITLE_ROWS = 4
_NAME = re.compile(r"(?=.*[^\W\d])[\w#(][\w #()/%.-]{0,39}(?<!\.)")
_NUMBER_OR_DATE = re.compile(r"[-+]?[\d.,:/ T-]*\d%?")
_TITLE_MARK = re.compile(r"\b(19|20)\d\d\b|\d[./-]\d+[./-]\d|:$|: |^# ")

Row = Sequence[str]


def header_index(rows: Sequence[Row], named: Collection[str] = ()) -> int:
    """The header's place among a table's first rows, blank ones included. `named` are the columns that a job reads."""
    filled = [index for index, row in enumerate(rows) if _filled(row)]
    if not filled:
        return 0
    wanted = {_plain(name) for name in named}
    if wanted and wanted <= {_plain(cell) for cell in rows[filled[0]]}:
        return filled[0]
    for count, index in enumerate(filled[1 : _MOST_TITLE_ROWS + 1], 1):
        above = [rows[each] for each in filled[:count]]
        below = [rows[each] for each in filled[count + 1 :]]
        is_set_apart = not _filled(rows[index - 1]) and filled[count + 1 : count + 2] == [index + 1]
        if _is_under_title(rows[index], above, below, COMMON_NAMES | wanted, is_set_apart):
            # This row may itself be a wider line of the title.
            return index + header_index(rows[index:], named)
    return filled[0]


def own_header_index(rows: Sequence[Row], given: Collection[str]) -> int | None:
    """Where `data.header` names the columns of headerless tables, the place of a header that this table has anyway."""
    index = header_index(rows, given)
    names = [_plain(cell) for cell in _filled(rows[index])] if rows else []
    wanted = {_plain(name) for name in given}
    if not names or not _can_be_header(rows[index], rows[index + 1 :]):
        return None
    if set(names) <= wanted | COMMON_NAMES:
        return index
    return index if wanted.intersection(names) and all(map(_NAME.fullmatch, names)) else None


def known_names(row: Row, known: Collection[str]) -> int:
    return sum(_plain(cell) in known for cell in row)


def _is_under_title(row: Row, above: list[Row], below: list[Row], known: Collection[str], is_set_apart: bool) -> bool:
    known_above = max(known_names(line, known) for line in above)
    if (known_above and known_above >= known_names(row, known)) or not _can_be_header(row, below):
        return False
    # The usual row shows how wide the table is. One that has an empty cell, or a note beside it, does not.
    usual_cells = median_high([len(_filled(line)) for line in below] or [0])
    if _width(row) < usual_cells and known_names(row, known) < 2:
        return False
    title_cells = max(len(_filled(line)) for line in above)
    # A header whose first names are missing, as pandas' is, reaches as far as its rows.
    is_narrow = title_cells < len(_filled(row)) and all(_width(line) < _width(row) for line in above)
    if is_narrow and (title_cells < usual_cells or known_names(row, known)):
        return True
    return _is_better_header(row, above, below, known, is_set_apart)


def _is_better_header(row: Row, above: list[Row], below: list[Row], known: Collection[str], is_set_apart: bool) -> bool:
    """A title as wide as its table could be a header itself, so the row under it must plainly be one."""
    names = _filled(row)
    wide = [line for line in above if _width(line) >= _width(row)]
    if len(wide) > _MOST_WIDE_TITLE_ROWS or not all(map(_NAME.fullmatch, names)):
        return False
    cells_above = [cell for line in above for cell in _filled(line)]
    widest = max(map(_width, [row, *below]))
    is_other_shape = any(_width(line) > widest or len(_filled(line)) < len(names) - 1 for line in above)
    looks_like_title = is_set_apart or is_other_shape or any(map(_TITLE_MARK.search, cells_above))
    places = [index for index, cell in enumerate(row) if cell.strip()]
    common = {index for index in places if _plain(row[index]) in known}
    unlike = {index for index in places if _stands_out(row[index], _column(below, index))}
    enough = min(2, len(names))
    if len(common) >= enough:
        return looks_like_title or bool(unlike) or any(" " in cell for cell in cells_above)
    return looks_like_title and len(common | unlike) >= max(2, len(names) * 2 / 3)


def _can_be_header(row: Row, below: Sequence[Row]) -> bool:
    """A column's name is not one of its values, unless the whole header is repeated there."""
    if all(_NUMBER_OR_DATE.fullmatch(cell) for cell in _filled(row)):
        return False
    others = [line for line in below if line != row]
    return not any(cell.strip() in _column(others, index) for index, cell in enumerate(row) if cell.strip())


def _stands_out(name: str, column: list[str]) -> bool:
    """Whether it is unlike the cells beneath it: a word over numbers, over sentences, or over a few labels."""
    if len(column) < 3:
        return False
    numbers = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in column)
    longer = sum(len(cell.split()) > len(name.split()) for cell in column)
    repeated = sum(count for count in Counter(column).values() if count > 1)
    return max(numbers, longer, repeated) >= 0.8 * len(column)


def _column(rows: Sequence[Row], index: int) -> list[str]:
    return [row[index].strip() for row in rows if index < len(row) and row[index].strip()]


def _filled(row: Row) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _width(row: Row) -> int:
    """Without the empty cells that pad it."""
    return max((index for index, cell in enumerate(row, 1) if cell.strip()), default=0)


def _plain(name: str) -> str:
    return name.strip().lower()
