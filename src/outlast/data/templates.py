"""Rendering a conversation, and finding the assistant's text in the result.

The text is always the template's own. The learned spans come from rendering it again with a marker in place of the
learned turns, and seeing what differs. So a template needs no generation tags, and may treat the last turn its own way.
"""

import json
import re
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from outlast.data.readers.rows import BadRow
from outlast.data.shapes import Conversation
from outlast.data.turns import REASONING, Message
from outlast.errors import InputError
from outlast.models.tokenizer import MARKER, added_token_pattern, turn_endings

Span = tuple[int, int]
_STAND_IN = {"role": "assistant", "content": MARKER}


class Dropped(InputError):
    """The template leaves part of a row out. Skipping such rows would only hide it."""


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, now: datetime | None = None) -> None:
        """`now` stands in for the clock, in a template that prints the date."""
        self.tokenizer, self._now = tokenizer, now
        self.added = added_token_pattern(tokenizer)
        self.endings = [ending for ending in turn_endings(tokenizer) if ending]
        self._shown_roles: set[str] = set()

    def render(self, messages: list[Message], tools: list[dict] | None = None, prompt: bool = False) -> str:
        def attempt(turns: list[Message]) -> str:
            template = self._now and _dated(self.tokenizer.get_chat_template(tools=tools), self._now)
            options = {"chat_template": template, "tokenize": False, "add_generation_prompt": prompt}
            return str(self.tokenizer.apply_chat_template(turns, tools, **options))

        try:
            try:
                return attempt(messages)
            except TypeError:  # some templates concatenate a call's arguments, and so need them as a string
                return attempt([_with_string_arguments(message) for message in messages])
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow(f"the chat template refuses the row ({str(error).strip().rstrip('.')[:200]})") from None

    def mark(self, conversation: Conversation) -> tuple[str, list[Span], set[str]]:
        """The text, the spans to learn (each with its stop token), and notes on what the user should know."""
        messages, learned = conversation.messages, conversation.learned
        text = self.render(messages, conversation.tools)
        self._require_turns_shown(text, conversation)
        spans = self._all_spans(text, conversation) or [self._one_span(text, conversation, i) for i in learned]
        for index, (start, end) in zip(learned, spans, strict=True):
            if any(call["function"]["name"] not in text[start:end] for call in messages[index].get("tool_calls", ())):
                raise Dropped("the chat template drops tool calls, so the model would learn to leave them out")
        notes = set()
        if conversation.tools and text == self._variant(messages, None):
            notes.add("tools_dropped")
        if any(thought.strip() not in text for name in REASONING if (thought := messages[learned[-1]].get(name))):
            notes.add("reasoning_dropped")
        if any(self._special_in(message["content"]) for message in messages):
            notes.add("special_tokens")
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            notes.add("empty_turn")
        return text, [(start, self._through_stop(text, start, end)) for start, end in spans], notes

    def _special_in(self, content: str) -> bool:
        found = self.added.findall(content)
        return bool(found) and not {*self.tokenizer.all_special_tokens, *self.endings}.isdisjoint(found)

    def _variant(self, messages: list[Message], tools: list[dict] | None) -> str:
        try:
            return self.render(messages, tools)
        except BadRow:
            return ""

    def _require_turns_shown(self, text: str, conversation: Conversation) -> None:
        for index, message in enumerate(conversation.messages):
            role = message["role"]
            if role == "assistant" or role in self._shown_roles or message["content"].strip() in text:
                continue
            # It may only have been escaped.
            marked = _replaced(conversation.messages, {index: {**message, "content": MARKER}})
            if MARKER not in (self._variant(marked, conversation.tools) or MARKER):
                calls = "tool calls or their results" if role == "tool" else f"{role} turns"
                raise Dropped(f"the chat template drops {calls}, so the model would not see them")
            self._shown_roles.add(role)

    def _all_spans(self, text: str, conversation: Conversation) -> list[Span] | None:
        """With one more rendering, where the template's text around the learned turns does not depend on them."""
        marked = _replaced(conversation.messages, dict.fromkeys(conversation.learned, _STAND_IN))
        first, *between = self._variant(marked, conversation.tools).split(MARKER)
        if len(between) != len(conversation.learned) or not (text.startswith(first) and text.endswith(between[-1])):
            return None
        spans, start = [], len(first)
        for number, (index, after) in enumerate(zip(conversation.learned, between, strict=True), 1):
            content = conversation.messages[index]["content"]
            if number == len(between):
                end = len(text) - len(after)
            else:
                end = text.find(after, start + len(content) if text.startswith(content, start) else start)
            if end < start or (not content and text.startswith(tuple(self.endings), start)):
                return None
            spans.append((start, end))
            start = end + len(after)
        return spans

    def _one_span(self, text: str, conversation: Conversation, index: int) -> Span:
        messages, tools = conversation.messages, conversation.tools
        other = self._variant(_replaced(messages, {index: _STAND_IN}), tools)
        calls = messages[index].get("tool_calls")
        if MARKER not in other and not calls:
            raise BadRow(f"the chat template does not show turn {index + 1}, the assistant's")
        if MARKER not in other:  # the template needs the call, for the result that follows it
            other = self._variant(_replaced(messages[: index + 1], {index: _STAND_IN}), tools)
        start = _shared(text, other.partition(MARKER)[0])
        end = len(text) - _shared(text[start:][::-1], other.rpartition(MARKER)[2][::-1])
        # What the model is asked to continue is not its own text; all that follows is, an opening <think> included.
        if index and (calls or not text.startswith(messages[index]["content"].strip(), start)):
            asked = self.render(messages[:index], tools, prompt=True)
            start = len(asked) if text.startswith(asked) and len(asked) < end else start
        if calls:
            # The result that follows may be rendered differently once the call is gone, so find the call's own end.
            upto = self._variant(messages[: index + 1], tools)
            alone = _shared(text, upto)
            end = alone if alone > start else end
        # Two special tokens can begin or end alike.
        for token in self.added.finditer(text, max(start - 50, 0), end + 50):
            start = token.start() if token.start() < start < token.end() else start
            end = token.end() if token.start() < end < token.end() else end
        return start, start + len(text[start:end].rstrip()) if calls else end

    def _through_stop(self, text: str, start: int, end: int) -> int:
        if text.endswith(tuple(self.endings), start, end) and not text.startswith(tuple(self.endings), end):
            return end
        for ending in self.endings:
            at = text.find(ending, end, end + 80)
            if at >= 0 and not self.added.sub("", text[end:at]).strip():
                return at + len(ending)
        return end


@lru_cache
def _dated(template: str, now: datetime) -> str:
    """With each look at the clock written out. transformers passes no function of ours on to a template."""
    call = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")
    return call.sub(lambda found: f"({found[1]}{now.strftime(found[2])}{found[1]})", template)


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _replaced(messages: list[Message], changes: dict[int, Message]) -> list[Message]:
    return [changes.get(index, message) for index, message in enumerate(messages)]


def _with_string_arguments(message: Message) -> Message:
    def changed(function: dict) -> dict:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": changed(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message
