"""Rendering a conversation with a chat template as the text to train on, with the spans of that text to learn.

Each reply is learned as the model would generate it: after its own generation prompt, and up to its stop token. Many
templates change a reply once another follows it, for example by dropping its reasoning. So a reply shares a sequence
with the replies before it only where the template's history repeats those as they were generated.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.dropped_content import DroppedContentCheck
from outlast.data.tokenize.marked_spans import Span, SpanFinder
from outlast.models.chat.byte_level import END_OF_TEXT
from outlast.models.chat.response_parser import THINK_MARKS, response_parser_of, shared_length_before_tag
from outlast.models.chat.template import (
    REASONING_KEYS,
    SENTINEL,
    ChatTemplate,
    Message,
    TemplateRefused,
    any_of,
    shared_prefix_length,
)
from outlast.models.chat.turn_markers import QUOTE_FLAG

MAX_TURNS = 500
"""The limit on replies that are rendered one by one, which takes time in the square of their number."""
_TRIAL_TURNS = 16
"""How many replies of a long conversation are rendered one by one, to see whether one rendering would do for all."""
_PREFILL_END = "Zq7prefill7qZ"


@dataclass(frozen=True)
class RenderedSequence:
    """The text of one training sequence, and the spans of it to learn."""

    text: str
    """Any turn marker that the user's text only quotes is flagged, as `TurnMarkers.encode` expects."""
    spans: list[Span]


class Rendering(NamedTuple):
    """A conversation as one or more training sequences."""

    sequences: list[RenderedSequence]
    notes: set[str]
    """The names of the warnings that the user should get, from `source_warnings`."""


class _GeneratedTurn(NamedTuple):
    """One reply, as the model would generate it. The three parts follow each other in the text."""

    prompt: str
    reply: str
    """The reply's text, through its stop token."""
    after_stop: str


