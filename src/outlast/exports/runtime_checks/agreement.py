"""Comparing a runtime's reply with our own answer, and deciding whether rounding alone can explain a difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.exports.client_rows import ClientRow
from outlast.exports.runtimes.base import RuntimeReply
from outlast.inference.sampler import Completion, StopReason
from outlast.models.chat.response_parser import PROMPT_TAIL_TOKENS, response_parser_of, stop_token_ids
from outlast.models.chat.template import ChatTemplate

_NEAR_TIE_LOGITS = 1.0
"""Runtimes round activations in their own ways, so they may choose a token whose logit is this far below the best."""
_MAX_TIED_TOKENS = 8
_TOKENS_SEARCHED = 4
"""How far before and after a difference in the text the search for a near tie goes."""
_EXCERPT_CHARACTERS = 60
_EXCERPT_TOKENS = 8


@dataclass(frozen=True)
class Difference:
    """Where a runtime first differs from us on one row, with an excerpt of each side."""

    place: str
    kind: str
    """`prompt`, `answer`, `stop` or `tool call`."""
    ours: str
    theirs: str
    is_near_tie: bool = False


class ReplyComparer:
    """Compares a runtime's replies with the prompts of training and with the answers of our own copy of the export."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._template = ConversationRenderer(ChatTemplate(tokenizer))
        self._parser = response_parser_of(ChatTemplate(tokenizer))
        self._stop_tokens = stop_token_ids(tokenizer)

    def prompt_difference(self, row: ClientRow, their_tokens: list[int]) -> Difference | None:
        """Return how a runtime's prompt differs from training's: as text, or as tokens if the texts are the same."""
        if their_tokens == row.tokens:
            return None
        our_text = self._tokenizer.decode(row.tokens)
        their_text = self._tokenizer.decode(their_tokens)
        if our_text != their_text:
            return Difference(row.place, "prompt", *_excerpts_at_difference(our_text, their_text))
        start = max(_common_length(row.tokens, their_tokens) - 2, 0)
        our_excerpt = self._token_excerpt(row.tokens, start)
        return Difference(row.place, "prompt", our_excerpt, self._token_excerpt(their_tokens, start))

    def answer_difference(self, row: ClientRow, completion: Completion, reply: RuntimeReply) -> Difference | None:
        """Return how a runtime's reply differs from `completion`, our own greedy answer, or None if they agree."""
        our_text = self._our_text(row, completion.tokens, reply)
        their_text = self._their_text(row, reply)
        we_finished = completion.stop_reason != StopReason.LENGTH
        if our_text == their_text and we_finished == reply.finished:
            return _unparsed_tool_call(row, reply, our_text)
        # A limit may cut a character, a tag or a call in two, and each side shows the half in its own way.
        both_are_cut = not we_finished and not reply.finished
        if both_are_cut and (our_text.startswith(their_text) or their_text.startswith(our_text)):
            return None
        is_near_tie = reply.prompt_tokens == row.tokens and self._is_near_tie(row, completion.tokens, reply, their_text)
        if our_text == their_text:
            return Difference(row.place, "stop", _ending_text(we_finished), _ending_text(reply.finished), is_near_tie)
        return Difference(row.place, "answer", *_excerpts_at_difference(our_text, their_text), is_near_tie)

    def _our_text(self, row: ClientRow, tokens: Sequence[int], reply: RuntimeReply, is_whole: bool = True) -> str:
        """Decode our tokens into the form in which `reply` is compared. `is_whole` is false for an answer's start."""
        if tokens[-1] in self._stop_tokens:
            tokens = tokens[:-1]
        return self._split_and_join(row, self._parser.markers.decode(tokens), reply, is_whole)

    def _their_text(self, row: ClientRow, reply: RuntimeReply) -> str:
        """Return a runtime's reply in the form in which it is compared, with any parsed tool calls as text again."""
        text = self._render_tool_calls(row, reply) if reply.tool_calls else reply.text
        if reply.reasoning:
            return _comparable_text(reply.reasoning, text, reply)
        return self._split_and_join(row, self._parser.markers.flag_quoted(text), reply, is_whole=True)

    def _split_and_join(self, row: ClientRow, text_with_markers: str, reply: RuntimeReply, is_whole: bool) -> str:
        """Take turn markers and reasoning tags out of a model's output, and return the rest in comparable form."""
        if not row.conversation:
            return _comparable_text("", self._parser.markers.plain_text(text_with_markers), reply)
        prompt = self._tokenizer.decode(row.tokens[-PROMPT_TAIL_TOKENS:])
        reasoning, answer = self._parser.split(prompt, text_with_markers, is_whole)
        return _comparable_text(reasoning, answer, reply)

    def _render_tool_calls(self, row: ClientRow, reply: RuntimeReply) -> str:
        """Return the text that the model must have written for a runtime to parse these tool calls out of it."""
        assert row.conversation and reply.tool_calls
        calls = [
            {"id": f"call{index:05d}", "type": "function", "function": call}
            for index, call in enumerate(reply.tool_calls)
        ]
        turn = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        try:
            return self._template.answer(row.conversation.with_turns(row.conversation.messages, turn))
        except (BadRow, DroppedByTemplate):
            return f"{reply.text}{reply.tool_calls}"

    def _is_near_tie(self, row: ClientRow, our_tokens: list[int], reply: RuntimeReply, their_text: str) -> bool:
        """Return whether the runtime's answer leaves ours by a token that our model finds almost as likely as its own.

        Only the runtime's text is known. Its tokens may have left ours a little before the texts part, as `an` begins
        with `a`, so the nearly tied tokens are tried at each of the last few positions that still agree.
        """
        common_length = _common_length(self._our_text(row, our_tokens, reply), their_text)

        def agrees_with_theirs(tokens: list[int]) -> bool:
            if tokens[-1] in self._stop_tokens:
                return reply.finished and self._our_text(row, tokens, reply) == their_text
            return their_text.startswith(self._our_text(row, tokens, reply, is_whole=False))

        def explains_theirs(tokens: list[int]) -> bool:
            """Return whether these tokens, continued greedily, follow their text past where ours leaves it."""
            for _ in range(_TOKENS_SEARCHED):
                if not agrees_with_theirs(tokens):
                    return False
                if tokens[-1] in self._stop_tokens:
                    return True
                if len(self._our_text(row, tokens, reply, is_whole=False)) > common_length:
                    return True
                tokens = [*tokens, self._likeliest_tokens(row, tokens)[0]]
            return False

        divergence = 0
        while divergence < len(our_tokens) - 1 and agrees_with_theirs(our_tokens[: divergence + 1]):
            divergence += 1
        earliest = max(divergence - _TOKENS_SEARCHED + 1, 0)
        for position in reversed(range(earliest, divergence + 1)):
            for token in self._likeliest_tokens(row, our_tokens[:position]):
                if token != our_tokens[position] and explains_theirs([*our_tokens[:position], token]):
                    return True
        return False

    @torch.no_grad()
    def _likeliest_tokens(self, row: ClientRow, answer_so_far: list[int]) -> list[int]:
        """Return our model's likeliest next token, followed by the tokens that are nearly tied with it."""
        inputs = torch.tensor([row.tokens + answer_so_far], device=self._model.device)
        logits = self._model(input_ids=inputs, logits_to_keep=1).logits[0, -1, : len(self._tokenizer)].float()
        top = logits.topk(_MAX_TIED_TOKENS)
        return list(top.indices[top.values >= top.values[0] - _NEAR_TIE_LOGITS].tolist())

    def _token_excerpt(self, tokens: list[int], start: int) -> str:
        """Return the names of a few tokens from `start` on, for a report."""
        end = start + _EXCERPT_TOKENS
        names = self._tokenizer.convert_ids_to_tokens(tokens[start:end])
        return _with_ellipses(str(names), cut_before=start > 0, cut_after=end < len(tokens))


