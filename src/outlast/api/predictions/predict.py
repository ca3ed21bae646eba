"""Answering every row of a file. The whole file is checked before the model is loaded."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from outlast.api.display import Display
from outlast.api.models.loaded_model import LoadedModel, ModelChoice, model_identity, using_model
from outlast.api.models.served_schema import SchemaChoice, served_schema
from outlast.api.predictions.answered_rows import (
    AnsweredRows,
    Column,
    cells_by_column,
    csv_text,
    json_lines_text,
    plain_dicts,
)
from outlast.api.predictions.answerer import Answerer, notes_on_counts
from outlast.api.predictions.labeller import Labeller, classifier_of
from outlast.api.predictions.unfinished_file import UnfinishedFile, require_new_or_unfinished
from outlast.data.prompting.prompts import Prompt
from outlast.data.prompting.rows_to_answer import RowsToAnswer
from outlast.errors import InputError, OutlastError
from outlast.runs.views.reader import RunReader
from outlast.storage.cache import hash_values
from outlast.storage.records import Json
from outlast.system.progress import Progress
from outlast.text import counted
from outlast.training.objectives import data_spec

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class PredictRequest:
    """The rows to answer, and how."""

    path: str
    name: str
    """What messages call the rows: their path, or the argument's name for rows that came from memory."""
    model: ModelChoice
    encoding: str
    answer_column: str
    max_new_tokens: int | None
    """None allows as many tokens as the job's own replies may have."""
    min_confidence: float | None
    """The confidence below which a classifier's row is left without a label."""
    skip_bad_rows: bool
    absent_columns: Mapping[str, str]
    """For each column of the caller's that the stored rows lack, the error to raise if a prompt may need it."""
    schema: SchemaChoice = None


@dataclass(frozen=True)
class PredictionFile:
    """The file that `Run.predict` wrote."""

    path: Path
    rows: int
    model: str
    """The model that answered: `step 200`, `export small`, or another model's name."""


@dataclass(frozen=True)
class _Survey:
    """What a first pass over the rows found."""

    columns: list[Column]
    """Every column that some row has."""
    row_count: int
    longest_question: Prompt | None
    """The longest of the prompts that are not running text."""


def predict_rows(run: RunReader, request: PredictRequest, display: Display) -> tuple[list[Json], list[str]]:
    """Return a dict for each row, in order, with the row's cells and its answer; and the names of the new columns."""
    with using_model(run, request.model) as model:
        rows = _open_rows(model, request)
        survey = _survey(rows, request)
        answerer, new_columns = _load_answerer(run, model, rows, survey, request, display)
        counts: Counter[str] = Counter()
        results = []
        for answered in _answer_in_chunks(answerer, rows, survey, counts):
            results += plain_dicts(answered, survey.columns, new_columns)
    for note in notes_on_counts(counts):
        display.note(note)
    return results, new_columns


def predict_to_file(run: RunReader, request: PredictRequest, output: Path, display: Display) -> PredictionFile:
    """Write each row with its answer to a new CSV or JSON Lines file, or continue the file after an interruption."""
    with using_model(run, request.model) as model:
        is_continued = require_new_or_unfinished(output) is not None
        rows = _open_rows(model, request)
        if is_continued:  # The output may lie in the folder that is read.
            rows.files = [file for file in rows.files if not file.path.samefile(output)]
        survey = _survey(rows, request)
        with _locked_for_writing(output):
            answerer, new_columns = _load_answerer(run, model, rows, survey, request, display)
            file = UnfinishedFile(output, _content_key(run, model, rows, request, new_columns))
            counts = Counter(file.counts)
            if counts["rows"]:
                display.note(f"Continuing after row {counts['rows']:,}.")
            for answered in _answer_in_chunks(answerer, rows, survey, counts):
                if output.suffix.lower() == ".csv":
                    is_first_chunk = counts["rows"] == len(answered)
                    text = csv_text(answered, survey.columns, new_columns, with_header=is_first_chunk)
                else:
                    text = json_lines_text(answered, survey.columns, new_columns)
                file.append(text, dict(counts))
            file.finish()
    for note in notes_on_counts(counts):
        display.note(note)
    return PredictionFile(output, survey.row_count, model.label)


def _open_rows(model: LoadedModel, request: PredictRequest) -> RowsToAnswer:
    spec = data_spec(model.job)
    rows = RowsToAnswer(
        request.path, spec, model.tokenizer, request.encoding, model.is_chat_model, request.skip_bad_rows
    )
    for column, message in request.absent_columns.items():
        if rows.may_need(column):
            raise InputError(message)
    return rows


