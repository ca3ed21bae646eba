"""Reading CSV and TSV files, as spreadsheets and pandas save them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from outlast.data.readers.decoding import SKIP_CHARS, TextReader
from outlast.data.readers.headers import COMMON_NAMES, SAMPLE_ROWS, count_known_names
from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, ReadOptions, UnreadableFile
from outlast.data.readers.tab_quoting import TabQuoting, split_at_tabs
from outlast.data.readers.tables import Table, TableRows, find_table_start

_QUOTING_FIX = 'Put a cell that holds quotes or line breaks in quotes, and write each " in it as "".'
_DELIMITERS = ",\t;|"
_SAMPLE_CHARS = 1 << 17


class _Fit(NamedTuple):
    """How well a delimiter suits a file's first rows. Fits are compared field by field, and the greatest wins."""

    known_names: int
    most_rows_are_as_wide: bool
    all_rows_are_as_wide: bool
    minus_title_rows: int
    columns: int


class _Dialect(NamedTuple):
    """What a file's first rows look like when they are split at one delimiter."""

    delimiter: str
    title_lines: int
    """How many lines come before the table."""
    given_names: list[str] | None
    """The job's names for the columns, or None if the table has a header."""
    fit: _Fit


def csv_table(text: TextReader, options: ReadOptions) -> Table:
    """Detect a CSV file's delimiter, title and way of quoting from its start, and return its table."""
    line = 1
    delimiters = _DELIMITERS
    if stated := re.match(r'"?sep=(.)"?\n', text.peek(10)):  # Excel names the delimiter in a first line
        delimiters = stated[1]
        text.read(stated.end())
        line += 1
    sample = text.peek(_SAMPLE_CHARS)
    csv.field_size_limit(max(MAX_ROW_CHARS, _SAMPLE_CHARS))
    candidates = [_try_delimiter(sample, delimiter, options) for delimiter in delimiters]
    delimiter, title_lines, given_names, _ = max(candidates, key=lambda dialect: dialect.fit)
    for _ in range(title_lines):
        text.readline(_SAMPLE_CHARS)
    line += title_lines

    # Where the header has a space after each comma, so do the rows. Elsewhere a leading space is the user's text.
    header = sample.split("\n")[title_lines]
    skip_spaces = header.count(delimiter) == header.count(f"{delimiter} ") > 0
    if delimiter != "\t":
        return Table(_quoted_rows(text, line, delimiter, skip_spaces), given_names)
    quoting = TabQuoting(sample.split("\n", title_lines)[-1], is_whole_file=len(sample) < _SAMPLE_CHARS)
    if quoting.quotes_enclose_cells is False:
        return Table(_unquoted_rows(text, line, []), given_names)
    return Table(_quoted_rows(text, line, "\t", skip_spaces, quoting), given_names)


