"""A job's own rows, each as a client would send it to an export, and as training gave it to the model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from outlast.data.formats.interpret import Conversation
from outlast.data.prompts import Prompt, held_out_prompts, prompts_in
from outlast.data.shared_form import prompt_form
from outlast.data.tokenize.conversations import Template
from outlast.data.training_data import other_source, training_sources
from outlast.evals.generate import USUAL_NEW_TOKENS
from outlast.exports.decoding import Decoding, decoding_of, scored_decoding
from outlast.exports.runtimes import RUNTIMES
from outlast.exports.runtimes.base import Request
from outlast.job.resolved import DataSpec, ModelJob
from outlast.job.settings.evals import GenerateEval, LossEval
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.template import REASONING, ChatTemplate, Message
from outlast.models.chat.tokenizer import opening_tokens

_MOST_TRAINING_ROWS = 20
_MOST_CHARACTERS_OF_TEXT = 1000


@dataclass(frozen=True)
class ClientRow:
    request: Request
    tokens: list[int]
    """The prompt under the run's own tokenizer, template and format."""
    place: str
    conversation: Conversation | None
    """Up to the reply. None for running text."""
    call: str | None = None
    """The row's own answer, where that is a tool call."""


def client_rows(job: ModelJob, data: DataSpec, tokenizer: Any) -> tuple[str, Iterator[ClientRow]]:
    """Where the rows come from, in words, and the rows. A job with none gets one greeting."""
    template = Template(ChatTemplate(tokenizer))
    origin, prompts = _prompts(job, data, template)
    form = prompt_form(data, tokenizer)
    return origin, (_client_row(prompt, form, template) for prompt in prompts)


def needs_greedy_options(job: ModelJob, runtime: str) -> bool:
    """Whether a request must ask for a greedy answer, to get the one that `predict` gives."""
    keeps_own_config = scored_decoding(job) is None
    return decoding_of(job) != Decoding() or (keeps_own_config and RUNTIMES[runtime].samples_unless_told)


def longest_answer(job: ModelJob) -> int:
    """In tokens."""
    limits = [spec.max_new_tokens or 0 for spec in job.evals.values() if isinstance(spec, GenerateEval)]
    return max(limits, default=0) or USUAL_NEW_TOKENS


def _prompts(job: ModelJob, data: DataSpec, template: Template) -> tuple[str, Iterator[Prompt]]:
    if data.train and data.validation != 0:
        return "held-out rows", held_out_prompts(data, template, "data.validation")
    for name, spec in job.evals.items():
        if isinstance(spec, GenerateEval | LossEval) and spec.data:
            sources = (other_source(path, data, f"evals.{name}.data") for path in spec.data)
            return f"rows of eval {name}", chain.from_iterable(prompts_in(source, template) for source in sources)
        if isinstance(spec, GenerateEval) and spec.prompts:
            return f"prompts of eval {name}", (_question(text, f"evals.{name}.prompts") for text in spec.prompts)
    if data.train and any(file.container != "tokens" for source in training_sources(data) for file in source.files):
        prompts = chain.from_iterable(prompts_in(source, template) for source in training_sources(data))
        return "training rows", islice(prompts, _MOST_TRAINING_ROWS)
    return "a greeting", iter([_question("Hello!", "a greeting")])


def _question(text: str, place: str) -> Prompt:
    return Prompt([], text, None, place, conversation=Conversation([{"role": "user", "content": text}]))


def _client_row(prompt: Prompt, form: PromptForm, template: Template) -> ClientRow:
    if not prompt.conversation:
        tokenizer = template.tokenizer
        # A window may begin in an earlier document.
        documents = prompt.text.replace(tokenizer.bos_token or tokenizer.eos_token, tokenizer.eos_token)
        text = max(documents.split(tokenizer.eos_token), key=len)[:_MOST_CHARACTERS_OF_TEXT].strip() or "The"
        tokens = opening_tokens(tokenizer) + tokenizer.encode(text, add_special_tokens=False)
        return ClientRow(Request(text=text), tokens, prompt.place, None)
    # Runtimes have no common way to take the start of an answer, so a row's prefill is left out.
    asked = replace(prompt.conversation, messages=prompt.conversation.asked, learned=[], prefill="")
    request = Request(_as_sent(asked.messages, form), asked.tools, asked.kwargs or {})
    # This changes only a prompt that is no row of training, such as a greeting.
    asked = replace(asked, messages=form.applied(asked.messages))
    is_call = prompt.answer is not None and "tool_calls" in prompt.conversation.messages[len(asked.messages)]
    return ClientRow(request, template.prompt(asked), prompt.place, asked, prompt.answer if is_call else None)


def _as_sent(messages: list[Message], form: PromptForm) -> list[Message]:
    """Without what the export's template must add by itself, and with any reasoning under one name."""
    if form.system and messages[0] == {"role": "system", "content": form.system}:
        messages = messages[1:]
    sent = []
    for turn in messages:
        own = {name: value for name, value in turn.items() if name not in REASONING}
        reasoning = next(filter(None, map(turn.get, REASONING)), None)
        own |= {"reasoning_content": reasoning} if reasoning else {}
        sent.append(own | {"content": form.bare(turn["content"])} if turn["role"] == "user" else own)
    return sent
