"""A source, which is one path of a job, as a stream of parsed rows."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import NamedTuple

from outlast.data.formats.columns import Columns
from outlast.data.formats.conversation import ParsedRow, count_characters
from outlast.data.formats.interpret import parse_row
from outlast.data.formats.row_errors import IncompleteRow, MarkedAsBad
from outlast.data.formats.verdicts import Verdicts
from outlast.data.readers.file_formats import read_file
from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS, BadRow, Item, ReadOptions, Row, TextPiece
from outlast.data.readers.sources import find_files, source_name
from outlast.data.readers.text_pieces import split_document
from outlast.errors import InputError


class Place(NamedTuple):
    """Where a row lies in its source."""

    file: int
    """The index of its file among the source's files."""
    line: int
    number: int
    """The row's number in that file, from 1. It is 0 in a text file."""


class Entry(NamedTuple):
    """One row of a source, or one piece of a long document."""

    place: Place
    format_name: str
    """The name of the row's dataset format."""
    parsed: ParsedRow | BadRow
    """What the row holds, or why it cannot be used."""
    bytes_read: int
    """How much of the source's files has been read so far."""
    row: Row | None = None
    """The row as its file has it. None for a text file, and for a row that could not be read."""


@dataclass
class Source:
    """A file, folder, glob, URL or dataset that a job names, with the settings by which its rows are read."""

    path: str
    key: str
    """The job setting that gives the path, for errors."""
    columns: Columns = field(default_factory=Columns)
    skip_bad_rows: bool = False
    max_chars: int = MAX_EXAMPLE_CHARS
    """The size limit for a row that must be tokenized whole."""
    prompts_only: bool = False
    """Whether the model writes the answers in training. Each row then gives its prompt, with a placeholder reply."""
    encoding: str = "utf-8"
    ignore_verdicts: bool = False
    """Whether rows whose answers are marked as bad are parsed like any other, as for `predict`."""

    @property
    def name(self) -> str:
        """What messages call the source."""
        return source_name(self.path, self.key)

    @cached_property
    def _listing(self) -> tuple[list[DataFile], list[str]]:
        return find_files(self.path, self.key)

    @property
    def files(self) -> list[DataFile]:
        return self._listing[0]

    @property
    def passed_over_files(self) -> list[str]:
        """The names of the files in the source's folder that are not read."""
        return self._listing[1]

    def with_only(self, file: DataFile) -> "Source":
        """Return a copy that reads only one of this source's files."""
        narrowed = copy(self)
        narrowed._listing = [file], []
        return narrowed

    @property
    def read_options(self) -> ReadOptions:
        named = self.columns.named_columns
        ignored = {name.strip().lower() for name in self.columns.ignored} - {name.lower() for name in named}
        return ReadOptions(
            self.encoding, self.columns.header, named, needs_value=lambda name: name.lower() not in ignored
        )

    @cached_property
    def total_bytes(self) -> int:
        return sum(file.checked.content.size for file in self.files)

    @property
    def verdict_columns(self) -> list[str]:
        """The columns that say which answers are good, as far as the rows that have been read show."""
        return self._verdicts.verdict_columns

    def place(self, file: int, line: int, number: int) -> str:
        """Return `file:line` for a message, given the three parts of a `Place`."""
        return self.files[file].place(line, number)

    def entries(self, need_answer: bool = True, whole_documents: bool = False) -> Iterator[Entry]:
        """Yield every row of the source, good or bad. Blank documents and token shards are passed over.

        Unless `need_answer`, a row may be a prompt alone. A long document in a row comes in several pieces, unless
        `whole_documents` is set.
        """
        bytes_before = 0
        for file_index, file in enumerate(self.files):
            items = read_file(file, self.key, self.read_options) if file.file_format != "tokens" else ()
            for number, (line, item, bytes_read) in enumerate(items, 1):
                format_name, parsed = self._parse_item(item, need_answer, whole_documents)
                if _is_blank_document(parsed):
                    continue
                place = Place(file_index, line, 0 if isinstance(item, TextPiece) else number)
                row = item if isinstance(item, dict) else None
                if isinstance(parsed, TextPiece) and row is not None and not whole_documents:
                    for piece in split_document(parsed):
                        yield Entry(place, format_name, piece, bytes_before + bytes_read, row)
                else:
                    yield Entry(place, format_name, parsed, bytes_before + bytes_read, row)
            bytes_before += file.checked.content.size

    def first_good_entry(self) -> Entry | None:
        """Return the first row that can be used, even if it has no answer, or None if there is no such row."""
        good = (entry for entry in self.entries(need_answer=False) if not isinstance(entry.parsed, BadRow))
        return next(good, None)

    def parse(self, row: Row, need_answer: bool, whole_documents: bool) -> tuple[str, ParsedRow]:
        """Return the name of a row's dataset format and what it holds, under this source's verdicts and size limit.

        Raises `BadRow` if the row cannot be used. The arguments are those of `entries`.
        """
        try:
            format_name, parsed = parse_row(row, self.columns, need_answer and not self.prompts_only)
        except IncompleteRow:
            self._check_verdicts(row)  # an answer may be marked as bad because it is empty
            raise
        if isinstance(parsed, tuple):
            has_verdict = self._check_verdicts(row)
            if has_verdict and len(parsed) == 1 and parsed[0].learned_turns:
                # A verdict is about the last reply. An earlier reply may be the one that another row calls bad.
                parsed = (parsed[0].learning_only_last_exchange(),)
        if need_answer and self.prompts_only:
            parsed = _with_placeholder_reply(parsed)
        if whole_documents or not isinstance(parsed, TextPiece):
            self._require_within_limit(parsed)
        return format_name, parsed

    def _parse_item(self, item: Item, need_answer: bool, whole_documents: bool) -> tuple[str, ParsedRow | BadRow]:
        """Like `parse`, for whatever a reader gives. A `BadRow` is returned instead of raised."""
        if not isinstance(item, dict):
            return "text", item
        try:
            return self.parse(item, need_answer, whole_documents)
        except BadRow as error:
            return "", error

    def _check_verdicts(self, row: Row) -> bool:
        """Raise `MarkedAsBad` unless every rating of the row's answer is good. Return whether it has a rating."""
        verdicts = {} if self.ignore_verdicts else self._verdicts.for_row(row)
        for column, is_good in verdicts.items():
            if not is_good:
                raise MarkedAsBad(column)
        return bool(verdicts)

    @cached_property
    def _verdicts(self) -> Verdicts:
        return Verdicts(self.columns, self._rows_with_answers)

    def _rows_with_answers(self) -> Iterator[tuple[Row, str]]:
        """Yield each row that has an answer, with the text of that answer, whatever any verdict says of it."""
        unjudged = copy(self)
        unjudged.ignore_verdicts = True
        for entry in unjudged.entries(need_answer=False):
            if entry.row and isinstance(entry.parsed, tuple) and entry.parsed[0].learned_turns:
                yield entry.row, entry.parsed[0].last_reply["content"]

    def _require_within_limit(self, parsed: ParsedRow) -> None:
        size = count_characters(parsed)
        if size > self.max_chars:
            raise BadRow(
                f"it has {size:,} characters, over the limit of {self.max_chars:,} for a conversation or a prompt "
                "(split it, or give long text as a document)"
            )


