"""Reading Excel workbooks, with each cell as the text that its user sees."""

import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from typing import IO, Any
from xml.parsers import expat

from outlast.data.readers.headers import SAMPLE_ROWS
from outlast.data.readers.rows import ReadOptions, UnreadableFile
from outlast.data.readers.tables import NoValue, Table, TableRows, find_table_start
from outlast.errors import OutlastError

# openpyxl's read-only workbooks, sheets and cells, which its type stubs do not tell from the writable ones.
_Workbook = Any
_Sheet = Any
_Cell = Any

_SIGNIFICANT_DIGITS = 15  # all that Excel keeps of a number
# A number format with a fixed number of places, such as `$#,##0.00`.
_FIXED_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#0,]*0)(?:\.(?P<places>0+))?(?P<after>[^#0?,.]*)")
# A number format that sets each digit in its place, such as `(000) 000-0000`.
_MASK_FORMAT = re.compile(r"[0() -]+")
# The parts of a number format that are no code for digits. The groups hold any text that they show.
_LITERAL = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]')


def xlsx_table(stream: IO[bytes], options: ReadOptions) -> Table:
    """Return the table on the one visible sheet that has data. A row's number on the sheet stands for its line."""
    rows = _sheet_rows(stream)
    sample = list(islice(rows, SAMPLE_ROWS))
    # A sheet stores no empty cells at the end of a row, so its rows are padded to the width that they show.
    sheet_width = max(map(len, sample), default=0)
    start = find_table_start([_padded(cells, sheet_width) for cells in sample], options)
    table_width = max(map(len, sample[start.row :]), default=0)

    def table_rows() -> TableRows:
        numbered = enumerate(chain(sample, rows), 1)
        for number, cells in islice(numbered, start.row, None):
            if any(cell.strip() for cell in cells):
                yield number, _padded(cells, table_width)

    return Table(table_rows(), start.given_names)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _sheet_rows(stream: IO[bytes]) -> Iterator[list[str]]:
    """Yield the cells of every row, blank rows too, of the one visible sheet that has data."""
    number = 1
    try:
        # Only the two together show a formula that has no value.
        values = _load_workbook(stream, with_formulas=False)
        formulas = _load_workbook(stream, with_formulas=True)
        name = _name_of_data_sheet(formulas)
        if name is None:
            return
        merged_cells = _MergedCells(formulas[name])
        for value_row, formula_row in zip(values[name].iter_rows(), formulas[name].iter_rows(), strict=True):
            cells = [_cell_text(cell, formula) for cell, formula in zip(value_row, formula_row, strict=True)]
            merged_cells.fill(number, cells)
            while cells and not cells[-1]:
                cells.pop()
            yield cells
            number += 1
    except (UnreadableFile, OutlastError, OSError):
        raise
    except Exception as error:  # the errors of a damaged workbook share no base class
        cause = f"not readable as a workbook ({str(error)[:120]})"
        raise UnreadableFile(number, f"{cause}. Save it again as .xlsx, with no password.") from None


