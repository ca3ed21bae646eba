"""`/v1/chat/completions`: messages become a prompt as the job's rows did, and the answer is read as `predict` reads it.

The model first answers freely wherever that can be right, since it then writes as it was trained to. If that answer
breaks a promise, as a stray label or a bad tool call does, a second one is generated under a grammar that keeps it.
"""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial

from outlast.data.formats.conversation import Conversation
from outlast.data.formats.row_errors import DroppedByTemplate
from outlast.data.formats.turns import read_tools, read_turns
from outlast.data.readers.rows import BadRow
from outlast.hosting.bodies import Body, ChatBody
from outlast.hosting.errors import ApiError
from outlast.hosting.reply import SendChunk
from outlast.hosting.scores import chat_log_probs, require_token_bytes
from outlast.hosting.served_model import Labels, ServedModel
from outlast.hosting.tools import Tools, as_openai_call
from outlast.inference.grammars import Grammar, GrammarError
from outlast.inference.pending import PendingCompletion
from outlast.inference.responses import Response, TextStream, before_any_start
from outlast.inference.sampler import CompletionRequest
from outlast.inference.sampling import NO_PENALTIES, ScoredToken
from outlast.job.settings.training import template_variables
from outlast.models.chat.tool_calls import ToolCall
from outlast.storage.records import Json


@dataclass(frozen=True)
class _Answer:
    """One choice, before it is put into OpenAI's words."""

    response: Response
    content: str
    calls: list[ToolCall] = field(default_factory=list)
    confidence: float | None = None

    @property
    def finish_reason(self) -> str:
        if not self.response.finished:
            return "length"
        return "tool_calls" if self.calls else "stop"


