"""The rows that `outlast predict` is given: each with all its cells, and the prompt that the job makes of it."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from outlast.data.formats.catalog import BESIDE, FORMATS, field_of, fields_of
from outlast.data.formats.columns import Columns, listed, names_column
from outlast.data.formats.interpret import Meaning
from outlast.data.formats.row_errors import Incomplete, UnreadColumn, Unrecognised
from outlast.data.formats.stream import Source
from outlast.data.formats.turns import is_turns
from outlast.data.prompts import Prompt, prompt_of
from outlast.data.readers.file_formats import read_records
from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import BadRow, Item, Piece, repeated_names
from outlast.data.tokenize.conversations import Template
from outlast.data.tokenize.marked_spans import Dropped
from outlast.data.training_data import other_source, training_sources
from outlast.errors import InputError
from outlast.job.resolved import DataSpec
from outlast.models.chat.template import ChatTemplate

_KEY = "FILE"
_FIX = "Fix the row, or leave such rows unanswered with --skip-bad-rows"
_ANSWER_FIELDS = ("completion", "output", "chosen", "rejected", "preferred_output", "non_preferred_output", "good")
_CONVERSATIONS = ("messages", "conversations", "contents", "prompt")

Row = dict[str, Any]


class RowToAnswer(NamedTuple):
    cells: list[tuple[str, Any]]
    """As the file has them. A name may be empty or repeated."""
    prompt: Prompt | None
    """None for a bad row, where those are skipped."""
    file: DataFile


class RowsToAnswer:
    """The rows at one path. `converses` is whether the run's model is one to converse with."""

    def __init__(
        self, path: str, spec: DataSpec, tokenizer: Any, encoding: str, converses: bool, skip_bad_rows: bool = False
    ) -> None:
        self.skips_bad_rows = skip_bad_rows or spec.on_bad_row == "skip"
        self._spec = spec
        self._converses = converses
        self._template = Template(ChatTemplate(tokenizer))
        source = replace(other_source(path, spec, _KEY), encoding=encoding, every_row=True)
        self.files = source.files
        # A file may be like any of the job's sources. The answers that those have are not needed here.
        each_columns = [each.columns for each in training_sources(spec)] or [source.columns]
        sources = [replace(source, columns=replace(columns, strict=False)) for columns in each_columns]
        self._sources = sorted(sources, key=lambda each: -len(_inputs(each.columns)))
        named = [name for each in self._sources for name in _inputs(each.columns)]
        self._options = replace(self._sources[0].options, named=named, needs_names=False, is_needed=self._is_read)

    def __iter__(self) -> Iterator[RowToAnswer]:
        for file in self.files:
            yield from self._rows_of(file)

    def _is_read(self, column: str) -> bool:
        """Whether a prompt may be made of that column."""
        is_named = any(names_column(given, column) for given in self._options.named)
        is_mapped = all(_inputs(source.columns) for source in self._sources)
        fields = {*BESIDE, "prompt", "input", "context", "history"} if is_mapped else fields_of(FORMATS)
        return is_named or field_of(column) in fields - {*_ANSWER_FIELDS, "response"}

    def _rows_of(self, file: DataFile) -> Iterator[RowToAnswer]:
        first_fault = None
        has_prompts = False
        for number, (record, _) in enumerate(read_records(file, _KEY, self._options), 1):
            is_text = isinstance(record.item, Piece)
            place = file.place(record.line, 0 if is_text else number)
            if record.cells is None and not is_text:
                raise InputError(f"{place}: {record.item}. It could not be written back, so remove it.", _KEY)
            cells = [("text", record.item.text)] if isinstance(record.item, Piece) else list(record.cells or ())
            try:
                prompt = self._prompt(record.item, [name for name, _ in cells], place)
            except (BadRow, Dropped) as error:
                lacks_columns = isinstance(error, Unrecognised)
                fix = "Give the file the columns that the job reads" if lacks_columns else _FIX
                if not self.skips_bad_rows:
                    raise InputError(f"{place}: {error}. {fix}.", _KEY) from None
                first_fault = first_fault or f"{place}: {error}. {fix if lacks_columns else 'Fix the rows'}."
                prompt = None
            has_prompts = has_prompts or prompt is not None
            yield RowToAnswer(cells, prompt, file)
        if first_fault and not has_prompts:
            raise InputError(f"No row of {file.name} can be answered. {first_fault}", _KEY)

    def _prompt(self, item: Item, names: list[str], place: str) -> Prompt | None:
        """A blank document has none."""
        if isinstance(item, BadRow):
            raise item
        meaning = item if isinstance(item, Piece) else self._meaning(item, repeated_names(names))
        if isinstance(meaning, Piece) and not self._continues_text:
            raise Unrecognised(
                "this would be continued as running text, and the run's model answers prompts (a column that holds "
                "them is named prompt)"
            )
        if isinstance(meaning, Piece) and not meaning.text.strip():
            return None
        return prompt_of(meaning, self._template, place)

    def _meaning(self, row: Row, repeated: Collection[str]) -> Meaning:
        for name in repeated:
            if any(names_column(given, name) for given in self._options.named) or field_of(name) == "prompt":
                raise _ambiguous(name)
        source = self._source_for(row)
        _require_some_input(row, source.columns)
        while True:
            try:
                shape, meaning = source.meaning_of(row, need_answer=False, whole=True)
                break
            except UnreadColumn as error:
                # The job has said what its model is given. Any other column is only carried along.
                if not _inputs(source.columns) or error.column not in row:
                    raise
                row = {name: value for name, value in row.items() if name != error.column}
        for name in repeated:
            if field_of(name) in fields_of([shape]) - set(_ANSWER_FIELDS):
                raise _ambiguous(name)
        return meaning

    def _source_for(self, row: Row) -> Source:
        """The one whose columns the row has. A row that would give another prompt than the job's is refused."""
        for source in self._sources:
            columns = source.columns
            if all(columns.has(row, name) for name in _inputs(columns)):
                return source
        # Among several sources, the job's columns may be meant for only some.
        is_optional = len(self._spec.train) > 1 and any(not (it.columns or it.format) for it in self._spec.train)
        source = self._sources[0]
        inputs = _inputs(source.columns)
        has_some = any(source.columns.has(row, name) for name in inputs)
        if has_some or not (is_optional or _needs_no_columns(row, source.columns)):
            missing = [name for name in inputs if not source.columns.has(row, name)]
            raise Unrecognised(f"the job reads {listed(missing)}, but the row's fields are {listed(row)}")
        return replace(source, columns=replace(source.columns, renamed={}, formats={}))

    @cached_property
    def _continues_text(self) -> bool:
        """Whether the run learned running text alone. A model that converses has, only if its data shows so."""
        if not self._converses:
            return True
        return bool(self._spec.train) and all(map(_is_running_text, training_sources(self._spec)))


