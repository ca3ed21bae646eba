"""A summary of what a whole source holds, gathered in one pass and in little memory, for `outlast init`."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field

from outlast.data.formats.columns import label_key
from outlast.data.formats.conversation import Conversation, RowKind, kind_of
from outlast.data.formats.quantities import are_quantities
from outlast.data.formats.row_errors import IncompleteRow, MarkedAsBad
from outlast.data.formats.source import Entry, Source
from outlast.data.formats.turns import is_structured, is_turns
from outlast.data.formats.verdict_words import is_verdict_word
from outlast.data.readers.rows import BadRow, Row, TextPiece
from outlast.models.chat.template import REASONING_KEYS

_MAX_LABELS = 100
_MAX_LABEL_CHARS = 60
_MIN_DOCUMENT_CHARS = 200
_MAX_COLUMNS = 1000
_SAMPLED_ANSWERS = 500
_ENDING_CHARS = 120
_STRAY_SHARE = 0.1
"""The share of a column's cells that may be unlike the rest."""
_NUMBER_OR_DATE = re.compile(r"[-+$€£]?\d[\d .,:/%TZ+-]*")
# A word for digits that name a thing and count nothing.
IDENTIFIER_WORD = re.compile(
    r"(?<![a-z])(zip|zipcode|postal|postcode|plz|phone|telephone|tel|mobile|fax|id|sku|isbn|ean|upc|pin|serial|code)s?"
    r"(?![a-z])",
    re.IGNORECASE,
)


@dataclass
class LabelSpellings:
    """Counts the spellings of some texts, for as long as they may be labels: short, and with few different values."""

    by_label: dict[str, Counter[str]] = field(default_factory=dict)
    """How often each spelling occurs, by its `label_key`."""
    total: int = 0
    may_be_labels: bool = True

    def add(self, text: str) -> None:
        if not self.may_be_labels:
            return
        self.total += 1
        self.by_label.setdefault(label_key(text), Counter())[text] += 1
        is_like_label = 0 < len(text.strip()) <= _MAX_LABEL_CHARS and not text.lstrip().startswith(("{", "["))
        self.may_be_labels = is_like_label and len(self.by_label) <= _MAX_LABELS

    @property
    def labels(self) -> list[str]:
        """The most usual spelling of each label, or an empty list if the texts are no labels."""
        if not self.may_be_labels or not 2 <= len(self.by_label) <= self.total / 3:
            return []
        most_usual = [spellings.most_common(1)[0][0] for spellings in self.by_label.values()]
        return sorted(" ".join(label.split()) for label in most_usual)

    @property
    def labels_that_vary(self) -> list[str]:
        """The labels that some row spells in another way."""
        return [label for label in self.labels if self.by_label[label_key(label)].keys() != {label}]


@dataclass
class ColumnStats:
    """What the cells of one column are like, of those that are not empty. A flag holds if it is true of every cell."""

    count: int = 0
    first_cell: object = None
    are_turns: bool = True
    are_scalars: bool = True
    """Whether no cell is a list, an object or bytes."""
    are_structured: bool = True
    """Whether every cell is an object, or a list of objects."""
    are_numbers: bool = True
    are_verdicts: bool = True
    are_short: bool = True
    """Whether no cell is as long as a document."""
    cells_with_spaces: int = 0
    numbers_and_dates: int = 0
    spellings: LabelSpellings = field(default_factory=LabelSpellings)

    def add(self, cell: object) -> None:
        if not self.count:
            self.first_cell = cell
        self.count += 1
        self.are_turns = self.are_turns and is_turns(cell)
        self.are_structured = self.are_structured and is_structured(cell)
        self.are_scalars = self.are_scalars and not isinstance(cell, list | dict | bytes)
        text = str(cell).strip() if self.are_scalars else ""
        self.are_numbers = self.are_numbers and bool(re.fullmatch(r"-?[\d.]+", text))
        self.are_verdicts = self.are_verdicts and is_verdict_word(text)
        self.are_short = self.are_short and len(text) < _MIN_DOCUMENT_CHARS
        if " " in text:
            self.cells_with_spaces += 1
        if _NUMBER_OR_DATE.fullmatch(text):
            self.numbers_and_dates += 1
        self.spellings.add(text)

    @property
    def are_figures(self) -> bool:
        """Whether the cells are numbers or dates. A stray remark among them does not count."""
        return self.numbers_and_dates >= (1 - _STRAY_SHARE) * self.count

    @property
    def is_constant(self) -> bool:
        """Whether all cells hold the same short text."""
        return self.count > 1 and self.spellings.may_be_labels and len(self.spellings.by_label) == 1

    @property
    def are_varied(self) -> bool:
        """Whether the cells are texts that differ from row to row, and are no labels or figures."""
        return not (self.are_figures or self.is_constant or self.spellings.labels)

    @property
    def are_prose(self) -> bool:
        """Whether the cells are varied texts, of which more than a few have several words."""
        return self.are_varied and self.cells_with_spaces > _STRAY_SHARE * self.count


ColumnTable = dict[str, ColumnStats]
"""Some or all of a table's columns, by name."""