class ChatExchange:
    """An `Exchange` with `n` replies to one conversation."""

    id_prefix = "chatcmpl-"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        self.body: Body = body
        self.model = model
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self.choice_count = body.n
        self.completion_tokens = 0
        _require_consistent(body)
        if body.logprobs:
            require_token_bytes(model)
        uses_tools = bool(body.tools) and body.tool_choice != "none"
        prompt = _prompt_of(body, model, shows_tools=uses_tools and bool(model.call_format))
        self.prompt_tokens = len(prompt)
        request = model.request(body, prompt, body.max_completion_tokens or body.max_tokens, "messages")
        self._request = replace(request, alternatives=body.top_logprobs if body.logprobs else None)
        self._tools = Tools(body, model, prompt) if uses_tools else None
        self._answer_schema = body.response_format.answer_schema
        if self._answer_schema is None and not uses_tools:
            self._answer_schema = model.rules.schema
        self._labels = model.rules.labels if self._answer_schema is None and not uses_tools else None
        if self._labels:
            _require_whole_labels(self._request, self._labels)
        self._answer_grammar = self._grammar_of_answer()

    def _grammar_of_answer(self) -> Grammar | None:
        """Return the grammar that an answer which calls no tool must fit, if there is one."""
        request = self._request
        if request.stop_strings and (self._answer_schema is not None or (self._tools and self._tools.is_forced)):
            raise ApiError("stop could cut the JSON that this answer must be. Leave it out.", "stop")
        try:
            if self._answer_schema is not None:
                return self.model.grammars.for_schema(self._answer_schema, request.prompt)
            if self._labels and (request.sampling.temperature or request.penalties != NO_PENALTIES):
                return self.model.grammars.for_texts(self._labels.names, request.prompt)
        except GrammarError as error:
            raise ApiError(f"The answer's format cannot be enforced: {error}.", "response_format") from None
        return None

    async def choice(self, index: int, send_chunk: SendChunk | None) -> Json:
        request = replace(self._request, seed=self.body.seed_of(index))
        stream = _ChoiceStream(self.model, request, index, send_chunk) if send_chunk else None
        if self._tools:
            answer = await self._answer_with_tools(request, self._tools, stream)
        elif self._labels:
            answer = await self._label(request)
        else:
            response = await self._respond(replace(request, grammar=self._answer_grammar), stream)
            answer = _Answer(response, response.answer)
        self.completion_tokens += len(answer.response.completion.tokens)

        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.response.reasoning:
            message["reasoning_content"] = answer.response.reasoning
        if answer.calls:
            message |= {"content": answer.content or None, "tool_calls": list(map(as_openai_call, answer.calls))}
        ending: Json = {"finish_reason": answer.finish_reason}
        if answer.confidence is not None:
            ending["confidence"] = answer.confidence
        scores = answer.response.completion.scores
        if stream:
            await stream.finish(message, scores, ending)
        return {"index": index, "message": message, "logprobs": _log_probs(self.model, request, scores), **ending}

    async def _respond(self, request: CompletionRequest, stream: "_ChoiceStream | None" = None) -> Response:
        completion = await self.model.generate(request, stream.send_progress if stream else None)
        return self.model.reader.response(request, completion)

    async def _label(self, request: CompletionRequest) -> _Answer:
        """Answer as a classifier. A greedy request gets the label and the confidence of `predict`."""
        labels = self._labels
        assert labels
        room = self.model.engine.context_limit - len(request.prompt)
        # A model may spell a label in more tokens than its rows did, and a label is never cut.
        spelt_out = labels.max_new_tokens + max(len(name.encode()) for name in labels.names)
        request = replace(request, max_new_tokens=min(max(request.max_new_tokens, spelt_out), room), stop_strings=())
        if self._answer_grammar:
            response = await self._respond(replace(request, grammar=self._answer_grammar))
            return _Answer(response, response.answer.strip() if response.finished else "")
        as_predict = replace(request, max_new_tokens=min(labels.max_new_tokens, room), with_log_probs=True)
        response = await self._respond(as_predict)
        choosing = self.model.thread.call(partial(labels.choose, request.prompt, response))
        label, confidence = await asyncio.wrap_future(choosing)
        if response.answer.strip() != label or not response.finished:
            # The model writes the label out, so that the tokens' count and scores are true of it.
            grammar = await asyncio.to_thread(self.model.grammars.for_texts, [label], request.prompt)
            response = await self._respond(replace(request, grammar=grammar))
        return _Answer(response, label, confidence=confidence)

    async def _answer_with_tools(
        self, request: CompletionRequest, tools: Tools, stream: "_ChoiceStream | None"
    ) -> _Answer:
        forcing = replace(request, grammar=tools.grammar, stop_strings=())
        if tools.is_forced:
            response = await self._respond(forcing)
            return _Answer(response, *tools.read(response, was_forced=True))

        # What has been sent cannot be taken back, so a stream gets only what no second answer would replace.
        is_streamed = stream is not None and not self._answer_grammar and request.alternatives is None
        if stream:
            stream.held_back = tools.start
        response = await self._respond(request, stream if is_streamed else None)
        content, calls = tools.read(response, was_forced=False)
        if tools.has_bad_call(response):
            if not response.finished:
                return _Answer(response, content)
            second = await self._respond(forcing)
            _, calls = tools.read(second, was_forced=True)
            return _Answer(replace(second, reasoning=response.reasoning), content, calls)
        if not calls and self._answer_grammar:
            response = await self._respond(replace(request, grammar=self._answer_grammar))
            content = response.answer
        return _Answer(response, content, calls)


