"""Rows in memory as dicts of the user's own values, so that `predict` gives each cell back as it came."""

from collections.abc import Iterable, Mapping

from outlast.job.stored.frames import Rows, is_series
from outlast.storage.records import Json


def own_values(rows: Rows) -> list[Json]:
    """Return each row as a new dict, with the values that its own library gives: timestamps, NaN, label numbers.

    The rows are in the order in which `store_rows` writes them.
    """
    return [dict(row) for row in _iterate(rows)]


def _iterate(rows: Rows) -> Iterable[Mapping[str, object]]:
    """Return an iterable of the rows as mappings. A library's table is known by its methods, so none is imported."""
    if is_series(rows):
        name = rows.name if isinstance(rows.name, str) and rows.name else "text"
        return (value if isinstance(value, Mapping) else {name: value} for value in rows.to_list())
    if hasattr(rows, "iloc"):  # pandas
        index_columns = [name for name in rows.index.names if name is not None and name not in rows.columns]
        frame = rows.reset_index(level=index_columns) if index_columns else rows
        return frame.to_dict("records")
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True)
    if hasattr(rows, "to_pylist"):  # Arrow
        return rows.to_pylist()
    return rows


def collected(rows: Rows) -> Rows:
    """Return a lazy Polars frame as a computed one, since computing it twice may give another order of rows."""
    return rows.collect() if hasattr(rows, "collect_schema") and hasattr(rows, "collect") else rows
