"""Rendering a chat template, and giving it the job's defaults."""

import json
import re
from collections.abc import Callable, Mapping
from copy import copy
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Templates = str | dict[str, str]
"""A tokenizer has one chat template, or several by name."""
MARKER = "Zq7marker7qZ"  # stands in for a turn's text; no template escapes, trims or splits it
REASONING = ("reasoning_content", "thinking", "reasoning")
QUESTION: Message = {"role": "user", "content": "a"}
# What `with_defaults` writes for a system prompt.
_DEFAULT_SYSTEM = re.compile(
    r"""\{%- set messages = \[\{"role": "system", "content": (\[\{"type": "text", "text": )?"""
)


class Refused(Exception):
    """The template raised an error for these turns."""


class ChatTemplate:
    """Turns are given in one spelling, and the template gets them in the one that it reads."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None) -> None:
        """`now` stands in for the clock, in a template that prints the date."""
        self.tokenizer, self._now, self.source = tokenizer, now, str(tokenizer.chat_template)
        texts = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        self.added = any_of({*texts, tokenizer.eos_token})

    def render(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, kwargs: Mapping[str, Any] | None = None
    ) -> str:
        if self.takes_parts:
            messages = [{**turn, "content": as_parts(turn["content"])} for turn in messages]
        elif any("tool_calls" in turn for turn in messages) and self._calls_need_no_content:
            messages = [
                {**turn, "content": turn["content"] or None} if "tool_calls" in turn else turn for turn in messages
            ]
        return self._render(messages, tools, prompt, kwargs)

    def attempt(self, messages: list[Message], *arguments: Any, **options: Any) -> str:
        """Empty where the template refuses."""
        try:
            return self.render(messages, *arguments, **options)
        except Refused:
            return ""

    @cached_property
    def default_system(self) -> str:
        """The system prompt that `with_defaults` has written into the template, if any."""
        source = self.tokenizer.chat_template
        found = _DEFAULT_SYSTEM.search(next(iter(source.values())) if isinstance(source, dict) else self.source)
        return str(json.JSONDecoder().raw_decode(found.string, found.end())[0]) if found else ""

    @cached_property
    def takes_parts(self) -> bool:
        """Some vision models' templates read only lists of parts."""
        asked = [[{"role": "user", "content": content}] for content in (MARKER, as_parts(MARKER))]
        return not self._shows(asked[0]) and self._shows(asked[1])

    @cached_property
    def _calls_need_no_content(self) -> bool:
        asked = [[QUESTION, calling(MARKER, content=content)] for content in ("", None)]
        return not self._shows(asked[0]) and self._shows(asked[1])

    def _shows(self, messages: list[Message]) -> bool:
        try:
            return MARKER in self._render(messages, None, False, None)
        except Refused:
            return False

    def _render(self, messages: list[Message], tools: Any, prompt: bool, kwargs: Mapping[str, Any] | None) -> str:
        def attempt(turns: list[Message]) -> str:
            template = self._now and _dated(self.tokenizer.get_chat_template(tools=tools), self._now)
            options = {"chat_template": template, "tokenize": False, "add_generation_prompt": prompt}
            return str(self.tokenizer.apply_chat_template(turns, tools, **options, **kwargs or {}))

        try:
            try:
                return attempt(messages)
            except TypeError:  # some templates concatenate a call's arguments, and so need them as a string
                return attempt([_with_string_arguments(message) for message in messages])
        except Exception as error:  # a template is a program, and can raise anything
            raise Refused(f"the chat template refuses the row ({str(error).strip().rstrip('.')[:200]})") from None


def calling(*values: str, content: str | None = "") -> Message:
    """An assistant's turn with one call for each value. Mistral's templates want ids of nine characters."""
    calls = [
        {"id": f"call{number:05d}", "type": "function", "function": {"name": "look", "arguments": {"at": value}}}
        for number, value in enumerate(values)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def any_of(texts: Any) -> re.Pattern[str]:
    """A pattern that matches the longest of them. With no texts it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def map_templates(templates: Templates, change: Callable[[str], str]) -> Templates:
    if isinstance(templates, dict):
        return {name: change(source) for name, source in templates.items()}
    return change(templates)


def with_templates(tokenizer: PreTrainedTokenizerBase, templates: Templates) -> PreTrainedTokenizerBase:
    """A copy, which shares the vocabulary."""
    changed = copy(tokenizer)
    changed.chat_template = templates
    return changed


def with_defaults(source: str, system: Any, kwargs: Mapping[str, Any]) -> str:
    """The template with a system prompt and variables of its own, so that whoever renders it gets those of training."""
    opening = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in kwargs.items()
    )
    if system:
        first = _literal([{"role": "system", "content": system}])
        opening += "{%- if messages[0]['role'] not in ['system', 'developer'] %}"
        opening += f"{{%- set messages = {first} + messages %}}{{%- endif %}}"
    if not opening or source.startswith(opening):
        return source
    # Jinja drops one newline after a tag, and it must not be the template's own.
    return f"{opening}\n{source}"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


@lru_cache
def _dated(template: str, now: datetime) -> str:
    """With each look at the clock written out. transformers passes no function of ours on to a template."""
    call = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
    return call.sub(lambda found: f"({found[1]}{now.strftime(found[2])}{found[1]})", template)


def _with_string_arguments(message: Message) -> Message:
    def changed(function: dict) -> dict:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": changed(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message