class _ChoiceStream:
    """Sends one choice in chunks, which add up to the message that the request would get without `stream`."""

    def __init__(self, model: ServedModel, request: CompletionRequest, index: int, send_chunk: SendChunk) -> None:
        self.held_back = ""
        """If the answer comes to this text, the rest waits until the answer is whole."""
        self._model = model
        self._request = request
        self._index = index
        self._send_chunk = send_chunk
        self._text = TextStream(model.reader, request)
        self._sent_scores = 0
        self._has_begun = False

    async def send_progress(self, pending: PendingCompletion) -> None:
        reasoning, answer = self._text.settled(list(pending.tokens))
        if self.held_back:
            answer = before_any_start(answer, [self.held_back]).rstrip()
        await self._send_text(reasoning, answer, list(pending.scores))

    async def finish(self, message: Json, scores: list[ScoredToken], ending: Json) -> None:
        await self._send_text(message.get("reasoning_content", ""), message["content"] or "", scores)
        for number, call in enumerate(message.get("tool_calls", ())):
            await self._send({"tool_calls": [{"index": number, **call}]})
        if message["content"] == "":
            await self._send({"content": ""})
        await self._send({}, **ending)

    async def _send_text(self, reasoning: str, answer: str, scores: list[ScoredToken]) -> None:
        new = self._text.delta(reasoning, answer)
        delta = {key: text for key, text in (("reasoning_content", new.reasoning), ("content", new.answer)) if text}
        new_scores = scores[self._sent_scores :]
        self._sent_scores = len(scores)
        if delta or new_scores:
            await self._send(delta, logprobs=_log_probs(self._model, self._request, new_scores))

    async def _send(self, delta: Json, **others: object) -> None:
        if not self._has_begun:
            self._has_begun = True
            await self._send({"role": "assistant"})
        await self._send_chunk(
            {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None, **others}
        )


def _log_probs(model: ServedModel, request: CompletionRequest, scores: list[ScoredToken]) -> Json | None:
    if request.alternatives is None:
        return None
    stop_tokens = model.reader.stop_tokens(request)
    return chat_log_probs(model, [score for score in scores if score.token not in stop_tokens])


def _require_consistent(body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.max_tokens and body.max_completion_tokens and body.max_tokens != body.max_completion_tokens:
        raise ApiError("Give only one of max_tokens and max_completion_tokens.", "max_tokens")
    if body.tool_choice not in ("auto", "none") and not body.tools:
        raise ApiError("tool_choice asks for a call, and there are no tools.", "tool_choice")


def _require_whole_labels(request: CompletionRequest, labels: Labels) -> None:
    if request.max_new_tokens < labels.longest_tokens:
        cause = f"This model answers with a label, and its longest label has {labels.longest_tokens} tokens."
        raise ApiError(f"{cause} Allow that many, or give no limit.", "max_completion_tokens")
    for name in labels.names:
        if any(string in name for string in request.stop_strings):
            raise ApiError(f"stop would cut the label {name!r}. Leave it out.", "stop")


def _prompt_of(body: ChatBody, model: ServedModel, shows_tools: bool) -> list[int]:
    """Return the tokens that these messages would have had as a row of the job's."""
    form = model.rules.form
    if form is None:
        raise ApiError(
            f"{model.name} has seen only running text, so it takes no messages. Use /v1/completions.", "model"
        )
    turns = [{"content": ""} | message.model_dump(exclude_none=True) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools] if shows_tools else []
    model.require_few_characters(len(str([turns, tools])), "messages")
    variables = _template_variables(body, model)
    try:
        messages = form.apply(read_turns(turns, "messages"))
        return model.renderer.prompt(Conversation(messages, tools=read_tools(tools), kwargs=variables))
    except BadRow as error:
        raise ApiError(f"The messages cannot be read: {error}.", "messages") from None
    except DroppedByTemplate as error:
        fix = "Leave that out, or train with a data.chat_template that shows it."
        cause = str(error).partition(", so ")[0]  # The rest is about training.
        raise ApiError(f"For {model.name}, {cause}. {fix}", "tools" if tools else "messages") from None


def _template_variables(body: ChatBody, model: ServedModel) -> Json:
    variables: Json = dict(body.chat_template_kwargs)
    if body.reasoning_effort and (body.reasoning_effort != "none" or model.grammars.allows_reasoning):
        variables["reasoning_effort"] = body.reasoning_effort
    for name in variables:
        if name not in model.renderer.template.source:
            param = "chat_template_kwargs" if name in body.chat_template_kwargs else name
            message = f"The chat template of {model.name} does not read {name[:40]}. Leave it out."
            raise ApiError(message, param, code="unsupported_parameter")
    try:
        return template_variables(variables)
    except ValueError as error:
        raise ApiError(f"{error}.", "chat_template_kwargs") from None
