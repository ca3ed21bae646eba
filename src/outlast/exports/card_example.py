"""The part of a model card that shows how to use the export, with one of the job's rows and the answer to expect."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from outlast.data.prompting.shared_form import prompt_form
from outlast.errors import OutlastError
from outlast.exports.client_rows import ClientRow, client_rows
from outlast.exports.decoding import Decoding, ServedDecoding, scored_schema
from outlast.exports.runtimes import RUNTIMES
from outlast.exports.runtimes.base import ClientRequest
from outlast.inference.local import make_sampler
from outlast.inference.responses import Response, TextSampler
from outlast.inference.sampler import CompletionRequest, context_limit
from outlast.job.resolved import DataSpec, ModelJob
from outlast.models.chat.prompt_form import PromptForm
from outlast.storage.records import Json

log = logging.getLogger("outlast")
_ROWS_TO_CHOOSE_FROM = 8
_MAX_ANSWER_TOKENS = 64
_MAX_OWN_ANSWER_CHARACTERS = 200
_DATA_ROW_BEGINS = "<!-- A row of the job's data begins. -->"
_DATA_ROW_ENDS = "<!-- The row ends. -->"
_GREETING = ClientRequest([{"role": "user", "content": "Hello!"}])

Usage = Mapping[str, Sequence[str]]
"""For each runtime, the lines that start it on the export."""


class CardExample:
    """The row that a card shows, which is the shortest of the job's first few, and the export's answer to that row."""

    def __init__(self, job: ModelJob, data: DataSpec, tokenizer: PreTrainedTokenizerBase) -> None:
        """Choose the row. On a machine that cannot read the job's files, `row` stays None and a warning is logged."""
        self._tokenizer = tokenizer
        self.row: ClientRow | None = None
        self.response: Response | None = None
        self.form = PromptForm()
        try:
            self.form = prompt_form(data, tokenizer)
            _, rows = client_rows(job, data, tokenizer, self.form)
            self.row = min(islice(rows, _ROWS_TO_CHOOSE_FROM), key=lambda row: len(row.tokens), default=None)
        except OutlastError as error:
            log.warning("The card shows no row of the job's data. %s", error)

    def answer_with(self, model: PreTrainedModel) -> None:
        """Have the loaded export answer the row greedily, unless the row has been answered already.

        An export is complete without this answer. So a failure is only logged, and a model that is partly offloaded to
        disk, which would be slow, is not asked.
        """
        if not self.row or self.response or any(weight.is_meta for weight in model.parameters()):
            return
        limit = min(_MAX_ANSWER_TOKENS, context_limit(model.config) - len(self.row.tokens))
        if limit <= 0:
            return
        try:
            sampler = TextSampler(make_sampler(model, self._tokenizer), self._tokenizer)
            (self.response,) = sampler.respond([CompletionRequest(self.row.tokens, limit)])
        except Exception:
            log.exception("The card shows no answer, because the model could not generate one.")


def use_section(usage: Usage, job: ModelJob, example: CardExample) -> list[str]:
    """Return the lines of a card's "Use" section: how to load the export in each runtime, and how to ask it."""
    decoding = ServedDecoding.of(job)
    lines = ["Put the path of the folder that holds this card in place of `FOLDER`."]
    lines += ["", _decoding_text(decoding, usage)]
    for name, start_lines in usage.items():
        runtime = RUNTIMES[name]
        lines += ["", f"Load it in {name}{runtime.precondition}:", "", *_code_block(runtime.language, start_lines)]
    lines += _prompt_format_lines(job, example.form)
    if schema := scored_schema(job):
        lines += _schema_lines(schema, usage)
    example_lines = _example_lines(usage, decoding, example)
    if example.row:
        return [*lines, "", _DATA_ROW_BEGINS, *example_lines, "", _DATA_ROW_ENDS]
    return lines + example_lines


def without_data_row(card: str) -> str:
    """Return a card without the part that quotes a row of the user's data, so that the card may be published."""
    begin_line = f"\n{_DATA_ROW_BEGINS}\n"
    end_line = f"\n{_DATA_ROW_ENDS}\n"
    start = card.find(begin_line)
    end = card.rfind(end_line)
    if not 0 <= start < end:
        return card
    return card[:start] + card[end + len(end_line) :]


