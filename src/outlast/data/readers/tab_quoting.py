"""Whether the quotes in a table with tabs enclose its cells, as pandas and Excel write it, or are text, as in GLUE."""

import csv
import io
from typing import NamedTuple

from outlast.data.readers.rows import UnreadableFile


def split_at_tabs(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


class _SampleRow(NamedTuple):
    lines: list[str]
    cells: list[str] | None
    """As a CSV parser splits the lines, or None if their quotes do not pair up."""


class TabQuoting:
    """Decides what the quotes of one tab-separated file mean: from `sample`, the file's start, or from a later row."""

    def __init__(self, sample: str, is_whole_file: bool) -> None:
        lines = list(io.StringIO(sample))
        names = split_at_tabs(lines[0]) if lines else []
        self._width = len(names)
        evidence = {self._evidence(row.lines, row.cells) for row in _sample_rows(lines, is_whole_file)}
        self.quotes_enclose_cells: bool | None = None
        """None until some row shows it."""
        if True in evidence or all(name.startswith('"') for name in names):
            self.quotes_enclose_cells = True
        elif False in evidence:
            self.quotes_enclose_cells = False

    def finds_quotes_are_text(self, lines: list[str], cells: list[str] | None, line: int) -> bool:
        """Take one more row into account, and return whether the file's quotes are now known to be plain text.

        The row has the text `lines`, and begins at line number `line`. `cells` is how a CSV parser splits it, or None
        if its quotes do not pair up. Raises `UnreadableFile` for a row of several lines that could be read either way.
        """
        if self.quotes_enclose_cells is None:
            self.quotes_enclose_cells = self._evidence(lines, cells)
        if self.quotes_enclose_cells is None and cells and len(lines) > 1:
            raise UnreadableFile(
                line,
                f"the quotes here and on line {line + len(lines) - 1} may enclose one cell, or be text in several "
                'rows. If they are text, put both cells in quotes, and write each " in them as "". If it is one cell, '
                "save the table with commas, or as JSON Lines.",
            )
        return self.quotes_enclose_cells is False

    def _evidence(self, lines: list[str], cells: list[str] | None) -> bool | None:
        """Return what one row shows about the program that wrote the file.

        The result is True if only a program that quotes cells would write the row, False if only one that does not
        would write it, and None if either might.
        """
        if not any('"' in line for line in lines):
            return None
        if cells is None:
            return False if self._is_whole_row(lines[0]) else None
        if len(lines) > 1:
            return None if self._is_whole_row(lines[0]) and self._is_whole_row(lines[-1]) else True
        raw_cells = split_at_tabs(lines[0])
        if len(raw_cells) != len(cells):
            return len(cells) == self._width
        if any('"' in raw and not raw.lstrip().startswith('"') for raw in raw_cells):
            return False
        has_escaped_quote = any(cell != raw and '"' in cell for cell, raw in zip(cells, raw_cells, strict=True))
        return True if has_escaped_quote else None

    def _is_whole_row(self, line: str) -> bool:
        """Return whether a line could be a row by itself. If it begins with a tab, it is more likely code in a cell."""
        return len(split_at_tabs(line)) == self._width and not line.startswith("\t")


def _sample_rows(lines: list[str], is_whole_file: bool) -> list[_SampleRow]:
    """Parse a file's first lines as quoted rows, up to and including the first row whose quotes do not pair up."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    rows: list[_SampleRow] = []
    start = 0
    try:
        for cells in reader:
            rows.append(_SampleRow(lines[start : reader.line_num], cells))
            start = reader.line_num
    except csv.Error:
        rows.append(_SampleRow(lines[start : reader.line_num], None))
    last_row_may_be_cut = not is_whole_file and reader.line_num == len(lines)
    return rows[:-1] if last_row_may_be_cut else rows
