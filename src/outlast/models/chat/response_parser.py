"""What a reply looks like under a chat template: its stop tokens, the marks around its reasoning, and turn markers.

All of these are found by rendering short conversations of sentinels, so no template has to be known by name.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from outlast.models.chat.template import (
    REASONING_KEYS,
    SAMPLE_QUESTION,
    SENTINEL,
    ChatTemplate,
    Message,
    shared_prefix_length,
    tool_call_turn,
)
from outlast.models.chat.tokenizer import JOIN_TEMPLATE
from outlast.models.chat.turn_markers import TurnMarkers
from outlast.storage.records import Json

PROMPT_TAIL_TOKENS = 8192
"""How many of a prompt's last tokens `ResponseParser.split` needs. A prompt may end far into the reasoning."""

_REASONING_SENTINEL = "Zq7thought7qZ"
_QUESTION_SENTINEL = "Zq7next7qZ"
_SYSTEM_SENTINEL = "Zq7system7qZ"
_MARKED_REASONING = dict.fromkeys(REASONING_KEYS, _REASONING_SENTINEL)
_MARKED_ANSWER = {"role": "assistant", "content": SENTINEL}
_MARKED_QUESTION = {"role": "user", "content": _QUESTION_SENTINEL}
_MARKED_SYSTEM = {"role": "system", "content": _SYSTEM_SENTINEL}
_LOOK_TOOL = {"name": "look", "description": "d", "parameters": {"type": "object", "properties": {}}}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_TAGS_WITHIN_REPLY = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class ReasoningMarks(NamedTuple):
    """The text that a template puts around a reply's reasoning."""

    opening: str
    separator: str
    """All that stands between the reasoning and the answer."""
    closing: str
    """The first tag in `separator`, which ends the reasoning."""


THINK_MARKS = ReasoningMarks("<think>", "\n</think>\n\n", "</think>")


@dataclass(frozen=True)
class ResponseParser:
    """Knows where a model's reply ends under one chat template, and splits a reply into reasoning and answer."""

    answer_stop: str
    """The token with which an answer ends: the template's, or EOS if the template has none."""
    tool_call_stop: str
    """The token with which a turn of tool calls ends."""
    stops: tuple[str, ...]
    """Every token at which generation stops: those two, the generation config's, and EOS."""
    marks: ReasoningMarks
    reads_reasoning: bool
    """Whether the template takes a turn's reasoning from a key of its own."""
    answer_opening: str
    """What stands between the generation prompt and an answer that has no reasoning."""
    plain_ending: str
    """What follows an answer, in a template that ends it with no token. EOS is learned in its place."""
    markers: TurnMarkers
    prompt_ending: str
    """The last words of the generation prompt, without any opening of reasoning."""
    reply_heading: str
    """The heading of the assistant's turn. After a tool's result, a template may leave it to the model to write."""

    def split(self, prompt: str, reply: str, is_whole: bool = True) -> tuple[str, str]:
        """Return the reasoning and the answer in `reply`, which `markers.decode` made of what followed `prompt`.

        Turn markers are removed, and other special tokens stay. Unless `is_whole`, the reply is still being generated,
        and only the text that later tokens cannot change is returned.
        """
        reply = reply.removeprefix(self.reply_heading)
        text = reply.lstrip()
        if not is_whole and (self.marks.opening.startswith(text) or THINK_MARKS.opening.startswith(text)):
            return "", ""
        for marks in (self.marks, THINK_MARKS):
            if text.startswith(marks.opening) or self.ends_within_reasoning(prompt, marks):
                reasoning, closing, answer = text.removeprefix(marks.opening).partition(marks.closing)
                reasoning = self.markers.plain_text(reasoning)
                if not closing and not is_whole:
                    reasoning = reasoning[: -len(marks.closing)]  # this may be the start of the closing tag
                answer_opening = marks.separator.partition(marks.closing)[2].strip()
                answer = _without_opening(answer.lstrip(), answer_opening, is_whole)
                return reasoning.strip(), self.markers.plain_text(answer)
        return "", self.markers.plain_text(_without_opening(reply, self.answer_opening, is_whole))

    def ends_within_reasoning(self, prompt: str, marks: ReasoningMarks) -> bool:
        """Return whether a prompt ends inside the reply's reasoning, which the template or a prefill has opened."""
        before, opening, after = prompt.rpartition(marks.opening)
        if not opening or not after.strip():
            return bool(opening)
        begins_reply = bool(self.prompt_ending) and before.rstrip().endswith(self.prompt_ending)
        return begins_reply and marks.closing not in after and self.prompt_ending not in after


def _without_opening(answer: str, opening: str, is_whole: bool) -> str:
    """Remove the template's `opening` from an answer. An unfinished answer that may still become it gives no text."""
    text = answer.lstrip()
    may_become_opening = not is_whole and opening.startswith(text)
    if opening and (may_become_opening or text.startswith(opening)):
        return text[len(opening) :].lstrip()
    return answer


