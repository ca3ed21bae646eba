"""Rendering turns with a tokenizer's chat template, and writing a job's defaults into a template."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from transformers import PreTrainedTokenizerBase

from outlast.storage.records import Json

Message = dict[str, Any]
"""One turn of a conversation in OpenAI's form: a `role`, its `content`, and perhaps `tool_calls` or reasoning."""
Templates = str | dict[str, str]
"""A tokenizer has one chat template, or several by name."""

SENTINEL = "Zq7marker7qZ"
"""A sentinel that stands in for a turn's text, to show where a template puts it. No template escapes or splits it."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The keys under which different templates read a turn's reasoning."""
SAMPLE_QUESTION: Message = {"role": "user", "content": "a"}
"""A user's turn with which to try a template."""

# What `with_defaults` writes before the text of a system prompt.
_BEFORE_DEFAULT_SYSTEM = re.compile(
    r"""\{%- set messages = \[\{"role": "system", "content": (\[\{"type": "text", "text": )?"""
)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")


class TemplateRefused(Exception):
    """The chat template raised an error for the turns that it was given."""


class ChatTemplate:
    """Renders turns with a tokenizer's chat template, after converting them to the spelling that this template reads.

    `now` stands in for the clock, in a template that prints the date.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        """The template's Jinja; for a tokenizer with several templates, that of all."""
        self._now = now
        added_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.added_token_pattern = any_of({*added_tokens, tokenizer.eos_token})
        """Matches EOS, and any added token that is more than spaces."""

    def render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        prompt: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the text of a conversation, with the generation prompt if `prompt` is set. Raises `TemplateRefused`.

        `kwargs` are variables for the template.
        """
        if self.takes_parts:
            messages = [{**turn, "content": as_parts(turn["content"])} for turn in messages]
        elif any("tool_calls" in turn for turn in messages) and self._calls_need_null_content:
            messages = [
                {**turn, "content": turn["content"] or None} if "tool_calls" in turn else turn for turn in messages
            ]
        return self._render_as_given(messages, tools, prompt, kwargs)

    def try_render(
        self,
        messages: list[Message],
        tools: list[Json] | None = None,
        prompt: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Return what `render` does, or an empty string if the template refuses these turns."""
        try:
            return self.render(messages, tools, prompt, kwargs)
        except TemplateRefused:
            return ""

    @cached_property
    def default_system(self) -> str:
        """The system prompt that `with_defaults` has written into the template, or an empty string."""
        templates = self.tokenizer.chat_template
        source = next(iter(templates.values())) if isinstance(templates, dict) else self.source
        match = _BEFORE_DEFAULT_SYSTEM.search(source)
        if not match:
            return ""
        system, _ = json.JSONDecoder().raw_decode(source, match.end())
        return str(system)

    @cached_property
    def takes_parts(self) -> bool:
        """Whether the template reads a turn's content only as a list of parts, as some vision models' templates do."""
        shows_text = self._prints_sentinel([{"role": "user", "content": SENTINEL}])
        return not shows_text and self._prints_sentinel([{"role": "user", "content": as_parts(SENTINEL)}])

    @cached_property
    def _calls_need_null_content(self) -> bool:
        """Whether the template prints a turn's tool calls only if its content is None, and not if it is empty."""
        shows_beside_empty = self._prints_sentinel([SAMPLE_QUESTION, tool_call_turn(SENTINEL, content="")])
        return not shows_beside_empty and self._prints_sentinel(
            [SAMPLE_QUESTION, tool_call_turn(SENTINEL, content=None)]
        )

    def _prints_sentinel(self, messages: list[Message]) -> bool:
        try:
            return SENTINEL in self._render_as_given(messages, None, False, None)
        except TemplateRefused:
            return False

    def _render_as_given(
        self, messages: list[Message], tools: list[Json] | None, prompt: bool, kwargs: Mapping[str, Any] | None
    ) -> str:
        """Apply the template, with the arguments of tool calls as objects or, if that fails, as JSON text."""

        def apply(turns: list[Message]) -> str:
            dated = _with_fixed_date(self.tokenizer.get_chat_template(tools=tools), self._now) if self._now else None
            text = self.tokenizer.apply_chat_template(
                turns, tools, chat_template=dated, tokenize=False, add_generation_prompt=prompt, **kwargs or {}
            )
            return str(text)

        try:
            try:
                return apply(messages)
            except TypeError:  # some templates concatenate a call's arguments, and so need them as a string
                return apply([_with_string_arguments(message) for message in messages])
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).strip().rstrip(".")[:200]
            raise TemplateRefused(f"the chat template refuses the row ({cause})") from None


def tool_call_turn(*values: str, content: str | None = "") -> Message:
    """Return an assistant's turn with which to try a template. It has a call of the tool `look` for each value."""
    # Mistral's templates want ids of nine characters.
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "look", "arguments": {"at": value}}}
        for number, value in enumerate(values)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def as_parts(text: str) -> list[dict[str, str]]:
    """Return a turn's text as a list of one content part."""
    return [{"type": "text", "text": text}]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of these texts, preferring the longest. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def shared_prefix_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def map_templates(templates: Templates, change: Callable[[str], str]) -> Templates:
    """Apply `change` to a tokenizer's only chat template, or to each of its named ones."""
    if isinstance(templates, dict):
        return {name: change(source) for name, source in templates.items()}
    return change(templates)


def with_templates(tokenizer: PreTrainedTokenizerBase, templates: Templates) -> PreTrainedTokenizerBase:
    """Return a copy of a tokenizer with other chat templates. The copy shares the original's vocabulary."""
    changed = copy(tokenizer)
    changed.chat_template = templates
    return changed


def with_defaults(source: str, system: str | list[dict[str, str]] | None, kwargs: Mapping[str, Any]) -> str:
    """Prefix the chat template `source` with Jinja that gives it a default system prompt and default variables.

    Whoever renders the template, in an export too, then gets the system prompt and the variables of training.
    """
    defaults = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_jinja_literal(value)} %}}{{%- endif %}}"
        for name, value in kwargs.items()
    )
    if system:
        system_turns = _jinja_literal([{"role": "system", "content": system}])
        defaults += "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
        defaults += f"{{%- set messages = {system_turns} + messages %}}{{%- endif %}}"
    if not defaults or source.startswith(defaults):
        return source
    # Jinja drops one newline after a tag, and it must not be the template's own.
    return f"{defaults}\n{source}"


def _jinja_literal(value: object) -> str:
    """Write a value as a Jinja literal, with JSON's escapes in its strings."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


@lru_cache
def _with_fixed_date(template: str, now: datetime) -> str:
    """Replace each call of `strftime_now` in a template by its result at the time `now`.

    The call cannot be overridden instead, since transformers passes no function of ours on to a template.
    """

    def result(call: re.Match[str]) -> str:
        quote, time_format = call.groups()
        return f"({quote}{now.strftime(time_format)}{quote})"

    return _CLOCK_CALL.sub(result, template)


def _with_string_arguments(message: Message) -> Message:
    """Return a turn with the arguments of each of its tool calls as JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message
