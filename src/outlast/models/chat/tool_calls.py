"""How a chat template writes tool calls, and reading such calls out of a model's answer.

The format is found by rendering calls with sentinels, and is trusted only if it then reads a harder sample back.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outlast.models.chat.call_arguments import JsonArguments, Style, loose, styles_for
from outlast.models.chat.response_parser import response_parser_of, shared_length_before_tag
from outlast.models.chat.template import SAMPLE_QUESTION, ChatTemplate, any_of
from outlast.storage.records import Json

_NAME = "Zq7tool7qZ"
_MAX_ENDS_TRIED = 50
_LEADING_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_HARDER_SAMPLE: Json = {"text": "12", "words": " a, b: {c}", "count": 12, "deep": {"list": [1.5, True, "x"]}}
_SAMPLE_SCHEMA: Json = {"type": "object", "properties": {"text": {"type": "string"}, "words": {"type": "string"}}}


class ToolCall(NamedTuple):
    name: str
    arguments: Json


@dataclass(frozen=True)
class CallFormat:
    """A turn of calls is `opening`, each call's name and arguments with `separator` between calls, and `ending`."""

    opening: str
    style: Style
    separator: str | None
    """None if the template takes only one call in a turn."""
    ending: str

    @property
    def tag(self) -> str | None:
        """The tag with which calls begin, if there is one. Other text cannot be mistaken for it."""
        tag = _LEADING_TAG.match(self.opening)
        return tag[0] if tag else None

    def parse(self, answer: str, schemas: Mapping[str, Json]) -> tuple[str, list[ToolCall]] | None:
        """Return the text around an answer's calls, and the calls. Returns None if it has none, or a malformed one.

        `schemas` has each tool's parameters, since some formats write the string "12" and the number 12 alike.
        """
        first = re.search(rf"{loose(self.opening)}([\w.-]+)", answer)
        if not first:
            return None
        calls = []
        named: re.Match[str] | None = first
        while named:
            try:
                arguments, end = self.style.read(answer, named.end(), schemas.get(named[1], {}))
                json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
            except (ValueError, TypeError, RecursionError):
                return None
            calls.append(ToolCall(named[1], arguments))
            named = (
                None if self.separator is None else re.compile(rf"{loose(self.separator)}([\w.-]+)").match(answer, end)
            )
        ending = re.compile(loose(self.ending)).match(answer, end)
        if not ending or (self.tag and self.tag in answer[ending.end() :]):
            return None
        return answer[: first.start()].rstrip() + answer[ending.end() :].rstrip(), calls

    def parse_cut(self, answer: str, schemas: Mapping[str, Json]) -> tuple[str, list[ToolCall]] | None:
        """Do as `parse` for an answer that ran out of tokens, and return the calls that were whole by then."""
        closings = [loose(text) for text in (self.ending, self.separator) if text]
        ends = [found.start() for found in re.finditer("|".join(closings) or "$", answer)]
        for end in reversed(ends[-_MAX_ENDS_TRIED:]):
            if parsed := self.parse(answer[:end] + self.ending, schemas):
                return parsed
        return None


PLAIN_JSON = CallFormat('{"name": "', JsonArguments('", "arguments": '), '}\n{"name": "', "}")
"""The format in which a call is forced where the template's own has no JSON to hold to a schema."""


def call_format_of(template: ChatTemplate) -> CallFormat | None:
    """Return the format of a template's tool calls, or None if it prints none, or none that can be read back."""

    def written(*all_arguments: Json) -> str:
        return _written_calls(template, all_arguments)

    opening, name, _ = written({}).partition(_NAME)
    if not name:
        return None
    for style in styles_for(lambda arguments: written(arguments).partition(_NAME)[2]):
        try:
            call_format = _format_around(style, opening, written(_HARDER_SAMPLE), written(*[_HARDER_SAMPLE] * 2))
        except ValueError:
            continue
        samples: list[list[Json]] = [[_HARDER_SAMPLE], [{}]]
        if call_format.separator is not None:
            samples.append([{}, _HARDER_SAMPLE])
        expected = [("", [ToolCall(_NAME, arguments) for arguments in sample]) for sample in samples]
        if [call_format.parse(written(*sample), {_NAME: _SAMPLE_SCHEMA}) for sample in samples] == expected:
            return call_format
    return None


def _format_around(style: Style, opening: str, one_call: str, two_calls: str) -> CallFormat:
    """Find what follows a call's arguments, at the end of a turn and before another call. May raise ValueError."""

    def after_first_call(text: str) -> str:
        _, end = style.read(text, text.index(_NAME) + len(_NAME), _SAMPLE_SCHEMA)
        return text[end:]

    separator, second_name, _ = after_first_call(two_calls).partition(_NAME) if two_calls else ("", "", "")
    return CallFormat(opening.lstrip(), style, separator if second_name else None, after_first_call(one_call).rstrip())


def _written_calls(template: ChatTemplate, all_arguments: Sequence[Json]) -> str:
    """Return the answer that a model would give to make these calls.

    It is empty if the template refuses them, or writes them as turns of their own, which an answer's text would lack.
    """
    tools = [{"type": "function", "function": {"name": _NAME, "description": "d", "parameters": _SAMPLE_SCHEMA}}]
    calls = [
        {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        for arguments in all_arguments
    ]
    parser = response_parser_of(template)
    prompt = template.try_render([SAMPLE_QUESTION], tools, prompt=True)
    text = template.try_render([SAMPLE_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], tools)
    reply = any_of(parser.stops).split(text[shared_length_before_tag(prompt, text) :])[0]
    _, answer = parser.split(prompt, reply)
    return answer if answer in reply else ""
