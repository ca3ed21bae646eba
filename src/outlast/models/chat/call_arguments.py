"""The ways in which chat templates write a tool call's arguments: as JSON or nearly so, as Python, or between tags."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from outlast.models.chat.response_parser import shared_length_before_tag
from outlast.storage.records import Json

_TEXT_KEY = "Zq7a7qZ"
_TEXT = "Zq7text7qZ"
_NUMBER_KEY = "Zq7b7qZ"
_NUMBER = 7777777
_JSON_WORDS = {"true": True, "false": False, "null": None}


class Style(Protocol):
    def read(self, text: str, start: int, schema: Json) -> tuple[Json, int]:
        """Read the arguments that follow a tool's name at `start`. Return them and their end, or raise ValueError."""


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object, as in `[ARGS]{"port": "Hull"}`."""

    after_name: str

    def read(self, text: str, start: int, schema: Json) -> tuple[Json, int]:
        return _json_object(text, _after(loose(self.after_name), text, start))


@dataclass(frozen=True)
class QuotedArguments:
    """Like JSON, with bare keys and a quotation mark of the template's own, as in `{port:<|"|>Hull<|"|>}`."""

    quote: str

    def read(self, text: str, start: int, schema: Json) -> tuple[Json, int]:
        quote = re.escape(self.quote)
        piece = re.compile(rf"{quote}(?P<string>.*?){quote}|(?P<key>[\w.-]+)(?=\s*:)|.", re.S)
        as_json = ""
        depth = 0
        for found in piece.finditer(text, start):
            as_json += json.dumps(found[found.lastgroup]) if found.lastgroup else found[0]
            depth += (found[0] == "{") - (found[0] == "}")
            if not depth:
                return _json_object(as_json, 0)[0], found.end()
        raise ValueError("the arguments do not end")


@dataclass(frozen=True)
class PythonArguments:
    """Keywords of a call in Python, as in `(port='Hull')`. Nothing is run."""

    def read(self, text: str, start: int, schema: Json) -> tuple[Json, int]:
        for closing in re.compile(r"\)").finditer(text, start):
            with suppress(SyntaxError):
                call = ast.parse(f"tool{text[start : closing.end()]}", mode="eval").body
                if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                    break
                return {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}, closing.end()
        raise ValueError("these are no keyword arguments")


@dataclass(frozen=True)
class TaggedArguments:
    """Each key and value between tags, as in `<parameter=port>Hull</parameter>`. A string is written bare."""

    after_name: str
    before_key: str
    before_string: str
    before_other: str
    after_value: str

    def read(self, text: str, start: int, schema: Json) -> tuple[Json, int]:
        # One line break beside a value is the format's. Any other white space there is the value's own.
        openings = "|".join(_with_optional_breaks(opening) for opening in (self.before_string, self.before_other))
        closing = _with_optional_breaks(self.after_value)
        pair = re.compile(rf"{loose(self.before_key)}([^\n<>]+?)({openings})(.*?){closing}", re.S)
        end = _after(loose(self.after_name), text, start)
        arguments = {}
        while found := pair.match(text, end):
            key, opening, value = found.groups()
            if self.before_string != self.before_other:
                is_string = opening.strip() == self.before_string.strip()
            else:
                is_string = _takes_as_string(schema.get("properties", {}).get(key, {}), value)
            arguments[key] = value if is_string else _typed(value)
            end = found.end()
        return arguments, end


def styles_for(written: Callable[[Json], str]) -> Iterator[Style]:
    """Yield the styles that a template may have. `written` gives what follows a tool's name for some arguments."""
    sample = written({_TEXT_KEY: _TEXT, _NUMBER_KEY: _NUMBER})
    pieces = re.split(f"{_TEXT_KEY}|{_TEXT}|{_NUMBER_KEY}|{_NUMBER}", sample)
    if len(pieces) != 5:
        return
    first_key, before_string, second_key, before_other, ending = pieces
    yield JsonArguments(first_key.rpartition("{")[0])
    yield PythonArguments()
    if quote := before_string.removeprefix(before_other):
        yield QuotedArguments(quote)
    after_value = second_key[: shared_length_before_tag(second_key, ending)].rstrip()
    before_key = second_key[len(after_value) :].lstrip()
    if after_value and first_key.endswith(before_key):
        yield TaggedArguments(first_key.removesuffix(before_key), before_key, before_string, before_other, after_value)


def loose(literal: str) -> str:
    """Return a pattern for a format's fixed text, in which a model may space the words and JSON's marks otherwise."""
    return (
        r"\s*" + r"\s*".join(map(re.escape, re.findall(r"[{},:]|[^\s{},:]+", literal))) + r"\s*" * bool(literal.strip())
    )


def _with_optional_breaks(literal: str) -> str:
    return r"\n?".join(map(re.escape, literal.split("\n")))


def _after(pattern: str, text: str, start: int) -> int:
    found = re.compile(pattern).match(text, start)
    if not found:
        raise ValueError("the arguments do not follow the name")
    return found.end()


def _json_object(text: str, start: int) -> tuple[Json, int]:
    value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError("the arguments are no object")
    return value, end


def _takes_as_string(schema: object, value: str) -> bool:
    """Return whether a parameter may be a string, and this bare value is not the null that it also allows."""
    if not isinstance(schema, dict):
        return False
    options = [option for option in (schema, *schema.get("anyOf", ())) if isinstance(option, dict)]
    types = str([option.get("type") for option in options])
    return "string" in types and not ("null" in types and value in ("null", "None"))


def _typed(value: str) -> object:
    """Return a bare value as JSON or Python reads it, or else as the string that it is."""
    with suppress(ValueError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError):
        return _literal(ast.parse(value.strip(), mode="eval").body)
    return value


def _literal(node: ast.expr) -> object:
    """Return the value of a Python literal, in which JSON's `true`, `false` and `null` may stand too."""
    return ast.literal_eval(_JsonWords().visit(node))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
