"""Guessing from a file how a job should read it, for `outlast init`: which columns to use, and how to score answers.

`guess_answer` and `guess_prompt` choose the columns. Where a wrong guess would go unnoticed, they ask the user instead.
"""

import re
from dataclasses import dataclass, replace

from outlast.data.formats.catalog import SHARED_FIELDS, field_of, fields_read_by, is_part_of_prompt
from outlast.data.formats.columns import Columns
from outlast.data.formats.row_errors import IncompleteRow, UnreadColumn, UnrecognisedRow
from outlast.data.formats.source import Source
from outlast.data.inspect.guess_answer import guess_columns
from outlast.data.inspect.guess_prompt import PromptFinder, Undecided
from outlast.data.inspect.survey import IDENTIFIER_WORD, ColumnTable, Survey, survey_source
from outlast.data.readers.file_formats import read_file
from outlast.data.readers.rows import TextPiece
from outlast.errors import InputError


@dataclass(frozen=True)
class Guess:
    """The column settings that `init` proposes for a file, and what the file holds when it is read with them."""

    columns: Columns
    survey: Survey
    unused: list[str]
    """The columns that are in neither the prompt nor the answer."""

    @property
    def labels(self) -> list[str]:
        """All the different answers, if they are few and short, and else an empty list."""
        return self.survey.answers.spellings.labels

    @property
    def match(self) -> str:
        """The `match` with which to score generated answers. It must suit every row, or the eval would refuse one."""
        answers = self.survey.answers
        if self.labels:
            return "label"
        if answers.are_json:
            return "json"
        is_identifier = any(IDENTIFIER_WORD.search(_split_camel_case(name)) for name in self.columns.answer_columns)
        if answers.are_amounts and not is_identifier:
            return "last_number"
        return "exact" if answers.are_short else "none"


def guess(source: Source) -> Guess:
    """Read a whole source, and complete the column settings that the user has already given in `source.columns`.

    Raises `InputError` with a question, where only the user can tell what a column is.
    """
    is_text_file = all(file.ending == ".txt" for file in source.files)
    if is_text_file and source.columns.renamed == {"text": "text"}:  # the job needs no such line
        source = replace(source, columns=replace(source.columns, renamed={}))
    elif is_text_file:
        _refuse_table_saved_as_text(source)

    survey = survey_source(source)
    given = source.columns
    guessed = _guess_missing_columns(given, survey, source.name) if _needs_column_settings(survey) else None
    if guessed:
        renamed = {**guessed.renamed, **given.renamed}
        formats = {**guessed.formats, **given.formats}
        source = replace(source, columns=replace(given, renamed=renamed, formats=formats))
        survey = survey_source(source)

    read_fields = fields_read_by([survey.first_format] if survey.first_format else [])
    unused = source.columns.unused_columns(_unclaimed_columns(source.columns, survey), read_fields)
    unused = [name for name in unused if name not in source.verdict_columns]
    return Guess(replace(source.columns, spellings=survey.answers.spellings.labels_that_vary), survey, unused)


def _refuse_table_saved_as_text(source: Source) -> None:
    """Raise `InputError` if a `.txt` file seems to hold rows, since it would be learned as one document.

    Excel saves a table with tabs under such a name.
    """
    file = source.files[0]
    items = (item for _, item, _ in read_file(file, source.key, source.read_options))
    start = next((item.text for item in items if isinstance(item, TextPiece)), "")
    whole_lines = start.split("\n")[:-1]
    lines = [line.strip() for line in whole_lines if line.strip()]
    rows_by_ending = {
        ".tsv": sum("\t" in line for line in lines),
        ".jsonl": sum(line.startswith('{"') for line in lines),
    }
    for ending, rows in rows_by_ending.items():
        if len(lines) > 1 and rows >= 0.9 * len(lines):
            cause = "its lines look like rows, and a .txt file is learned as one document"
            fix = f"If they are rows, rename it to end in {ending}; if it is running text, say --column text=text."
            raise InputError(f"{file.name}: {cause}. {fix}")


def _needs_column_settings(survey: Survey) -> bool:
    """Return whether the surveyed rows could not be understood for lack of `data.columns` or `data.format`.

    Rows of a known dataset format keep their own names even where they are refused, since a guess would hide the cause.
    """
    if survey.understood_rows > survey.rows / 2:
        return False
    error = survey.first_error
    if isinstance(error, UnreadColumn):
        is_input = is_part_of_prompt(error.column, survey.columns) or field_of(error.column) == "history"
        return is_input or "text" in map(field_of, survey.columns)
    return error is None or isinstance(error, UnrecognisedRow | IncompleteRow)


def _unclaimed_columns(columns: Columns, survey: Survey) -> ColumnTable:
    """Return the surveyed columns that hold something, and that the settings neither name nor ignore."""
    return {
        name: stats
        for name, stats in survey.columns.items()
        if stats.count and columns.is_unclaimed(name) and not columns.reads(name)
    }


def _guess_missing_columns(given: Columns, survey: Survey, source_name: str) -> Columns | None:
    """Guess the columns of the prompt, the answer or both, whichever the user has not named, or else return None."""
    table = _unclaimed_columns(given, survey)
    prompt_finder = PromptFinder(table, survey.columns)
    named_fields = given.mapped_fields - set(SHARED_FIELDS)
    try:
        if not named_fields:
            return guess_columns(table, survey.rows, prompt_finder)
        if named_fields == {"prompt"}:
            return guess_columns(table, survey.rows, None)
        if named_fields in ({"completion"}, {"chosen", "rejected"}) and given.answer_columns:
            answers = {field: given.renamed.get(field, given.answer_columns[-1]) for field in sorted(named_fields)}
            return prompt_finder.find(answers)
    except Undecided as question:
        raise InputError(f"{source_name}: {question}") from None
    return None


def _split_camel_case(name: str) -> str:
    """Put a space between the words of a name, so that `orderId` gives `order Id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
