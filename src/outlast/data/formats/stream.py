"""One path of a job, as a stream of what its rows mean."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple

from outlast.data.formats.columns import Columns
from outlast.data.formats.interpret import LeftOut, Meaning, characters, interpret, last_reply_only
from outlast.data.formats.row_errors import Incomplete
from outlast.data.formats.verdicts import Verdicts
from outlast.data.readers.file_formats import in_pieces, read_file
from outlast.data.readers.files import DataFile
from outlast.data.readers.rows import MAX_EXAMPLE_CHARS, BadRow, Piece, ReadOptions
from outlast.data.readers.sources import find_files
from outlast.errors import InputError


class Place(NamedTuple):
    file: int
    line: int
    number: int
    """Of the row in its file, from 1; 0 in a text file."""


class Entry(NamedTuple):
    place: Place
    shape: str
    meaning: Meaning | BadRow
    bytes_read: int
    row: dict[str, Any] | None = None
    """As the file has it."""


@dataclass
class Source:
    path: str
    key: str
    columns: Columns = field(default_factory=Columns)
    skip_bad_rows: bool = False
    limit: int = MAX_EXAMPLE_CHARS
    """The most characters in a row that must be tokenized whole."""
    is_prompts: bool = False
    """Whether a row that is to be learned gives its prompt alone, with one word in place of the model's answer."""
    encoding: str = "utf-8"
    every_row: bool = False
    """Whether rows that are marked as bad are given too, as for `predict`. Otherwise they come as `LeftOut`."""

    @cached_property
    def found(self) -> tuple[list[DataFile], list[str]]:
        return find_files(self.path, self.key)

    @property
    def files(self) -> list[DataFile]:
        return self.found[0]

    @property
    def options(self) -> ReadOptions:
        named = [name for name, _ in self.columns.named]
        ignored = {name.strip().lower() for name in self.columns.ignored} - {name.lower() for name in named}
        return ReadOptions(
            self.encoding, self.columns.header, named, is_needed=lambda name: name.lower() not in ignored
        )

    @cached_property
    def size(self) -> int:
        return sum(file.checked.content.size for file in self.files)

    def place(self, file: int, line: int, number: int) -> str:
        return self.files[file].place(line, number)

    def entries(self, need_answer: bool = True, whole: bool = False) -> Iterator[Entry]:
        """Every row, good or bad. Blank documents are passed over; long ones come in pieces, unless wanted `whole`."""
        before = 0
        for index, file in enumerate(self.files):
            rows = read_file(file, self.key, self.options) if file.container != "tokens" else ()
            for number, (line, item, done) in enumerate(rows, 1):
                meaning: Meaning | BadRow
                try:
                    if isinstance(item, dict):
                        shape, meaning = self.meaning_of(item, need_answer, whole)
                    else:
                        shape, meaning = "text", item
                except BadRow as error:
                    shape, meaning = "", error
                if isinstance(meaning, Piece) and meaning.first and meaning.last and not meaning.text.strip():
                    continue
                place = Place(index, line, 0 if isinstance(item, Piece) else number)
                row = item if isinstance(item, dict) else None
                if isinstance(meaning, Piece) and isinstance(item, dict) and not whole:
                    yield from (Entry(place, shape, piece, before + done, row) for piece in in_pieces(meaning))
                else:
                    yield Entry(place, shape, meaning, before + done, row)
            before += file.checked.content.size

    def meaning_of(self, row: dict[str, Any], need_answer: bool, whole: bool) -> tuple[str, Meaning]:
        """One row's format and meaning. Raises `BadRow`."""
        try:
            shape, meaning = interpret(row, self.columns, need_answer and not self.is_prompts)
        except Incomplete:
            self._is_praised(row)  # an answer may be marked as bad because it is empty
            raise
        if isinstance(meaning, tuple) and not meaning[0].learned and not self.is_prompts:
            self._is_praised(row)  # the same, where no answer is needed
        is_praised = isinstance(meaning, tuple) and self._is_praised(row)
        if isinstance(meaning, tuple) and meaning[0].learned and is_praised and len(meaning) == 1:
            # A verdict is about the last reply. An earlier one may be what another row calls bad.
            meaning = (last_reply_only(meaning[0]),)
        if need_answer and self.is_prompts:
            meaning = _unanswered(meaning)
        self._require_within_limit(meaning, whole)
        return shape, meaning

    def _is_praised(self, row: dict[str, Any]) -> bool:
        """Whether some column calls the row's answer good. Raises `LeftOut` if one does not."""
        verdicts = {} if self.every_row else self._verdicts.of(row)
        for column, is_good in verdicts.items():
            if not is_good:
                raise LeftOut(column)
        return bool(verdicts)

    @property
    def verdict_columns(self) -> list[str]:
        """Of the rows read so far, the columns that say which answers are good."""
        return self._verdicts.columns

    @cached_property
    def _verdicts(self) -> Verdicts:
        return Verdicts(self.columns, self._answered)

    def _answered(self) -> Iterator[tuple[dict[str, Any], str]]:
        unjudged = copy(self)
        unjudged.every_row = True
        for entry in unjudged.entries(need_answer=False):
            if entry.row and isinstance(entry.meaning, tuple) and entry.meaning[0].learned:
                conversation = entry.meaning[0]
                yield entry.row, conversation.messages[conversation.learned[-1]]["content"]

    def _require_within_limit(self, meaning: Meaning, whole: bool) -> None:
        if (whole or not isinstance(meaning, Piece)) and (size := characters(meaning)) > self.limit:
            raise BadRow(
                f"it has {size:,} characters, over the limit of {self.limit:,} for a conversation or a prompt "
                "(split it, or give long text as a document)"
            )


def _unanswered(meaning: Meaning) -> Meaning:
    if isinstance(meaning, Piece):
        return meaning
    asked = meaning[0].asked
    if not asked:
        raise BadRow("it has no prompt")
    answer = {"role": "assistant", "content": f"{meaning[0].prefill}ANSWER"}
    return (replace(meaning[0], messages=[*asked, answer], learned=[len(asked)]),)


def read_rows(path: str | PathLike[str], key: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, `file:line`. A text file comes as `{"text": ...}` pieces."""
    for file in find_files(str(path), key)[0]:
        for number, (line, item, _) in enumerate(read_file(file, key), 1):
            if isinstance(item, BadRow):
                raise InputError(f"{file.place(line, number)}: {item}. Fix the row.", key)
            yield file.place(line, number), {"text": item.text} if isinstance(item, Piece) else item
