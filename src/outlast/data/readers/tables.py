"""From the cells of a CSV file or a workbook to rows, under the names of the table's header."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from outlast.data.readers.headers import find_header, find_unexpected_header
from outlast.data.readers.rows import HAS_NUL, TOO_LONG, BadRow, ReadOptions, Record, UnreadableFile, repeated_names

TableRows = Iterator[tuple[int, list[str] | BadRow]]
"""The line number and the cells of each row that is not blank. A row over the size limit is a `BadRow`."""


class NoValue(str):
    """The text of a workbook's cell that shows an error, or holds a formula that was never calculated."""

    __slots__ = ()


class TableStart(NamedTuple):
    """Where a table begins among the first rows of its file."""

    row: int
    given_names: list[str] | None
    """The job's names for the columns, or None if that row is the table's header."""


class Table(NamedTuple):
    """The rows of a CSV file or a workbook, without any title above them."""

    rows: TableRows
    given_names: list[str] | None
    """The job's names for the columns, or None if the first of `rows` is the table's header."""


def find_table_start(sample: Sequence[Sequence[str]], options: ReadOptions) -> TableStart:
    """Find the header among a file's first rows. A file without one gets the names of `data.header`, if that is set."""
    if not options.header:
        return TableStart(find_header(sample, options.named_columns), None)
    header_row = find_unexpected_header(sample, options.header)
    if header_row is not None:
        return TableStart(header_row, None)
    # A file that is only to be answered may lack the last columns.
    width = max(map(len, sample), default=len(options.header))
    return TableStart(0, list(options.header[:width]))


def table_records(table: Table, options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row under the header. An empty cell becomes None."""
    names = table.given_names or _read_header(table.rows, options)
    repeated = repeated_names(names)
    origin_of_names = "data.header" if table.given_names else "the header"
    for line, cells in table.rows:
        if isinstance(cells, BadRow):
            yield Record(line, cells, None)
            continue
        problem = _row_problem(names, cells, origin_of_names, options)
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name and name not in repeated}
        yield Record(line, BadRow(problem) if problem else row, _named_cells(names, cells))


def _read_header(rows: TableRows, options: ReadOptions) -> list[str]:
    """Take the first row from `rows`, and return its cells as the names of the columns."""
    line, cells = next(rows, (1, []))
    if isinstance(cells, BadRow):
        raise UnreadableFile(line, f"in the header, {TOO_LONG}.")
    names = [cell.strip() for cell in cells]
    repeated = repeated_names(names)
    if repeated and options.needs_names:
        raise UnreadableFile(
            line,
            f"in the header, the name {repeated[0]!r} is given twice. Rename one column; or, if this line is a row, "
            "name the columns in data.header.",
        )
    return names


def _row_problem(names: list[str], cells: list[str], origin_of_names: str, options: ReadOptions) -> str | None:
    """Return why these cells do not make a row under the columns `names`, or None if they do."""
    if any("\0" in cell for cell in cells):
        return HAS_NUL
    if len(cells) < len(names) or any(cells[len(names) :]):
        return f"the row has {len(cells)} cells, but {origin_of_names} ({', '.join(names)[:80]}) has {len(names)}"
    if cells == names:
        return "the header is repeated here"
    is_past_index = False  # the columns of pandas' index come first, and have no names
    for name, cell in zip(names, cells, strict=False):
        if name:
            is_past_index = True
            if isinstance(cell, NoValue) and (not options.needs_value or options.needs_value(name)):
                return f"{name} has no value, but {cell[:40]} (mend or calculate it in a spreadsheet program)"
        elif cell and is_past_index and options.needs_names:
            return "a cell lies in a column with no name (name it in the header)"
    return None


def _named_cells(names: list[str], cells: list[str]) -> Iterable[tuple[str, str | None]]:
    """Pair each cell with its column's name. Cells past the header's end get no name, and are dropped if all empty."""
    has_extra_cells = any(cells[len(names) :])
    for name, cell in zip_longest(names, cells):
        if name is not None or has_extra_cells:
            yield name or "", cell or None
