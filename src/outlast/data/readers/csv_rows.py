"""CSV and TSV, as spreadsheets and pandas save them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from outlast.data.readers import rows
from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, Item, Unreadable, limited_line

_QUOTING = 'Put a cell that holds quotes or line breaks in quotes, and write each " in it as "".'


def csv_rows(text: IO[str]) -> Iterator[tuple[int, Item]]:
    line = 1
    while (head := limited_line(text)) and not head.strip(" ,;\t\n"):
        line += 1
    rows.require_utf8(head, line)
    delimiter = max(",\t;|", key=head.count)
    if stated := re.fullmatch(r'"?sep=(.)"?\n', head):  # Excel's own first line
        delimiter, head = stated[1], "\n"
    csv.field_size_limit(MAX_ROW_CHARS)
    # Where the header has a space after each comma, so do the rows. Elsewhere a leading space is the user's text.
    spaced = head.count(delimiter) == head.count(f"{delimiter} ") > 0
    lines = _Lines(text, head)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    names: list[str] = []
    while True:
        try:
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = [cell.strip() for cell in cells]
                rows.no_repeats([(name, None) for name in names if name])
            else:
                yield line, _csv_row(names, cells)
        except _TooLong:
            if not names:
                raise Unreadable(line, f"in the header, {TOO_LONG}.") from None
            yield line, BadRow(TOO_LONG + ", or a quote in it is never closed" * (len(lines.row) > 1))
            line += _past_row(text, "".join(lines.end_row()), delimiter, spaced, line)
        except BadRow as error:
            raise Unreadable(line, f"in the header, {error}. Rename one column.") from None
        except csv.Error as error:
            raise Unreadable(line, f"not valid CSV ({error}). {_QUOTING}") from None
        line += len(lines.end_row())


class _TooLong(Exception):
    pass


class _Lines(Iterator[str]):
    """A file's lines, for as long as the row that they belong to is within the limit."""

    def __init__(self, text: IO[str], head: str) -> None:
        self._text, self._head, self._size = text, head, 0
        self.row: list[str] = []

    def __next__(self) -> str:
        line, self._head = self._head or limited_line(self._text), ""
        if not line:
            raise StopIteration
        self.row.append(line)
        self._size += len(line)
        if self._size > MAX_ROW_CHARS:
            raise _TooLong
        return line

    def end_row(self) -> list[str]:
        row, self.row, self._size = self.row, [], 0
        return row


def _past_row(text: IO[str], start: str, delimiter: str, spaced: bool, line: int) -> int:
    """Read to the end of the row that begins with `start`, without holding it. Returns how many lines it has."""
    lines, quoted, just_closed, may_open = 0, False, False, True
    for chunk in chain([start], iter(lambda: text.readline(1 << 20), "")):
        for quotes_before, part in enumerate(chunk.split('"')):
            if quotes_before:
                # A doubled quote closes the cell and opens it again. One in the middle of a bare cell is text.
                quoted, just_closed = may_open and not quoted, quoted
            if part and not quoted:
                if just_closed and part[0] not in (delimiter, "\n"):
                    raise Unreadable(line, f"not valid CSV (a quote is left open). {_QUOTING}")
                if shown := part.rstrip(" ") if spaced else part:
                    just_closed, may_open = False, shown[-1] == delimiter
        lines += chunk.count("\n")
        if chunk.endswith("\n") and not quoted:
            break
    if quoted:
        raise Unreadable(line, f"not valid CSV (a quote is left open). {_QUOTING}")
    return lines


def _csv_row(names: list[str], cells: list[str]) -> Item:
    if any(map(rows.encoding_problem, cells)):
        return BadRow("the text is not UTF-8, or holds a NUL byte (save the file as CSV UTF-8)")
    if len(cells) < len(names) or any(cells[len(names) :]):
        header = ", ".join(names)[:80]
        first = f"the first line, taken as the header ({header})"
        return BadRow(f"the row has {len(cells)} cells, but {first}, has {len(names)}")
    if any(cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)):  # pandas' index has no name
        return BadRow("a cell lies in a column with no name (the first line must be the header, with no title above)")
    if cells == names:
        return BadRow("the header is repeated here")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
