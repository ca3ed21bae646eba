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
from typing import IO, Any

from outlast.data.readers.csv_rows import csv_rows
from outlast.data.readers.files import DataFile
from outlast.data.readers.json_rows import json_rows
from outlast.data.readers.parquet_rows import parquet_rows
from outlast.data.readers.rows import Item, Piece, Unreadable, require_utf8
from outlast.errors import InputError

PIECE_CHARS = 16 << 10


def read_file(file: DataFile, key: str | None = None) -> Iterator[tuple[int, Item, int]]:
    """Each row's line, the row, and how many of the file's bytes have been read."""
    if file.container == "tokens":
        raise InputError(f"{file.name}: a token shard has no rows of text. Give a file of rows here.", key)
    with opened(file, key) as (raw, stream):
        if file.container == "parquet":
            items = parquet_rows(stream)
        else:
            # Bytes that are not UTF-8 become lone surrogates, so that the error can name their line.
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
            readers: Any = {"text": _text_file, "json": json_rows, "csv": csv_rows}
            items = readers[file.container](text)
        try:
            for line, item in items:
                yield line, item, raw.tell()
        except Unreadable as error:
            raise InputError(f"{file.place(error.line)}: {error.message}") from None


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
            if file.compression and file.container == "parquet":  # which is read from its end
                packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, stream)
            yield raw, stream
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


def _text_file(text: IO[str]) -> Iterator[tuple[int, Item]]:
    line = 1
    for piece in _pieces(text.read):
        require_utf8(piece.text, line)
        yield line, piece
        line += piece.text.count("\n")


def in_pieces(document: Piece) -> Iterator[Piece]:
    """A row's document, cut as a text file is if it is long."""
    if len(document.text) <= 16 * PIECE_CHARS:
        return iter([document])
    blocks = (document.text[at : at + PIECE_CHARS] for at in range(0, len(document.text), PIECE_CHARS))
    return _pieces(lambda _: next(blocks, ""))