def _is_blank_document(parsed: ParsedRow | BadRow) -> bool:
    return isinstance(parsed, TextPiece) and parsed.is_first and parsed.is_last and not parsed.text.strip()


def _with_placeholder_reply(parsed: ParsedRow) -> ParsedRow:
    """Replace a conversation's last reply, if it has one, by one word that marks where the model's own will begin."""
    if isinstance(parsed, TextPiece):
        return parsed
    conversation = parsed[0]
    if not conversation.prompt_turns:
        raise BadRow("it has no prompt")
    placeholder = {"role": "assistant", "content": f"{conversation.prefill}ANSWER"}
    return (conversation.with_turns(conversation.prompt_turns, placeholder),)


def read_rows(path: str | PathLike[str], key: str | None = None) -> Iterator[tuple[str, Row]]:
    """Yield the place (`file:line`) and the cells of each row at a path, without regard to dataset formats.

    A text file comes in pieces, each as `{"text": ...}`. A bad row raises `InputError`.
    """
    files, _ = find_files(str(path), key)
    for file in files:
        for number, (line, item, _) in enumerate(read_file(file, key), 1):
            place = file.place(line, number)
            if isinstance(item, BadRow):
                raise InputError(f"{place}: {item}. Fix the row.", key)
            yield place, {"text": item.text} if isinstance(item, TextPiece) else item
