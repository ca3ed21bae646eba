"""Reading rows from files, as a stream."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, Self

from outlast.errors import InputError
from outlast.training.data.files import DataFile

MAX_ROW_CHARS = 16 << 20
MAX_DEPTH = 64
PIECE_CHARS = 16 << 10

_TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS >> 20} Mi characters"
_TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"
_NOT_UTF8 = re.compile("[\ud800-\udfff]|\0")


class BadRow(Exception):
    """One row cannot be used, and the rows after it still can."""


class Unreadable(Exception):
    """The file cannot be read past this line."""

    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


@dataclass(frozen=True)
class Piece:
    """Part of a document. Tokenized after `context`, the text just before it, it gives the whole document's tokens."""

    text: str
    context: str = ""
    first: bool = True
    last: bool = True


class Written(float):
    """A JSON number that keeps its spelling, so that the answer 1.50 is not learned as 1.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


Item = dict[str, Any] | Piece | BadRow


def read_file(file: DataFile, key: str | None = None) -> Iterator[tuple[int, Item, int]]:
    """Each row's line, the row, and how many of the file's bytes have been read."""
    if file.container == "tokens":
        raise InputError(f"{file.name}: a token shard has no rows of text. Give a file of rows here.", key)
    with opened(file, key) as (raw, stream):
        if file.container == "parquet":
            items = _parquet_rows(stream)
        else:
            # Bytes that are not UTF-8 become lone surrogates, so that the error can name their line.
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
            items = {"text": _text_pieces, "json": _json_rows, "csv": _csv_rows}[file.container](text)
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
            stream = raw = stack.enter_context(file.path.open("rb"))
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


def _encoding_problem(text: str) -> re.Match[str] | None:
    return _NOT_UTF8.search(text) if not text.isascii() or "\0" in text else None


def _require_utf8(text: str, first_line: int) -> None:
    if problem := _encoding_problem(text):
        line = first_line + text.count("\n", 0, problem.start())
        raise Unreadable(line, "the text is not UTF-8, or holds a NUL byte. Save the file as UTF-8.")


# Between two words, or else at the start of a line: no tokenizer's token reaches across these.
_CUTS = (re.compile(r".*\w(?= \w)", re.S), re.compile(r".*\S\n(?=\S)", re.S))


def _text_pieces(text: IO[str]) -> Iterator[tuple[int, Item]]:
    line, buffer, context = 1, "", ""
    while True:
        block = text.read(PIECE_CHARS)
        buffer += block
        last = len(block) < PIECE_CHARS
        cut = len(buffer) if last else next((found.end() for cut in _CUTS if (found := cut.match(buffer))), 0)
        if not cut and not last:
            if len(buffer) < 16 * PIECE_CHARS:
                continue
            cut = len(buffer)
        piece, buffer = buffer[:cut], buffer[cut:]
        _require_utf8(piece, line)
        yield line, Piece(piece, context, not context, last)
        if last:
            return
        line, context = line + piece.count("\n"), piece[-2:]


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise BadRow(f"the key {next(name for name in value if names.count(name) > 1)!r} is given twice")
    return value


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_float=Written.parse, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from None
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError:
        raise BadRow("a number has too many digits") from None
    if text.count("{") + text.count("[") > MAX_DEPTH or re.search(r"\\u[dD]", text):
        _check_values(value)
    return value


def _check_values(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(isinstance(item, str) and re.search("[\ud800-\udfff]", item) for item in level):
            raise BadRow("a \\u escape is half of a surrogate pair, which is no character")
        lists = ([*item, *item.values()] if isinstance(item, dict) else item for item in level)
        if not (level := [child for item in lists if isinstance(item, list) for child in item]):
            return
    raise BadRow(_TOO_DEEP)


def _json_row(text: str) -> Item:
    try:
        if _encoding_problem(text):
            raise BadRow("the text is not UTF-8, or holds a NUL byte (save the file as UTF-8)")
        row = parse_json(text)
    except BadRow as error:
        return error
    return row if isinstance(row, dict) else BadRow(f"a row must be a JSON object, not {text.strip()[:40]}")


def _lines(text: IO[str], line: int = 1) -> Iterator[str]:
    while found := text.readline(MAX_ROW_CHARS + 1):
        if len(found) > MAX_ROW_CHARS:
            raise Unreadable(line, f"{_TOO_LONG}. Split it, or save long text as .txt.")
        yield found
        line += 1


def _json_rows(text: IO[str]) -> Iterator[tuple[int, Item]]:
    """The content decides, not the name: one object a line, or else an array or indented objects."""
    line = 1
    while (start := text.read(1)).isspace():
        line += start == "\n"
    first = start if start == "[" else start + next(_lines(text, line), "")
    if "\0" in first:  # UTF-16, in which every row would be bad
        _require_utf8(first, line)
    if first.strip() in ("[", "{"):
        yield from _json_values(text, first, line)
        return
    for number, row in enumerate(chain([first], _lines(text, line + 1)), line):
        if row.strip():
            yield number, _json_row(row)


def _json_values(text: IO[str], buffer: str, line: int) -> Iterator[tuple[int, Item]]:
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    at, in_array = 0, False
    while True:
        start = gap.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            end = decoder.raw_decode(buffer, at)[1]
        except RecursionError:
            raise Unreadable(line, f"{_TOO_DEEP}.") from None
        except ValueError as error:
            # The row may only be cut off by the buffer's end. Doubling keeps the work on a long row linear.
            more = text.read(max(1 << 18, len(buffer) - at)) if len(buffer) - at <= MAX_ROW_CHARS else ""
            if more:
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and not in_array:
                return
            if at == len(buffer):
                raise Unreadable(line, "the array has no closing ]. The file may have been cut short.") from None
            stop, cause = getattr(error, "pos", at), getattr(error, "msg", "a number is too long").removesuffix(" at")
            if len(buffer) - at > MAX_ROW_CHARS and (stop > len(buffer) - 10 or cause.startswith("Unterminated")):
                raise Unreadable(line, f"{_TOO_LONG}. Split it, or save long text as .txt.") from None
            line += buffer.count("\n", at, stop)
            raise Unreadable(line, f"not valid JSON ({cause}). Fix it: an array cannot be read past a fault.") from None
        yield line, _json_row(buffer[at:end]) if end - at <= MAX_ROW_CHARS else BadRow(_TOO_LONG)
        line, at = line + buffer.count("\n", at, end), end


def _csv_rows(text: IO[str]) -> Iterator[tuple[int, Item]]:
    lines = _lines(text)
    before, head = next(((index, line) for index, line in enumerate(lines) if line.strip(" ,;\t\n")), (0, ""))
    _require_utf8(head, before + 1)
    delimiter = max(",\t;|", key=head.count)
    if stated := re.fullmatch(r'"?sep=(.)"?\n', head):  # Excel's own first line
        delimiter, head = stated[1], "\n"
    csv.field_size_limit(MAX_ROW_CHARS)
    # Where the header has a space after each comma, so do the rows. Elsewhere a leading space is the user's text.
    spaced = head.count(delimiter) == head.count(f"{delimiter} ") > 0
    reader = csv.reader(chain([head], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    names: list[str] = []
    line = before + 1
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not names:
                names = [cell.strip() for cell in cells]
                _no_repeats([(name, None) for name in names if name])
            else:
                yield line, _csv_row(names, cells)
            line = before + reader.line_num + 1
    except BadRow as error:
        raise Unreadable(line, f"in the header, {error}. Rename one column.") from None
    except csv.Error as error:
        fix = 'Put a cell that holds quotes or line breaks in quotes, and write each " in it as "".'
        raise Unreadable(line, f"not valid CSV ({error}). {fix}") from None


def _csv_row(names: list[str], cells: list[str]) -> Item:
    if any(map(_encoding_problem, cells)):
        return BadRow("the text is not UTF-8, or holds a NUL byte (save the file as CSV UTF-8)")
    if len(cells) < len(names) or any(cells[len(names) :]):
        header = ", ".join(names)[:80]
        return BadRow(
            f"the row has {len(cells)} cells, but the first line, taken as the header ({header}), has {len(names)}"
        )
    if any(cell and not name for name, cell in zip(names[1:], cells[1:], strict=False)):  # pandas' index has no name
        return BadRow("a cell lies in a column with no name (the first line must be the header, with no title above)")
    if cells == names:
        return BadRow("the header is repeated here")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _parquet_rows(stream: IO[bytes]) -> Iterator[tuple[int, Item]]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                long = batch.nbytes > MAX_ROW_CHARS and len(str(row)) > MAX_ROW_CHARS
                yield number, BadRow(_TOO_LONG) if long else without_nulls(row)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Unreadable(number + 1, f"not readable as Parquet ({str(error).rstrip('.')}). Write it again.") from None


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object every key that any row has. Those that it made up are null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: clean(item) for name, item in value.items() if item is not None}
        return [clean(item) for item in value] if isinstance(value, list) else value

    return {name: clean(value) for name, value in row.items()}