def _load_workbook(stream: IO[bytes], with_formulas: bool) -> _Workbook:
    """Open a workbook for streaming. Its cells hold their formulas, or else the values last calculated for them."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=not with_formulas)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs state too small a size, which would hide rows
    return workbook


def _name_of_data_sheet(workbook: _Workbook) -> str | None:
    """Return the name of the visible sheet that has data, or None if none has. Several such sheets are refused."""
    names = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible" and _has_data(sheet)]
    if len(names) > 1:
        listed = ", ".join(repr(name) for name in names[:8])
        raise UnreadableFile(1, f"several sheets have data ({listed}). Hide or delete all but the one to read.")
    return names[0] if names else None


def _has_data(sheet: _Sheet) -> bool:
    values = chain.from_iterable(sheet.iter_rows(values_only=True))
    return any(value is not None and str(value).strip() for value in values)


class _MergedCells:
    """Copies a cell that is merged down a column into each row that it spans. The sheet stores it only in the first."""

    def __init__(self, sheet: _Sheet) -> None:
        self._by_first_row: dict[int, list[tuple[int, int]]] = {}
        """The column and the last row of each merged cell."""
        self._latest_by_column: dict[int, tuple[int, str]] = {}
        """The last row and the text of the latest merged cell that has begun in each column."""
        # A sheet that openpyxl streams does not list its merges, which come after its rows.
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._note_merge
        with sheet._get_source() as source:
            parser.ParseFile(source)

    def _note_merge(self, tag: str, attributes: dict[str, str]) -> None:
        """Record an element of the sheet's XML, if it merges cells within one column. A wider merge is a title."""
        if tag.endswith("mergeCell"):
            from openpyxl.utils import range_boundaries

            left, top, right, bottom = range_boundaries(attributes["ref"])
            if left and top and bottom and left == right:
                self._by_first_row.setdefault(top, []).append((left - 1, bottom))

    def fill(self, row_number: int, cells: list[str]) -> None:
        """Write into `cells` the text of each merged cell that spans the row. Must be called for every row, in order.

        A row that has no cell of its own stays blank.
        """
        for column, last_row in self._by_first_row.get(row_number, ()):
            self._latest_by_column[column] = (last_row, cells[column] if column < len(cells) else "")
        if not any(cells):
            return
        for column, (last_row, text) in self._latest_by_column.items():
            if row_number <= last_row:
                cells[:] = _padded(cells, column + 1)
                cells[column] = text


def _cell_text(cell: _Cell, formula_cell: _Cell) -> str:
    """Return the text that a cell shows. `formula_cell` is the same cell with any formula in place of its value."""
    value = cell.value
    if value is None:
        is_uncalculated = formula_cell.data_type == "f" and cell.data_type != "str"
        if is_uncalculated:
            return NoValue(getattr(formula_cell.value, "text", formula_cell.value))
        return ""
    if cell.data_type == "e":
        return NoValue(value)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format or "General")
    if isinstance(value, datetime.datetime):
        is_midnight = value.time() == datetime.time()
        shows_time = not is_midnight and bool(re.search("[hHsS]", _LITERAL.sub("", cell.number_format)))
        return value.isoformat(" ", "seconds") if shows_time else value.date().isoformat()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    # Excel stores a carriage return as _x000D_. As in a text file, every line break is read as \n.
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _number_text(value: float, number_format: str) -> str:
    """Write a number with the zeros, places, thousands, per cent sign and unit of its Excel format.

    A format that is not understood gives all the number's digits.
    """
    number = Decimal(value if isinstance(value, int) else f"{value:.{_SIGNIFICANT_DIGITS}g}")
    positive_format = number_format.partition(";")[0]
    pattern = _LITERAL.sub(lambda literal: "".join(filter(None, literal.groups())), positive_format)
    if fixed := _FIXED_FORMAT.fullmatch(pattern):
        return _fixed_point_text(number, fixed, is_percentage="%" in _LITERAL.sub("", positive_format))
    digit_count = pattern.count("0")
    if _MASK_FORMAT.fullmatch(pattern) and isinstance(value, int) and 0 <= value < 10**digit_count:
        digits = iter(f"{value:0{digit_count}}")
        return re.sub("0", lambda _: next(digits), pattern)
    return f"{number:f}"


def _fixed_point_text(number: Decimal, parts: re.Match[str], is_percentage: bool) -> str:
    """Write a number in a format such as `$#,##0.00`. `parts` is the format's match of `_FIXED_FORMAT`."""
    scaled = abs(number) * (100 if is_percentage else 1)
    grouping = "," if "," in parts["whole"] else ""
    places = len(parts["places"] or "")
    with localcontext(rounding=ROUND_HALF_UP):
        digits = f"{scaled:{grouping}.{places}f}"
    leading_zeros = "0" * (parts["whole"].count("0") - len(digits.partition(".")[0]))
    sign = "-" if number < 0 else ""
    return f"{sign}{parts['before']}{leading_zeros}{digits}{parts['after']}".strip()
