"""CSV and TSV, as spreadsheets and pandas save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from outlast.data.readers.decoding import Text
from outlast.data.readers.headers import COMMON_NAMES, SAMPLE_ROWS, known_names
from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, ReadOptions, Unreadable
from outlast.data.readers.tab_quoting import TabQuoting, cells_of
from outlast.data.readers.tables import Lines, Table, start_of

_QUOTING = 'Put a cell that holds quotes or line breaks in quotes, and write each " in it as "".'
_DELIMITERS = ",\t;|"
_SAMPLE_CHARS = 1 << 17


class _Layout(NamedTuple):
    """A file's first rows, as one delimiter parts them."""

    delimiter: str
    title_lines: int
    names: list[str] | None
    fit: tuple[float, ...]
    """The delimiter with the greatest is the file's."""


def csv_table(text: Text, options: ReadOptions) -> Table:
    line = 1
    delimiters = _DELIMITERS
    stated = re.match(r'"?sep=(.)"?\n', text.peek(10))  # Excel's own first line
    if stated:
        delimiters = stated[1]
        text.read(stated.end())
        line += 1
    sample = text.peek(_SAMPLE_CHARS)
    csv.field_size_limit(max(MAX_ROW_CHARS, _SAMPLE_CHARS))
    layout = max((_layout(sample, delimiter, options) for delimiter in delimiters), key=lambda each: each.fit)
    for _ in range(layout.title_lines):
        text.readline(_SAMPLE_CHARS)
    # Where the header has a space after each comma, so do the rows. Elsewhere a leading space is the user's text.
    head = sample.split("\n")[layout.title_lines]
    spaced = head.count(layout.delimiter) == head.count(f"{layout.delimiter} ") > 0
    line += layout.title_lines
    if layout.delimiter != "\t":
        return Table(_lines(text, line, layout.delimiter, spaced), layout.names)
    quoting = TabQuoting(sample.split("\n", layout.title_lines)[-1], is_whole=len(sample) < _SAMPLE_CHARS)
    if quoting.is_used is False:
        return Table(_unquoted_lines(text, line, []), layout.names)
    return Table(_lines(text, line, "\t", spaced, quoting), layout.names)


def _layout(sample: str, delimiter: str, options: ReadOptions) -> _Layout:
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    lines_before = [0]
    for cells in islice(reader, SAMPLE_ROWS):
        rows.append(cells if "".join(cells).strip(" ,;\t") else [])
        lines_before.append(reader.line_num)
    if len(sample) == _SAMPLE_CHARS and len(rows) > 1:
        rows.pop()  # it may be cut off
    start = start_of(rows, options)
    first, *body = [cells for cells in rows[start.row :] if cells] or [[]]
    width = len(options.header) if start.names else len(first)
    known = 0 if start.names else known_names(first, COMMON_NAMES | {name.lower() for name in options.named})
    share = sum(len(cells) == width for cells in [first, *body]) / (1 + len(body)) if width > 1 else 0
    # Sentences hold commas, so a delimiter that does not part the first row must not win by the others.
    fit = (known, share > 0.5, share == 1, -start.row, len(first))
    return _Layout(delimiter, lines_before[start.row], start.names, fit)


def _lines(text: Text, line: int, delimiter: str, spaced: bool, quoting: TabQuoting | None = None) -> Lines:
    source = _Lines(text)
    reader = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if quoting and quoting.ends_at(source.row, cells, line):
                break
            if any(cell.strip() for cell in cells):
                yield line, cells
        except _TooLong:
            if quoting and len(source.row) > 1 and quoting.ends_at(source.row, None, line):
                break
            yield line, BadRow(TOO_LONG + ", or a quote in it is never closed" * (len(source.row) > 1))
            line += _past_row(text, "".join(source.end_row()), delimiter, spaced, line)
        except csv.Error as error:
            if quoting and quoting.ends_at(source.row, None, line):
                break
            raise Unreadable(line, f"not valid CSV ({error}). {_QUOTING}") from None
        line += len(source.end_row())
    yield from _unquoted_lines(text, line, source.row)


def _unquoted_lines(text: Text, line: int, read: list[str]) -> Lines:
    """Each line is a row, and a quote is text. `read` are the lines that have already been taken from the file."""
    for number, row in enumerate(chain(read, iter(lambda: text.readline(MAX_ROW_CHARS + 1), "")), line):
        if len(row) > MAX_ROW_CHARS:
            yield number, BadRow(TOO_LONG)
            while row and not row.endswith("\n"):
                row = text.readline(1 << 20)
        elif row.strip():
            yield number, cells_of(row)


class _TooLong(Exception):
    pass


class _Lines(Iterator[str]):
    """A file's lines, for as long as the row that they belong to is within the limit."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._size = 0
        self.row: list[str] = []

    def __next__(self) -> str:
        line = self._text.readline(MAX_ROW_CHARS + 1)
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


def _past_row(text: Text, start: str, delimiter: str, spaced: bool, line: int) -> int:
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
