"""The form of a reply under a chat template: its stop tokens, the marks around its reasoning, and turn markers.

All are found by rendering markers, so no template is known by name.
"""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from outlast.models.chat.template import MARKER, QUESTION, REASONING, ChatTemplate, calling
from outlast.models.chat.tokenizer import JOIN_TEMPLATE
from outlast.models.chat.turn_markers import TurnMarkers

PROMPT_END = 8192
"""How many of a prompt's last tokens `ResponseParser.split` needs. A prompt may end far into the reasoning."""
_THOUGHT, _NEXT = "Zq7thought7qZ", "Zq7next7qZ"
_THINKING = dict.fromkeys(REASONING, _THOUGHT)
_ANSWER = {"role": "assistant", "content": MARKER}
_SYSTEM = {"role": "system", "content": "Zq7system7qZ"}
_TOOL = {"name": "look", "description": "d", "parameters": {"type": "object", "properties": {}}}
_SWITCHES = {"enable_thinking": True, "thinking": True}
_REPLY_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


class Marks(NamedTuple):
    """Reasoning is written as `opening`, its text, and `separator`, which begins with `closing`."""

    opening: str
    separator: str
    closing: str


THINK = Marks("<think>", "\n</think>\n\n", "</think>")


@dataclass(frozen=True)
class ResponseParser:
    after_answer: str
    """The token on which the model must stop: the template's, or EOS if the template has none."""
    after_calls: str
    stops: tuple[str, ...]
    """Those two, the generation config's, and EOS."""
    marks: Marks
    reads_reasoning: bool
    """Whether the template takes it as a field of the turn."""
    answer_opening: str
    """What stands between the generation prompt and an answer with no reasoning."""
    plain_ending: str
    """What follows an answer in a template that ends it with no token. EOS is learned in its place."""
    markers: TurnMarkers
    cue: str
    """The last words of the generation prompt, short of any opening of reasoning."""
    heading: str
    """Of the assistant's turn. After a tool's result, a template may leave it to the model."""

    def is_reasoning(self, prompt: str, marks: Marks) -> bool:
        """Whether the prompt ends within the reply's reasoning, which the template or a prefill has opened."""
        before, opening, after = prompt.rpartition(marks.opening)
        if not opening or not after.strip():
            return bool(opening)
        begins_reply = bool(self.cue) and before.rstrip().endswith(self.cue)
        return begins_reply and marks.closing not in after and self.cue not in after

    def split(self, prompt: str, reply: str, is_whole: bool = True) -> tuple[str, str]:
        """The reasoning and the answer, from the text that `markers.decode` gives.

        Special tokens stay, except for turn markers. Of a growing reply, it gives only what will not change.
        """
        reply = reply.removeprefix(self.heading)
        reasoning, openings, text = "", [self.answer_opening], reply.lstrip()
        if not is_whole and any(each.startswith(text) for each in (self.marks.opening, THINK.opening)):
            return "", ""
        for marks in (self.marks, THINK):
            if text.startswith(marks.opening) or self.is_reasoning(prompt, marks):
                reasoning, closed, reply = text.removeprefix(marks.opening).partition(marks.closing)
                reasoning = self.markers.shown(reasoning)
                reasoning = reasoning if closed or is_whole else reasoning[: -len(marks.closing)]
                reply, openings = reply.lstrip(), [marks.separator.partition(marks.closing)[2].strip()]
                break
        for opening in filter(None, openings):
            is_unsettled = not is_whole and opening.startswith(reply.lstrip())
            if is_unsettled or reply.lstrip().startswith(opening):
                reply = reply.lstrip()[len(opening) :].lstrip()
        return reasoning.strip(), self.markers.shown(reply)


def response_parser_of(template: ChatTemplate) -> ResponseParser:
    tokenizer = template.tokenizer
    known = [*getattr(tokenizer, "model_stops", ()), tokenizer.eos_token]
    reasoned = _first_with(_THOUGHT, template, _ANSWER | _THINKING)
    # A token between the reasoning and the answer must not end a reply, whatever else it ends.
    within = set(template.added.findall(reasoned.partition(_THOUGHT)[2].partition(MARKER)[0])) - {tokenizer.eos_token}
    answer, earlier = _answer_stops(template, known, within)
    plain_ending = "" if answer else template.attempt([QUESTION, _ANSWER]).rpartition(MARKER)[2]
    answer = answer or tokenizer.eos_token
    stops = [stop for stop in (answer, earlier, *known) if stop and stop not in within]
    calls = _call_stop(template, stops) or answer
    stops = list(dict.fromkeys([answer, calls, *stops]))
    prompt, plain = template.attempt([QUESTION], prompt=True), template.attempt([QUESTION, _ANSWER])
    marks = _marks(prompt, reasoned or _first_with(_THOUGHT, template, calling("b") | _THINKING))
    heading = prompt.removeprefix(template.attempt([QUESTION]))
    after_question = template.attempt([{**QUESTION, "content": MARKER}], prompt=True).rpartition(MARKER)[2]
    cue = heading if heading and after_question.endswith(heading) else after_question
    return ResponseParser(
        after_answer=answer,
        after_calls=calls,
        stops=tuple(stops),
        marks=marks,
        reads_reasoning=bool(reasoned),
        answer_opening=plain[len(prompt) :].partition(MARKER)[0].strip() if plain.startswith(prompt) else "",
        plain_ending=plain_ending,
        markers=TurnMarkers(template, _turn_markers(template, stops, marks)),
        cue=cue.partition(marks.opening)[0].strip(),
        heading=heading if template.added.match(heading) else "",
    )


