"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

from outlast.data.readers import rows
from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, ReadOptions, Record, Unreadable

Cells = list[tuple[str, Any]]

_MAX_ROW_BYTES = 4 * MAX_ROW_CHARS  # no character takes more than 4 bytes
_MAX_GROUP_BYTES = 4 * _MAX_ROW_BYTES


def parquet_rows(stream: IO[bytes], options: ReadOptions) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        repeated = rows.repeated_names(table.schema_arrow.names)
        if repeated and options.needs_names:
            raise Unreadable(1, f"two columns have the name {repeated[0]!r}. Rename one.")
        for cells in _bounded_rows(table):
            number += 1
            if cells is None:
                yield Record(number, BadRow(TOO_LONG), None)
            else:
                row = {name: value for name, value in cells if name not in repeated}
                yield Record(number, rows.without_nulls(row), cells)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Unreadable(number + 1, f"not readable as Parquet ({str(error).rstrip('.')}). Write it again.") from None


def _bounded_rows(table: Any) -> Iterator[Cells | None]:
    """None stands for a row over the size limit."""
    first = 1
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        count, size = group.num_rows, group.total_byte_size
        # A page is unpacked whole, and may be all of its group.
        if size > max(_MAX_GROUP_BYTES, count * _MAX_ROW_BYTES):
            if count > 1:
                raise Unreadable(
                    first, f"among this and the next {count - 1:,} rows, {TOO_LONG}. Write the file again."
                )
            yield None
        else:
            # The mean says little: a long value that many rows share is stored once.
            batch_size = 256 if size < 1 << 18 else 8
            for batch in table.iter_batches(batch_size, row_groups=[index], use_threads=False):
                yield from _rows(batch)
        first += count


def _rows(batch: Any) -> Iterator[Cells | None]:
    if batch.nbytes <= MAX_ROW_CHARS:
        yield from _cells(batch)
        return
    for index in range(batch.num_rows):
        alone = batch.slice(index, 1)
        cells = _cells(alone)[0] if alone.nbytes <= 2 * _MAX_ROW_BYTES else None
        yield None if len(str(cells)) > MAX_ROW_CHARS else cells


def _cells(batch: Any) -> list[Cells]:
    names = batch.schema.names
    columns = [column.to_pylist() for column in batch.columns]
    return [list(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
