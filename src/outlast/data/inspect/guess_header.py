"""Whether a table's first line is its header or its first row, for `outlast init`."""

import re
from enum import Enum, auto

from outlast.data.formats.catalog import ANSWER_NAMES, CLASS_NAMES, FORMATS, field_of, fields_of, plain_name
from outlast.data.formats.columns import label_key, listed
from outlast.data.formats.stream import Source
from outlast.data.readers.file_formats import first_rows
from outlast.data.readers.headers import COMMON_NAMES
from outlast.errors import InputError

_ROWS = 5000
_MOST_LABELS = 100


class Sign(Enum):
    """What one column's first cell suggests."""

    NAME = auto()
    VALUE = auto()
    LIKE_A_NAME = auto()
    LIKE_A_VALUE = auto()


def missing_header(source: Source, has_header: bool | None) -> list[str]:
    """Names for the columns of a table that has none; otherwise nothing. `has_header` is the user's word, if given."""
    file = source.files[0]
    lines = [] if has_header else first_rows(file, source.key, source.options, _ROWS)
    if not lines:
        return []
    first = [cell.strip() for cell in lines[0]]
    if has_header is None:
        has_header = _is_header(first, [line for line in lines[1:] if line != lines[0]])
    if has_header is None:
        cause = f"the first line ({listed(first)}) may be a header or a row"
        raise InputError(f"{file.name}: {cause}. Say which, with --header or --no-header.")
    return [] if has_header else [f"column_{number}" for number in range(1, len(first) + 1)]


def _is_header(first: list[str], rows: list[list[str]]) -> bool | None:
    numbered = [str(number) for number in range(len(first))]
    if not rows or (len(first) > 1 and first in (numbered, ["", *numbered[:-1]])):  # as pandas names them
        return True
    signs = set()
    for index, name in enumerate(first):
        cells = [row[index].strip() for row in rows if index < len(row) and row[index].strip()]
        signs.add(_sign(name, cells))
    for for_header, for_row in ((Sign.NAME, Sign.VALUE), (Sign.LIKE_A_NAME, Sign.LIKE_A_VALUE)):
        if for_header in signs or for_row in signs:
            return None if for_header in signs and for_row in signs else for_header in signs
    return None


def _sign(name: str, cells: list[str]) -> Sign | None:
    if not name or not cells:
        return None
    values = set(map(label_key, cells))
    are_labels = len(values) <= min(_MOST_LABELS, len(cells) / 3)
    if _is_known(name):
        return Sign.VALUE if are_labels and label_key(name) in values else Sign.NAME
    if label_key(name) in values or _pattern(name) in map(_pattern, cells):
        return Sign.VALUE
    if not re.search(r"\d", name) and not any(re.search(r"[^\W\d]", cell) for cell in cells):
        return Sign.NAME
    if len(name.split()) > 3 or name.endswith((".", "!", "?", "。", "？")):
        return None if are_labels else Sign.LIKE_A_VALUE
    is_unlike_cells = (
        all(len(cell.split()) > len(name.split()) for cell in cells)
        or all(len(cell) > 2 * len(name) for cell in cells)
        or (name[0].islower() and all(cell[0].isupper() for cell in cells))
        or ("_" in name and not any("_" in cell for cell in cells))
    )
    return Sign.LIKE_A_NAME if are_labels or is_unlike_cells else None


def _is_known(name: str) -> bool:
    return field_of(name) in fields_of(FORMATS) or plain_name(name) in {*COMMON_NAMES, *ANSWER_NAMES, *CLASS_NAMES}


def _pattern(cell: str) -> str:
    """The cell with each number as 0."""
    return re.sub(r"\d+", "0", cell)