def stop_token_ids(tokenizer: Any) -> list[int]:
    """The tokens at which generation ends; first the one that ends an answer."""
    return list(tokenizer.convert_tokens_to_ids(list(response_parser_of(ChatTemplate(tokenizer)).stops)))


def shared_length(prompt: str, other: str) -> int:
    """Of their common start, short of a tag in which they part."""
    shared = commonprefix([prompt, other])  # noqa: RUF071 (these are not paths)
    return len(shared if shared == prompt else re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared))


def _first_with(marker: str, template: ChatTemplate, reply: dict[str, Any]) -> str:
    texts = (template.attempt([QUESTION, reply], kwargs=kwargs) for kwargs in (None, _SWITCHES))
    return next((text for text in texts if marker in text), "")


def _answer_stops(template: ChatTemplate, known: list[str], within: set[str]) -> tuple[str | None, str | None]:
    """What ends the last answer, and what ends an earlier one if that is another."""
    if MARKER not in (text := template.attempt([QUESTION, _ANSWER])):
        return template.tokenizer.eos_token, None
    following = [{**QUESTION, "content": _NEXT}, {**_ANSWER, "content": "b"}]
    last = text.rpartition(MARKER)[2]
    earlier = template.attempt([QUESTION, _ANSWER, *following]).partition(MARKER)[2].partition(_NEXT)[0]
    tokens = [token for token in template.added.findall(last) if token not in within]
    answer = next((token for token in tokens if token in known and token in earlier), tokens[0] if tokens else None)
    other = token[0] if (token := template.added.match(earlier.lstrip())) else None
    if not last.strip():  # as in GLM, where a turn ends only as the next begins
        return other, None
    return answer, other if answer and answer not in earlier else None


def _call_stop(template: ChatTemplate, stops: list[str]) -> str | None:
    reply = calling(MARKER, MARKER) if template.attempt([QUESTION, calling("b", "c")]) else calling(MARKER)
    text = template.attempt([QUESTION, reply])
    if MARKER not in text:
        return None
    *between, last = text.split(MARKER)[1:]
    tokens = template.added.findall(last)
    if known := [token for token in tokens if token in stops]:
        return known[0]
    if tokens and last.rstrip().endswith(tokens[-1]) and not any(tokens[-1] in part for part in between):
        return tokens[-1]
    results = [{"role": "tool", "name": "look", "tool_call_id": it["id"], "content": "d"} for it in reply["tool_calls"]]
    answered = template.attempt([QUESTION, reply, *results])
    token = template.added.match(answered.removeprefix(text).lstrip()) if answered.startswith(text) else None
    return token[0] if token else None


def _turn_markers(template: ChatTemplate, stops: list[str], marks: Marks) -> set[str]:
    """The added tokens with which the template says where a turn begins or ends, and whose it is.

    The tags around reasoning and tool calls are none: people write those into their replies, and mean them.
    """
    if template.source.endswith(JOIN_TEMPLATE):  # the rows hold their own markers
        return set()

    def rendered(turns: list[dict[str, Any]], **options: Any) -> str:
        # A system turn keeps any default one out, whose words are not the template's.
        return template.attempt([_SYSTEM, *turns], **options) or template.attempt(turns, **options)

    def tokens_in(text: str) -> set[str]:
        return set(template.added.findall(text))

    added = template.tokenizer.added_tokens_decoder.values()
    special = {token.content for token in added if token.special}
    markers: set[str] = set()
    question = {**QUESTION, "content": _NEXT}
    for text in (rendered([question, _ANSWER]), rendered([question, _ANSWER, QUESTION], prompt=True)):
        start, _, turns = text.partition(_NEXT)
        # The words that a template puts first may mention ordinary added tokens, such as the user's own.
        before_system = start.partition(_SYSTEM["content"])[0].rstrip()
        markers |= {token for token in tokens_in(start) if token in special or before_system.endswith(token)}
        markers |= tokens_in(turns)
    # In gpt-oss, reasoning is a turn of its own, which ends as a question does.
    around_question = tokens_in(rendered([QUESTION]))
    if marks.closing not in around_question:
        markers -= tokens_in(marks.opening + marks.closing) - around_question

    call = calling("b")
    result = {"role": "tool", "name": "look", "tool_call_id": call["tool_calls"][0]["id"], "content": "d"}
    with_result = rendered([QUESTION, call, result], tools=[{"type": "function", "function": _TOOL}])
    markers |= (tokens_in(with_result) - tokens_in(rendered([QUESTION, call]))) & special
    return ((markers - _REPLY_TAGS) | {*stops}) & {token.content for token in added}


def _marks(prompt: str, reasoned: str) -> Marks:
    before, _, after = reasoned.partition(_THOUGHT)
    closing, tags = _TAG.search(after), list(_TAG.finditer(before))
    if not (closing and tags):
        return THINK
    # The prompt may hold the opening, and a switch may have changed the text before the question.
    start = shared_length(prompt, before) if before.startswith(prompt) else len(before)
    separator = after.partition(MARKER)[0] if MARKER in after else after[: closing.end()]
    return Marks(before[min(start, tags[-1].start()) :].strip(), separator, closing[0])
