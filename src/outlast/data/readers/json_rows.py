"""Reading JSON Lines, and JSON arrays of any length, as a stream of rows."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self

from outlast.data.readers.decoding import SKIP_CHARS, TextReader
from outlast.data.readers.rows import HAS_NUL, MAX_ROW_CHARS, TOO_LONG, BadRow, Record, UnreadableFile
from outlast.storage.records import Json

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"
_MIN_READ_CHARS = 1 << 18
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEPARATORS = re.compile(r"[\s,]+")
_ESCAPE_QUOTE_OR_BRACKET = re.compile(r'\\.|["{}[\]]', re.S)


class FloatWithText(float):
    """A JSON number that keeps its spelling as `text`, so that the answer 1.50 is not learned as 1.5."""

    __slots__ = ("text",)
    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def parse_json(text: str) -> Any:
    """Parse a row or a cell. Raises `BadRow` for invalid JSON, a repeated key, deep nesting or a lone surrogate."""
    try:
        value = json.loads(text, parse_float=FloatWithText.parse, object_pairs_hook=_object_with_unique_keys)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})") from None
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except ValueError:
        raise BadRow("a number has too many digits") from None
    may_be_too_deep = text.count("{") + text.count("[") > MAX_DEPTH
    if may_be_too_deep or re.search(r"\\u[dD]", text):
        _refuse_depth_and_surrogates(value)
    return value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = next(key for key in value if counts[key] > 1)
        raise BadRow(f"the key {repeated!r} is given twice")
    return value


def _refuse_depth_and_surrogates(value: Any) -> None:
    """Raise `BadRow` if a parsed value is nested too deeply, or if one of its strings holds a lone surrogate."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for item in level:
            if isinstance(item, str) and _SURROGATE.search(item):
                raise BadRow("a \\u escape is half of a surrogate pair, which is no character")
            if isinstance(item, dict):
                children += [*item, *item.values()]
            elif isinstance(item, list):
                children += item
        if not children:
            return
        level = children
    raise BadRow(_TOO_DEEP)


def json_rows(text: TextReader) -> Iterator[Record]:
    """Yield the rows of a JSON file: one object a line, or else an array or indented objects.

    The file's content decides between the two, not its name.
    """
    line = 1
    first_char = text.read(1)
    while first_char.isspace():
        line += first_char.count("\n")
        first_char = text.read(1)
    start = first_char if first_char == "[" else first_char + text.readline(MAX_ROW_CHARS + 1)
    if start.strip() in ("[", "{"):
        yield from _rows_across_lines(text, start, line)
    else:
        yield from _one_row_a_line(text, start, line)


def _record(line: int, text: str) -> Record:
    """Parse the text of one row. The record of a bad row has that text as its only cell, with no name."""
    try:
        if "\0" in text:
            raise BadRow(HAS_NUL)
        row = parse_json(text)
        if not isinstance(row, dict):
            raise BadRow(f"a row must be a JSON object, not {text.strip()[:40]}")
    except BadRow as error:
        return Record(line, error, [("", text.strip())])
    return Record(line, row, row.items())


def _one_row_a_line(text: TextReader, first_row: str, line: int) -> Iterator[Record]:
    """Yield the rows of JSON Lines. `first_row` has already been read, and has the line number `line`."""
    row = first_row
    limit = MAX_ROW_CHARS + 1  # the first line's first character was read on its own
    while row:
        if len(row) > limit:
            yield Record(line, BadRow(TOO_LONG), None)
            text.skip_rest_of_line(row)
        elif row.strip():
            yield _record(line, row)
        row = text.readline(MAX_ROW_CHARS + 1)
        line += 1
        limit = MAX_ROW_CHARS


def _rows_across_lines(text: TextReader, buffer: str, line: int) -> Iterator[Record]:
    """Yield the rows of a JSON array, or of objects that follow each other, holding only a part of the file at a time.

    `buffer` is the start of the file that has already been read, and begins at line number `line`.
    """
    decoder = json.JSONDecoder()
    position = 0
    in_array = False
    while True:
        if separators := _SEPARATORS.match(buffer, position):
            line += separators[0].count("\n")
            position = separators.end()
        if buffer.startswith("]" if in_array else "[", position):
            position += 1
            in_array = not in_array
            continue

        try:
            _, end = decoder.raw_decode(buffer, position)
        except RecursionError:
            raise UnreadableFile(line, f"{_TOO_DEEP}.") from None
        except ValueError as error:
            pending_chars = len(buffer) - position
            # The row may only be cut off by the buffer's end. Doubling keeps the work on a long row linear.
            more = text.read(max(_MIN_READ_CHARS, pending_chars)) if pending_chars <= MAX_ROW_CHARS else ""
            if more:
                buffer = buffer[position:] + more
            elif pending_chars:
                _require_oversized_row(error, buffer, position, line)
                yield Record(line, BadRow(TOO_LONG), None)
                buffer, line = _skip_value(text, buffer[position:], line)
            elif in_array:
                raise UnreadableFile(line, "the array has no closing ]. The file may have been cut short.") from None
            else:
                return
            position = 0
            continue

        if end - position <= MAX_ROW_CHARS:
            yield _record(line, buffer[position:end])
        else:
            yield Record(line, BadRow(TOO_LONG), None)
        line += buffer.count("\n", position, end)
        position = end


def _require_oversized_row(error: ValueError, buffer: str, start: int, line: int) -> None:
    """Raise `UnreadableFile`, unless the row at `start` failed to parse only because it is too long for `buffer`."""
    if isinstance(error, json.JSONDecodeError):
        position = error.pos
        cause = error.msg.removesuffix(" at")
    else:
        position = start
        cause = "a number is too long"
    is_cut_off = position > len(buffer) - 10 or cause.startswith("Unterminated")
    if not (is_cut_off and len(buffer) - start > MAX_ROW_CHARS):
        line += buffer.count("\n", start, position)
        raise UnreadableFile(line, f"not valid JSON ({cause}). Fix it: an array cannot be read past a fault.") from None


def _skip_value(text: TextReader, buffer: str, first_line: int) -> tuple[str, int]:
    """Read to the end of the JSON value that `buffer` begins, without keeping it.

    Return the text that was read beyond the value, and the line number at which that text begins.
    """
    line = first_line
    depth = 0
    in_string = False
    while buffer:
        trailing_backslashes = len(buffer) - len(buffer.rstrip("\\"))
        if trailing_backslashes % 2:  # an escape must not be cut in two
            buffer += text.read(1)
        for mark in _ESCAPE_QUOTE_OR_BRACKET.finditer(buffer):
            if mark[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += 1 if mark[0] in "{[" else -1
            if not in_string and not depth:
                return buffer[mark.end() :], line + buffer.count("\n", 0, mark.end())
        line += buffer.count("\n")
        buffer = text.read(SKIP_CHARS)
    raise UnreadableFile(first_line, "the row has no end. The file may have been cut short.")
