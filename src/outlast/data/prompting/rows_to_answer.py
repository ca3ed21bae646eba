"""The rows that `outlast predict` is given: each with all its cells, and with the prompt that the job makes of it."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from outlast.data.formats.catalog import DATASET_FORMATS, SHARED_FIELDS, field_of, fields_read_by, why_unsupported
from outlast.data.formats.columns import Columns, cell_of, has_cell, quoted_names, refers_to_column
from outlast.data.formats.conversation import ParsedRow
from outlast.data.formats.row_errors import DroppedByTemplate, IncompleteRow, UnreadColumn, UnrecognisedRow
from outlast.data.formats.source import Source
from outlast.data.formats.turns import is_turns
from outlast.data.prompting.prompts import Prompt, prompt_of
from outlast.data.readers.file_formats import read_records
from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import BadRow, Item, NamedCell, Record, Row, TextPiece, repeated_names
from outlast.data.sampling.training_data import source_at, training_sources
from outlast.data.tokenize.renderer import ConversationRenderer
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.models.chat.template import ChatTemplate

_KEY = "FILE"
_ANSWER_FIELDS = {"completion", "output", "chosen", "rejected", "preferred_output", "non_preferred_output", "good"}
_FIELDS_WITH_TURNS = ("messages", "conversations", "contents", "prompt")


class RowToAnswer(NamedTuple):
    cells: list[NamedCell]
    """The cells as the file has them. A name may be empty or repeated."""
    prompt: Prompt | None
    """None for a blank document, and for a bad row where those are skipped."""
    file: DataFile


class RowsToAnswer:
    """Iterates over the rows at one path, and gives each the prompt that it would have had in the job's training data.

    `converses` says whether the run's model is a chat model. A bad row raises `InputError`, unless those are skipped.
    """

    def __init__(
        self,
        path: str,
        spec: DataSpec,
        tokenizer: PreTrainedTokenizerBase,
        encoding: str,
        converses: bool,
        skip_bad_rows: bool = False,
    ) -> None:
        self.skips_bad_rows = skip_bad_rows or spec.on_bad_row == "skip"
        self._spec = spec
        self._is_chat_model = converses
        self._renderer = ConversationRenderer(ChatTemplate(tokenizer))
        source = replace(source_at(path, spec, _KEY), encoding=encoding, ignore_verdicts=True)
        self.files = source.files

        # The file may be like any of the job's sources, but need not have their answers.
        column_settings = [training.columns for training in training_sources(spec)] or [source.columns]
        self._readings = [replace(source, columns=replace(columns, strict=False)) for columns in column_settings]
        """The path under each source's column settings. Those that name the most input columns come first."""
        self._readings.sort(key=lambda reading: -len(_input_columns(reading.columns)))
        self._input_columns = [name for reading in self._readings for name in _input_columns(reading.columns)]
        self._read_options = replace(
            self._readings[0].read_options,
            named_columns=self._input_columns,
            needs_names=False,
            needs_value=self._may_be_in_prompt,
        )

    def __iter__(self) -> Iterator[RowToAnswer]:
        for file in self.files:
            yield from self._rows_of(file)

    def may_need(self, column: str) -> bool:
        """Return whether a column may be in a prompt, or may be the reason to refuse its row, as an image is."""
        names_inputs = all(_input_columns(reading.columns) for reading in self._readings)
        may_be_refused = not names_inputs and column not in self._spec.ignore and why_unsupported(field_of(column))
        return self._may_be_in_prompt(column) or bool(may_be_refused)

    def _is_input_column(self, column: str) -> bool:
        """Return whether the job's settings name this column as a part of the prompt."""
        return any(refers_to_column(name, column) for name in self._input_columns)

    def _may_be_in_prompt(self, column: str) -> bool:
        """Return whether a prompt may be made of a column, because of the job's settings or of the column's name."""
        if all(_input_columns(reading.columns) for reading in self._readings):
            fields = {*SHARED_FIELDS, "prompt", "input", "context", "history"}
        else:
            fields = fields_read_by(DATASET_FORMATS)
        return self._is_input_column(column) or field_of(column) in fields - {*_ANSWER_FIELDS, "response"}

    def _rows_of(self, file: DataFile) -> Iterator[RowToAnswer]:
        """Yield the rows of one file. Even where bad rows are skipped, a file with nothing but bad rows is refused."""
        first_fault = None
        has_prompts = False
        for number, (record, _) in enumerate(read_records(file, _KEY, self._read_options), 1):
            place = file.place(record.line, 0 if isinstance(record.item, TextPiece) else number)
            cells = _cells_of(record, place)
            try:
                prompt = self._prompt_for(record.item, [name for name, _ in cells], place)
            except (BadRow, DroppedByTemplate) as error:
                fault = f"{place}: {error}. {self._fix_for(error)}."
                if not self.skips_bad_rows:
                    raise InputError(fault, _KEY) from None
                first_fault = first_fault or fault
                prompt = None
            has_prompts = has_prompts or prompt is not None
            yield RowToAnswer(cells, prompt, file)
        if first_fault and not has_prompts:
            raise InputError(f"No row of {file.name} can be answered. {first_fault}", _KEY)

    def _fix_for(self, error: BadRow | DroppedByTemplate) -> str:
        if isinstance(error, UnrecognisedRow):
            return "Give the file the columns that the job reads"
        if self.skips_bad_rows:
            return "Fix the rows"
        return "Fix the row, or leave such rows unanswered with --skip-bad-rows"

    def _prompt_for(self, item: Item, column_names: list[str], place: str) -> Prompt | None:
        """Return a row's prompt, or None for a blank document. May raise `BadRow` or `DroppedByTemplate`."""
        if isinstance(item, BadRow):
            raise item
        parsed = item if isinstance(item, TextPiece) else self._parse(item, repeated_names(column_names))
        if isinstance(parsed, TextPiece):
            if not self._model_continues_text:
                raise UnrecognisedRow(
                    "this would be continued as running text, and the run's model answers prompts (a column that holds "
                    "them is named prompt)"
                )
            if not parsed.text.strip():
                return None
        return prompt_of(parsed, self._renderer, place)

    def _parse(self, row: Row, repeated_columns: Collection[str]) -> ParsedRow:
        """Parse a row as training would. A name that several columns have is an error only if the prompt needs it."""
        for name in repeated_columns:
            if self._is_input_column(name) or field_of(name) == "prompt":
                raise _ambiguous_column_error(name)
        reading = self._reading_for(row)
        _require_some_input(row, reading.columns)
        format_name, parsed = _parse_without_unread_columns(row, reading)
        for name in repeated_columns:
            if field_of(name) in fields_read_by([format_name]) - _ANSWER_FIELDS:
                raise _ambiguous_column_error(name)
        return parsed

    def _reading_for(self, row: Row) -> Source:
        """Return the first reading whose input columns the row has, or else one that takes the row's own names.

        Raises `UnrecognisedRow` if the row would then get another prompt than it would have had in training.
        """
        for reading in self._readings:
            if all(has_cell(row, name) for name in _input_columns(reading.columns)):
                return reading
        reading = self._readings[0]
        inputs = _input_columns(reading.columns)
        missing = [name for name in inputs if not has_cell(row, name)]
        # Among several sources, the job's columns may be meant for only some.
        train = self._spec.train
        are_columns_optional = len(train) > 1 and any(not (source.columns or source.format) for source in train)
        has_some_inputs = len(missing) < len(inputs)
        if has_some_inputs or not (are_columns_optional or _needs_no_column_settings(row, reading.columns)):
            raise UnrecognisedRow(
                f"the job reads {quoted_names(missing)}, but the row's fields are {quoted_names(row)}"
            )
        return replace(reading, columns=replace(reading.columns, renamed={}, formats={}))

    @cached_property
    def _model_continues_text(self) -> bool:
        """Whether running text is a fit prompt. For a chat model it is only if the run trained on nothing else."""
        if not self._is_chat_model:
            return True
        return bool(self._spec.train) and all(map(_is_running_text, training_sources(self._spec)))


