"""`outlast predict`: a file's rows with a model's answer to each, written as they come."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from outlast.api.predictions.answered_rows import Answered, Column, by_column, csv_text, json_text
from outlast.api.predictions.unfinished_file import UnfinishedFile, require_new_or_unfinished
from outlast.api.run_models import LoadedModel
from outlast.data.progress import Progress
from outlast.data.prompts import Prompt
from outlast.data.rows_to_answer import RowsToAnswer, RowToAnswer
from outlast.errors import InputError, OutlastError
from outlast.evals.generate import USUAL_NEW_TOKENS
from outlast.inference.generation import Output, context_limit, generate_within
from outlast.job.resolved import ModelJob
from outlast.models.chat.response_parser import PROMPT_END, response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.runs.views.reader import Run
from outlast.storage.cache import digest
from outlast.text import counted
from outlast.training.objectives import data_spec

_ROWS_AT_ONCE = 64
_NOTES = {
    "cut": "{} had the answer cut, at --max-new-tokens or at the end of the model's context.",
    "trimmed": "{} had more running text than the model's context holds, so only the end was read.",
    "long": "{} left no room for an answer in the model's context, and got none.",
    "bad": "{} could not be read, and got no answer.",
}


@dataclass(frozen=True)
class Request:
    file: str
    encoding: str
    out: Path
    column: str
    max_new_tokens: int | None
    """None for as many as the job's own replies may have."""
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class _Survey:
    columns: list[Column]
    """Every column that some row has."""
    rows: int
    longest: Prompt | None
    """Of the prompts that are not running text."""


def predict(run: Run, speaker: LoadedModel, request: Request) -> int:
    """Returns the number of rows. The whole file is checked before any of it is answered."""
    out = request.out
    is_continued = require_new_or_unfinished(out) is not None
    rows = RowsToAnswer(
        request.file,
        data_spec(speaker.job),
        speaker.tokenizer,
        request.encoding,
        speaker.converses,
        request.skip_bad_rows,
    )
    if is_continued:  # it may lie in the folder that is read
        rows.files = [file for file in rows.files if not file.path.samefile(out)]
    survey = _survey(rows, request)
    columns = survey.columns
    total = survey.rows
    with _writing(out):
        written = UnfinishedFile(out, _key(run, speaker, rows, request))
        counts = Counter(written.counts)
        first = counts["rows"]
        if first:
            print(f"Continuing after row {first:,}.", file=sys.stderr)
        answerer = _Answerer(speaker, request.max_new_tokens)
        if survey.longest and not rows.skips_bad_rows:
            answerer.require_room(survey.longest)
        progress = Progress("Answering", total - first)
        rest = islice(rows, first, None)
        for chunk in iter(lambda: list(islice(rest, _ROWS_AT_ONCE)), []):
            answered = answerer.answer(chunk, counts)
            if out.suffix.lower() == ".csv":
                text = csv_text(answered, columns, request.column, with_header=not counts["rows"])
            else:
                text = json_text(answered, columns, request.column)
            counts["rows"] += len(chunk)
            written.append(text, dict(counts))
            progress.update(counts["rows"] - first, f"{counts['rows']:,} of {total:,} rows")
        written.finish()
    progress.finish(counted(total - first, "row"))
    for name, note in _NOTES.items():
        if counts[name]:
            print(note.format(counted(counts[name], "row")), file=sys.stderr)
    return total


def _survey(rows: RowsToAnswer, request: Request) -> _Survey:
    columns: dict[Column, None] = {}
    total = 0
    longest: Prompt | None = None
    for row in rows:
        columns |= dict.fromkeys(by_column(row.cells))
        total += 1
        if row.prompt and not row.prompt.is_text and len(row.prompt.tokens) > len(longest.tokens if longest else ()):
            longest = row.prompt
    if not total:
        raise InputError(f"{request.file} has no rows.")
    if Column(request.column, 0) in columns:
        cause = f"{request.file} already has a column {request.column}."
        raise InputError(f"{cause} Name another for the answers with --column.")
    return _Survey(list(columns), total, longest)


