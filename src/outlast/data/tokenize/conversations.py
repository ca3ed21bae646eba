"""A conversation as the sequences to learn: each reply after its generation prompt, up to its stop token.

A turn joins the sequence of those before it where the template's history repeats them as they were generated.
"""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any

from outlast.data.formats.interpret import Conversation
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.marked_spans import Dropped, Marker, Span
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.response_parser import THINK, response_parser_of, shared_length
from outlast.models.chat.template import MARKER, REASONING, ChatTemplate, Message, Refused, any_of
from outlast.models.chat.turn_markers import FLAG

MAX_TURNS = 500
"""Of those learned one by one, which takes time in their square."""
_TRIED_TURNS = 16
_PREFILL_END = "Zq7prefill7qZ"


@dataclass(frozen=True)
class Sequence:
    text: str
    """With a flag in each turn marker that is only quoted, as `TurnMarkers.encode` takes it."""
    spans: list[Span]
    """What is learned."""


class Template:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.replies, self._marker = response_parser_of(template), Marker(template)
        self.markers = self.replies.markers
        self._stop, self._shown_roles = any_of(self.replies.stops), set[str]()
        self._quotes_in_default_system = FLAG in self.markers.flagged(template.default_system)
        self._knows_think = "think>" in template.source
        # Where the prompt opens the reasoning, people's rows often lack its first tag.
        self._inline = re.compile(rf"\s*(?:<think>){'?' * self._knows_think}(.*?)</think>\s*", re.S)

    def sequences(self, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        """With notes on what the user should know."""
        flagged = self._flagged(conversation)
        conversation = replace(flagged, messages=list(map(self._respelt, flagged.messages)))
        try:
            text = self.template.render(conversation.messages, conversation.tools, kwargs=conversation.kwargs)
            self._require_shown(text, conversation)
            sequences, notes = self._sequences(text, conversation)
            if conversation.prefill:
                sequences[-1] = _learned_after(self._through_prefill(flagged), sequences[-1])
        except Refused as error:
            raise BadRow(str(error)) from None
        return sequences, notes | self._notes(text, conversation)

    def prompt(self, conversation: Conversation) -> list[int]:
        """The tokens from which the model is to give the last reply, or to go on with it after its prefill."""
        flagged = self._flagged(conversation)
        turns = flagged.messages[:-1] if flagged.prefill else flagged.asked
        asked = replace(flagged, messages=list(map(self._respelt, turns)))
        try:
            text = self.template.render(asked.messages, asked.tools, True, asked.kwargs)
            self._require_shown(text, asked, is_prompt=True)
            return self.markers.encode(self._through_prefill(flagged) if flagged.prefill else text).ids
        except Refused as error:
            raise BadRow(str(error)) from None

    def answer(self, conversation: Conversation) -> str:
        """The last reply without its reasoning and its prefill, with any calls as the model would write them."""
        index = conversation.learned[-1]
        turn = conversation.messages[index]
        if "tool_calls" not in turn:
            turn = turn | {"content": self._without_stop(turn["content"])}
            # Both are ends of the content. The prefill may stop short of the reasoning's end.
            return min(self._parted(turn)[1], turn["content"][len(conversation.prefill) :], key=len)
        alone = replace(conversation, messages=conversation.messages[: index + 1], learned=[index])
        (sequence,), _ = self.sequences(alone)
        ((start, end),) = sequence.spans
        reply = re.sub(rf"(?:{self._stop.pattern})\Z", "", sequence.text[start:end])
        return self.replies.split(sequence.text[:start], reply)[1]

    def reasoning(self, conversation: Conversation) -> str:
        """What the last reply thinks before it answers."""
        return self._parted(conversation.messages[conversation.learned[-1]])[0]

    def _flagged(self, conversation: Conversation) -> Conversation:
        """With the turn markers that its texts quote flagged, and each reply ready to be given its stop token."""
        flagged = self.markers.flagged
        messages = list(conversation.messages)
        learned = conversation.learned
        for index in learned:
            messages[index] = messages[index] | {"content": self._without_stop(messages[index]["content"])}
        prefill = flagged(conversation.prefill)
        continuation = messages[-1]["content"][len(conversation.prefill) :]
        messages = [{name: flagged(value) for name, value in turn.items()} for turn in messages]
        if prefill:
            messages[-1]["content"] = self._with_reasoning_closed(prefill + flagged(continuation))
        if self._quotes_in_default_system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": flagged(self.template.default_system)})
            learned = [index + 1 for index in learned]
        return Conversation(messages, learned, flagged(conversation.tools), conversation.kwargs, prefill)

    def _without_stop(self, reply: str) -> str:
        """Some files end each reply with its stop token, which would then be written twice."""
        trimmed = reply.rstrip()
        for stop in (self.tokenizer.eos_token, END_OF_TEXT, self.replies.after_answer):
            # A reply that is nothing else names the token.
            is_named = trimmed.lstrip() == stop and stop in self.markers.tokens
            if trimmed.endswith(stop) and not is_named:
                return trimmed.removesuffix(stop)
        return reply

    def _with_reasoning_closed(self, content: str) -> str:
        """A prefill may open the reasoning, and a template knows reasoning only by its closing tag."""
        is_open = content.lstrip().startswith(THINK.opening) and THINK.closing not in content
        is_read = self._knows_think or self.replies.reads_reasoning
        return content + THINK.separator if is_open and is_read else content

    def _through_prefill(self, conversation: Conversation) -> str:
        """The generation prompt, and the last reply as the template writes it up to the end of its prefill."""
        turn = conversation.messages[-1]
        content = conversation.prefill + _PREFILL_END + turn["content"][len(conversation.prefill) :]
        messages = [self._respelt(each) for each in [*conversation.messages[:-1], turn | {"content": content}]]
        text = self.template.render(messages, conversation.tools, kwargs=conversation.kwargs)
        prompt, reply, _ = self._generated(replace(conversation, messages=messages), len(messages) - 1, text, set())
        if _PREFILL_END not in reply:
            raise BadRow("the chat template does not show the start of the answer with which the prompt ends")
        return prompt + reply.partition(_PREFILL_END)[0]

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
            return self._without_prompts(conversation)

    def _without_prompts(self, conversation: Conversation) -> tuple[list[Sequence], set[str]]:
        """One sequence, if each reply has its stop token there. Otherwise each reply is the last turn of its own."""
        (whole,), notes = self._whole(conversation)
        if all(whole.text.endswith(self.replies.stops, *span) for span in whole.spans):
            return [whole], notes
        sequences = []
        for index in conversation.learned:
            alone = replace(conversation, messages=conversation.messages[: index + 1], learned=[index])
            text, ((start, _),), _ = self._marker.mark(alone)
            reply, _ = self._through_stop(text[start:], conversation.messages[index])
            sequences.append(Sequence(text[:start] + reply, [(start, start + len(reply))]))
        return sequences, notes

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
        is_only_reasoning = bool(reasoning) and not content.strip() and "tool_calls" not in turn
        if reasoning and prompt.rstrip().endswith(marks.closing):
            notes.add("reasoning_off")
            reasoning, turn = "", {name: turn[name] for name in turn if name not in REASONING} | {"content": content}
        text = whole if turn is conversation.messages[-1] else render([*before, turn])
        reply = text[len(prompt) :] if text.startswith(prompt) else self._aligned(render, before, turn)
        if prompt.rstrip().endswith(marks.opening) and marks.closing not in reply:
            reply = reasoning + marks.separator + reply.lstrip()
        elif reasoning not in reply and self._knows_think and THINK.closing not in reply:
            reply = f"{THINK.opening}\n{reasoning}{THINK.separator}{reply.lstrip()}"
        if reasoning not in reply:
            notes.add("reasoning_dropped")
        if is_only_reasoning and not (reasoning and reasoning in reply):
            raise BadRow(f"turn {index + 1}, the assistant's, has only reasoning, which the chat template leaves out")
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
        # Under `chat_template: none`, the user's own text may hold stop tokens.
        own, found = len(self._stop.findall(written)), list(self._stop.finditer(reply))
        if len(found) <= own:
            stop = self.replies.after_calls if calls else self.replies.after_answer
            return reply.removesuffix(self.replies.plain_ending) + stop, ""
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

    def _require_shown(self, text: str, conversation: Conversation, is_prompt: bool = False) -> None:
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
        needs_definitions = conversation.tools and not _describes_tools(conversation)
        if needs_definitions and text == self.template.attempt(messages, None, is_prompt, conversation.kwargs):
            raise Dropped("the chat template drops tool definitions, so the model would not see them")

    def _notes(self, text: str, conversation: Conversation) -> set[str]:
        messages, kwargs = conversation.messages, conversation.kwargs
        found = {
            "special_tokens": FLAG in text,
            "empty_turn": any(message["role"] == "user" and not message["content"].strip() for message in messages),
            "kwargs_unread": any(name not in self.template.source for name in kwargs or ()),
        }
        return {note for note, holds in found.items() if holds}


def _learned_after(prompt: str, sequence: Sequence) -> Sequence:
    """With no more of its last reply learned than what follows `prompt`."""
    *earlier, (start, end) = sequence.spans
    given = len(commonprefix([prompt, sequence.text]))  # noqa: RUF071 (these are not paths)
    return Sequence(sequence.text, [*earlier, (max(start, given), end)])


def _describes_tools(conversation: Conversation) -> bool:
    """Whether the first turn names each tool, as a system prompt does that holds their definitions."""
    first = conversation.messages[0]
    names = [tool["function"].get("name") for tool in conversation.tools or () if isinstance(tool["function"], dict)]
    # A question can name a tool by chance, so there it takes the quotes of JSON.
    form = "{}" if first["role"] == "system" else '"{}"'
    return all(form.format(name) in first["content"] for name in names)


def _call_marker(turn: int, number: int) -> str:
    return f"{MARKER}{turn}x{number}x"


def _with_marked_calls(turn: Message, index: int) -> Message:
    calls = [
        {**call, "function": {**call["function"], "arguments": {"at": _call_marker(index, number)}}}
        for number, call in enumerate(turn.get("tool_calls", ()))
    ]
    return {**turn, "tool_calls": calls} if calls else turn
