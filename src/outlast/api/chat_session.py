"""`outlast chat`: greedy answers from a run's model, printed as they come."""

import sys
from typing import Any

from transformers.generation.streamers import BaseStreamer

from outlast.api.run_models import LoadedModel
from outlast.data.prompts import prompt_tokens
from outlast.data.shared_form import prompt_form
from outlast.errors import InputError
from outlast.inference.generation import Output, context_limit, generate
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.response_parser import PROMPT_END, response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import opening_tokens
from outlast.text import printable
from outlast.training.objectives import data_spec


class _Printer(BaseStreamer):
    """The answer goes to standard output, and any reasoning to standard error."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._replies = response_parser_of(ChatTemplate(tokenizer))
        self._prompt, self._start, self._tokens = tokenizer.decode(prompt[-PROMPT_END:]), len(prompt), list[int]()
        self._stops = set(tokenizer.convert_tokens_to_ids(list(self._replies.stops)))
        self.reasoning = self.answer = ""

    def put(self, value: Any) -> None:
        self._tokens += value.flatten().tolist()
        self._show(is_whole=False)

    def end(self) -> None:
        self._show(is_whole=True)
        print(flush=True)

    def _show(self, is_whole: bool) -> None:
        said = [token for token in self._tokens[self._start :] if token not in self._stops]
        text = self._replies.markers.decode(said)
        # A character may take several tokens.
        reasoning, answer = self._replies.split(self._prompt, text if is_whole else text.rstrip("\ufffd"), is_whole)
        if not self.answer:
            end = "\n" if reasoning and (answer or is_whole) else ""
            print(printable(reasoning[len(self.reasoning) :]), end=end, file=sys.stderr, flush=True)
        print(printable(answer[len(self.answer) :]), end="", flush=True)
        self.reasoning, self.answer = max(self.reasoning, reasoning, key=len), max(self.answer, answer, key=len)


class Chat:
    def __init__(self, speaker: LoadedModel) -> None:
        self.tokenizer, self.model, self.continues_text = speaker.tokenizer, speaker.load(), not speaker.converses
        self._form = prompt_form(data_spec(speaker.job), self.tokenizer) if speaker.converses else PromptForm()
        self.messages: list[dict[str, Any]] = []

    def answer(self, text: str, max_new_tokens: int) -> Output:
        """Print the answer. Earlier turns are kept while they fit."""
        limit = context_limit(self.model.config)
        messages = [*self.messages, {"role": "user", "content": text}]
        while len(tokens := self._tokens(messages)) + max_new_tokens > limit and len(messages) > 1:
            messages = messages[2:]
        if len(tokens) >= limit:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,}. Shorten it.")
        printer = _Printer(self.tokenizer, tokens)
        settings = {"max_new_tokens": min(max_new_tokens, limit - len(tokens))}
        (output,) = generate(self.model, self.tokenizer, [tokens], settings, streamer=printer)
        self.messages = [] if self.continues_text else [*messages, {"role": "assistant", "content": printer.answer}]
        return output

    def _tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self.continues_text:
            return prompt_tokens(self._form.applied(messages), self.tokenizer)
        plain = self.tokenizer.encode(messages[-1]["content"], add_special_tokens=False)
        return opening_tokens(self.tokenizer) + plain or [self.tokenizer.eos_token_id]