def _schema_lines(schema: Json, runtimes: Iterable[str]) -> list[str]:
    """Return the lines that show the schema under which the export was scored, and how each runtime takes it."""
    introduction = (
        "The job holds its answers to this JSON schema, and the export's files do not. Send it with each request, as "
        "`SCHEMA` below, with its keys in this order:"
    )
    lines = ["", introduction, "", *_code_block("json", [json.dumps(schema, indent=2, ensure_ascii=False)]), ""]
    lines += [f"- {name}: {RUNTIMES[name].advice_on_schemas}" for name in runtimes]
    return [*lines, "", "Any request and answer that this card shows are without the schema."]


def _example_lines(usage: Usage, decoding: ServedDecoding, example: CardExample) -> list[str]:
    """Return the lines that send the example's row, or else a greeting, to each runtime, and that show the answer."""
    request = example.row.request if example.row else _GREETING
    response = example.response
    if response and not response.finished:
        # With the same limit, the reader's request gives exactly the text that the card shows.
        request = replace(request, max_tokens=len(response.completion.tokens))
    lines = []
    for name, start_lines in usage.items():
        runtime = RUNTIMES[name]
        greedy = decoding.needs_greedy_options(runtime.samples_by_default)
        code = runtime.request_lines(start_lines, replace(request, greedy=greedy))
        lines += ["", f"Ask it in {name}:", "", *_code_block(runtime.language, code)]
    if response:
        introduction = "This export answers as follows." if response.finished else "This export begins as follows."
        if request.tools:
            introduction += " A server returns a call in `tool_calls`, and not as this text."
        # A response that was cut may not have got past its reasoning.
        lines += ["", introduction, "", *_code_block("text", [response.answer or response.reasoning])]
        lines += _own_answer_lines(example.row.answer if example.row else None, response)
    return lines


def _own_answer_lines(own_answer: str | None, response: Response) -> list[str]:
    """Return lines with the row's own answer if the export gave another, lest a mistake be taken for right."""
    own = (own_answer or "").strip()
    given = response.answer.strip()
    agrees = own == given if response.finished else own.startswith(given)
    if not own or agrees:
        return []
    shown = own if len(own) <= _MAX_OWN_ANSWER_CHARACTERS else f"{own[:_MAX_OWN_ANSWER_CHARACTERS]}..."
    return ["", "The row's own answer is another:", "", *_code_block("", [shown])]


def _decoding_text(decoding: ServedDecoding, runtimes: Iterable[str]) -> str:
    """Say how the export decodes for a request with no options, and name any runtime that would sample instead."""
    settings = decoding.settings
    defaults = asdict(Decoding())
    changed = [f"{name} {value:g}" for name, value in asdict(settings).items() if value != defaults[name]]
    method = "decodes greedily" if settings.is_greedy else "samples"
    if changed:
        return f"With no options it {method}, with {', '.join(changed)}."
    text = f"With no options it {method}."
    sampling_runtimes = [name for name in runtimes if decoding.needs_greedy_options(RUNTIMES[name].samples_by_default)]
    if sampling_runtimes:
        text += f" Only {' and '.join(sampling_runtimes)} samples, unless it is given a temperature of 0."
    return text


def _prompt_format_lines(job: ModelJob, form: PromptForm) -> list[str]:
    """Return the lines that show the job's `data.format` patterns, and say whether a client must fill them in."""
    patterns = []
    for row_format in (job.data.format, *(source.format or {} for source in job.data.train)):
        patterns += [row_format[name] for name in ("prompt", "instruction", "input") if name in row_format]
    if not patterns:
        return []
    if any(form.pieces):
        advice = "Send only the text that goes in the braces. The chat template adds the rest of the trained prompt:"
    else:
        advice = "Build each message as training did, by putting your own values in place of the names in braces:"
    lines = ["", advice]
    for pattern in dict.fromkeys(patterns):
        lines += ["", *_code_block("text", [pattern])]
    return lines


def _code_block(language: str, lines: Sequence[str]) -> list[str]:
    """Return the lines inside a Markdown fence that is longer than any run of backticks in them."""
    longest_run = max(map(len, re.findall("`+", "".join(lines))), default=0)
    fence = "`" * max(longest_run + 1, 3)
    return [f"{fence}{language}", *lines, fence]
