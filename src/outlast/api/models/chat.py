"""Chatting with a run's model: greedy replies through the job's prompt format and chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from outlast.api.arguments import require_at_least
from outlast.api.display import Display
from outlast.api.models.loaded_model import LoadedModel
from outlast.api.models.served_schema import SchemaChoice, served_schema
from outlast.api.process_state import in_callers_process
from outlast.data.prompting.prompts import prompt_tokens
from outlast.data.prompting.shared_form import prompt_form
from outlast.errors import InputError
from outlast.inference.responses import TextDelta
from outlast.inference.sampler import CompletionRequest
from outlast.job.stored.nulls import without_nulls
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.template import Message
from outlast.models.chat.tokenizer import opening_tokens
from outlast.training.objectives import data_spec

_ROLES = ("system", "developer", "user", "assistant", "tool")

OnText = Callable[[TextDelta], None]


@dataclass(frozen=True)
class Reply:
    """A model's reply. `finished` is False if it was cut, at `max_new_tokens` or at the end of the model's context."""

    answer: str
    reasoning: str
    finished: bool


class Responder:
    """Gives one model's reply to a list of messages, and remembers nothing. Creating it loads the model's weights."""

    def __init__(self, model: LoadedModel, schema: SchemaChoice = None) -> None:
        self.model = model
        self._answer_schema = served_schema(model, schema)
        self._sampler = model.conversing_sampler
        self._form = prompt_form(data_spec(model.job), model.tokenizer) if model.is_chat_model else PromptForm()

    def reply_to(self, messages: list[Message], max_new_tokens: int, on_text: OnText | None = None) -> Reply:
        """Return the greedy reply to the messages. Raises `InputError` if they alone fill the model's context."""
        tokens = self._prompt_tokens(messages)
        limit = self._sampler.context_limit
        if len(tokens) >= limit:
            raise InputError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit:,}. Shorten it.")
        grammar = self._answer_schema.grammar_after(tokens) if self._answer_schema else None
        request = CompletionRequest(tokens, min(max_new_tokens, limit - len(tokens)), grammar=grammar)
        response = self._sampler.stream(request, on_text) if on_text else self._sampler.respond([request])[0]
        return Reply(response.answer, response.reasoning, response.finished)

    def has_room(self, messages: list[Message], max_new_tokens: int) -> bool:
        """Return whether the model's context holds the messages and a reply of `max_new_tokens`."""
        return len(self._prompt_tokens(messages)) + max_new_tokens <= self._sampler.context_limit

    def _prompt_tokens(self, messages: list[Message]) -> list[int]:
        """Return the tokens that the model is given: the rendered conversation, or the bare text to continue."""
        tokenizer = self.model.tokenizer
        if self.model.is_chat_model:
            return prompt_tokens(self._form.apply(messages), tokenizer)
        if len(messages) > 1:
            raise InputError("This model has seen only running text, so it takes no conversation. Give it one text.")
        tokens = opening_tokens(tokenizer) + tokenizer.encode(messages[0]["content"], add_special_tokens=False)
        return tokens or [tokenizer.eos_token_id]


class Conversation:
    """A conversation with one model, which remembers its turns in `messages`. `label` says which model it is.

    A model that has seen only running text continues each text instead, and remembers nothing.
    """

    def __init__(self, responder: Responder, display: Display) -> None:
        self.label = responder.model.label
        self.messages: list[Message] = []
        self._responder = responder
        self._display = display

    def say(self, text: str, max_new_tokens: int = 256, on_text: OnText | None = None) -> Reply:
        """Add a user's turn, and return the model's reply. The oldest turns are forgotten once they no longer fit.

        `on_text` is called with each new piece of the reply's `reasoning` and `answer`, as it is generated.
        """
        require_at_least("max_new_tokens", max_new_tokens, 1)
        messages = [*self.messages, *as_messages([{"role": "user", "content": text}])]
        with in_callers_process(self._display):
            while len(messages) > 1 and not self._responder.has_room(messages, max_new_tokens):
                messages = messages[2:]
            reply = self._responder.reply_to(messages, max_new_tokens, on_text)
        if self._responder.model.is_chat_model:
            self.messages = [*messages, {"role": "assistant", "content": reply.answer}]
        return reply


def as_messages(prompt: str | Sequence[Mapping[str, object]]) -> list[Message]:
    """Return a text as one user's turn, or a copy of a list of messages. Raises `InputError` if the list is wrong."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if hasattr(prompt, "tolist"):  # pandas reads a list from Parquet as an array, with Arrow's nulls in it.
        prompt = without_nulls({"messages": prompt.tolist()})["messages"]
    example = "{'role': 'user', 'content': 'Hello'}"
    if not isinstance(prompt, Sequence) or not prompt:
        raise InputError(f"Give a text, or a list of messages such as [{example}], not {prompt!r:.60}.")
    messages: list[Message] = []
    for number, message in enumerate(prompt, 1):
        if not isinstance(message, Mapping) or not _has_role_and_text(message):
            roles = ", ".join(_ROLES)
            raise InputError(f"Message {number} needs a role ({roles}) and text as its content, as in {example}.")
        messages.append({**message, "content": message.get("content") or ""})
    last_role = messages[-1]["role"]
    if last_role not in ("user", "tool"):
        raise InputError(f"The last message is the {last_role}'s. End with the user's turn to answer.")
    return messages


def _has_role_and_text(message: Mapping[str, object]) -> bool:
    """Return whether a message has a known role, and text as its content. A turn that calls tools needs no text."""
    if message.get("role") not in _ROLES:
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))
