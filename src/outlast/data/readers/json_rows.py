"""JSON Lines, and JSON arrays of any length, as a stream of rows."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, Self

from outlast.data.readers import rows
from outlast.data.readers.rows import MAX_ROW_CHARS, TOO_LONG, BadRow, Item, Unreadable, limited_line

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


def _json_row(text: str) -> Item:
    try:
        if rows.encoding_problem(text):
            raise BadRow("the text is not UTF-8, or holds a NUL byte (save the file as UTF-8)")
        row = parse_json(text)
    except BadRow as error:
        return error
    return row if isinstance(row, dict) else BadRow(f"a row must be a JSON object, not {text.strip()[:40]}")


def json_rows(text: IO[str]) -> Iterator[tuple[int, Item]]:
    """The content decides, not the name: one object a line, or else an array or indented objects."""
    line = 1
    while (start := text.read(1)).isspace():
        line += start == "\n"
    first = start if start == "[" else start + limited_line(text)
    if "\0" in first:  # UTF-16, in which every row would be bad
        rows.require_utf8(first, line)
    if first.strip() in ("[", "{"):
        yield from _json_values(text, first, line)
        return
    row, limit = first, MAX_ROW_CHARS + 1  # the first line's first character was read on its own
    while row:
        if len(row) > limit:
            yield line, BadRow(TOO_LONG)
            while row and not row.endswith("\n"):
                row = text.readline(1 << 20)
        elif row.strip():
            yield line, _json_row(row)
        row, line, limit = limited_line(text), line + 1, MAX_ROW_CHARS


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
                yield line, BadRow(TOO_LONG)
                (buffer, line), at = _past_value(text, buffer[at:], line), 0
                continue
            line += buffer.count("\n", at, stop)
            raise Unreadable(line, f"not valid JSON ({cause}). Fix it: an array cannot be read past a fault.") from None
        yield line, _json_row(buffer[at:end]) if end - at <= MAX_ROW_CHARS else BadRow(TOO_LONG)
        line, at = line + buffer.count("\n", at, end), end


def _past_value(text: IO[str], buffer: str, first_line: int) -> tuple[str, int]:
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
