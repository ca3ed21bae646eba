"""A model as the routes see it: what its job says about prompts and answers, and a way to generate."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.hosting.bodies import Body
from outlast.hosting.engine_thread import EngineThread
from outlast.hosting.errors import ApiError
from outlast.inference.engine import Engine
from outlast.inference.grammars import Grammars
from outlast.inference.pending import PendingCompletion
from outlast.inference.responses import Response, ResponseReader
from outlast.inference.sampler import Completion, CompletionRequest
from outlast.inference.sampling import Sampling
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tool_calls import CallFormat, call_format_of
from outlast.storage.records import Json

OnProgress = Callable[[PendingCompletion], Awaitable[None]]


class Labels(NamedTuple):
    """What makes a classifier's answer one of its labels."""

    names: Sequence[str]
    longest_tokens: int
    max_new_tokens: int
    """The limit under which `predict` answers."""
    choose: Callable[[list[int], Response], tuple[str, float]]
    """Gives the label and the confidence for a prompt and its greedy response. It may run the model."""


@dataclass(frozen=True)
class JobRules:
    """What a model's job decides about its requests, unless a request says otherwise."""

    form: PromptForm | None
    """None for a model that has seen only running text."""
    sampling: Sampling
    max_new_tokens: int
    schema: Json | None = None
    labels: Labels | None = None


@dataclass(eq=False)
class ServedModel:
    """One set of weights in an engine. A request keeps the model that it began with, even if its run moves on."""

    name: str
    fingerprint: str
    """Which of the run's models this is, as in `step-200`."""
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    own_context: int
    """The tokens that the model takes, of which its engine's cache may hold fewer."""
    rules: JobRules
    thread: EngineThread
    engine: Engine
    adapter: str
    """The name of these weights in the engine."""
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self.reader = ResponseReader(self.tokenizer)
        self.renderer = ConversationRenderer(ChatTemplate(self.tokenizer))
        self.grammars = Grammars(self.tokenizer)
        self._longest_token = max(map(len, self.tokenizer.get_vocab()))

    @cached_property
    def call_format(self) -> CallFormat | None:
        return call_format_of(self.renderer.template)

    def require_few_characters(self, count: int, param: str) -> None:
        """Refuse a text that cannot fit the context, without taking the time to tokenize it."""
        if count > self._longest_token * self.engine.context_limit:
            raise self._too_long(f"The prompt has {count:,} characters", param)

    def request(self, body: Body, prompt: list[int], max_new_tokens: int | None, param: str) -> CompletionRequest:
        """Return the request for a prompt, as far as both routes agree on it. `param` names the prompt in errors."""
        if any(token >= self.vocab_size for token in body.logit_bias):
            raise ApiError(f"logit_bias names a token beyond this model's {self.vocab_size:,}.", "logit_bias")
        room = self.engine.context_limit - len(prompt)
        if room < (max_new_tokens or 1):
            answer = f", and the answer may have {max_new_tokens:,}" if max_new_tokens else ""
            raise self._too_long(f"The prompt has {len(prompt):,} tokens{answer}", param)
        return CompletionRequest(
            prompt,
            max_new_tokens or min(self.rules.max_new_tokens, room),
            body.sampling(self.rules.sampling),
            body.seed_of(0),
            stop_strings=body.stop_strings,
            penalties=body.penalties,
            adapter=self.adapter,
        )

    async def generate(self, request: CompletionRequest, on_progress: OnProgress | None = None) -> Completion:
        """Return a request's completion, and call `on_progress` whenever it has grown. Cancelling frees its place."""
        loop = asyncio.get_running_loop()
        has_news = asyncio.Event()
        has_failed = False

        def on_token(_: int) -> None:
            if on_progress or pending.is_finished:
                loop.call_soon_threadsafe(has_news.set)

        def on_failure() -> None:
            nonlocal has_failed
            has_failed = True
            loop.call_soon_threadsafe(has_news.set)

        pending = self.reader.pending(request, on_token)
        try:
            await self.thread.submit(self.engine, pending, on_failure)
            while True:
                await has_news.wait()
                has_news.clear()
                if has_failed:
                    raise ApiError("Generating failed. The server's output has the cause.", status=500)
                if pending.is_finished:
                    return pending.result()
                if on_progress:
                    await on_progress(pending)
        finally:
            pending.cancel()

    def token_bytes(self, token: int) -> bytes:
        """Return a token's own bytes, which need not be whole characters. A row that has no token has none."""
        vocabulary = self.grammars.vocabulary
        return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""

    def _too_long(self, cause: str, param: str) -> ApiError:
        limit = f"This model's maximum context length is {self.engine.context_limit:,} tokens."
        if self.engine.context_limit < self.own_context:
            limit += f" With a larger --cache-gb it would be up to {self.own_context:,}."
        return ApiError(
            f"{limit} {cause}. Shorten the prompt, or ask for fewer tokens.", param, code="context_length_exceeded"
        )