def _unparsed_tool_call(row: ClientRow, reply: RuntimeReply, text: str) -> Difference | None:
    """Return a difference if the model wrote the row's tool call, and a runtime that parses calls left it as text."""
    if reply.tool_calls == [] and row.tool_call and _without_spaces(text).endswith(_without_spaces(row.tool_call)):
        return Difference(row.place, "tool call", "a call", f"the text {text!r}")
    return None


def _comparable_text(reasoning: str, answer: str, reply: RuntimeReply) -> str:
    """Join reasoning and answer, without what runtimes treat differently: outer spaces, and half a last character."""
    text = f"{reasoning.strip()}\n{answer.strip()}".strip().rstrip("\ufffd")
    # A tool call that has been parsed no longer says how it was spaced.
    return _without_spaces(text) if reply.tool_calls else text


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _ending_text(finished: bool) -> str:
    return "stops" if finished else "does not stop"


def _common_length(first: Sequence[str] | Sequence[int], second: Sequence[str] | Sequence[int]) -> int:
    """Return how many characters or tokens two sequences have in common at their start."""
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))


def _excerpts_at_difference(ours: str, theirs: str) -> tuple[str, str]:
    """Return a quoted excerpt of each of two texts, beginning a little before they first differ."""
    start = max(_common_length(ours, theirs) - _EXCERPT_CHARACTERS // 3, 0)
    end = start + _EXCERPT_CHARACTERS

    def excerpt(text: str) -> str:
        return _with_ellipses(repr(text[start:end]), cut_before=start > 0, cut_after=end < len(text))

    return excerpt(ours), excerpt(theirs)


def _with_ellipses(excerpt: str, cut_before: bool, cut_after: bool) -> str:
    prefix = "... " if cut_before else ""
    suffix = " ..." if cut_after else ""
    return prefix + excerpt + suffix