class ConversationRenderer:
    """Turns conversations into training sequences, generation prompts and reference answers, under one chat template.

    The public methods raise `BadRow` for a row that the template refuses, and `DroppedByTemplate` if the template
    leaves out a part of it.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        self.response_parser = response_parser_of(template)
        self.markers = self.response_parser.markers
        self._span_finder = SpanFinder(template)
        self._dropped_content = DroppedContentCheck(template)
        self._stop_token = any_of(self.response_parser.stops)
        self._default_system_quotes_marker = QUOTE_FLAG in self.markers.flag_quoted(template.default_system)
        self._knows_think_tags = "think>" in template.source
        # Where the template's prompt opens the reasoning, people's rows often lack the opening tag.
        opening_tag = "(?:<think>)?" if self._knows_think_tags else "<think>"
        self._inline_reasoning = re.compile(rf"\s*{opening_tag}(.*?)</think>\s*", re.S)

    def sequences(self, conversation: Conversation) -> Rendering:
        """Render a conversation as the sequences to train on."""
        flagged = self._with_quotes_flagged(conversation)
        conversation = replace(flagged, messages=self._with_reasoning_keys(flagged.messages))
        try:
            text = self._render(conversation, conversation.messages)
            self._dropped_content.check(text, conversation)
            sequences, notes = self._split_into_sequences(text, conversation)
            if conversation.prefill:
                sequences[-1] = _without_learning_prompt(sequences[-1], self._prompt_with_prefill(flagged))
        except TemplateRefused as error:
            raise BadRow(str(error)) from None
        return Rendering(sequences, notes | self._notes_on(text, conversation))

    def prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens from which the model is to generate the last reply, or to continue that reply's prefill."""
        flagged = self._with_quotes_flagged(conversation)
        question = replace(flagged, messages=self._with_reasoning_keys(flagged.prompt_turns))
        try:
            text = self._render(question, question.messages, add_generation_prompt=True)
            self._dropped_content.check(text, question, is_prompt=True)
            if flagged.prefill:
                text = self._prompt_with_prefill(flagged)
            return self.markers.encode(text).ids
        except TemplateRefused as error:
            raise BadRow(str(error)) from None

    def answer(self, conversation: Conversation) -> str:
        """Return the last reply without its reasoning and prefill, with tool calls as the model would write them."""
        turn = conversation.last_reply
        if "tool_calls" not in turn:
            content = self._without_stop_token(turn["content"])
            _, after_reasoning = self._split_reasoning(turn | {"content": content})
            after_prefill = content[len(conversation.prefill) :]
            # Both are ends of the content, and either may be the shorter: a prefill can stop within the reasoning.
            return min(after_reasoning, after_prefill, key=len)
        (sequence,), _ = self.sequences(conversation.ending_at(conversation.learned_turns[-1]))
        ((start, end),) = sequence.spans
        reply = re.sub(rf"(?:{self._stop_token.pattern})\Z", "", sequence.text[start:end])
        _, answer = self.response_parser.split(sequence.text[:start], reply)
        return answer

    def reasoning(self, conversation: Conversation) -> str:
        """Return the reasoning with which the last reply begins, or an empty string."""
        reasoning, _ = self._split_reasoning(conversation.last_reply)
        return reasoning

    # Preparing the turns

    def _with_quotes_flagged(self, conversation: Conversation) -> Conversation:
        """Return a copy in which quoted turn markers are flagged, and no learned reply ends in its own stop token."""
        flag = self.markers.flag_quoted
        messages = list(conversation.messages)
        learned_turns = conversation.learned_turns
        for index in learned_turns:
            messages[index] = messages[index] | {"content": self._without_stop_token(messages[index]["content"])}
        prefill = flag(conversation.prefill)
        after_prefill = messages[-1]["content"][len(conversation.prefill) :]
        messages = [{key: flag(value) for key, value in turn.items()} for turn in messages]
        if prefill:
            # Flagged apart, so that the turn still begins with the flagged prefill.
            messages[-1]["content"] = self._with_reasoning_closed(prefill + flag(after_prefill))
        if self._default_system_quotes_marker and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": flag(self.template.default_system)})
            learned_turns = [index + 1 for index in learned_turns]
        return Conversation(messages, learned_turns, flag(conversation.tools), conversation.kwargs, prefill)

    def _without_stop_token(self, reply: str) -> str:
        """Remove a stop token from the end of a reply. Some files write it there, and the template adds another."""
        trimmed = reply.rstrip()
        for stop in (self.tokenizer.eos_token, END_OF_TEXT, self.response_parser.answer_stop):
            # A reply that is nothing but the token is an answer that names it.
            is_whole_answer = trimmed.lstrip() == stop and stop in self.markers.tokens
            if trimmed.endswith(stop) and not is_whole_answer:
                return trimmed.removesuffix(stop)
        return reply

    def _with_reasoning_closed(self, content: str) -> str:
        """Close a `<think>` that a prefill leaves open, since a template knows reasoning only by its closing tag."""
        is_open = content.lstrip().startswith(THINK_MARKS.opening) and THINK_MARKS.closing not in content
        template_has_reasoning = self._knows_think_tags or self.response_parser.reads_reasoning
        return content + THINK_MARKS.separator if is_open and template_has_reasoning else content

    def _split_reasoning(self, turn: Message) -> tuple[str, str]:
        """Return a turn's reasoning, from a key of its own or from the start of its text, and the rest of its text."""
        content = turn["content"]
        reasoning = next((turn[key] for key in REASONING_KEYS if key in turn), "")
        if reasoning:
            return reasoning.strip(), content
        may_have_inline_reasoning = turn["role"] == "assistant" and THINK_MARKS.closing in content
        inline = self._inline_reasoning.match(content) if may_have_inline_reasoning else None
        if inline:
            return inline[1].strip(), content[inline.end() :]
        return "", content

    def _with_reasoning_keys(self, turns: list[Message]) -> list[Message]:
        """Put each turn's reasoning under every key that some template reads.

        Reasoning within a turn's text stays there, unless this template reads it from a key.
        """
        converted = []
        for turn in turns:
            reasoning, content = self._split_reasoning(turn)
            is_inline = content != turn["content"]
            if reasoning and (self.response_parser.reads_reasoning or not is_inline):
                as_given = next((turn[key] for key in REASONING_KEYS if key in turn), reasoning)
                turn = turn | dict.fromkeys(REASONING_KEYS, as_given) | {"content": content}
            converted.append(turn)
        return converted

    # Dividing the conversation into sequences

    def _render(self, conversation: Conversation, turns: list[Message], add_generation_prompt: bool = False) -> str:
        """Render `turns` with the tools and the template variables of `conversation`."""
        return self.template.render(turns, conversation.tools, add_generation_prompt, conversation.kwargs)

    def _split_into_sequences(self, text: str, conversation: Conversation) -> Rendering:
        """Return the sequences of a conversation whose rendering as a whole is `text`."""
        reply_count = len(conversation.learned_turns)
        if reply_count > 2 * _TRIAL_TURNS:
            rendering = self._try_single_rendering(text, conversation)
            if rendering:
                return rendering
        if reply_count > MAX_TURNS:
            cause = f"it has {reply_count:,} replies that the template renders one by one"
            raise BadRow(f"{cause}, over the limit of {MAX_TURNS} (split it)")
        try:
            return self._render_turn_by_turn(text, conversation)
        except TemplateRefused:  # as when the assistant speaks first
            return self._render_without_prompts(conversation)

    def _render_turn_by_turn(self, whole_text: str, conversation: Conversation) -> Rendering:
        """Render each reply after its own generation prompt.

        A reply joins the previous sequence if its prompt begins with all that is learned there. Otherwise it starts a
        new sequence.
        """
        sequences: list[RenderedSequence] = []
        notes: set[str] = set()
        for index in conversation.learned_turns:
            prompt, reply, after_stop = self._as_generated(conversation, index, whole_text, notes)
            spans = [(len(prompt), len(prompt) + len(reply))]
            if sequences:
                _, learned_end = sequences[-1].spans[-1]
                if prompt.startswith(sequences[-1].text[:learned_end]):
                    spans = sequences.pop().spans + spans
            sequences.append(RenderedSequence(prompt + reply + after_stop, spans))
        if whole_text.startswith(sequences[-1].text):
            sequences[-1] = replace(sequences[-1], text=whole_text)
        return Rendering(sequences, notes)

    def _try_single_rendering(self, text: str, conversation: Conversation) -> Rendering | None:
        """Return a long conversation as one sequence, without rendering each reply, or None if that could be wrong.

        The turns must have no reasoning and no tool calls, and the first replies must get the same spans either way.
        """
        for turn in conversation.messages:
            if "tool_calls" in turn or self._split_reasoning(turn)[0]:
                return None
        first_replies = replace(conversation, learned_turns=conversation.learned_turns[:_TRIAL_TURNS])
        trial, *further_sequences = self._split_into_sequences(text, first_replies).sequences
        if further_sequences or trial.text != text:
            return None
        whole_text, spans, notes = self._span_finder.find(conversation)
        if spans[:_TRIAL_TURNS] != trial.spans or not self._stop_token.search(text, *spans[-1]):
            return None
        return Rendering([RenderedSequence(whole_text, spans)], notes)

    def _render_without_prompts(self, conversation: Conversation) -> Rendering:
        """Render a conversation for which the template refuses to write some reply's generation prompt.

        The result is one sequence if every reply ends in a stop token there. Otherwise each reply ends its own.
        """
        text, spans, notes = self._span_finder.find(conversation)
        if all(text.endswith(self.response_parser.stops, *span) for span in spans):
            return Rendering([RenderedSequence(text, spans)], notes)
        sequences = []
        for index in conversation.learned_turns:
            text, ((start, _),), _ = self._span_finder.find(conversation.ending_at(index))
            reply, _ = self._split_at_stop_token(text[start:], conversation.messages[index])
            sequences.append(RenderedSequence(text[:start] + reply, [(start, start + len(reply))]))
        return Rendering(sequences, notes)

    # Rendering one reply

    def _as_generated(self, conversation: Conversation, index: int, whole_text: str, notes: set[str]) -> _GeneratedTurn:
        """Render the reply at `index` after its generation prompt, and add to `notes` what the template leaves out.

        `whole_text` is the rendering of the whole conversation, which is reused for its last turn.
        """
        history = conversation.messages[:index]
        turn = conversation.messages[index]
        prompt = self._render(conversation, history, add_generation_prompt=True)
        reasoning, content = self._split_reasoning(turn)
        has_only_reasoning = bool(reasoning) and not content.strip() and "tool_calls" not in turn
        if reasoning and prompt.rstrip().endswith(self.response_parser.marks.closing):
            notes.add("reasoning_off")
            reasoning = ""
            turn = {key: value for key, value in turn.items() if key not in REASONING_KEYS} | {"content": content}

        text = whole_text if turn is conversation.messages[-1] else self._render(conversation, [*history, turn])
        reply = text[len(prompt) :] if text.startswith(prompt) else self._realigned_reply(conversation, history, turn)
        reply = self._with_reasoning_restored(reply, reasoning, prompt)

        if reasoning not in reply:
            notes.add("reasoning_dropped")
        if has_only_reasoning and not (reasoning and reasoning in reply):
            raise BadRow(f"turn {index + 1}, the assistant's, has only reasoning, which the chat template leaves out")
        if content.strip() not in reply and not self._shows_content(conversation, history, turn):
            if "tool_calls" not in turn:
                raise BadRow(f"the chat template does not show turn {index + 1}, the assistant's")
            notes.add("text_dropped")
        return _GeneratedTurn(prompt, *self._split_at_stop_token(reply, turn))

    def _realigned_reply(self, conversation: Conversation, history: list[Message], turn: Message) -> str:
        """Return the text of a reply whose rendering does not begin with its generation prompt.

        Either the prompt ends otherwise than the turn begins, or the turn changes the text before it. So only what
        follows the previous turn's content is compared.
        """
        marked_history = [*history[:-1], {**history[-1], "content": SENTINEL}]
        prompt_end = self._render(conversation, marked_history, add_generation_prompt=True).rpartition(SENTINEL)[2]
        text_end = self._render(conversation, [*marked_history, turn]).rpartition(SENTINEL)[2]
        return text_end[shared_length_before_tag(prompt_end, text_end) :]

    def _with_reasoning_restored(self, reply: str, reasoning: str, prompt: str) -> str:
        """Put the reasoning back into a rendered reply, where the model generates it and the template omits it."""
        marks = self.response_parser.marks
        if prompt.rstrip().endswith(marks.opening) and marks.closing not in reply:
            return reasoning + marks.separator + reply.lstrip()
        if reasoning not in reply and self._knows_think_tags and THINK_MARKS.closing not in reply:
            return f"{THINK_MARKS.opening}\n{reasoning}{THINK_MARKS.separator}{reply.lstrip()}"
        return reply

    def _shows_content(self, conversation: Conversation, history: list[Message], turn: Message) -> bool:
        """Return whether the template prints a turn's content at all. Content that is not found may just be escaped."""
        return SENTINEL in self._render(conversation, [*history, {**turn, "content": SENTINEL}])

    def _split_at_stop_token(self, reply: str, turn: Message) -> tuple[str, str]:
        """Split the rendering of `turn` after the stop token that ends it. A missing stop token is added."""
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        users_text = "".join([*self._split_reasoning(turn), json.dumps(calls, ensure_ascii=False, default=str)])
        # Under `chat_template: none`, the user's own text may hold stop tokens.
        users_stops = len(self._stop_token.findall(users_text))
        template_stops = list(self._stop_token.finditer(reply))[users_stops:]
        if not template_stops:
            stop = self.response_parser.tool_call_stop if calls else self.response_parser.answer_stop
            return reply.removesuffix(self.response_parser.plain_ending) + stop, ""
        end = template_stops[0].end()
        if len(calls) > 1 and len(template_stops) > 1 and calls[-1]["name"] in reply[end : template_stops[-1].start()]:
            raise DroppedByTemplate(
                "the chat template puts a stop token between tool calls, so the model would make only one"
            )
        return reply[:end], reply[end:]

    def _prompt_with_prefill(self, conversation: Conversation) -> str:
        """Return the generation prompt and the last reply as the template writes them, up to the prefill's end."""
        *history, turn = conversation.messages
        content = conversation.prefill + _PREFILL_END + turn["content"][len(conversation.prefill) :]
        messages = self._with_reasoning_keys([*history, turn | {"content": content}])
        text = self._render(conversation, messages)
        prompt, reply, _ = self._as_generated(replace(conversation, messages=messages), len(history), text, set())
        if _PREFILL_END not in reply:
            raise BadRow("the chat template does not show the start of the answer with which the prompt ends")
        return prompt + reply.partition(_PREFILL_END)[0]

    def _notes_on(self, text: str, conversation: Conversation) -> set[str]:
        """Return the names of the warnings that apply to a conversation as a whole, whose rendering is `text`."""
        notes = set()
        if QUOTE_FLAG in text:
            notes.add("special_tokens")
        if any(turn["role"] == "user" and not turn["content"].strip() for turn in conversation.messages):
            notes.add("empty_turn")
        if any(name not in self.template.source for name in conversation.kwargs or ()):
            notes.add("kwargs_unread")
        return notes


def _without_learning_prompt(sequence: RenderedSequence, prompt: str) -> RenderedSequence:
    """Shorten a sequence's last span, so that it leaves out the text which `prompt` gives the model."""
    *earlier_spans, (start, end) = sequence.spans
    prompt_end = shared_prefix_length(prompt, sequence.text)
    return RenderedSequence(sequence.text, [*earlier_spans, (max(start, prompt_end), end)])
