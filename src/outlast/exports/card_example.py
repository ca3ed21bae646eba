"""The part of a card that says how to use the export, with one of the job's rows and the answer to expect."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from outlast.data.shared_form import prompt_form
from outlast.errors import OutlastError
from outlast.exports.client_rows import ClientRow, client_rows, needs_greedy_options
from outlast.exports.decoding import Decoding, decoding_of
from outlast.exports.runtimes import RUNTIMES
from outlast.exports.runtimes.base import Request
from outlast.inference.generation import Output, context_limit, generate
from outlast.job.resolved import DataSpec, ModelJob
from outlast.models.chat.prompt_form import PromptForm
from outlast.models.chat.response_parser import PROMPT_END, response_parser_of
from outlast.models.chat.template import ChatTemplate

log = logging.getLogger("outlast")
_ROWS_TO_CHOOSE_FROM = 8
_MOST_ANSWER_TOKENS = 64
_OWN_ROW = "<!-- A row of the job's data begins. -->", "<!-- The row ends. -->"
_ANY_REQUEST = Request([{"role": "user", "content": "Hello!"}])


class Example:
    """The shortest of the job's first rows. A machine that lacks the job's files has none."""

    def __init__(self, job: ModelJob, data: DataSpec, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.row: ClientRow | None = None
        self.output: Output | None = None
        self.form = PromptForm()
        try:
            self.form = prompt_form(data, tokenizer)
            rows = islice(client_rows(job, data, tokenizer)[1], _ROWS_TO_CHOOSE_FROM)
            self.row = min(rows, key=lambda row: len(row.tokens), default=None)
        except OutlastError as error:
            log.warning("The card shows no row of the job's data. %s", error)

    def answer_with(self, model: Any) -> None:
        """An export is whole without the answer, so neither a failure nor a model read from the disk holds it up."""
        if not self.row or self.output or any(weight.is_meta for weight in model.parameters()):
            return
        room = min(_MOST_ANSWER_TOKENS, context_limit(model.config) - len(self.row.tokens))
        try:
            if room > 0:
                (self.output,) = generate(model, self._tokenizer, [self.row.tokens], {"max_new_tokens": room})
        except Exception:
            log.exception("The card shows no answer, because the model could not generate one.")

    @property
    def answer(self) -> str:
        """Its reasoning, if it got no further."""
        assert self.row and self.output
        prompt = self._tokenizer.decode(self.row.tokens[-PROMPT_END:])
        reasoning, answer = response_parser_of(ChatTemplate(self._tokenizer)).split(prompt, self.output.marked)
        return answer or reasoning


def use_section(usage: Mapping[str, Sequence[str]], job: ModelJob, example: Example) -> list[str]:
    lines = ["Put the path of the folder that holds this card in place of `FOLDER`.", "", _decoding_text(job, usage)]
    for runtime, start in usage.items():
        lines += [
            "",
            f"Load it in {runtime}{RUNTIMES[runtime].condition}:",
            "",
            *_fenced(RUNTIMES[runtime].language, start),
        ]
    lines += _format_text(job, example.form)
    request = example.row.request if example.row else _ANY_REQUEST
    if not (example.output and example.output.finished):
        request = replace(request, max_tokens=len(example.output.tokens) if example.output else None)
    asking = []
    for runtime, start in usage.items():
        sending = RUNTIMES[runtime].example(start, replace(request, greedy=needs_greedy_options(job, runtime)))
        asking += ["", f"Ask it in {runtime}:", "", *_fenced(RUNTIMES[runtime].language, sending)]
    if example.output:
        calls = " A server returns a call in `tool_calls`, and not as this text." if request.tools else ""
        asking += ["", f"This export {'answers' if example.output.finished else 'begins'} as follows.{calls}", ""]
        asking += _fenced("text", [example.answer])
    return [*lines, "", _OWN_ROW[0], *asking, "", _OWN_ROW[1]] if example.row else [*lines, *asking]


def without_own_row(card: str) -> str:
    """For a card that anybody may read."""
    start = card.find(f"\n{_OWN_ROW[0]}\n")
    end = card.rfind(f"\n{_OWN_ROW[1]}\n")
    return card[:start] + card[end + len(_OWN_ROW[1]) + 2 :] if 0 <= start < end else card


def _decoding_text(job: ModelJob, runtimes: Iterable[str]) -> str:
    decoding = decoding_of(job)
    settings = [f"{name} {value:g}" for name, value in vars(decoding).items() if value != getattr(Decoding(), name)]
    way = "decodes greedily" if decoding.is_greedy else "samples"
    text = f"With no options it {way}{', with ' * bool(settings)}{', '.join(settings)}."
    others = [each for each in runtimes if needs_greedy_options(job, each)] if decoding == Decoding() else []
    return f"{text} Only {' and '.join(others)} samples, unless it is given a temperature of 0." if others else text


def _format_text(job: ModelJob, form: PromptForm) -> list[str]:
    """What a client must know of `data.format`."""
    formats = [job.data.format, *(source.format or {} for source in job.data.train)]
    patterns = [each[name] for each in formats for name in ("prompt", "instruction", "input") if name in each]
    if not patterns:
        return []
    if any(form.pieces):
        advice = "Send only the text that goes in the braces. The chat template adds the rest of the trained prompt:"
    else:
        advice = "Build each message as training did, by putting your own values in place of the names in braces:"
    return ["", advice, *(line for pattern in dict.fromkeys(patterns) for line in ("", *_fenced("text", [pattern])))]


def _fenced(language: str, lines: Sequence[str]) -> list[str]:
    """The fence is longer than any in the user's text."""
    longest = max(map(len, re.findall("`+", "".join(lines))), default=0)
    fence = "`" * max(longest + 1, 3)
    return [f"{fence}{language}", *lines, fence]