def response_parser_of(template: ChatTemplate) -> ResponseParser:
    """Find out what replies look like under a chat template, by rendering a few conversations with it."""
    eos = template.tokenizer.eos_token
    configured_stops = [*getattr(template.tokenizer, "model_stops", ()), eos]
    with_answer = template.try_render([SAMPLE_QUESTION, _MARKED_ANSWER])
    with_reasoning = _render_showing_reasoning(template, _MARKED_ANSWER)

    # A token between the reasoning and the answer must not end a reply, whatever else it ends.
    between = with_reasoning.partition(_REASONING_SENTINEL)[2].partition(SENTINEL)[0]
    mid_reply_tokens = set(template.added_token_pattern.findall(between)) - {eos}
    last_stop, earlier_stop = _answer_stops(template, configured_stops, mid_reply_tokens)
    after_answer = last_stop or eos
    candidates = (after_answer, earlier_stop, *configured_stops)
    answer_stops = [stop for stop in candidates if stop and stop not in mid_reply_tokens]
    after_calls = _tool_call_stop(template, answer_stops) or after_answer
    stops = list(dict.fromkeys([after_answer, after_calls, *answer_stops]))

    prompt = template.try_render([SAMPLE_QUESTION], prompt=True)
    marks = _reasoning_marks(prompt, with_reasoning or _render_showing_reasoning(template, tool_call_turn("b")))
    answer_opening = ""
    if with_answer.startswith(prompt):
        answer_opening = with_answer[len(prompt) :].partition(SENTINEL)[0].strip()
    heading = prompt.removeprefix(template.try_render([SAMPLE_QUESTION]))
    after_question = template.try_render([{**SAMPLE_QUESTION, "content": SENTINEL}], prompt=True).rpartition(SENTINEL)[
        2
    ]
    prompt_ending = heading if heading and after_question.endswith(heading) else after_question
    return ResponseParser(
        answer_stop=after_answer,
        tool_call_stop=after_calls,
        stops=tuple(stops),
        marks=marks,
        reads_reasoning=bool(with_reasoning),
        answer_opening=answer_opening,
        plain_ending="" if last_stop else with_answer.rpartition(SENTINEL)[2],
        markers=TurnMarkers(template, _find_turn_markers(template, stops, marks)),
        prompt_ending=prompt_ending.partition(marks.opening)[0].strip(),
        reply_heading=heading if template.added_token_pattern.match(heading) else "",
    )


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of the tokens at which generation stops. The first is the one that ends an answer."""
    stops = response_parser_of(ChatTemplate(tokenizer)).stops
    return list(tokenizer.convert_tokens_to_ids(list(stops)))


def shared_length_before_tag(prompt: str, text: str) -> int:
    """Return the length of the start that `text` shares with `prompt`, less any tag within which the two part."""
    shared = prompt[: shared_prefix_length(prompt, text)]
    return len(shared if shared == prompt else _UNFINISHED_TAG.sub("", shared))


def _render_showing_reasoning(template: ChatTemplate, reply: Message) -> str:
    """Render a question and `reply` with a sentinel as its reasoning, with thinking switched on if that is needed.

    Return an empty string if the template does not print the reasoning either way.
    """
    for kwargs in (None, _THINKING_ON):
        text = template.try_render([SAMPLE_QUESTION, reply | _MARKED_REASONING], kwargs=kwargs)
        if _REASONING_SENTINEL in text:
            return text
    return ""


def _answer_stops(
    template: ChatTemplate, configured_stops: list[str], mid_reply_tokens: set[str]
) -> tuple[str | None, str | None]:
    """Return the token with which a template ends the last answer, and another if it ends earlier answers with that.

    Either is None if there is no such token. Of several tokens after an answer, one of `configured_stops` is preferred.
    """
    text = template.try_render([SAMPLE_QUESTION, _MARKED_ANSWER])
    if SENTINEL not in text:
        return template.tokenizer.eos_token, None
    after_last = text.rpartition(SENTINEL)[2]
    longer_text = template.try_render(
        [SAMPLE_QUESTION, _MARKED_ANSWER, _MARKED_QUESTION, {**_MARKED_ANSWER, "content": "b"}]
    )
    after_earlier = longer_text.partition(SENTINEL)[2].partition(_QUESTION_SENTINEL)[0]
    earlier_stop = _leading_token(template, after_earlier)
    if not after_last.strip():  # as in GLM, where a turn ends only as the next begins
        return earlier_stop, None

    tokens = [token for token in template.added_token_pattern.findall(after_last) if token not in mid_reply_tokens]
    if not tokens:
        return None, None
    last_stop = next((token for token in tokens if token in configured_stops and token in after_earlier), tokens[0])
    return last_stop, None if last_stop in after_earlier else earlier_stop


def _tool_call_stop(template: ChatTemplate, answer_stops: list[str]) -> str | None:
    """Return the token with which a template ends a turn of tool calls, or None if it has none or prints no calls."""
    takes_two_calls = bool(template.try_render([SAMPLE_QUESTION, tool_call_turn("b", "c")]))
    reply = tool_call_turn(SENTINEL, SENTINEL) if takes_two_calls else tool_call_turn(SENTINEL)
    text = template.try_render([SAMPLE_QUESTION, reply])
    if SENTINEL not in text:
        return None
    *between_calls, after_calls = text.split(SENTINEL)[1:]
    tokens = template.added_token_pattern.findall(after_calls)
    for token in tokens:
        if token in answer_stops:
            return token
    # A token that also stands between two calls ends a call, and not the turn.
    if tokens and after_calls.rstrip().endswith(tokens[-1]) and not any(tokens[-1] in part for part in between_calls):
        return tokens[-1]
    # The turn may end only with the token that begins the tool's result.
    with_results = template.try_render([SAMPLE_QUESTION, reply, *map(_result_of, reply["tool_calls"])])
    return _leading_token(template, with_results.removeprefix(text)) if with_results.startswith(text) else None


def _leading_token(template: ChatTemplate, text: str) -> str | None:
    """Return the added token with which a text begins after any spaces, or None."""
    token = template.added_token_pattern.match(text.lstrip())
    return token[0] if token else None


def _result_of(call: Json) -> Message:
    return {"role": "tool", "name": "look", "tool_call_id": call["id"], "content": "d"}


def _find_turn_markers(template: ChatTemplate, stops: list[str], marks: ReasoningMarks) -> set[str]:
    """Return the added tokens with which a template says where a turn begins or ends, and whose turn it is.

    The tags around reasoning and tool calls are not among them: people write those into their replies, and mean them.
    """
    if template.source.endswith(JOIN_TEMPLATE):  # the rows hold their own markers
        return set()

    def render(turns: list[Message], tools: list[Json] | None = None, prompt: bool = False) -> str:
        # A system turn keeps out any default system prompt, whose words are not the template's structure.
        return template.try_render([_MARKED_SYSTEM, *turns], tools, prompt) or template.try_render(turns, tools, prompt)

    def tokens_in(text: str) -> set[str]:
        return set(template.added_token_pattern.findall(text))

    added_tokens = template.tokenizer.added_tokens_decoder.values()
    special_tokens = {token.content for token in added_tokens if token.special}
    markers: set[str] = set()
    exchange = [_MARKED_QUESTION, _MARKED_ANSWER]
    for text in (render(exchange), render([*exchange, SAMPLE_QUESTION], prompt=True)):
        preamble, _, after_first_question = text.partition(_QUESTION_SENTINEL)
        # The words that a template puts first may mention ordinary added tokens, such as the user's own.
        before_system = preamble.partition(_SYSTEM_SENTINEL)[0].rstrip()
        markers |= {token for token in tokens_in(preamble) if token in special_tokens or before_system.endswith(token)}
        markers |= tokens_in(after_first_question)

    # In gpt-oss, reasoning is a turn of its own, which ends as a question does.
    around_question = tokens_in(render([SAMPLE_QUESTION]))
    if marks.closing not in around_question:
        markers -= tokens_in(marks.opening + marks.closing) - around_question

    call = tool_call_turn("b")
    tools = [{"type": "function", "function": _LOOK_TOOL}]
    with_result = render([SAMPLE_QUESTION, call, _result_of(call["tool_calls"][0])], tools)
    markers |= (tokens_in(with_result) - tokens_in(render([SAMPLE_QUESTION, call]))) & special_tokens
    return ((markers - _TAGS_WITHIN_REPLY) | {*stops}) & {token.content for token in added_tokens}


def _reasoning_marks(prompt: str, with_reasoning: str) -> ReasoningMarks:
    """Return the marks around the reasoning sentinel in a rendering, or `<think>` tags if it has no tag on each side.

    `prompt` is the generation prompt for the rendering's question.
    """
    before, _, after = with_reasoning.partition(_REASONING_SENTINEL)
    tags_before = list(_TAG.finditer(before))
    closing = _TAG.search(after)
    if not closing or not tags_before:
        return THINK_MARKS
    # The prompt may hold the opening, and switching thinking on may have changed the text before the question.
    prompt_end = shared_length_before_tag(prompt, before) if before.startswith(prompt) else len(before)
    opening = before[min(prompt_end, tags_before[-1].start()) :].strip()
    separator = after.partition(SENTINEL)[0] if SENTINEL in after else after[: closing.end()]
    return ReasoningMarks(opening, separator, closing[0])