def _try_delimiter(sample: str, delimiter: str, options: ReadOptions) -> _Dialect:
    """Split the start of a file at `delimiter`, and rate how much the result looks like a table."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    lines_before_row = [0]
    for cells in islice(reader, SAMPLE_ROWS):
        is_blank = not "".join(cells).strip(" ,;\t")
        rows.append([] if is_blank else cells)
        lines_before_row.append(reader.line_num)
    if len(sample) == _SAMPLE_CHARS and len(rows) > 1:
        rows.pop()  # the end of the sample may have cut it off

    start = find_table_start(rows, options)
    table = [cells for cells in rows[start.row :] if cells] or [[]]
    if start.given_names:
        width = len(options.header)
        known_names = 0
    else:
        width = len(table[0])
        known_names = count_known_names(table[0], COMMON_NAMES | {name.lower() for name in options.named_columns})
    # Sentences hold commas, so a delimiter that does not split the first row must not win by the other rows.
    share_as_wide = sum(len(cells) == width for cells in table) / len(table) if width > 1 else 0
    fit = _Fit(known_names, share_as_wide > 0.5, share_as_wide == 1, -start.row, len(table[0]))
    return _Dialect(delimiter, lines_before_row[start.row], start.given_names, fit)


def _quoted_rows(
    text: TextReader, line: int, delimiter: str, skip_spaces: bool, tab_quoting: TabQuoting | None = None
) -> TableRows:
    """Yield the rows of a file in which quotes may enclose cells, starting at line number `line`.

    If `tab_quoting` finds at some row that the quotes are only text, the rest of the file is read that way.
    """
    lines = _RowLines(text)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=skip_spaces)

    def quotes_are_text(cells: list[str] | None) -> bool:
        return tab_quoting is not None and tab_quoting.finds_quotes_are_text(lines.of_row, cells, line)

    while True:
        try:
            cells = next(reader, None)
            if cells is None:
                return
            if quotes_are_text(cells):
                break
            if any(cell.strip() for cell in cells):
                yield line, cells
        except _RowTooLong:
            spans_lines = len(lines.of_row) > 1
            if spans_lines and quotes_are_text(None):
                break
            yield line, BadRow(f"{TOO_LONG}, or a quote in it is never closed" if spans_lines else TOO_LONG)
            line += _skip_row(text, "".join(lines.end_row()), delimiter, skip_spaces, line)
        except csv.Error as error:
            if quotes_are_text(None):
                break
            raise UnreadableFile(line, f"not valid CSV ({error}). {_QUOTING_FIX}") from None
        line += len(lines.end_row())
    yield from _unquoted_rows(text, line, lines.of_row)


def _unquoted_rows(text: TextReader, first_line: int, already_read: list[str]) -> TableRows:
    """Yield each line as a row of cells between tabs, taking quotes as text. The lines `already_read` come first."""
    remaining = iter(lambda: text.readline(MAX_ROW_CHARS + 1), "")
    for number, line in enumerate(chain(already_read, remaining), first_line):
        if len(line) > MAX_ROW_CHARS:
            yield number, BadRow(TOO_LONG)
            text.skip_rest_of_line(line)
        elif line.strip():
            yield number, split_at_tabs(line)


class _RowTooLong(Exception):
    pass


class _RowLines(Iterator[str]):
    """Feeds a file's lines to `csv.reader`, and raises `_RowTooLong` once the current row is over the size limit."""

    def __init__(self, text: TextReader) -> None:
        self._text = text
        self._row_chars = 0
        self.of_row: list[str] = []
        """The lines that have been read of the current row."""

    def __next__(self) -> str:
        line = self._text.readline(MAX_ROW_CHARS + 1)
        if not line:
            raise StopIteration
        self.of_row.append(line)
        self._row_chars += len(line)
        if self._row_chars > MAX_ROW_CHARS:
            raise _RowTooLong
        return line

    def end_row(self) -> list[str]:
        """Return the lines of the current row, and begin a new row."""
        lines = self.of_row
        self.of_row = []
        self._row_chars = 0
        return lines


def _skip_row(text: TextReader, start: str, delimiter: str, skip_spaces: bool, line: int) -> int:
    """Read to the end of the CSV row that begins with `start`, without keeping it. Return how many lines it has."""
    open_quote = UnreadableFile(line, f"not valid CSV (a quote is left open). {_QUOTING_FIX}")
    line_count = 0
    in_quotes = False
    just_closed = False
    quote_may_open = True
    for chunk in chain([start], iter(lambda: text.readline(SKIP_CHARS), "")):
        for quotes_before, part in enumerate(chunk.split('"')):
            if quotes_before:
                # A doubled quote closes the cell and opens it again. One in the middle of a bare cell is text.
                just_closed = in_quotes
                in_quotes = quote_may_open and not in_quotes
            if in_quotes or not part:
                continue
            if just_closed and part[0] not in (delimiter, "\n"):
                raise open_quote
            bare_text = part.rstrip(" ") if skip_spaces else part
            if bare_text:
                just_closed = False
                quote_may_open = bare_text[-1] == delimiter
        line_count += chunk.count("\n")
        if chunk.endswith("\n") and not in_quotes:
            break
    if in_quotes:
        raise open_quote
    return line_count