def _survey(rows: RowsToAnswer, request: PredictRequest) -> _Survey:
    """Read all the rows once. Raises `InputError` if a row is bad, there are none, or the answers' column is taken."""
    columns: dict[Column, None] = {}
    row_count = 0
    longest: Prompt | None = None
    for row in rows:
        columns |= dict.fromkeys(cells_by_column(row.cells))
        row_count += 1
        prompt = row.prompt
        if prompt and not prompt.is_text and (longest is None or len(prompt.tokens) > len(longest.tokens)):
            longest = prompt
    if not row_count:
        raise InputError(f"{request.name} has no rows.")
    if Column(request.answer_column, 0) in columns:
        cause = f"{request.name} already has a column {request.answer_column}."
        raise InputError(f"{cause} Name another for the answers with --column.")
    return _Survey(list(columns), row_count, longest)


def _load_answerer(
    run: RunReader, model: LoadedModel, rows: RowsToAnswer, survey: _Survey, request: PredictRequest, display: Display
) -> tuple[Answerer, list[str]]:
    """Load the model. Return what answers with it, and the names of the columns that its answers fill."""
    new_columns = [request.answer_column]
    labeller = None
    schema = served_schema(model, request.schema)
    if schema:
        if request.min_confidence is not None:
            raise InputError("--min-confidence is for labels, and under a schema answers are JSON. Leave it out.")
        new_columns.append(_further_column("finished", survey, request))
    elif classifier := classifier_of(run, model, display):
        new_columns.append(_further_column("confidence", survey, request))
        labeller = Labeller(model, classifier, request.min_confidence)
    elif request.min_confidence is not None:
        cause = "--min-confidence needs a classifier: a job whose answers are all labels, with an eval of match: label."
        raise InputError(f"{cause} Add such an eval to the job and repeat its run, or leave the option out.")
    answerer = Answerer(model, request.max_new_tokens, labeller, schema)
    if survey.longest_question and not rows.skips_bad_rows:
        answerer.require_room(survey.longest_question)
    return answerer, new_columns


def _further_column(wanted: str, survey: _Survey, request: PredictRequest) -> str:
    """Return `wanted`, or a name after the answers' column if the rows have a column of that name already."""
    taken = {request.answer_column, *(column.name for column in survey.columns)}
    for name in (wanted, f"{request.answer_column}_{wanted}"):
        if name not in taken:
            return name
    raise InputError(f"{request.name} already has a column {name}. Name another for the answers with --column.")


def _answer_in_chunks(
    answerer: Answerer, rows: RowsToAnswer, survey: _Survey, counts: Counter[str]
) -> Iterator[AnsweredRows]:
    """Yield the answered rows a chunk at a time, skipping the first `counts["rows"]` of them.

    `counts` is updated before each chunk is yielded, so it includes that chunk.
    """
    done_before = counts["rows"]
    progress = Progress("Answering", survey.row_count - done_before)
    remaining = islice(rows, done_before, None)
    while chunk := list(islice(remaining, _ROWS_AT_ONCE)):
        answered = answerer.answer(chunk, counts)
        counts["rows"] += len(chunk)
        yield answered
        progress.update(counts["rows"] - done_before, f"{counts['rows']:,} of {survey.row_count:,} rows")
    progress.finish(counted(survey.row_count - done_before, "row"))


def _content_key(
    run: RunReader, model: LoadedModel, rows: RowsToAnswer, request: PredictRequest, new_columns: list[str]
) -> str:
    """Return a hash of all that decides the output file's content: the model, the input files and the settings."""
    identity = model_identity(run, model, request.model)
    files = [(file.ending, file.checked.content.hash) for file in rows.files]
    settings: list[object] = [request.encoding, *new_columns, request.max_new_tokens]
    if request.min_confidence:
        settings.append(request.min_confidence)
    if schema := served_schema(model, request.schema):
        settings.append(json.dumps(schema.schema))
    return hash_values([identity, files, *settings])


@contextmanager
def _locked_for_writing(output: Path) -> Iterator[None]:
    """Keep other processes from writing `output` during the block, and explain any failure to write it."""
    lock = output.with_name(f".{output.name}.lock")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
    except Timeout:
        raise InputError(f"Another outlast predict is writing {output}. Wait for it.") from None
    except OSError as error:
        raise OutlastError(f"{output} was not finished: {error}. Repeat the command to continue.") from None
