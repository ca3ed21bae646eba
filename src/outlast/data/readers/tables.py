"""From the cells of a CSV file or a workbook to rows, under the names of its header."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from outlast.data.readers.headers import header_index, own_header_index
from outlast.data.readers.rows import HAS_NUL, TOO_LONG, BadRow, Item, ReadOptions, Record, Unreadable, repeated_names

Lines = Iterator[tuple[int, list[str] | BadRow]]
"""The cells of each row that is not blank, with its line. A row over the size limit has none."""


class NoValue(str):
    """A workbook's cell that shows an error, or holds a formula that was never calculated."""

    __slots__ = ()


class Start(NamedTuple):
    """Where a table begins among its first rows."""

    row: int
    names: list[str] | None
    """Those that the job gives. None if that row is the header."""


class Table(NamedTuple):
    lines: Lines
    """From its start, so without any title."""
    names: list[str] | None


def start_of(sample: Sequence[Sequence[str]], options: ReadOptions) -> Start:
    if not options.header:
        return Start(header_index(sample, options.named), None)
    own = own_header_index(sample, options.header)
    if own is not None:
        return Start(own, None)
    # A file that is only to be answered may lack the last columns.
    width = max(map(len, sample), default=len(options.header))
    return Start(0, list(options.header[:width]))


def table_records(table: Table, options: ReadOptions) -> Iterator[Record]:
    names = table.names or _header(table.lines, options)
    repeated = repeated_names(names)
    said = "data.header" if table.names else "the header"
    for line, cells in table.lines:
        if isinstance(cells, BadRow):
            yield Record(line, cells, None)
            continue
        problem = _problem(names, cells, said, options)
        row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name and name not in repeated}
        item: Item = BadRow(problem) if problem else row
        yield Record(line, item, _named_cells(names, cells))


def _header(lines: Lines, options: ReadOptions) -> list[str]:
    line, cells = next(lines, (1, []))
    if isinstance(cells, BadRow):
        raise Unreadable(line, f"in the header, {TOO_LONG}.")
    names = [cell.strip() for cell in cells]
    repeated = repeated_names(names)
    if repeated and options.needs_names:
        raise Unreadable(
            line,
            f"in the header, the name {repeated[0]!r} is given twice. Rename one column; or, if this line is a row, "
            "name the columns in data.header.",
        )
    return names


def _problem(names: list[str], cells: list[str], said: str, options: ReadOptions) -> str | None:
    if any("\0" in cell for cell in cells):
        return HAS_NUL
    if len(cells) < len(names) or any(cells[len(names) :]):
        return f"the row has {len(cells)} cells, but {said} ({', '.join(names)[:80]}) has {len(names)}"
    if cells == names:
        return "the header is repeated here"
    is_past_index = False  # the columns of pandas' index come first, and have no names
    for name, cell in zip(names, cells, strict=False):
        if isinstance(cell, NoValue) and name and (not options.is_needed or options.is_needed(name)):
            return f"{name} has no value, but {cell[:40]} (mend or calculate it in a spreadsheet program)"
        if cell and not name and is_past_index and options.needs_names:
            return "a cell lies in a column with no name (name it in the header)"
        is_past_index = is_past_index or bool(name)
    return None


def _named_cells(names: list[str], cells: list[str]) -> Iterable[tuple[str, str | None]]:
    """Cells past the header's end have no name."""
    for name, cell in zip_longest(names, cells):
        if name is not None or any(cells[len(names) :]):
            yield name or "", cell or None
