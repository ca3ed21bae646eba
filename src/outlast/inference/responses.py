"""The text layer above a `Sampler`: it decodes completions, and tells a model's reasoning from its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from outlast.inference.sampler import Completion, CompletionRequest, Sampler, StopReason
from outlast.models.chat.response_parser import PROMPT_TAIL_TOKENS, response_parser_of
from outlast.models.chat.template import ChatTemplate


@dataclass(frozen=True)
class Response:
    """A completion as text. The chat template's turn markers are left out, and other special tokens stay."""

    completion: Completion
    text: str
    """All that the model wrote, reasoning included, up to the first stop string."""
    reasoning: str
    answer: str
    """What follows the reasoning, up to the first stop string."""

    @property
    def finished(self) -> bool:
        """Whether a stop token or stop string ended the response, rather than the limit on its length."""
        return self.completion.stop_reason != StopReason.LENGTH


class TextDelta(NamedTuple):
    """The text that a streamed response has gained. Either part may be empty."""

    reasoning: str
    answer: str


class TextSampler:
    """Wraps a `Sampler` so that it returns text, read by the rules of the tokenizer's chat template."""

    def __init__(self, sampler: Sampler, tokenizer: PreTrainedTokenizerBase) -> None:
        self.context_limit = sampler.context_limit
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._parser = response_parser_of(ChatTemplate(tokenizer))

    def respond(self, requests: Sequence[CompletionRequest]) -> list[Response]:
        """Return one response for each request, in order."""
        completions = self._sampler.complete(requests)
        return [self._response(request, completion) for request, completion in zip(requests, completions, strict=True)]

    def stream(self, request: CompletionRequest, on_text: Callable[[TextDelta], None]) -> Response:
        """Return the response to one request, and call `on_text` with each new piece of it on the way.

        Only text that can no longer change is passed on, so the pieces add up to the reasoning and the answer.
        """
        if request.stop_strings:
            raise ValueError("A streamed request cannot have stop strings.")
        stop_tokens = request.stop_tokens
        if stop_tokens is None:
            stop_tokens = tuple(self._tokenizer.convert_tokens_to_ids(list(self._parser.stops)))
        prompt_text = self._end_of_prompt(request)
        deltas = _DeltaEmitter(on_text)
        tokens: list[int] = []

        def on_token(_: int, token: int) -> None:
            if token not in stop_tokens:
                tokens.append(token)
            # A character that takes several tokens decodes to U+FFFD until its last token has come.
            text = self._parser.markers.decode(tokens).rstrip("\ufffd")
            deltas.update(*self._parser.split(prompt_text, text, False))

        (completion,) = self._sampler.complete([request], on_token)
        response = self._response(request, completion)
        deltas.update(response.reasoning, response.answer)
        return response

    def _response(self, request: CompletionRequest, completion: Completion) -> Response:
        tokens = completion.tokens
        if completion.stop_reason == StopReason.STOP_TOKEN:
            tokens = tokens[:-1]
        text_with_markers = self._parser.markers.decode(tokens)
        text = self._parser.markers.plain_text(text_with_markers)
        reasoning, answer = self._parser.split(self._end_of_prompt(request), text_with_markers)
        return Response(
            completion,
            text=_before_any(text, request.stop_strings),
            reasoning=_before_any(reasoning, request.stop_strings),
            answer=_before_any(answer, request.stop_strings),
        )

    def _end_of_prompt(self, request: CompletionRequest) -> str:
        """Decode as much of the prompt as the parser needs to tell whether the response begins inside reasoning."""
        return self._tokenizer.decode(request.prompt[-PROMPT_TAIL_TOKENS:])


class _DeltaEmitter:
    """Takes a response's growing reasoning and answer, and passes on only the text that is new."""

    def __init__(self, on_text: Callable[[TextDelta], None]) -> None:
        self._on_text = on_text
        self._reasoning_length = 0
        self._answer_length = 0

    def update(self, reasoning: str, answer: str) -> None:
        delta = TextDelta(reasoning[self._reasoning_length :], answer[self._answer_length :])
        self._reasoning_length += len(delta.reasoning)
        self._answer_length += len(delta.answer)
        if delta.reasoning or delta.answer:
            self._on_text(delta)


def _before_any(text: str, stop_strings: Sequence[str]) -> str:
    """Return the text up to the first occurrence of any stop string."""
    starts = [text.index(string) for string in stop_strings if string in text]
    return text[: min(starts, default=len(text))]
