"""Whether a runtime's reply is ours, and if it is not, whether arithmetic alone can explain that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

import torch

from outlast.data.readers.rows import BadRow
from outlast.data.tokenize.conversations import Template
from outlast.data.tokenize.marked_spans import Dropped
from outlast.exports.client_rows import ClientRow
from outlast.exports.runtimes.base import Reply
from outlast.inference.generation import Output
from outlast.models.chat.response_parser import PROMPT_END, stop_token_ids
from outlast.models.chat.template import ChatTemplate

NEAR_TIE = 1.0
"""In logits. Runtimes round activations in their own ways, and so may choose a token that is this far below ours."""
_MOST_RIVALS = 8
_TOKENS_AROUND = 4
_ENDINGS = {True: "stops", False: "does not stop"}
_SHOWN_CHARACTERS = 60
_SHOWN_TOKENS = 8


@dataclass(frozen=True)
class Difference:
    place: str
    kind: str
    """`prompt`, `answer`, `stop` or `tool call`."""
    ours: str
    theirs: str
    is_near_tie: bool = False


class Comparer:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._template = Template(ChatTemplate(tokenizer))
        self._stops = stop_token_ids(tokenizer)

    def of_prompt(self, row: ClientRow, prompt: list[int]) -> Difference | None:
        """As text, or as tokens where only those differ."""
        if prompt == row.tokens:
            return None
        ours, theirs = self._tokenizer.decode(row.tokens), self._tokenizer.decode(prompt)
        if ours != theirs:
            return Difference(row.place, "prompt", *_excerpts(ours, theirs))
        start = max(len(commonprefix([row.tokens, prompt])) - 2, 0)  # noqa: RUF071
        return Difference(row.place, "prompt", self._tokens_text(row.tokens, start), self._tokens_text(prompt, start))

    def of_answer(self, row: ClientRow, output: Output, reply: Reply) -> Difference | None:
        """`output` is our own greedy answer."""
        ours = self._text(row, output.tokens, reply)
        theirs = self._their_text(row, reply)
        if ours == theirs and output.finished == reply.has_stopped:
            is_left_as_text = reply.tool_calls == [] and row.call and _squeezed(ours).endswith(_squeezed(row.call))
            return Difference(row.place, "tool call", "a call", f"the text {ours!r}") if is_left_as_text else None
        # A limit may cut a character, a tag or a call in two, and each side shows the half in its own way.
        are_both_cut = not (output.finished or reply.has_stopped)
        if are_both_cut and (ours.startswith(theirs) or theirs.startswith(ours)):
            return None
        is_near_tie = reply.prompt == row.tokens and self._is_near_tie(row, output.tokens, reply, theirs)
        if ours == theirs:
            return Difference(row.place, "stop", _ENDINGS[output.finished], _ENDINGS[reply.has_stopped], is_near_tie)
        return Difference(row.place, "answer", *_excerpts(ours, theirs), is_near_tie)

    def _text(self, row: ClientRow, tokens: Sequence[int], reply: Reply, is_whole: bool = True) -> str:
        """Of our tokens, in the form in which `reply` is compared."""
        said = tokens[:-1] if tokens[-1] in self._stops else tokens
        return self._comparable(row, self._template.markers.decode(said), reply, is_whole)

    def _their_text(self, row: ClientRow, reply: Reply) -> str:
        text = self._calls_as_written(row, reply) if reply.tool_calls else reply.text
        if reply.reasoning:
            return self._joined(reply.reasoning, text, reply)
        return self._comparable(row, self._template.markers.flagged(text), reply, True)

    def _comparable(self, row: ClientRow, marked: str, reply: Reply, is_whole: bool) -> str:
        if not row.conversation:
            return self._joined("", self._template.markers.shown(marked), reply)
        prompt = self._tokenizer.decode(row.tokens[-PROMPT_END:])
        return self._joined(*self._template.replies.split(prompt, marked, is_whole), reply)

    def _joined(self, reasoning: str, answer: str, reply: Reply) -> str:
        text = f"{reasoning.strip()}\n{answer.strip()}".strip().rstrip("\ufffd")
        # A call that has been parsed no longer says how it was spaced.
        return _squeezed(text) if reply.tool_calls else text

    def _calls_as_written(self, row: ClientRow, reply: Reply) -> str:
        assert row.conversation and reply.tool_calls
        calls = [
            {"id": f"call{number:05d}", "type": "function", "function": call}
            for number, call in enumerate(reply.tool_calls)
        ]
        asked = row.conversation.messages
        turn = {"role": "assistant", "content": reply.text, "tool_calls": calls}
        try:
            return self._template.answer(replace(row.conversation, messages=[*asked, turn], learned=[len(asked)]))
        except (BadRow, Dropped):
            return f"{reply.text}{reply.tool_calls}"

    def _is_near_tie(self, row: ClientRow, tokens: list[int], reply: Reply, theirs: str) -> bool:
        """Whether their answer leaves ours by a token that our model finds almost as likely as its own.

        Only their text is known. It may have left ours a few tokens before the texts part, as `an` begins with `a`.
        """
        agreed = len(commonprefix([self._text(row, tokens, reply), theirs]))  # noqa: RUF071

        def fits(begun: list[int]) -> bool:
            if begun[-1] in self._stops:
                return reply.has_stopped and self._text(row, begun, reply) == theirs
            return theirs.startswith(self._text(row, begun, reply, is_whole=False))

        def explains(begun: list[int]) -> bool:
            """Whether these tokens, continued greedily, follow their text past the place where ours leaves it."""
            for _ in range(_TOKENS_AROUND):
                if not fits(begun):
                    return False
                if begun[-1] in self._stops or len(self._text(row, begun, reply, is_whole=False)) > agreed:
                    return True
                begun = [*begun, self._likeliest(row, begun)[0]]
            return False

        last = next((count for count in range(len(tokens)) if not fits(tokens[: count + 1])), len(tokens) - 1)
        for place in range(last, max(last - _TOKENS_AROUND, -1), -1):
            rivals = [token for token in self._likeliest(row, tokens[:place]) if token != tokens[place]]
            if any(explains([*tokens[:place], token]) for token in rivals):
                return True
        return False

    @torch.no_grad()
    def _likeliest(self, row: ClientRow, answer: list[int]) -> list[int]:
        """The likeliest next token, and then those that are nearly tied with it."""
        inputs = torch.tensor([row.tokens + answer], device=self._model.device)
        logits = self._model(input_ids=inputs, logits_to_keep=1).logits[0, -1, : len(self._tokenizer)].float()
        best = logits.topk(_MOST_RIVALS)
        return list(best.indices[best.values >= best.values[0] - NEAR_TIE].tolist())

    def _tokens_text(self, tokens: list[int], start: int) -> str:
        names = self._tokenizer.convert_ids_to_tokens(tokens[start : start + _SHOWN_TOKENS])
        return f"{'... ' * bool(start)}{names}{' ...' * (start + _SHOWN_TOKENS < len(tokens))}"


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _excerpts(ours: str, theirs: str) -> tuple[str, str]:
    """Around the place where they part."""
    start = max(len(commonprefix([ours, theirs])) - _SHOWN_CHARACTERS // 3, 0)  # noqa: RUF071
    return _excerpt(ours, start), _excerpt(theirs, start)


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    return f"{'... ' * bool(start)}{text[start:end]!r}{' ...' * (end < len(text))}"
