"""Finding the assistant's text in one rendering of a whole conversation.

The spans come from rendering it again with a marker in place of the learned turns, and seeing what differs. This is
used where turns cannot be rendered one by one.
"""

from os.path import commonprefix

from outlast.data.formats.interpret import Conversation
from outlast.data.readers.rows import BadRow
from outlast.errors import InputError
from outlast.models.chat.template import MARKER, QUESTION, REASONING, ChatTemplate, Message

Span = tuple[int, int]
_STAND_IN = {"role": "assistant", "content": MARKER}


class Dropped(InputError):
    """The template leaves part of a row out. Skipping such rows would only hide it."""


class Marker:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.added = template, template.added
        self.endings = [ending for ending in _turn_endings(template) if ending]

    def mark(self, conversation: Conversation) -> tuple[str, list[Span], set[str]]:
        """The text, the spans to learn (each with its stop token), and notes on what the user should know."""
        messages, learned = conversation.messages, conversation.learned
        text = self.template.render(messages, conversation.tools, kwargs=conversation.kwargs)
        spans = self._all_spans(text, conversation) or [self._one_span(text, conversation, i) for i in learned]
        for index, (start, end) in zip(learned, spans, strict=True):
            if any(call["function"]["name"] not in text[start:end] for call in messages[index].get("tool_calls", ())):
                raise Dropped("the chat template drops tool calls, so the model would learn to leave them out")
        thoughts = [thought.strip() for name in REASONING if (thought := messages[learned[-1]].get(name))]
        notes = set() if all(thought in text for thought in thoughts) else {"reasoning_dropped"}
        return text, [(start, self._through_stop(text, start, end)) for start, end in spans], notes

    def _variant(self, messages: list[Message], conversation: Conversation) -> str:
        return self.template.attempt(messages, conversation.tools, kwargs=conversation.kwargs)

    def _all_spans(self, text: str, conversation: Conversation) -> list[Span] | None:
        """With one more rendering, where the template's text around the learned turns does not depend on them."""
        marked = _replaced(conversation.messages, dict.fromkeys(conversation.learned, _STAND_IN))
        first, *between = self._variant(marked, conversation).split(MARKER)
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
        other = self._variant(_replaced(messages, {index: _STAND_IN}), conversation)
        calls = messages[index].get("tool_calls")
        if MARKER not in other and not calls:
            raise BadRow(f"the chat template does not show turn {index + 1}, the assistant's")
        if MARKER not in other:  # the template needs the call, for the result that follows it
            other = self._variant(_replaced(messages[: index + 1], {index: _STAND_IN}), conversation)
        start = _shared(text, other.partition(MARKER)[0])
        end = len(text) - _shared(text[start:][::-1], other.rpartition(MARKER)[2][::-1])
        # What the model is asked to continue is not its own text; all that follows is, an opening <think> included.
        if index and (calls or not text.startswith(messages[index]["content"].strip(), start)):
            asked = self.template.render(messages[:index], tools, True, conversation.kwargs)
            start = len(asked) if text.startswith(asked) and len(asked) < end else start
        if calls:
            # The result that follows may be rendered differently once the call is gone, so find the call's own end.
            upto = self._variant(messages[: index + 1], conversation)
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


def _turn_endings(template: ChatTemplate) -> tuple[str, str]:
    """How the template ends the last assistant turn, and an earlier one: a token, or else plain text or nothing."""
    eos, turns = template.tokenizer.eos_token, [QUESTION, _STAND_IN, QUESTION, {**_STAND_IN, "content": "b"}]
    texts = [template.attempt(turns[:2]), template.attempt(turns)]
    last, earlier = (text.rpartition(MARKER)[2] for text in texts)
    if not all(texts) or eos in last[: _shared(last, earlier)]:
        return eos, eos
    final = token[0] if (token := template.added.search(last)) else last.strip()
    return final, token[0] if (token := template.added.match(earlier.lstrip())) else final


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _replaced(messages: list[Message], changes: dict[int, Message]) -> list[Message]:
    return [changes.get(index, message) for index, message in enumerate(messages)]