def _cells_of(record: Record, place: str) -> list[NamedCell]:
    """Return all of a row's cells, which are written back beside its answer. An oversized row has none to write."""
    if isinstance(record.item, TextPiece):
        return [("text", record.item.text)]
    if record.cells is None:
        raise InputError(f"{place}: {record.item}. It could not be written back, so remove it.", _KEY)
    return list(record.cells)


def _parse_without_unread_columns(row: Row, reading: Source) -> tuple[str, ParsedRow]:
    """Parse a row, leaving out each column that training would refuse as unread, if the job names its input columns.

    Such a job has said what its model is given, so any other column is only carried along.
    """
    while True:
        try:
            return reading.parse(row, need_answer=False, whole_documents=True)
        except UnreadColumn as error:
            if not _input_columns(reading.columns) or error.column not in row:
                raise
            row = {name: value for name, value in row.items() if name != error.column}


def _input_columns(columns: Columns) -> list[str]:
    """Return the columns from which `data.columns` and `data.format` make the prompt."""
    renamed = {field: column for field, column in columns.renamed.items() if field not in _ANSWER_FIELDS}
    formats = {field: pattern for field, pattern in columns.formats.items() if field not in _ANSWER_FIELDS}
    return list(dict.fromkeys(Columns(renamed, formats).named_columns))


def _require_some_input(row: Row, columns: Columns) -> None:
    """Refuse a row whose cells for `data.format` are all empty, since its prompt would be the pattern's words alone."""
    patterns = {field: pattern for field, pattern in columns.formats.items() if field not in ("system", "text")}
    names = _input_columns(Columns(formats=patterns))
    cells = [cell_of(row, name) for name in names]
    if names and all(cell is None or not str(cell).strip() for cell in cells):
        raise IncompleteRow(f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} empty")


def _needs_no_column_settings(row: Row, columns: Columns) -> bool:
    """Return whether a row is a whole conversation, or has under our own names all that the job would only rename."""
    fields = {field_of(name): value for name, value in row.items()}
    if any(is_turns(fields.get(name)) for name in _FIELDS_WITH_TURNS):
        return True
    job_builds_prompt = bool(columns.formats.keys() - _ANSWER_FIELDS)
    return not job_builds_prompt and columns.renamed.keys() - _ANSWER_FIELDS <= fields.keys()


def _is_running_text(source: Source) -> bool:
    """Return whether a training source is running text. Its first row is read only if its settings do not tell."""
    if source.columns.mapped_fields and source.columns.strict:
        return "text" in source.columns.mapped_fields
    try:
        first = source.first_good_entry()
    except InputError as error:
        cause = "Only the run's training data shows whether its model continues running text, and it cannot be read"
        raise InputError(f"{cause}: {error} If the rows are prompts, name their column prompt.", _KEY) from None
    return first is None or isinstance(first.parsed, TextPiece)


def _ambiguous_column_error(name: str) -> BadRow:
    return BadRow(f"the job reads {name!r}, and two columns have that name (rename one)")
