"""Opening a file of any kind, and reading its rows as a stream."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, Any

from outlast.data.readers.csv_rows import csv_table
from outlast.data.readers.decoding import Text
from outlast.data.readers.files import DataFile
from outlast.data.readers.json_rows import json_rows
from outlast.data.readers.parquet_rows import parquet_rows
from outlast.data.readers.rows import HAS_NUL, Item, Piece, ReadOptions, Record, Unreadable
from outlast.data.readers.tables import Table, table_records
from outlast.data.readers.xlsx_rows import xlsx_table
from outlast.errors import InputError

PIECE_CHARS = 16 << 10
_NO_OPTIONS = ReadOptions()
_TABLES: dict[str, Callable[[IO[bytes], ReadOptions], Table]] = {
    "csv": lambda stream, options: csv_table(Text(stream, options.encoding), options),
    "xlsx": xlsx_table,
}
_OTHERS: dict[str, Callable[[IO[bytes], ReadOptions], Iterator[Record]]] = {
    "text": lambda stream, options: _text_file(Text(stream, options.encoding)),
    "json": lambda stream, options: json_rows(Text(stream, options.encoding)),
    "parquet": parquet_rows,
}
_READ_FROM_THE_END = ("parquet", "xlsx")


def read_file(
    file: DataFile, key: str | None = None, options: ReadOptions = _NO_OPTIONS
) -> Iterator[tuple[int, Item, int]]:
    """Each row's line, the row, and how many of the file's bytes have been read."""
    for record, bytes_read in read_records(file, key, options):
        yield record.line, record.item, bytes_read


def read_records(file: DataFile, key: str | None, options: ReadOptions) -> Iterator[tuple[Record, int]]:
    """Each row with all its cells, and how many of the file's bytes have been read."""
    if file.container == "tokens":
        raise InputError(f"{file.name}: a token shard has no rows of text. Give a file of rows here.", key)
    if file.is_dataset:
        options = replace(options, encoding=None)
    with opened(file, key) as (raw, stream):
        if file.container in _TABLES:
            records = table_records(_TABLES[file.container](stream, options), options)
        else:
            records = _OTHERS[file.container](stream, options)
        for record in records:
            yield record, raw.tell()


def first_rows(file: DataFile, key: str | None, options: ReadOptions, count: int) -> list[list[str]]:
    """The cells of a table's first rows, from the one that is taken for its header. Other files have none."""
    if file.container not in _TABLES:
        return []
    with opened(file, key) as (_, stream):
        lines = _TABLES[file.container](stream, options).lines
        return [cells for _, cells in islice(lines, count) if isinstance(cells, list)]


@contextmanager
def opened(file: DataFile, key: str | None) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file, and its content with any compression undone."""
    try:
        with ExitStack() as stack:
            stream: Any
            stream = raw = stack.enter_context(file.checked.stream())
            if file.compression:
                unpack: Any = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _unzstd, ".zip": _unzip}
                stream = stack.enter_context(unpack[file.compression](raw))
            if file.compression and file.container in _READ_FROM_THE_END:
                packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, stream)
            yield raw, stream
    except Unreadable as error:
        raise InputError(f"{file.place(error.line)}: {error.message}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{file.name}: {error}. The file is damaged, or is not what its name says.", key) from None


def _unzstd(raw: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(pyarrow.PythonFile(raw, "r"), "zstd"))


def _unzip(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise zipfile.BadZipFile(f"a .zip must hold one file, and this has {len(names)}")
    try:
        return archive.open(names[0])
    except RuntimeError:
        raise zipfile.BadZipFile("the .zip needs a password, or an unusual method") from None


# Between two words, or else at the start of a line: no tokenizer's token reaches across these.
_CUTS = (re.compile(r".*\w(?= \w)", re.S), re.compile(r".*\S\n(?=\S)", re.S))


def _pieces(read: Callable[[int], str]) -> Iterator[Piece]:
    buffer, context = "", ""
    while True:
        block = read(PIECE_CHARS)
        buffer += block
        last = len(block) < PIECE_CHARS
        cut = len(buffer) if last else next((found.end() for cut in _CUTS if (found := cut.match(buffer))), 0)
        if not cut and not last:
            if len(buffer) < 16 * PIECE_CHARS:
                continue
            cut = len(buffer)
        piece, buffer = buffer[:cut], buffer[cut:]
        yield Piece(piece, context, not context, last)
        if last:
            return
        context = piece[-2:]


def _text_file(text: Text) -> Iterator[Record]:
    line = 1
    for piece in _pieces(text.read):
        if "\0" in piece.text:
            line += piece.text.partition("\0")[0].count("\n")
            raise Unreadable(line, f"{HAS_NUL}. Remove it, or leave the file out if it is not text.")
        yield Record(line, piece, None)
        line += piece.text.count("\n")


def in_pieces(document: Piece) -> Iterator[Piece]:
    """A row's document, cut as a text file is if it is long."""
    if len(document.text) <= 16 * PIECE_CHARS:
        return iter([document])
    blocks = (document.text[at : at + PIECE_CHARS] for at in range(0, len(document.text), PIECE_CHARS))
    return _pieces(lambda _: next(blocks, ""))
