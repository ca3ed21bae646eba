"""The rows of a pandas or Polars frame, a `datasets.Dataset`, an Arrow table or a list of dicts, as JSON values.

None of those libraries is imported here: an object of theirs can exist only if its library is already loaded. A frame
is read back towards the file that it came from, undoing what its library did to fit the cells into columns. A cell's
stored form depends on its own value alone, so two splits of a frame agree, whichever library holds each.
"""

import array
import datetime
import decimal
import enum
import json
import math
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from outlast.errors import InputError
from outlast.job.stored.files import write_to_cache
from outlast.job.stored.nulls import without_nulls
from outlast.storage.records import Json

Rows: TypeAlias = Any
"""A pandas or Polars frame or series, a `datasets.Dataset`, an Arrow table, or a list of dicts."""

ColumnTest = Callable[[str], bool]

_BATCH_ROWS = 10_000
_LARGEST_EXACT_INTEGER = 2**53
_FLOAT32_DIGITS = 9
_MAX_DELIBERATE_DIGITS = 10
UNNAMED_SERIES = "text"
_FRAME_CLASSES = {
    "pandas": ("DataFrame", "Series"),
    "polars": ("DataFrame", "LazyFrame", "Series"),
    "pyarrow": ("Table", "RecordBatch"),
    "datasets": ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"),
}


class _UnstorableError(Exception):
    """A cell holds a value that JSON cannot, which the message names."""


def is_frame(value: object) -> bool:
    """Return whether `value` is a table of one of the libraries that this module knows."""
    return any(_is_instance(value, library, *classes) for library, classes in _FRAME_CLASSES.items())


def is_rows(value: object) -> bool:
    """Return whether `value` is a frame, or a list that begins with a dict."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return is_frame(value)


def is_dataset(value: object) -> bool:
    return _is_instance(value, "datasets", "Dataset")


def is_series(value: object) -> bool:
    return _is_instance(value, "pandas", "Series") or _is_instance(value, "polars", "Series")


def store_rows(rows: Rows, key: str, is_unread: ColumnTest | None = None) -> str:
    """Write rows to the cache as JSON Lines, and return the `stored://` path that names them.

    `key` is what errors call the rows: a setting such as `data.train`, or the name of an argument. A cell that JSON
    cannot hold is refused, unless `is_unread` is true of its column's name. It is then stored as empty.
    """
    return write_to_cache(_json_lines(rows, key, is_unread), ".jsonl").url


def _json_lines(rows: Rows, key: str, is_unread: ColumnTest | None) -> Iterator[bytes]:
    encoder = json.JSONEncoder(ensure_ascii=False)
    is_empty = True
    for row in json_rows_of(rows, key, is_unread):
        is_empty = False
        # Half of a surrogate pair becomes a JSON escape, which the reader reports as a bad row.
        yield f"{encoder.encode(row)}\n".encode(errors="backslashreplace")
    if is_empty:
        raise InputError(f"{key} has no rows. Check what filtered them.", key)


def json_rows_of(rows: Rows, key: str, is_unread: ColumnTest | None = None) -> Iterator[Json]:
    """Yield each row in order, as a dict of JSON values in which None stands for every kind of missing value."""
    for position, (row, is_from_arrow) in enumerate(_library_rows(rows, key)):
        if not isinstance(row, Mapping):
            raise InputError(f"{key}, position {position}: a row must be a dict, not {row!r:.60}.", key)
        converted = {}
        for column, cell in row.items():
            try:
                converted[str(column)] = _json_value(cell)
            except (_UnstorableError, RecursionError) as error:
                if is_unread and is_unread(str(column)):
                    converted[str(column)] = None
                    continue
                what = str(error) if isinstance(error, _UnstorableError) else "a value that is nested without end"
                raise InputError(
                    f"{key}, position {position}: the column {column!r} holds {what}, which cannot be stored. "
                    "Drop the column, or turn it into text, numbers, lists or dicts.",
                    key,
                ) from None
        if is_from_arrow and any(isinstance(cell, list | dict) for cell in converted.values()):
            converted = without_nulls(converted)
        yield converted


def _library_rows(rows: Rows, key: str) -> Iterator[tuple[object, bool]]:
    """Yield each row with its library's own values, and whether Arrow has filled its nested objects with nulls."""
    if _is_instance(rows, "pandas", "DataFrame", "Series"):
        return _pandas_rows(rows, key)
    if _is_instance(rows, "polars", "DataFrame", "LazyFrame", "Series"):
        return ((row, True) for row in _polars_rows(rows))
    if _is_instance(rows, "pyarrow", "Table", "RecordBatch"):
        return ((row, True) for row in _arrow_rows(rows, key))
    if is_frame(rows):
        return ((row, True) for row in dataset_rows(rows, key))
    return ((row, False) for row in rows)


def _pandas_rows(frame: Any, key: str) -> Iterator[tuple[object, bool]]:
    if is_series(frame):
        if len(frame) and isinstance(frame.iloc[0], Mapping):
            yield from ((row, _holds_array(row)) for row in frame)
            return
        frame = frame.to_frame(frame.name if isinstance(frame.name, str) else UNNAMED_SERIES)
    if frame.columns.nlevels > 1:
        raise InputError(f"{key}: the columns have {frame.columns.nlevels} levels. Give each column one name.", key)
    # A named index was a column until `set_index`. An unnamed one only numbers the rows.
    index_columns = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_columns:
        frame = frame.reset_index(level=index_columns)
    names = _distinct_names(frame.columns, key)
    columns = [frame.iloc[:, number] for number in range(len(names))]
    has_arrow_column = any(_is_instance(column.dtype, "pandas", "ArrowDtype") for column in columns)
    has_object_column = any(column.dtype == object for column in columns)
    for start in range(0, len(frame), _BATCH_ROWS):
        batch = [column.iloc[start : start + _BATCH_ROWS].tolist() for column in columns]
        for cells in zip(*batch, strict=True):
            row = dict(zip(names, cells, strict=True))
            yield row, has_arrow_column or (has_object_column and _holds_array(row))


