"""JSON Lines, and JSON arrays of any length, as a stream of rows."""

import json
import re
from collections.abc import Iterator
from typing import Any, Self

from outlast.data.readers import rows
from outlast.data.readers.decoding import Text
from outlast.data.readers.rows import HAS_NUL, MAX_ROW_CHARS, TOO_LONG, BadRow, Record, Unreadable

MAX_DEPTH = 64
_TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"


class Written(float):
    """A JSON number that keeps its spelling, so that the answer 1.50 is not learned as 1.5."""

    __slots__ = ("text",)
    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_float=Written.parse, object_pairs_hook=rows.no_repeats)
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


def _json_row(line: int, text: str) -> Record:
    """A row that is no object has one cell, with no name: its text."""
    try:
        if "\0" in text:
            raise BadRow(HAS_NUL)
        row = parse_json(text)
        if not isinstance(row, dict):
            raise BadRow(f"a row must be a JSON object, not {text.strip()[:40]}")
    except BadRow as error:
        return Record(line, error, [("", text.strip())])
    return Record(line, row, row.items())


def json_rows(text: Text) -> Iterator[Record]:
    """The content decides, not the name: one object a line, or else an array or indented objects."""
    line = 1
    while (start := text.read(1)).isspace():
        line += start == "\n"
    first = start if start == "[" else start + text.readline(MAX_ROW_CHARS + 1)
    if first.strip() in ("[", "{"):
        yield from _json_values(text, first, line)
        return
    row, limit = first, MAX_ROW_CHARS + 1  # the first line's first character was read on its own
    while row:
        if len(row) > limit:
            yield Record(line, BadRow(TOO_LONG), None)
            while row and not row.endswith("\n"):
                row = text.readline(1 << 20)
        elif row.strip():
            yield _json_row(line, row)
        row, line, limit = text.readline(MAX_ROW_CHARS + 1), line + 1, MAX_ROW_CHARS


def _json_values(text: Text, buffer: str, line: int) -> Iterator[Record]:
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
                yield Record(line, BadRow(TOO_LONG), None)
                (buffer, line), at = _past_value(text, buffer[at:], line), 0
                continue
            line += buffer.count("\n", at, stop)
            raise Unreadable(line, f"not valid JSON ({cause}). Fix it: an array cannot be read past a fault.") from None
        yield _json_row(line, buffer[at:end]) if end - at <= MAX_ROW_CHARS else Record(line, BadRow(TOO_LONG), None)
        line, at = line + buffer.count("\n", at, end), end


def _past_value(text: Text, buffer: str, first_line: int) -> tuple[str, int]:
    """Pass over the value that `buffer` begins, without holding it. Returns what was read after it, and its line."""
    marks, line, depth, quoted = re.compile(r'\\.|["{}[\]]', re.S), first_line, 0, False
    while buffer:
        if (len(buffer) - len(buffer.rstrip("\\"))) % 2:  # an escape must not be cut in two
            buffer += text.read(1)
        for mark in marks.finditer(buffer):
            if mark[0] == '"':
                quoted = not quoted
            elif not quoted:
                depth += 1 if mark[0] in "{[" else -1
            if not quoted and not depth:
                return buffer[mark.end() :], line + buffer.count("\n", 0, mark.end())
        line, buffer = line + buffer.count("\n"), text.read(1 << 20)
    raise Unreadable(first_line, "the row has no end. The file may have been cut short.")
