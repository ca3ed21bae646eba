"""A prompt form is the text that a job's `data.format` puts around one column to make each prompt.

A model that was trained on such prompts needs them when it is served. So an export's chat template begins with a block
of Jinja that puts the same text around a client's messages.
"""

import json
import re
from dataclasses import dataclass

from outlast.models.chat.template import Message

_BLOCK_START = "{#- The prompt is built as data.format built it in training. #}"
_BLOCK_END = "{%- set messages = form.turns %}"
_SETTINGS_START = "{%- set form_settings = "
# A Jinja literal holds no line break, so a user's text can neither begin nor end the block.
_BLOCK = re.compile(rf"^{re.escape(_BLOCK_START)}\n(.*?)^{re.escape(_BLOCK_END)}\n", re.S | re.M)
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}

# No loop goes over a message's content: vLLM would take that to mean that the template reads only lists of parts.
# Only a user's content is read: llama.cpp takes a template that reads a system turn's to support one.
_LOOP_OVER_TURNS = """\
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
    """The text around a prompt's one column, and a constant system prompt. The default changes nothing."""

    pieces: tuple[str, ...] = ("", "")
    """The pattern's text before, between and after the places of its one column."""
    system: str = ""
    """A system prompt that `data.format` gives every row."""

    def _is_filled(self, text: str) -> bool:
        """Return whether a text already has the form: it begins and ends as the pattern does."""
        return text.startswith(self.pieces[0]) and text[len(self.pieces[0]) :].endswith(self.pieces[-1])

    def fill(self, text: str) -> str:
        """Put a client's text into the pattern, unless it already has the pattern's form."""
        return text if self._is_filled(text) else text.join(self.pieces)

    def unfill(self, prompt: str) -> str:
        """Return the text that a client would send to get `prompt`: the cell within it, or else the prompt itself."""
        places = len(self.pieces) - 1
        cell_length = (len(prompt) - sum(map(len, self.pieces))) // places
        cell = prompt[len(self.pieces[0]) :][:cell_length]
        return cell if self.fill(cell) == prompt else prompt

    def apply(self, messages: list[Message]) -> list[Message]:
        """Return a client's messages as an export's template changes them: filled in, and with the system prompt."""
        turns = [
            turn | {"content": self.fill(turn["content"])} if turn["role"] == "user" else turn for turn in messages
        ]
        if self.system and turns[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *turns]
        return turns


def with_form(source: str, form: PromptForm, takes_parts: bool) -> str:
    """Prefix the chat template `source` with Jinja that applies a form to the messages.

    `takes_parts` says that the template reads a turn's content only as a list of parts.
    """
    if form == PromptForm():
        return source

    def as_content(expression: str) -> str:
        return f'[{{"type": "text", "text": {expression}}}]' if takes_parts else expression

    settings = jinja_literal({"pieces": list(form.pieces), "system": form.system})
    loop = _LOOP_OVER_TURNS.replace("CONTENT", as_content("text"))
    loop = loop.replace("SYSTEM", as_content('form_settings["system"]'))
    return f"{_BLOCK_START}\n{_SETTINGS_START}{settings} %}}\n{loop}{_BLOCK_END}\n{source}"


def split_form(source: str) -> tuple[PromptForm, str]:
    """Undo `with_form`: return the form that a chat template applies, and the template without that block."""
    block = _BLOCK.search(source)
    if not block:
        return PromptForm(), source
    settings, _ = json.JSONDecoder(strict=False).raw_decode(block[1], len(_SETTINGS_START))
    form = PromptForm(tuple(settings["pieces"]), settings["system"])
    return form, source[: block.start()] + source[block.end() :]


def jinja_literal(value: object) -> str:
    """Write a value as a Jinja literal, using only the escapes that llama.cpp's engine knows too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{jinja_literal(key)}: {jinja_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(jinja_literal, value))}]"
    if isinstance(value, str):
        return '"' + value.translate(str.maketrans(_ESCAPES)) + '"'
    return "none" if value is None else json.dumps(value)
