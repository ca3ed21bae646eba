"""What a job's `data.format` puts around a client's text, and the Jinja with which an export does the same."""

import json
import re
from dataclasses import dataclass
from typing import Any

from outlast.models.chat.template import Message

_OPENING = "{#- The prompt is built as data.format built it in training. #}"
_CLOSING = "{%- set messages = form.turns %}"
_SETTING = "{%- set form_settings = "
# A literal holds no line break, so a user's text can neither begin nor end the block.
_BLOCK = re.compile(rf"^{re.escape(_OPENING)}\n(.*?)^{re.escape(_CLOSING)}\n", re.S | re.M)
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}

# No loop goes over a message's content: vLLM would take that to mean that the template reads only lists of parts.
# Only a user's content is read: llama.cpp takes a template that reads a system turn's to support one.
_LOOP = """\
{%- set form_start = form_settings["pieces"][0] %}
{%- set form_end = form_settings["pieces"][-1] %}
{%- set form = namespace(turns=[]) %}
{%- if form_settings["system"] and messages[0]["role"] not in ["system", "developer"] %}
    {%- set form.turns = [{"role": "system", "content": SYSTEM}] %}
{%- endif %}
{%- for turn in messages %}
    {%- set given = turn["content"] if turn["role"] == "user" else none %}
    {%- if given is none or given is not defined %}
        {%- set text = none %}
    {%- elif given is string %}
        {%- set text = given %}
    {%- elif given | rejectattr("type", "equalto", "text") | list %}
        {%- set text = none %}
    {%- else %}
        {%- set text = given | map(attribute="text") | join("") %}
    {%- endif %}
    {%- if text is none or (text.startswith(form_start) and text[form_start | length :].endswith(form_end)) %}
        {%- set form.turns = form.turns + [turn] %}
    {%- else %}
        {%- set text = form_settings["pieces"] | join(text) %}
        {%- set form.turns = form.turns + [{"role": "user", "content": CONTENT}] %}
    {%- endif %}
{%- endfor %}
"""


@dataclass(frozen=True)
class PromptForm:
    pieces: tuple[str, ...] = ("", "")
    """The pattern's text before, between and after the places of its one column."""
    system: str = ""
    """A system prompt that the pattern gives every row."""

    @property
    def is_plain(self) -> bool:
        return self == PromptForm()

    def fits(self, text: str) -> bool:
        """Whether a text has the form already: it begins and ends as the pattern does."""
        return text.startswith(self.pieces[0]) and text[len(self.pieces[0]) :].endswith(self.pieces[-1])

    def filled(self, text: str) -> str:
        return text if self.fits(text) else text.join(self.pieces)

    def bare(self, text: str) -> str:
        """The text that a client would send to get this one."""
        size = (len(text) - sum(map(len, self.pieces))) // (len(self.pieces) - 1)
        cell = text[len(self.pieces[0]) :][:size]
        return cell if self.filled(cell) == text else text

    def applied(self, messages: list[Message]) -> list[Message]:
        """What an export's template makes of a client's messages."""
        turns = [
            turn | {"content": self.filled(turn["content"])} if turn["role"] == "user" else turn for turn in messages
        ]
        if self.system and turns[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *turns]
        return turns


def with_form(source: str, form: PromptForm, takes_parts: bool) -> str:
    if form.is_plain:
        return source
    settings = literal({"pieces": list(form.pieces), "system": form.system})
    content = '[{{"type": "text", "text": {}}}]' if takes_parts else "{}"
    loop = _LOOP.replace("CONTENT", content.format("text")).replace("SYSTEM", content.format('form_settings["system"]'))
    return f"{_OPENING}\n{_SETTING}{settings} %}}\n{loop}{_CLOSING}\n{source}"


def split_form(source: str) -> tuple[PromptForm, str]:
    """The form that `with_form` has written into a template, and the template without it."""
    block = _BLOCK.search(source)
    if not block:
        return PromptForm(), source
    settings, _ = json.JSONDecoder(strict=False).raw_decode(block[1], len(_SETTING))
    return PromptForm(tuple(settings["pieces"]), settings["system"]), source[: block.start()] + source[block.end() :]


def literal(value: Any) -> str:
    """A value in Jinja, with only the escapes that llama.cpp's engine knows too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, str):
        return '"' + value.translate(str.maketrans(_ESCAPES)) + '"'
    return "none" if value is None else json.dumps(value)
