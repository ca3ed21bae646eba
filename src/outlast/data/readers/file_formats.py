"""Opening a file of any file format and compression, and reading its rows as a stream."""

import bz2
import gzip
import io
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, Any

from outlast.data.readers.csv_rows import csv_table
from outlast.data.readers.decoding import TextReader
from outlast.data.readers.files import DataFile
from outlast.data.readers.json_rows import json_rows
from outlast.data.readers.parquet_rows import parquet_rows
from outlast.data.readers.rows import Item, ReadOptions, Record, UnreadableFile
from outlast.data.readers.tables import Table, table_records
from outlast.data.readers.text_pieces import text_file_records
from outlast.data.readers.xlsx_rows import xlsx_table
from outlast.errors import InputError
from outlast.system.scratch import temporary_file

_DEFAULT_OPTIONS = ReadOptions()
# The file formats whose columns are named by a header.
_TABLE_READERS: dict[str, Callable[[IO[bytes], ReadOptions], Table]] = {
    "csv": lambda stream, options: csv_table(TextReader(stream, options.encoding), options),
    "xlsx": xlsx_table,
}
_RECORD_READERS: dict[str, Callable[[IO[bytes], ReadOptions], Iterator[Record]]] = {
    "text": lambda stream, options: text_file_records(TextReader(stream, options.encoding)),
    "json": lambda stream, options: json_rows(TextReader(stream, options.encoding)),
    "parquet": parquet_rows,
}
# These are read from their end, which a decompressing stream cannot seek to.
_NEEDS_SEEKING = ("parquet", "xlsx")


def read_file(
    file: DataFile, key: str | None = None, options: ReadOptions = _DEFAULT_OPTIONS
) -> Iterator[tuple[int, Item, int]]:
    """Yield each row's line number, the row, and how many of the file's bytes have been read so far.

    `key` is the job setting that names the file, for errors.
    """
    for record, bytes_read in read_records(file, key, options):
        yield record.line, record.item, bytes_read


def read_records(file: DataFile, key: str | None, options: ReadOptions) -> Iterator[tuple[Record, int]]:
    """Yield each row's record, which has all its cells, and how many of the file's bytes have been read so far."""
    if file.file_format == "tokens":
        raise InputError(f"{file.name}: a token shard has no rows of text. Give a file of rows here.", key)
    if file.is_our_copy:
        options = replace(options, encoding=None)
    with open_data_file(file, key) as (raw, content):
        if file.file_format in _TABLE_READERS:
            records = table_records(_TABLE_READERS[file.file_format](content, options), options)
        else:
            records = _RECORD_READERS[file.file_format](content, options)
        for record in records:
            yield record, raw.tell()


def first_rows(file: DataFile, key: str | None, options: ReadOptions, count: int) -> list[list[str]]:
    """Return the cells of a table's first `count` rows, from its supposed header on. Other files give no rows."""
    if file.file_format not in _TABLE_READERS:
        return []
    with open_data_file(file, key) as (_, content):
        table = _TABLE_READERS[file.file_format](content, options)
        return [cells for _, cells in islice(table.rows, count) if isinstance(cells, list)]


@contextmanager
def open_data_file(file: DataFile, key: str | None) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Open a file, and yield two streams: its raw bytes, and its content with any compression undone.

    An error from reading either within the block becomes an `InputError` that names the file.
    """
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(file.checked.stream())
            content: IO[bytes] = raw
            if file.compression:
                content = stack.enter_context(_DECOMPRESSORS[file.compression](raw))
            if file.compression and file.file_format in _NEEDS_SEEKING:
                unpacked = stack.enter_context(temporary_file())
                shutil.copyfileobj(content, unpacked)
                content = unpacked
            yield raw, content
    except UnreadableFile as error:
        raise InputError(f"{file.place(error.line)}: {error.message}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{file.name}: {error}. The file is damaged, or is not what its name says.", key) from None


def _open_zstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, "r"), "zstd"))


def _open_zip(raw: IO[bytes]) -> IO[bytes]:
    """Open the only file in a zip archive."""
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"a .zip must hold one file, and this has {len(names)}")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise zipfile.BadZipFile("the .zip needs a password, or an unusual method") from None


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}
