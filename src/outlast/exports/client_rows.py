"""A job's own rows in two forms: as a client would send them to an export, and as training gave them to the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from transformers import PreTrainedTokenizerBase

from outlast.data.formats.conversation import Conversation
from outlast.data.prompting.prompts import Prompt, held_out_prompts, prompts_in
from outlast.data.prompting.shared_form import prompt_form
from outlast.data.sampling.training_data import source_at, training_sources
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.exports.runtimes.base import ClientRequest
from outlast.job.resolved import DataSpec, ModelJob
from outlast.job.settings.evals import GenerateEval, LossEval
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.template import REASONING_KEYS, ChatTemplate, Message
from outlast.models.chat.tokenizer import opening_tokens

_MAX_TRAINING_ROWS = 20
_MAX_TEXT_CHARACTERS = 1000


@dataclass(frozen=True)
class ClientRow:
    """One row as a request to a runtime, with the prompt that the runtime ought to make of it."""

    request: ClientRequest
    tokens: list[int]
    """The prompt under the run's own tokenizer, chat template and `data.format`."""
    place: str
    conversation: Conversation | None
    """The row's turns up to its reply, or None for running text."""
    tool_call: str | None = None
    """The text of the row's own reply, if that reply is a tool call."""
    answer: str | None = None
    """The row's own reply, if it has one."""


def client_rows(
    job: ModelJob, data: DataSpec, tokenizer: PreTrainedTokenizerBase, form: PromptForm | None = None
) -> tuple[str, Iterator[ClientRow]]:
    """Return a few words on where the rows to try an export on come from, and the rows.

    They are the job's held-out rows, or else an eval's rows, or else some training rows, or else a greeting. `form` is
    the job's prompt form, for a caller that has already worked it out.
    """
    template = ConversationRenderer(ChatTemplate(tokenizer))
    origin, prompts = _choose_prompts(job, data, template)
    job_form = form or prompt_form(data, tokenizer)
    return origin, (_client_row(prompt, job_form, template) for prompt in prompts)


def _choose_prompts(job: ModelJob, data: DataSpec, template: ConversationRenderer) -> tuple[str, Iterator[Prompt]]:
    """Return the name and the prompts of the first of a job's sources of rows that it has."""
    if data.train and data.validation != 0:
        return "held-out rows", held_out_prompts(data, template, "data.validation")
    for name, spec in job.evals.items():
        if isinstance(spec, GenerateEval | LossEval) and spec.data:
            paths = spec.data.values() if isinstance(spec.data, dict) else spec.data
            sources = (source_at(path, data, f"evals.{name}.data") for path in paths)
            return f"rows of eval {name}", chain.from_iterable(prompts_in(source, template) for source in sources)
        if isinstance(spec, GenerateEval) and spec.prompts:
            return f"prompts of eval {name}", (_question(text, f"evals.{name}.prompts") for text in spec.prompts)
    if data.train and any(file.file_format != "tokens" for source in training_sources(data) for file in source.files):
        prompts = chain.from_iterable(prompts_in(source, template) for source in training_sources(data))
        return "training rows", islice(prompts, _MAX_TRAINING_ROWS)
    return "a greeting", iter([_question("Hello!", "a greeting")])


def _question(text: str, place: str) -> Prompt:
    """Return a prompt of one user turn. It has no tokens yet, since `_client_row` makes them."""
    return Prompt([], text, None, place, conversation=Conversation([{"role": "user", "content": text}]))


def _client_row(prompt: Prompt, form: PromptForm, template: ConversationRenderer) -> ClientRow:
    """Turn a prompt into the request that a client would send, and the tokens that training would make of it."""
    conversation = prompt.conversation
    if not conversation:
        return _running_text_row(prompt, template.tokenizer)
    # Runtimes have no common way to take the start of an answer, so a row's prefill is left out.
    messages = conversation.prompt_turns
    request = ClientRequest(_as_client_sends(messages, form), conversation.tools, conversation.kwargs or {})
    # Rows of training have the form already. Applying it changes only other prompts, such as a greeting.
    formatted = Conversation(form.apply(messages), tools=conversation.tools, kwargs=conversation.kwargs)
    reply_is_tool_call = prompt.answer is not None and "tool_calls" in conversation.messages[len(formatted.messages)]
    tool_call = prompt.answer if reply_is_tool_call else None
    return ClientRow(request, template.prompt(formatted), prompt.place, formatted, tool_call, prompt.answer)


def _running_text_row(prompt: Prompt, tokenizer: PreTrainedTokenizerBase) -> ClientRow:
    """Return a request to continue a window of running text. Of several documents in it, the longest is taken."""
    eos = tokenizer.eos_token
    documents = prompt.text.replace(tokenizer.bos_token or eos, eos).split(eos)
    text = max(documents, key=len)[:_MAX_TEXT_CHARACTERS].strip() or "The"
    tokens = opening_tokens(tokenizer) + tokenizer.encode(text, add_special_tokens=False)
    return ClientRow(ClientRequest(text=text), tokens, prompt.place, None)


def _as_client_sends(messages: list[Message], form: PromptForm) -> list[Message]:
    """Remove from a row's messages what the export's template adds by itself, and put reasoning under one key."""
    if form.system and messages[0] == {"role": "system", "content": form.system}:
        messages = messages[1:]
    sent_messages = []
    for message in messages:
        sent = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), None)
        if reasoning:
            sent["reasoning_content"] = reasoning
        if message["role"] == "user":
            sent["content"] = form.unfill(message["content"])
        sent_messages.append(sent)
    return sent_messages
