"""A conversation as the sequences to learn: each reply after its generation prompt, up to its stop token.

A turn joins the sequence of those before it where the template's history repeats them as they were generated.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from outlast.data.marked_spans import Dropped, Marker, Span
from outlast.data.readers.rows import BadRow
from outlast.data.shapes import Conversation
from outlast.models.chat_template import MARKER, REASONING, ChatTemplate, Message, Refused, any_of
from outlast.models.replies import THINK, replies_of, shared_length

MAX_TURNS = 500
"""Of those learned one by one, which takes time in their square."""
_TRIED_TURNS = 16


@dataclass(frozen=True)
class Sequence:
    text: str
    spans: list[Span]
    """What is learned."""


class Template:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.replies, self._marker = replies_of(template), Marker(template)
        self._stop, self._shown_roles = any_of(self.replies.stops), set[str]()
        self._knows_think = "think>" in template.source
        # Where the prompt opens the reasoning, people's rows often lack its first tag.
        self._inline = re.compile(rf"\s*(?:<think>){'?' * self._knows_think}(.*?)</think>\s*", re.S)

    def sequences(self, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        """With notes on what the user should know."""
        conversation = replace(conversation, messages=list(map(self._respelt, conversation.messages)))
        try:
            text = self.template.render(conversation.messages, conversation.tools, kwargs=conversation.kwargs)
            self._require_shown(text, conversation)
            sequences, notes = self._sequences(text, conversation)
        except Refused as error:
            raise BadRow(str(error)) from None
        return sequences, notes | self._notes(text, conversation)

    def prompt(self, conversation: Conversation) -> str:
        """What the model is given, to answer these turns."""
        messages = list(map(self._respelt, conversation.messages))
        try:
            return self.template.render(messages, conversation.tools, True, conversation.kwargs)
        except Refused as error:
            raise BadRow(str(error)) from None

    def answer(self, conversation: Conversation, index: int) -> str:
        """What is left of that turn without its reasoning, with any calls as the model would write them."""
        turn = conversation.messages[index]
        if "tool_calls" not in turn:
            return self._parted(turn)[1]
        (sequence,), _ = self.sequences(
            replace(conversation, messages=conversation.messages[: index + 1], learned=[index])
        )
        ((start, end),) = sequence.spans
        reply = re.sub(rf"(?:{self._stop.pattern})\Z", "", sequence.text[start:end])
        return self.replies.split(sequence.text[:start], reply)[1]

    def _whole(self, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        text, spans, notes = self._marker.mark(conversation)
        return [Sequence(text, spans)], notes

    def _sequences(self, text: str, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        learned = conversation.learned
        if len(learned) > 2 * _TRIED_TURNS and (whole := self._as_it_begins(text, conversation)):
            return whole
        if len(learned) > MAX_TURNS:
            cause = f"it has {len(learned):,} replies that the template renders one by one"
            raise BadRow(f"{cause}, over the limit of {MAX_TURNS} (split it)")
        try:
            return self._turn_by_turn(text, conversation)
        except Refused:  # as when the assistant speaks first
            return self._whole(conversation)

    def _as_it_begins(self, text: str, conversation: Conversation) -> tuple[list[Sequence], set[str]] | None:
        """A long conversation in one rendering, if its turns are plain and that is right for the first of them."""
        if any("tool_calls" in turn or self._parted(turn)[0] for turn in conversation.messages):
            return None
        (first, *more), _ = self._sequences(text, replace(conversation, learned=conversation.learned[:_TRIED_TURNS]))
        if more or first.text != text:
            return None
        whole = self._whole(conversation)
        spans = whole[0][0].spans
        return whole if spans[:_TRIED_TURNS] == first.spans and self._stop.search(text, *spans[-1]) else None

    def _turn_by_turn(self, whole: str, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        sequences, notes = list[Sequence](), set[str]()
        for index in conversation.learned:
            prompt, reply, rest = self._generated(conversation, index, whole, notes)
            last = sequences[-1] if sequences else None
            spans = sequences.pop().spans if last and prompt.startswith(last.text[: last.spans[-1][1]]) else []
            sequences.append(Sequence(prompt + reply + rest, [*spans, (len(prompt), len(prompt) + len(reply))]))
        if whole.startswith(sequences[-1].text):
            sequences[-1] = replace(sequences[-1], text=whole)
        return sequences, notes

    def _generated(self, conversation: Conversation, index: int, whole: str, notes: set[str]) -> tuple[str, str, str]:
        """The prompt, the reply through its stop token, and what the template puts after that."""
        render = partial(self.template.render, tools=conversation.tools, kwargs=conversation.kwargs)
        before, turn, marks = conversation.messages[:index], conversation.messages[index], self.replies.marks
        prompt, (reasoning, content) = render(before, prompt=True), self._parted(turn)
        if reasoning and prompt.rstrip().endswith(marks.closing):
            notes.add("reasoning_off")
            reasoning, turn = "", {name: turn[name] for name in turn if name not in REASONING} | {"content": content}
        text = whole if turn is conversation.messages[-1] else render([*before, turn])
        reply = text[len(prompt) :] if text.startswith(prompt) else self._aligned(render, before, turn)
        if self.replies.is_reasoning(prompt) and marks.closing not in reply:
            reply = reasoning + marks.separator + reply.lstrip()
        elif reasoning not in reply and self._knows_think and THINK.closing not in reply:
            reply = f"{THINK.opening}\n{reasoning}{THINK.separator}{reply.lstrip()}"
        if reasoning not in reply:
            notes.add("reasoning_dropped")
        if content.strip() not in reply and not self._shows_text(render, before, turn):
            if "tool_calls" not in turn:
                raise BadRow(f"the chat template does not show turn {index + 1}, the assistant's")
            notes.add("text_dropped")
        return prompt, *self._through_stop(reply, turn)

    def _aligned(self, render: Any, before: list[Message], turn: Message) -> str:
        """The reply, where the prompt ends otherwise than the turn begins, or the turn changes the text before it."""
        marked = [*before[:-1], {**before[-1], "content": MARKER}]
        asked, text = (each.rpartition(MARKER)[2] for each in (render(marked, prompt=True), render([*marked, turn])))
        return str(text[shared_length(asked, text) :])

    def _shows_text(self, render: Any, before: list[Message], turn: Message) -> bool:
        """It may only have been escaped."""
        return MARKER in render([*before, {**turn, "content": MARKER}])

    def _through_stop(self, reply: str, turn: Message) -> tuple[str, str]:
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        written = "".join([*self._parted(turn), json.dumps(calls, ensure_ascii=False, default=str)])
        # The user's own text may hold stop tokens, of which a note tells.
        own, found = len(self._stop.findall(written)), list(self._stop.finditer(reply))
        if len(found) <= own:
            stop = self.replies.after_calls if calls else self.replies.after_answer
            return (reply + stop, "") if stop else (reply.rstrip(), reply[len(reply.rstrip()) :])
        end = found[own].end()
        if len(calls) > 1 and len(found) > own + 1 and calls[-1]["name"] in reply[end : found[-1].start()]:
            raise Dropped("the chat template puts a stop token between tool calls, so the model would make only one")
        return reply[:end], reply[end:]

    def _parted(self, turn: Message) -> tuple[str, str]:
        """Its reasoning, from a field or from the start of its text; and the rest of that text."""
        if reasoning := next((turn[name] for name in REASONING if name in turn), ""):
            return reasoning.strip(), turn["content"]
        is_inline = turn["role"] == "assistant" and THINK.closing in turn["content"]
        found = self._inline.match(turn["content"]) if is_inline else None
        return (found[1].strip(), turn["content"][found.end() :]) if found else ("", turn["content"])

    def _respelt(self, turn: Message) -> Message:
        """With its reasoning under every name that a template may read."""
        reasoning, content = self._parted(turn)
        if not reasoning or (content != turn["content"] and not self.replies.reads_reasoning):
            return turn
        given = next((turn[name] for name in REASONING if name in turn), reasoning)
        return turn | dict.fromkeys(REASONING, given) | {"content": content}

    def _require_shown(self, text: str, conversation: Conversation) -> None:
        messages = conversation.messages
        attempt = partial(self.template.attempt, tools=conversation.tools, kwargs=conversation.kwargs)
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "assistant" or role in self._shown_roles or message["content"].strip() in text:
                continue
            # It may only have been escaped.
            if MARKER not in (
                attempt([*messages[:index], {**message, "content": MARKER}, *messages[index + 1 :]]) or MARKER
            ):
                calls = "tool calls or their results" if role == "tool" else f"{role} turns"
                raise Dropped(f"the chat template drops {calls}, so the model would not see them")
            self._shown_roles.add(role)
        if any("tool_calls" in turn for turn in messages):
            marked = attempt([_with_marked_calls(turn, index) for index, turn in enumerate(messages)])
            for index, turn in enumerate(messages if marked else ()):
                for number in range(len(turn.get("tool_calls", ()))):
                    if _call_marker(index, number) not in marked:
                        which = f"tool call {number + 1} of turn {index + 1}" if number else "tool calls"
                        raise Dropped(f"the chat template drops {which}, so the model would learn to leave calls out")

    def _notes(self, text: str, conversation: Conversation) -> set[str]:
        messages, tools, kwargs = conversation.messages, conversation.tools, conversation.kwargs
        tokens = {token for message in messages for token in self.template.added.findall(message["content"])}
        found = {
            "tools_dropped": tools and text == self.template.attempt(messages, kwargs=kwargs),
            "special_tokens": tokens
            and not tokens.isdisjoint({*self.tokenizer.all_special_tokens, *self.replies.stops}),
            "empty_turn": any(message["role"] == "user" and not message["content"].strip() for message in messages),
            "kwargs_unread": any(name not in self.template.source for name in kwargs or ()),
        }
        return {note for note, holds in found.items() if holds}


def _call_marker(turn: int, number: int) -> str:
    return f"{MARKER}{turn}x{number}x"


def _with_marked_calls(turn: Message, index: int) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": {"at": _call_marker(index, number)}}}
        for number, call in enumerate(turn.get("tool_calls", ()))
    ]
    return {**turn, "tool_calls": calls} if calls else turn
