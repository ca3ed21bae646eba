"""Finding the assistant's text in one rendering of a whole conversation.

The conversation is rendered again with a sentinel in place of the learned turns, and what differs is those turns. This
is the fallback for conversations whose replies cannot be rendered one by one.
"""

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.readers.rows import BadRow
from outlast.models.chat.template import (
    REASONING_KEYS,
    SAMPLE_QUESTION,
    SENTINEL,
    ChatTemplate,
    Message,
    shared_prefix_length,
)

Span = tuple[int, int]
"""Where a stretch of text starts and ends, in characters."""

_SENTINEL_REPLY = {"role": "assistant", "content": SENTINEL}
_MAX_TOKEN_CHARS = 50
_MAX_CHARS_TO_TURN_END = 80


class SpanFinder:
    """Locates the learned replies in a conversation's rendering, under one chat template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._turn_endings = tuple(ending for ending in _turn_endings(template) if ending)

    def find(self, conversation: Conversation) -> tuple[str, list[Span], set[str]]:
        """Return the rendered text, the span of each learned reply with its stop token, and the names of warnings."""
        messages = conversation.messages
        learned_turns = conversation.learned_turns
        text = self._template.render(messages, conversation.tools, kwargs=conversation.kwargs)
        spans = self._find_all_at_once(text, conversation)
        if not spans:
            spans = [self._find_one(text, conversation, index) for index in learned_turns]
        for index, (start, end) in zip(learned_turns, spans, strict=True):
            if any(call["function"]["name"] not in text[start:end] for call in messages[index].get("tool_calls", ())):
                raise DroppedByTemplate(
                    "the chat template drops tool calls, so the model would learn to leave them out"
                )
        last_reply = conversation.last_reply
        shows_reasoning = all(last_reply[key].strip() in text for key in REASONING_KEYS if last_reply.get(key))
        notes = set() if shows_reasoning else {"reasoning_dropped"}
        return text, [(start, self._end_of_stop_token(text, start, end)) for start, end in spans], notes

    def _try_render(self, messages: list[Message], conversation: Conversation) -> str:
        return self._template.try_render(messages, conversation.tools, kwargs=conversation.kwargs)

    def _find_all_at_once(self, text: str, conversation: Conversation) -> list[Span] | None:
        """Find every learned reply in `text` with one more rendering.

        Return None if that fails, as it does where the template's text around the replies depends on them.
        """
        learned_turns = conversation.learned_turns
        marked = _with_sentinel_replies(conversation.messages, learned_turns)
        opening, *followers = self._try_render(marked, conversation).split(SENTINEL)
        if len(followers) != len(learned_turns) or not (text.startswith(opening) and text.endswith(followers[-1])):
            return None
        spans = []
        start = len(opening)
        for index, follower in zip(learned_turns, followers, strict=True):
            content = conversation.messages[index]["content"]
            if index == learned_turns[-1]:
                end = len(text) - len(follower)
            else:
                content_end = start + len(content) if text.startswith(content, start) else start
                end = text.find(follower, content_end)
            if end < start or (not content and text.startswith(self._turn_endings, start)):
                return None
            spans.append((start, end))
            start = end + len(follower)
        return spans

    def _find_one(self, text: str, conversation: Conversation, index: int) -> Span:
        """Find the reply at `index` in `text`, by what changes when that turn alone is replaced by a sentinel."""
        messages = conversation.messages
        has_calls = bool(messages[index].get("tool_calls"))
        marked = self._try_render(_with_sentinel_replies(messages, [index]), conversation)
        if SENTINEL not in marked:
            if not has_calls:
                raise BadRow(f"the chat template does not show turn {index + 1}, the assistant's")
            # The template needs the call for the result that follows it, so the later turns are left out.
            marked = self._try_render(_with_sentinel_replies(messages[: index + 1], [index]), conversation)
        start = shared_prefix_length(text, marked.partition(SENTINEL)[0])
        shared_suffix = shared_prefix_length(text[start:][::-1], marked.rpartition(SENTINEL)[2][::-1])
        end = len(text) - shared_suffix

        # The generation prompt is not the model's own text; all that follows it is, an opening <think> included.
        if index and (has_calls or not text.startswith(messages[index]["content"].strip(), start)):
            prompt = self._template.render(messages[:index], conversation.tools, True, conversation.kwargs)
            if text.startswith(prompt) and len(prompt) < end:
                start = len(prompt)
        if has_calls:
            # The result that follows may be rendered differently once the call is gone, so find the call's own end.
            call_end = shared_prefix_length(text, self._try_render(messages[: index + 1], conversation))
            if call_end > start:
                end = call_end

        start, end = self._widened_to_whole_tokens(text, start, end)
        if has_calls:
            end = start + len(text[start:end].rstrip())
        return start, end

    def _widened_to_whole_tokens(self, text: str, start: int, end: int) -> Span:
        """Move each end of a span out of any added token that it cuts. Two special tokens can begin or end alike."""
        for token in self._template.added_token_pattern.finditer(
            text, max(start - _MAX_TOKEN_CHARS, 0), end + _MAX_TOKEN_CHARS
        ):
            if token.start() < start < token.end():
                start = token.start()
            if token.start() < end < token.end():
                end = token.end()
        return start, end

    def _end_of_stop_token(self, text: str, start: int, end: int) -> int:
        """Return where the stop token of the reply `text[start:end]` ends, or `end` if the reply has none after it."""
        if text.endswith(self._turn_endings, start, end) and not text.startswith(self._turn_endings, end):
            return end
        for ending in self._turn_endings:
            position = text.find(ending, end, end + _MAX_CHARS_TO_TURN_END)
            # Only spaces and added tokens may stand between the reply and its stop token.
            if position >= 0 and not self._template.added_token_pattern.sub("", text[end:position]).strip():
                return position + len(ending)
        return end


def _turn_endings(template: ChatTemplate) -> tuple[str, str]:
    """Return how a template ends the last reply, and how it ends an earlier one: by a token, plain text or nothing."""
    eos = template.tokenizer.eos_token
    one_reply = template.try_render([SAMPLE_QUESTION, _SENTINEL_REPLY])
    two_replies = template.try_render(
        [SAMPLE_QUESTION, _SENTINEL_REPLY, SAMPLE_QUESTION, {**_SENTINEL_REPLY, "content": "b"}]
    )
    after_last = one_reply.rpartition(SENTINEL)[2]
    after_earlier = two_replies.rpartition(SENTINEL)[2]
    if not one_reply or not two_replies or eos in after_last[: shared_prefix_length(after_last, after_earlier)]:
        return eos, eos
    last_token = template.added_token_pattern.search(after_last)
    last_ending = last_token[0] if last_token else after_last.strip()
    earlier_token = template.added_token_pattern.match(after_earlier.lstrip())
    return last_ending, earlier_token[0] if earlier_token else last_ending


def _with_sentinel_replies(messages: list[Message], indices: list[int]) -> list[Message]:
    replaced = set(indices)
    return [_SENTINEL_REPLY if index in replaced else message for index, message in enumerate(messages)]
