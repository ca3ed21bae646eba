"""Reading Parquet files, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from outlast.data.readers.rows import (
    MAX_ROW_CHARS,
    TOO_LONG,
    BadRow,
    NamedCell,
    ReadOptions,
    Record,
    UnreadableFile,
    repeated_names,
)
from outlast.job.stored.nulls import without_nulls

if TYPE_CHECKING:
    from pyarrow import RecordBatch
    from pyarrow.parquet import ParquetFile

_MAX_ROW_BYTES = 4 * MAX_ROW_CHARS  # no character takes more than 4 bytes
_MAX_GROUP_BYTES = 4 * _MAX_ROW_BYTES


def parquet_rows(stream: IO[bytes], options: ReadOptions) -> Iterator[Record]:
    """Yield the rows of a Parquet file. A row's number, from 1, stands for its line."""
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        repeated = repeated_names(file.schema_arrow.names)
        if repeated and options.needs_names:
            raise UnreadableFile(1, f"two columns have the name {repeated[0]!r}. Rename one.")
        for cells in _rows_of_file(file):
            number += 1
            if cells is None:
                yield Record(number, BadRow(TOO_LONG), None)
            else:
                row = {name: value for name, value in cells if name not in repeated}
                yield Record(number, without_nulls(row), cells)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        cause = str(error).rstrip(".")
        raise UnreadableFile(number + 1, f"not readable as Parquet ({cause}). Write it again.") from None


def _rows_of_file(file: "ParquetFile") -> Iterator[list[NamedCell] | None]:
    """Yield the cells of each row, or None for a row over the size limit. A huge row group is never unpacked."""
    first_row = 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        # A page is unpacked whole, and may be all of its group.
        if group.total_byte_size > max(_MAX_GROUP_BYTES, group.num_rows * _MAX_ROW_BYTES):
            if group.num_rows > 1:
                raise UnreadableFile(
                    first_row, f"among this and the next {group.num_rows - 1:,} rows, {TOO_LONG}. Write the file again."
                )
            yield None
        else:
            # The mean size of a row says little, because a long value that many rows share is stored once.
            batch_size = 256 if group.total_byte_size < 1 << 18 else 8
            for batch in file.iter_batches(batch_size, row_groups=[index], use_threads=False):
                yield from _rows_of_batch(batch)
        first_row += group.num_rows


def _rows_of_batch(batch: "RecordBatch") -> Iterator[list[NamedCell] | None]:
    """Yield the cells of each row, or None for a row over the size limit."""
    if batch.nbytes <= MAX_ROW_CHARS:
        yield from _as_python_rows(batch)
        return
    for index in range(batch.num_rows):
        row = batch.slice(index, 1)
        if row.nbytes > 2 * _MAX_ROW_BYTES:
            yield None
            continue
        (cells,) = _as_python_rows(row)
        yield cells if len(str(cells)) <= MAX_ROW_CHARS else None


def _as_python_rows(batch: "RecordBatch") -> list[list[NamedCell]]:
    names = batch.schema.names
    columns = [column.to_pylist() for column in batch.columns]
    return [list(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
