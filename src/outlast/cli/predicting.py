"""`outlast predict`: a file's rows with a model's answer to each, written as they come."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from outlast.cache import digest
from outlast.cli.answered_rows import Answered, Column, by_column, csv_text, json_text
from outlast.cli.run_models import Speaker
from outlast.cli.unfinished_file import UnfinishedFile, require_new_or_unfinished
from outlast.data.readers.progress import Progress
from outlast.data.rows_to_answer import RowsToAnswer, RowToAnswer
from outlast.errors import InputError, OutlastError
from outlast.models.chat_template import ChatTemplate
from outlast.models.generation import context_limit, generate
from outlast.models.replies import PROMPT_END, replies_of
from outlast.runs.reader import Run
from outlast.text import counted
from outlast.training.objectives import data_spec

_ROWS_AT_ONCE = 64
_NOTES = {
    "cut": "{} had the answer cut at --max-new-tokens.",
    "trimmed": "{} lost the start of the prompt, to leave room for the answer.",
    "bad": "{} could not be read, and got no answer.",
}


@dataclass(frozen=True)
class Request:
    file: str
    encoding: str
    out: Path
    column: str
    max_new_tokens: int


def predict(run: Run, speaker: Speaker, request: Request) -> int:
    """Returns the number of rows. The whole file is checked before any of it is answered."""
    out = request.out
    is_continued = require_new_or_unfinished(out) is not None
    rows = RowsToAnswer(request.file, data_spec(speaker.job), speaker.tokenizer, request.encoding, speaker.converses)
    if is_continued:  # it may lie in the folder that is read
        rows.files = [file for file in rows.files if not file.path.samefile(out)]
    columns, total = _survey(rows, request)
    with _writing(out):
        written = UnfinishedFile(out, _key(run, speaker, rows, request))
        counts = Counter(written.counts)
        first = counts["rows"]
        if first:
            print(f"Continuing after row {first:,}.", file=sys.stderr)
        answerer = _Answerer(speaker, request.max_new_tokens)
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


def _survey(rows: RowsToAnswer, request: Request) -> tuple[list[Column], int]:
    """Every column that some row has, and the number of rows."""
    columns: dict[Column, None] = {}
    total = 0
    for row in rows:
        columns |= dict.fromkeys(by_column(row.cells))
        total += 1
    if not total:
        raise InputError(f"{request.file} has no rows.")
    if Column(request.column, 0) in columns:
        cause = f"{request.file} already has a column {request.column}."
        raise InputError(f"{cause} Name another for the answers with --column.")
    return list(columns), total


def _key(run: Run, speaker: Speaker, rows: RowsToAnswer, request: Request) -> str:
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


class _Answerer:
    def __init__(self, speaker: Speaker, max_new_tokens: int) -> None:
        self._model, self._tokenizer, self._most = speaker.load(), speaker.tokenizer, max_new_tokens
        self._replies, limit = replies_of(ChatTemplate(self._tokenizer)), context_limit(self._model.config)
        self._room = limit - max_new_tokens
        if self._room < 1:
            raise InputError(f"The model has {limit:,} positions. Lower --max-new-tokens.")

    def answer(self, rows: list[RowToAnswer], counts: Counter[str]) -> Answered:
        prompts = [row.prompt.tokens[-self._room :] for row in rows if row.prompt]
        outputs = iter(generate(self._model, self._tokenizer, prompts, {"max_new_tokens": self._most}))
        answered: list[tuple[RowToAnswer, str | None]] = []
        for row in rows:
            if not row.prompt:
                counts["bad"] += 1
                answered.append((row, None))
                continue
            output = next(outputs)
            counts["cut"] += not output.finished
            counts["trimmed"] += len(row.prompt.tokens) > self._room
            _, said = self._replies.split(self._tokenizer.decode(row.prompt.tokens[-PROMPT_END:]), output.marked)
            answered.append((row, said))
        return answered