def _key(run: Run, speaker: LoadedModel, rows: RowsToAnswer, request: Request) -> str:
    """A hash of all that decides the answers. A run that is made again has the old one's path and steps."""
    status = run.status()
    checkpoint = [each["path"] for each in status["checkpoints"] if speaker.label == f"step {each['step']}"]
    model = [speaker.identity, status["run_id"], checkpoint, speaker.tokenizer.chat_template]
    files = [(file.ending, file.checked.content.hash) for file in rows.files]
    return digest([model, files, request.encoding, request.column, request.max_new_tokens])


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    lock = out.with_name(f".{out.name}.lock")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise InputError(f"Another outlast predict is writing {out}. Wait for it.") from None
    except OSError as error:
        raise OutlastError(f"{out} was not finished: {error}. Repeat the command to continue.") from None


def _longest_reply(job: ModelJob) -> int:
    """A bound on the replies that the job learns, samples or scores."""
    limits = [USUAL_NEW_TOKENS, job.data.seq_len or 0, job.train.max_new_tokens if job.train.rewards else 0]
    limits += [spec.max_new_tokens or 0 for spec in job.evals.values() if spec.type == "generate"]
    return max(limits)


class _Answerer:
    """A question is never cut, since the model would then answer another. Running text is continued from its end."""

    def __init__(self, speaker: LoadedModel, max_new_tokens: int | None) -> None:
        self._model = speaker.load()
        self._tokenizer = speaker.tokenizer
        self._replies = response_parser_of(ChatTemplate(self._tokenizer))
        self._context = context_limit(self._model.config)
        self._most = max_new_tokens or _longest_reply(speaker.job)
        self._most_of_text = min(max_new_tokens or min(USUAL_NEW_TOKENS, self._context // 2), self._context - 1)

    def require_room(self, prompt: Prompt) -> None:
        if len(prompt.tokens) >= self._context:
            cause = f"the prompt has {len(prompt.tokens):,} tokens, and the model has {self._context:,} positions"
            raise InputError(
                f"{prompt.place}: {cause}, which leaves none for an answer. Shorten the row, or pass --skip-bad-rows."
            )

    def answer(self, rows: list[RowToAnswer], counts: Counter[str]) -> Answered:
        outputs = self._outputs({number: row.prompt for number, row in enumerate(rows) if row.prompt})
        answered: list[tuple[RowToAnswer, str | None]] = []
        for number, row in enumerate(rows):
            if not row.prompt or number not in outputs:
                counts["long" if row.prompt else "bad"] += 1
                answered.append((row, None))
                continue
            output = outputs[number]
            counts["cut"] += not output.finished
            counts["trimmed"] += len(self._given(row.prompt)) < len(row.prompt.tokens)
            _, said = self._replies.split(self._tokenizer.decode(row.prompt.tokens[-PROMPT_END:]), output.marked)
            answered.append((row, said))
        return answered

    def _outputs(self, prompts: dict[int, Prompt]) -> dict[int, Output]:
        """For each prompt that leaves room for an answer."""
        fitting = {number: prompt for number, prompt in prompts.items() if self._room(prompt) > 0}
        given = [self._given(prompt) for prompt in fitting.values()]
        rooms = [self._room(prompt) for prompt in fitting.values()]
        return dict(zip(fitting, generate_within(self._model, self._tokenizer, given, rooms), strict=True))

    def _room(self, prompt: Prompt) -> int:
        return self._most_of_text if prompt.is_text else min(self._most, self._context - len(prompt.tokens))

    def _given(self, prompt: Prompt) -> list[int]:
        return prompt.tokens[self._most_of_text - self._context :] if prompt.is_text else prompt.tokens