@dataclass
class AnswerStats:
    """What the last replies of a source's conversations are like. A flag holds if it is true of every answer."""

    count: int = 0
    spellings: LabelSpellings = field(default_factory=LabelSpellings)
    sample: list[str] = field(default_factory=list)
    """Answers drawn evenly from the whole source. A reply that is only a tool call is empty here."""
    longest: str = ""
    """The longest reply, with its reasoning."""
    are_json: bool = True
    are_short: bool = True
    """Whether no answer has more than four words."""
    _endings: set[str] | None = field(default_factory=set)
    """The end of each answer, or None once an answer has no digit near its end."""
    _digit_counts: Counter[int] = field(default_factory=Counter)
    """How many of the answers that are digits alone have each length."""
    _questions_for_identifier: int = 0
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, question: str, answer: str, reasoning: str) -> None:
        self.count += 1
        self.longest = max(self.longest, reasoning + answer, key=len)
        self.spellings.add(answer)
        answer = answer.strip()
        self._add_to_sample(answer)
        self.are_json = self.are_json and _is_json_object_or_list(answer)
        self.are_short = self.are_short and len(answer.split()) <= 4

        ending = answer[-_ENDING_CHARS:]
        if self._endings is None or not re.search(r"\d", ending):
            self._endings = None
            return
        self._endings.add(ending)
        if IDENTIFIER_WORD.search(question):
            self._questions_for_identifier += 1
        if answer.isdecimal():
            self._digit_counts[len(answer)] += 1

    def _add_to_sample(self, answer: str) -> None:
        """Keep an even sample of all the answers so far, by reservoir sampling."""
        if len(self.sample) < _SAMPLED_ANSWERS:
            self.sample.append(answer)
        elif self._random.randrange(self.count) < _SAMPLED_ANSWERS:
            self.sample[self._random.randrange(_SAMPLED_ANSWERS)] = answer

    @property
    def are_amounts(self) -> bool:
        """Whether the answers end in numbers that count something. ZIP codes, ids and phone numbers do not."""
        counts_of_long = [count for digits, count in self._digit_counts.items() if digits >= 4]
        is_fixed_width = max(counts_of_long, default=0) >= 0.8 * self.count
        are_all_long = self._digit_counts.total() == self.count and min(self._digit_counts, default=0) >= 5
        if is_fixed_width or are_all_long or self._questions_for_identifier > self.count / 2:
            return False
        return are_quantities(sorted(self._endings or ()))


@dataclass
class Survey:
    """A summary of a source's rows, as its present column settings read them."""

    rows: int = 0
    columns: ColumnTable = field(default_factory=dict)
    answers: AnswerStats = field(default_factory=AnswerStats)
    understood_rows: int = 0
    """How many rows are conversations or pairs, whether they are learned or marked as bad."""
    first_kind: RowKind | None = None
    """The kind of the first good row, which all other rows must have too."""
    first_format: str = ""
    """The dataset format of that row."""
    with_calls: Conversation | None = None
    """The first conversation that calls a tool."""
    with_tools: Conversation | None = None
    """The first conversation that defines tools."""
    bad_rows: int = 0
    """How many rows cannot be used."""
    first_bad: str = ""
    """The place of the first such row, and the cause."""
    first_misread: str = ""
    """The same for the first bad row that is neither empty nor broken, and so may show that the file is misread."""
    first_error: BadRow | None = None

    def add(self, entry: Entry, source: Source) -> None:
        """Count one entry of `source`. A long document counts once, by its first piece."""
        parsed = entry.parsed
        if isinstance(parsed, TextPiece) and not parsed.is_first:
            return
        self.rows += 1
        self._add_cells(entry.row or {})
        if isinstance(parsed, tuple | MarkedAsBad):
            self.understood_rows += 1
        if isinstance(parsed, BadRow):
            if not isinstance(parsed, MarkedAsBad):
                self._add_bad_row(entry, parsed, source)
            return

        if self.first_kind is None:
            self.first_kind = kind_of(parsed)
            self.first_format = entry.format_name
        if kind_of(parsed) != self.first_kind:
            error = BadRow(f"this row's shape is {entry.format_name}, but the first row's is {self.first_format}")
            self._add_bad_row(entry, error, source)
        elif isinstance(parsed, tuple):
            self._add_conversations(parsed)

    def _add_cells(self, row: Row) -> None:
        for name, cell in row.items():
            if name in self.columns or len(self.columns) < _MAX_COLUMNS:
                stats = self.columns.setdefault(name, ColumnStats())
                is_nan = cell != cell
                if cell not in (None, "") and not is_nan:
                    stats.add(cell)

    def _add_conversations(self, sides: tuple[Conversation, ...]) -> None:
        """Count one conversation, or both sides of a pair. The answers of a pair are not counted."""
        for side in sides:
            if not self.with_calls and any("tool_calls" in turn for turn in side.messages):
                self.with_calls = side
            if not self.with_tools and side.tools:
                self.with_tools = side
        if len(sides) > 1:
            return
        (conversation,) = sides
        question = conversation.messages[conversation.learned_turns[-1] - 1]["content"]
        reply = conversation.last_reply
        answer = reply["content"].removeprefix(conversation.prefill)
        reasoning = next((reply[key] for key in REASONING_KEYS if key in reply), "")
        self.answers.add(question, answer, reasoning)

    def _add_bad_row(self, entry: Entry, error: BadRow, source: Source) -> None:
        self.bad_rows += 1
        self.first_error = self.first_error or error
        problem = f"{source.place(*entry.place)}: {error}"
        self.first_bad = self.first_bad or problem
        is_broken_json = entry.row is None and source.files[entry.place.file].file_format == "json"
        if not isinstance(error, IncompleteRow) and not is_broken_json:
            self.first_misread = self.first_misread or problem


def survey_source(source: Source) -> Survey:
    """Read every row of a source, and summarize them."""
    survey = Survey()
    for entry in source.entries():
        survey.add(entry, source)
    return survey


def _is_json_object_or_list(text: str) -> bool:
    try:
        # `int` refuses NaN and Infinity, which are not JSON.
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False
