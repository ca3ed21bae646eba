"""The text layer above a `Sampler`: it decodes completions, and tells a model's reasoning from its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from outlast.inference.pending import PendingCompletion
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


class ResponseReader:
    """Turns completions into text, by the rules of a tokenizer's chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.parser = response_parser_of(ChatTemplate(tokenizer))
        self._tokenizer = tokenizer
        self._template_stop_tokens = tuple(tokenizer.convert_tokens_to_ids(list(self.parser.stops)))

    def pending(self, request: CompletionRequest, on_token: Callable[[int], None] | None = None) -> PendingCompletion:
        """Return a request in the form that an engine takes."""
        return PendingCompletion(request, self.stop_tokens(request), self.visible_text, on_token)

    def stop_tokens(self, request: CompletionRequest) -> tuple[int, ...]:
        return self._template_stop_tokens if request.stop_tokens is None else request.stop_tokens

    def visible_text(self, tokens: Sequence[int]) -> str:
        """Decode tokens as a person would read them, without the chat template's turn markers."""
        return self.parser.markers.plain_text(self.parser.markers.decode(tokens))

    def end_of_prompt(self, prompt: Sequence[int]) -> str:
        """Decode as much of a prompt as the parser needs to tell whether the response begins inside reasoning."""
        return self._tokenizer.decode(prompt[-PROMPT_TAIL_TOKENS:])

    def response(self, request: CompletionRequest, completion: Completion) -> Response:
        tokens = completion.tokens
        if completion.stop_reason == StopReason.STOP_TOKEN:
            tokens = tokens[:-1]
        text_with_markers = self.parser.markers.decode(tokens)
        text = self.parser.markers.plain_text(text_with_markers)
        reasoning, answer = self.parser.split(self.end_of_prompt(request.prompt), text_with_markers)
        return Response(
            completion,
            text=before_any(text, request.stop_strings),
            reasoning=before_any(reasoning, request.stop_strings),
            answer=before_any(answer, request.stop_strings),
        )


class TextStream:
    """Follows one response as it grows, and gives only the text that is new and that later tokens cannot change.

    So the pieces add up to the response's reasoning and its answer.
    """

    def __init__(self, reader: ResponseReader, request: CompletionRequest) -> None:
        self._parser = reader.parser
        self._prompt_text = reader.end_of_prompt(request.prompt)
        self._stop_tokens = reader.stop_tokens(request)
        self._stop_strings = request.stop_strings
        self._reasoning_length = 0
        self._answer_length = 0

    def settled(self, tokens: Sequence[int]) -> tuple[str, str]:
        """Return the reasoning and the answer, as far as the completion's tokens so far decide them."""
        if tokens and tokens[-1] in self._stop_tokens:
            tokens = tokens[:-1]
        # A character that takes several tokens decodes to U+FFFD until its last token has come.
        text = self._parser.markers.decode(tokens).rstrip("\ufffd")
        reasoning, answer = self._parser.split(self._prompt_text, text, False)
        return before_any_start(reasoning, self._stop_strings), before_any_start(answer, self._stop_strings)

    def delta(self, reasoning: str, answer: str) -> TextDelta:
        """Return what the reasoning and the answer have gained since the last call."""
        delta = TextDelta(reasoning[self._reasoning_length :], answer[self._answer_length :])
        self._reasoning_length += len(delta.reasoning)
        self._answer_length += len(delta.answer)
        return delta


class TextSampler:
    """Wraps a `Sampler` so that it returns text, read by the rules of the tokenizer's chat template."""

    def __init__(self, sampler: Sampler, tokenizer: PreTrainedTokenizerBase) -> None:
        self.context_limit = sampler.context_limit
        self._sampler = sampler
        self._reader = ResponseReader(tokenizer)

    def respond(self, requests: Sequence[CompletionRequest]) -> list[Response]:
        """Return one response for each request, in order."""
        return list(map(self._reader.response, requests, self._sampler.complete(requests)))

    def stream(self, request: CompletionRequest, on_text: Callable[[TextDelta], None]) -> Response:
        """Return the response to one request, and call `on_text` with each new piece of it on the way."""
        stream = TextStream(self._reader, request)
        tokens: list[int] = []

        def report(reasoning: str, answer: str) -> None:
            delta = stream.delta(reasoning, answer)
            if delta.reasoning or delta.answer:
                on_text(delta)

        def on_token(_: int, token: int) -> None:
            tokens.append(token)
            report(*stream.settled(tokens))

        (completion,) = self._sampler.complete([request], on_token)
        response = self._reader.response(request, completion)
        report(response.reasoning, response.answer)
        return response


def before_any(text: str, strings: Sequence[str]) -> str:
    """Return the text up to the first occurrence of any of the strings."""
    starts = [text.index(string) for string in strings if string in text]
    return text[: min(starts, default=len(text))]


def before_any_start(text: str, strings: Sequence[str]) -> str:
    """Do as `before_any` for a text that will go on: an ending that may become one of the strings is left out too."""
    end = len(before_any(text, strings))
    for string in strings:
        for start in range(max(len(text) - len(string) + 1, 0), end):
            if string.startswith(text[start:]):
                end = start
                break
    return text[:end]
