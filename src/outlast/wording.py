"""Messages for Python's callers. A message is written once, for the command, and its flags become arguments here.

A public function whose messages may name a flag is decorated with `worded_for_python`. The `outlast` command calls the
same functions inside `as_command`, which leaves every message as it was written.
"""

import functools
import inspect
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from outlast.errors import OutlastError

P = ParamSpec("P")
R = TypeVar("R")
Parameters = Mapping[str, inspect.Parameter]

_IS_COMMAND: ContextVar[bool] = ContextVar("is_command", default=False)
_PARAMETERS: ContextVar[Parameters | None] = ContextVar("parameters", default=None)
"""The parameters of the public function that Python's caller is in, or None outside any."""

_SHELL_WORD = r"""(?:'[^']*'(?:"'"'[^']*')*|[\w@%+=:,./-]*[\w@%+=/-])"""
# After a flag, a plain word in lower case goes on with the sentence. Anything else is the flag's value.
_VALUE = r"[^\s,]*[\dA-Z/][^\s,]*?(?=[.,:;]?(?:\s|$))|[^\s,]+(?=:\s)"
# The first two alternatives match what must stay: the user's own quoted text, and a flag in a whole command.
_PIECE = re.compile(
    r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*")|outlast \w+ --[a-z-]+"""
    rf"|(?<![\w/-])--(?P<repeatable>column|format|set|ignore) {_SHELL_WORD}(?: --(?P=repeatable) {_SHELL_WORD})*"
    rf"|(?<![\w/-])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?: (?P<value>{_VALUE}))?"
)
_NUMBER = re.compile(r"[\d.]+(e\d+)?")


@contextmanager
def as_command() -> Iterator[None]:
    """Leave the block's messages as they were written, with their flags."""
    token = _IS_COMMAND.set(True)
    try:
        yield
    finally:
        _IS_COMMAND.reset(token)


def is_command() -> bool:
    """Return whether the `outlast` command is the caller, and not a user's Python."""
    return _IS_COMMAND.get()


def worded_for_python(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function's errors, and the notes that it passes through `worded`, name its own arguments."""
    parameters = inspect.signature(function).parameters

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_command() or _PARAMETERS.get() is not None:
            return function(*args, **kwargs)
        token = _PARAMETERS.set(parameters)
        try:
            return function(*args, **kwargs)
        except OutlastError as error:
            error.args = (worded(str(error)),)
            raise
        finally:
            _PARAMETERS.reset(token)

    return call


def worded(message: str) -> str:
    """Return a message in the terms of the public function that Python has called, or as it is under the command."""
    parameters = _PARAMETERS.get()
    if parameters is None:
        return message
    message = _PIECE.sub(lambda piece: _as_arguments(piece, parameters), message)
    message = re.sub(r"(?m)^( *)command line(?=[:,])", r"\1axes" if "axes" in parameters else r"\1overrides", message)
    if "job" not in parameters:
        message = message.replace("; it is relative to the job file", "")
    if "rows" in parameters:
        message = message.replace("Give the file the columns", "Give the rows the columns")
    return re.sub(r"\b([Rr]epeat (?:the|that)) command\b", r"\1 call", message)


def _as_arguments(piece: re.Match[str], parameters: Parameters) -> str:
    """Return the argument for a flag and its value. Any other piece of a message is returned as it is."""
    flag = piece["repeatable"] or piece["flag"]
    if not flag:
        return piece[0]
    name = "parent" if flag == "from" else flag.removeprefix("no-").replace("-", "_")
    if name not in parameters:
        return piece[0]
    if piece["repeatable"]:
        return _repeatable_argument(name, piece[0])
    value = piece["value"]
    if parameters[name].annotation in (bool, bool | None):
        argument = f"{name}={not flag.startswith('no-')}"
        return f"{argument} {value}" if value else argument
    if not value:
        return f"`{name}`"
    return f"{name}={value if _NUMBER.fullmatch(value) else _literal(value)}"


def _repeatable_argument(name: str, flags: str) -> str:
    """Return the one argument for a flag that may be given several times: a list of names, or a dict of fields."""
    values = shlex.split(flags)[1::2]
    if name == "ignore":
        return f"{name}={_literal(values)}"
    if not all("=" in value for value in values):  # The word after the flag only goes on with the sentence.
        return flags.replace(f"--{name}", f"`{name}`")
    by_field = defaultdict(list)
    for value in values:
        field, _, source = value.partition("=")
        by_field[field].append(source)
    fields = {field: sources[0] if len(sources) == 1 else sources for field, sources in by_field.items()}
    return f"{name}={_literal(fields)}"


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