def _holds_array(row: object) -> bool:
    """Return whether a row has a NumPy array for a cell, as pandas makes of each list that it reads from Parquet."""
    return isinstance(row, Mapping) and any(_is_instance(cell, "numpy", "ndarray") for cell in row.values())


def _polars_rows(frame: Any) -> Iterable[object]:
    if _is_instance(frame, "polars", "LazyFrame"):
        frame = frame.collect()
    if is_series(frame):
        if _is_instance(frame.dtype, "polars", "Struct"):
            frame = frame.struct.unnest()
        else:
            frame = frame.to_frame(frame.name or UNNAMED_SERIES)
    return frame.iter_rows(named=True)


def _arrow_rows(table: Any, key: str) -> Iterator[object]:
    _distinct_names(table.schema.names, key)
    for start in range(0, table.num_rows, _BATCH_ROWS):
        yield from table.slice(start, _BATCH_ROWS).to_pylist()


def dataset_rows(dataset: Any, key: str) -> Iterator[Json]:
    """Yield the rows of a `datasets.Dataset` with Python's own values, and with each `ClassLabel` as its name."""
    if isinstance(dataset, Mapping):
        splits = [str(name) for name in dataset]
        example = splits[0] if splits else "train"
        raise InputError(f"{key} has the splits {', '.join(splits)}. Choose one, as in dataset[{example!r}].", key)
    if not is_dataset(dataset):
        raise InputError(
            f"{key} is a streaming dataset, which may have no end. "
            "Give the rows that you want, as in list(dataset.take(10_000)).",
            key,
        )
    if dataset.format["type"] == "custom":  # The user's transform decides what a row is.
        yield from dataset
        return
    for row in dataset.with_format(None, columns=dataset.format["columns"]):
        yield _with_label_names(row, dataset.features)


def _with_label_names(value: Any, feature: Any) -> Any:
    """Return a dataset's value with the number of each `ClassLabel` replaced by its name, or by None for -1."""
    if value is None:
        return None
    if _is_instance(feature, "datasets", "ClassLabel"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(feature, dict) and isinstance(value, dict):
        return {name: _with_label_names(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(item, feature.feature) for item in value]
    return value


def _distinct_names(columns: Iterable[object], key: str) -> Sequence[str]:
    names = [str(column) for column in columns]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{key}: two columns have the name {repeated[0]!r}. Rename or drop one.", key)
    return names


def _json_value(value: Any) -> Any:
    """Return a cell as a JSON value. Times and decimals become the text that a file would hold."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return _json_number(float(value))
    if isinstance(value, Mapping):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if _is_pandas_missing(value):
        return None
    if _is_instance(value, "numpy", "datetime64", "timedelta64"):
        # At nanoseconds, NumPy would give an integer.
        return _json_value(value.astype(f"{value.dtype.kind}8[us]").item())
    if _is_instance(value, "numpy", "ndarray"):
        return _json_value(list(value) if value.dtype.kind in "mM" else value.tolist())
    if _is_instance(value, "numpy", "generic") or _is_instance(value, "torch", "Tensor"):
        return _json_value(value.tolist())
    if isinstance(value, enum.Enum):
        return _json_value(value.value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, datetime.datetime):
        return _timestamp_text(value)
    if isinstance(value, datetime.timedelta):  # pandas has a subclass, which it spells in another way.
        return str(datetime.timedelta(value.days, value.seconds, value.microseconds))
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if _is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise _UnstorableError(f"a value of type {type(value).__name__}")


def _json_number(number: float) -> int | float | None:
    """Return None for NaN, an integer for a whole number, and a float32 with its shortest digits.

    One gap or fraction turns a whole column of integers into floats. The libraries hand a float32 over as a Python
    float, so it is known by its value: it fits 32 bits exactly, and has many digits, as in 0.10000000149011612. A
    number such as 1000000.25 fits too, but was written that way.
    """
    if math.isnan(number):
        return None
    if number.is_integer() and abs(number) <= _LARGEST_EXACT_INTEGER:
        return int(number)
    if _as_float32(number) != number or _rounded(number, _MAX_DELIBERATE_DIGITS) == number:
        return number
    candidates = (_rounded(number, digits) for digits in range(1, _FLOAT32_DIGITS + 1))
    return next(candidate for candidate in candidates if _as_float32(candidate) == number)


def _as_float32(number: float) -> float:
    return array.array("f", [number])[0]


def _rounded(number: float, significant_digits: int) -> float:
    return float(f"{number:.{significant_digits}g}")


def _timestamp_text(timestamp: datetime.datetime) -> str:
    """Return a timestamp to the microsecond. One at midnight with no time zone is a date, as pandas holds dates so."""
    if timestamp.tzinfo is None and timestamp.time() == datetime.time.min:
        return str(timestamp.date())
    return datetime.datetime.isoformat(timestamp, " ")


def _is_pandas_missing(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _is_instance(value: object, library: str, *class_names: str) -> bool:
    """Return whether `value` is of one of a library's classes, without importing the library."""
    module = sys.modules.get(library)
    return module is not None and any(isinstance(value, getattr(module, name, ())) for name in class_names)
