"""Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import IO, Any

from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, Item, Unreadable, without_nulls

_MAX_ROW_BYTES = 4 * MAX_ROW_CHARS  # no character takes more than 4 bytes
_MAX_GROUP_BYTES = 4 * _MAX_ROW_BYTES


def parquet_rows(stream: IO[bytes]) -> Iterator[tuple[int, Item]]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in _bounded_batches(table):
            for item in [batch] if isinstance(batch, BadRow) else _rows(batch):
                number += 1
                yield number, item
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Unreadable(number + 1, f"not readable as Parquet ({str(error).rstrip('.')}). Write it again.") from None


def _bounded_batches(table: Any) -> Iterator[Any]:
    first = 1
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows, size = group.num_rows, group.total_byte_size
        # A page is unpacked whole, and may be all of its group.
        if size > max(_MAX_GROUP_BYTES, rows * _MAX_ROW_BYTES):
            if rows > 1:
                raise Unreadable(first, f"among this and the next {rows - 1:,} rows, {TOO_LONG}. Write the file again.")
            yield BadRow(TOO_LONG)
        else:
            # The mean says little: a long value that many rows share is stored once.
            batch_size = 256 if size < 1 << 18 else 8
            yield from table.iter_batches(batch_size, row_groups=[index], use_threads=False)
        first += rows


def _rows(batch: Any) -> Iterator[Item]:
    if batch.nbytes <= MAX_ROW_CHARS:
        yield from map(without_nulls, batch.to_pylist())
        return
    for index in range(batch.num_rows):
        alone = batch.slice(index, 1)
        row = alone.to_pylist()[0] if alone.nbytes <= 2 * _MAX_ROW_BYTES else None
        yield BadRow(TOO_LONG) if row is None or len(str(row)) > MAX_ROW_CHARS else without_nulls(row)
