"""`/v1/completions`: text or tokens are continued as they are, with no chat template and none of the job's format."""

from dataclasses import replace

from outlast.hosting.bodies import Body, CompletionBody
from outlast.hosting.errors import ApiError
from outlast.hosting.reply import SendChunk
from outlast.hosting.scores import CompletionLogProbs, require_token_bytes
from outlast.hosting.served_model import ServedModel
from outlast.inference.pending import PendingCompletion
from outlast.inference.responses import before_any, before_any_start
from outlast.inference.sampler import CompletionRequest, StopReason
from outlast.inference.sampling import ScoredToken
from outlast.models.chat.tokenizer import opening_tokens
from outlast.storage.records import Json

_MAX_PROMPTS = 2048
_CONTEXT_TOKENS = 4
"""Some tokenizers drop a space at the start of a text, so new tokens are decoded after so many of the prompt's."""


class CompletionExchange:
    """An `Exchange` with `n` choices for each of its prompts."""

    id_prefix = "cmpl-"
    object_name = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel) -> None:
        self.body: Body = body
        self.model = model
        self._body = body
        if body.logprobs is not None:
            require_token_bytes(model)
        self._prompts = _prompts_of(body)
        self._requests = [self._request_for(prompt) for prompt in self._prompts]
        self.choice_count = body.n * len(self._requests)
        self.prompt_tokens = sum(len(request.prompt) for request in self._requests)
        self.completion_tokens = 0

    def _request_for(self, prompt: str | list[int]) -> CompletionRequest:
        body = self._body
        tokenizer = self.model.tokenizer
        if isinstance(prompt, str):
            self.model.require_few_characters(len(prompt), "prompt")
            opening = opening_tokens(tokenizer)
            tokens = tokenizer.backend_tokenizer.encode(prompt, add_special_tokens=False).ids
            tokens = tokens if tokens[: len(opening)] == opening else opening + tokens
        else:
            tokens = prompt
        if any(token >= self.model.vocab_size for token in tokens):
            raise ApiError(f"prompt has a token beyond this model's {self.model.vocab_size:,}.", "prompt")
        # An engine always generates a token. With `max_tokens: 0` it is dropped.
        request = self.model.request(body, tokens or [tokenizer.eos_token_id], body.max_tokens or 1, "prompt")
        return replace(request, alternatives=body.logprobs, scores_prompt=body.echo and body.logprobs is not None)

    async def choice(self, index: int, send_chunk: SendChunk | None) -> Json:
        body = self._body
        prompt_index, sample = divmod(index, body.n)
        request = replace(self._requests[prompt_index], seed=body.seed_of(sample))
        echoed = self._as_text(self._prompts[prompt_index]) if body.echo else ""
        log_probs = CompletionLogProbs(self.model)
        sent_characters = 0
        sent_scores = 0

        def part(text: str, scores: list[ScoredToken], finish_reason: str | None) -> Json:
            """Return what the choice's text and scores have gained since the last part."""
            nonlocal sent_characters, sent_scores
            choice: Json = {"index": index, "text": (echoed + text)[sent_characters:], "logprobs": None}
            if body.logprobs is not None:
                first_token = request.prompt[0] if body.echo and not sent_scores else None
                choice["logprobs"] = log_probs.part(scores[sent_scores:], first_token)
            sent_characters += len(choice["text"])
            sent_scores = len(scores)
            return choice | {"finish_reason": finish_reason}

        async def send_progress(pending: PendingCompletion) -> None:
            assert send_chunk
            text = before_any_start(self._text_of(request, list(pending.tokens)).rstrip("\ufffd"), request.stop_strings)
            await send_chunk(part(text, pending.prompt_scores + pending.scores, None))

        completion = await self.model.generate(request, send_progress if send_chunk else None)
        tokens = completion.tokens[: body.max_tokens]
        self.completion_tokens += len(tokens)
        text = before_any(self._text_of(request, tokens), request.stop_strings)
        is_cut = completion.stop_reason == StopReason.LENGTH or not tokens
        last = part(text, completion.prompt_scores + completion.scores[: len(tokens)], "length" if is_cut else "stop")
        if send_chunk:
            await send_chunk(last)
        return last

    def _as_text(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else str(self.model.tokenizer.decode(prompt))

    def _text_of(self, request: CompletionRequest, tokens: list[int]) -> str:
        reader = self.model.reader
        if tokens and tokens[-1] in reader.stop_tokens(request):
            tokens = tokens[:-1]
        context = request.prompt[-_CONTEXT_TOKENS:]
        return reader.visible_text(context + tokens)[len(reader.visible_text(context)) :]


def _prompts_of(body: CompletionBody) -> list[str | list[int]]:
    """Return the request's one prompt or its several, each as text or as tokens."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    several: list[str | list[int]] = [item for item in body.prompt if not isinstance(item, int)]
    if not body.prompt or len(several) > _MAX_PROMPTS:
        raise ApiError(f"prompt must have from 1 to {_MAX_PROMPTS:,} prompts.", "prompt")
    return several or [[item for item in body.prompt if isinstance(item, int)]]