def _inputs(columns: Columns) -> list[str]:
    """The columns of which the job makes a prompt."""
    renamed = {ours: theirs for ours, theirs in columns.renamed.items() if ours not in _ANSWER_FIELDS}
    formats = {ours: text for ours, text in columns.formats.items() if ours not in _ANSWER_FIELDS}
    return list(dict.fromkeys(name for name, _ in Columns(renamed, formats).named))


def _require_some_input(row: Row, columns: Columns) -> None:
    """With all its cells empty, `data.format` would give a prompt of its own words alone."""
    patterns = {ours: text for ours, text in columns.formats.items() if ours not in ("system", "text")}
    names = _inputs(Columns(formats=patterns))
    cells = [columns.cell(row, name) for name in names]
    if names and all(cell is None or not str(cell).strip() for cell in cells):
        raise Incomplete(f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} empty")


def _needs_no_columns(row: Row, columns: Columns) -> bool:
    """Whether it is a whole conversation, or has under our own names all that the job would only have renamed."""
    fields = {field_of(name): value for name, value in row.items()}
    if any(is_turns(fields.get(name)) for name in _CONVERSATIONS):
        return True
    is_built = bool(columns.formats.keys() - set(_ANSWER_FIELDS))
    return not is_built and columns.renamed.keys() - set(_ANSWER_FIELDS) <= fields.keys()


def _is_running_text(source: Source) -> bool:
    mapped = {*source.columns.renamed, *source.columns.formats}
    if mapped and source.columns.strict:
        return "text" in mapped
    try:
        meanings = (entry.meaning for entry in source.entries(need_answer=False))
        first = next((meaning for meaning in meanings if not isinstance(meaning, BadRow)), None)
    except InputError as error:
        cause = "Only the run's training data shows whether its model continues running text, and it cannot be read"
        raise InputError(f"{cause}: {error} If the rows are prompts, name their column prompt.", _KEY) from None
    return not isinstance(first, tuple)


def _ambiguous(name: str) -> BadRow:
    return BadRow(f"the job reads {name!r}, and two columns have that name (rename one)")
