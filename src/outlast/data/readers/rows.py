"""What reading a file of any kind gives, and the limits that all kinds share."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_ROW_CHARS = 16 << 20
MAX_EXAMPLE_CHARS = 1 << 20
"""For what cannot be tokenized in pieces. The tokenizer needs some 300 bytes for each token."""
TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARS >> 20} Mi characters (split it, or save long text as .txt)"
HAS_NUL = "the text holds a NUL byte"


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


Item = dict[str, Any] | Piece | BadRow


@dataclass(frozen=True)
class ReadOptions:
    """What a job says of its files."""

    encoding: str | None = None
    """None where the user has no setting for it, and text must be UTF-8."""
    header: Sequence[str] = ()
    """The names of the columns of a table that has no header."""
    named: Sequence[str] = ()
    """The columns that the job reads, by which a header is known under a title."""
    needs_names: bool = True
    """Whether each column must have a name of its own. If not, the others are only among a record's cells."""
    is_needed: Callable[[str], bool] | None = None
    """Whether a column of a workbook must have a value. By default all must."""


class Record(NamedTuple):
    line: int
    item: Item
    cells: Iterable[tuple[str, Any]] | None
    """All that the file holds of the row, good or bad, to be taken once. A name may be empty or repeated.

    None for running text, and for a row over the size limit.
    """


def repeated_names(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if name and count > 1]


def no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        counts = Counter(name for name, _ in pairs)
        raise BadRow(f"the key {next(name for name in value if counts[name] > 1)!r} is given twice")
    return value


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each nested object every key that any row has, and fills in null where the row had none.

    A null that the row did have looks the same. Only a tool's schema can tell: a call has every required argument.
    """
    required = _required_arguments(row.get("tools") or row.get("functions"))

    def clean(value: Any, kept: Sequence[str] = ()) -> Any:
        if isinstance(value, list):
            return [clean(item) for item in value]
        if not isinstance(value, dict):
            return value
        needed = required.get(str(value.get("name")), ())
        return {
            name: clean(item, needed if name == "arguments" else ())
            for name, item in value.items()
            if item is not None or name in kept
        }

    return {name: clean(value) for name, value in row.items()}


def _required_arguments(tools: Any) -> dict[str, Sequence[str]]:
    """By the tool's name. Tools that are malformed have none here, and are refused where they are read."""
    try:
        listed = json.loads(tools) if isinstance(tools, str) else tools or []
        functions = [tool.get("function") or tool for tool in listed]
        return {each["name"]: list((each.get("parameters") or {}).get("required") or ()) for each in functions}
    except (ValueError, RecursionError, TypeError, AttributeError, KeyError):
        return {}
