"""CSV and TSV, as spreadsheets and pandas save them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from outlast.training.data.rows import (
    MAX_ROW_CHARS,
    BadRow,
    Item,
    Unreadable,
    encoding_problem,
    limited_lines,
    no_repeats,
    require_utf8,
)


def csv_rows(text: IO[str]) -> Iterator[tuple[int, Item]]:
    lines = limited_lines(text)
    before, head = next(((index, line) for index, line in enumerate(lines) if line.strip(" ,;\t\n")), (0, ""))
    require_utf8(head, before + 1)
    delimiter = max(",\t;|", key=head.count)
    if stated := re.fullmatch(r'"?sep=(.)"?\n', head):  # Excel's own first line
        delimiter, head = stated[1], "\n"
    csv.field_size_limit(MAX_ROW_CHARS)
    # Where the header has a space after each comma, so do the rows. Elsewhere a leading space is the user's text.
    spaced = head.count(delimiter) == head.count(f"{delimiter} ") > 0
    reader = csv.reader(chain([head], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    names: list[str] = []
    line = before + 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = [cell.strip() for cell in cells]
                no_repeats([(name, None) for name in names if name])
            else:
                yield line, _csv_row(names, cells)
            line = before + reader.line_num + 1
    except BadRow as error:
        raise Unreadable(line, f"in the header, {error}. Rename one column.") from None
    except csv.Error as error:
        fix = 'Put a cell that holds quotes or line breaks in quotes, and write each " in it as "".'
        raise Unreadable(line, f"not valid CSV ({error}). {fix}") from None


def _csv_row(names: list[str], cells: list[str]) -> Item:
    if any(map(encoding_problem, cells)):
        return BadRow("the text is not UTF-8, or holds a NUL byte (save the file as CSV UTF-8)")
    if len(cells) < len(names) or any(cells[len(names) :]):
        header = ", ".join(names)[:80]
        return BadRow(
            f"the row has {len(cells)} cells, but the first line, taken as the header ({header}), has {len(names)}"
        )
    if any(cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)):  # pandas' index has no name
        return BadRow("a cell lies in a column with no name (the first line must be the header, with no title above)")
    if cells == names:
        return BadRow("the header is repeated here")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
