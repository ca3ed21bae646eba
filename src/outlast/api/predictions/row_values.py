"""Rows in memory as dicts of the user's own values, so that `predict` gives each cell back as it came."""

import re
from collections.abc import Iterable, Mapping

from outlast.api.arguments import rows_location
from outlast.job.stored.frames import UNNAMED_SERIES, Rows, dataset_rows, is_dataset, is_series
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json


def own_values(rows: Rows) -> list[Json]:
    """Return each row as a new dict, with the values that its own library gives: timestamps, NaN, bytes.

    A `ClassLabel` is its name, as the model's answer is. The rows are in the order in which `store_rows` writes them.
    """
    return [dict(row) for row in _iterate(rows)]


def _iterate(rows: Rows) -> Iterable[Mapping[str, object]]:
    """Return an iterable of the rows as mappings. A library's table is known by its methods, so none is imported."""
    if is_dataset(rows):
        return dataset_rows(rows, "rows")
    if is_series(rows):
        return (value if isinstance(value, Mapping) else {rows.name: value} for value in rows.to_list())
    if hasattr(rows, "iloc"):  # pandas
        index_columns = [name for name in rows.index.names if name is not None and name not in rows.columns]
        frame = rows.reset_index(level=index_columns) if index_columns else rows
        return frame.to_dict("records")
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True)
    if hasattr(rows, "to_pylist"):  # Arrow
        return rows.to_pylist()
    return rows


def text_column_of(state: RunState) -> str:
    """Return the column that a run's prompts come from, which is the name for texts that come without one."""
    data = state.job.get("data") or {}
    columns = data.get("columns") or {}
    formats = data.get("format") or {}
    for field in ("prompt", "instruction", "text"):
        if field in columns:
            return str(columns[field])
        if placeholder := re.search(r"(?<!\{)\{([^{}]+)\}", formats.get(field, "")):
            return placeholder[1]
    return "prompt" if state.metadata.converses else UNNAMED_SERIES


def as_table(rows: Rows, text_column: str) -> Rows:
    """Return `rows`, with texts that have no name as the column `text_column`, and a lazy Polars frame computed.

    Computing a lazy frame twice may give another order of rows.
    """
    if hasattr(rows, "collect_schema") and hasattr(rows, "collect"):
        return rows.collect()
    if is_series(rows):
        has_name = isinstance(rows.name, str) and rows.name
        return rows if has_name else rows.rename(text_column)
    if hasattr(rows, "tolist"):  # an array, as from `unique()`
        rows = rows.tolist()
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], str):
        return [{text_column: text} for text in rows]
    return rows


def store_for_answering(rows: Rows, is_written_back: bool) -> tuple[str, dict[str, str]]:
    """Store rows that are in memory. Return their path, and an error for each column that the stored rows lack.

    Such an error is due only if a prompt needs the column. Cells such as bytes are left out, unless the rows are to be
    written back to a file. One row of a pandas frame is a series, whose index has what were its columns.
    """
    absent_columns = {}

    def leave_out(column: str) -> bool:
        cause = f"rows: the column {column!r} holds values such as bytes or images, which the model cannot read"
        absent_columns[column] = f"{cause}. Drop the column, or turn it into text."
        return True

    path = rows_location(rows, "rows", None if is_written_back else leave_out)
    if is_series(rows) and hasattr(rows, "iloc"):
        for label in rows.index:
            if isinstance(label, str):
                cause = f"rows is a Series with {label!r} in its index, so it seems to be one row of a frame"
                absent_columns[label] = f"{cause}. Give a frame, as in frame.iloc[[0]]."
    return path, absent_columns
