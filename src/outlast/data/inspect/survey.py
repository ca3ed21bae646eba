"""What a whole source holds, gathered in one pass and in little memory, for `outlast init`."""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from outlast.data.formats.columns import label_key
from outlast.data.formats.interpret import Conversation, Kind, LeftOut, kind_of
from outlast.data.formats.row_errors import Incomplete
from outlast.data.formats.stream import Entry, Source
from outlast.data.formats.turns import is_structured, is_turns
from outlast.data.formats.verdict_words import is_verdict_word
from outlast.data.quantities import are_quantities
from outlast.data.readers.rows import BadRow, Piece
from outlast.models.chat.template import REASONING

_MOST_LABELS = 100
_LONGEST_LABEL = 60
_SHORTEST_DOCUMENT = 200
_MOST_COLUMNS = 1000
_SAMPLED_ANSWERS = 500
_ENDING_CHARS = 120
_STRAY_SHARE = 0.1
_FIGURE = re.compile(r"[-+$€£]?\d[\d .,:/%TZ+-]*")
# Digits that name a thing and count nothing.
IDENTIFIER = re.compile(
    r"(?<![a-z])(zip|zipcode|postal|postcode|plz|phone|telephone|tel|mobile|fax|id|sku|isbn|ean|upc|pin|serial|code)s?"
    r"(?![a-z])",
    re.IGNORECASE,
)


@dataclass
class Spellings:
    """Short texts, for as long as few of them differ by more than case or spacing."""

    groups: dict[str, Counter[str]] = field(default_factory=dict)
    total: int = 0
    is_open: bool = True

    def add(self, text: str) -> None:
        if not self.is_open:
            return
        self.total += 1
        self.groups.setdefault(label_key(text), Counter())[text] += 1
        is_label = 0 < len(text.strip()) <= _LONGEST_LABEL and not text.lstrip().startswith(("{", "["))
        self.is_open = is_label and len(self.groups) <= _MOST_LABELS

    @property
    def labels(self) -> list[str]:
        """The most usual spelling of each, or nothing if these are no labels."""
        if not self.is_open or not 2 <= len(self.groups) <= self.total / 3:
            return []
        return sorted(" ".join(group.most_common(1)[0][0].split()) for group in self.groups.values())

    @property
    def varied(self) -> list[str]:
        """The labels that some row spells otherwise."""
        return [label for label in self.labels if self.groups[label_key(label)].keys() != {label}]


@dataclass
class Cells:
    """One column's cells that are not empty."""

    count: int = 0
    are_turns: bool = True
    are_plain: bool = True
    """Whether none is a list, an object or bytes."""
    are_structured: bool = True
    are_numbers: bool = True
    are_verdicts: bool = True
    are_short: bool = True
    """Whether none is as long as a document."""
    with_spaces: int = 0
    figures: int = 0
    first: Any = None
    values: Spellings = field(default_factory=Spellings)

    def add(self, cell: Any) -> None:
        self.first = self.first if self.count else cell
        self.count += 1
        self.are_turns = self.are_turns and is_turns(cell)
        self.are_structured = self.are_structured and is_structured(cell)
        self.are_plain = self.are_plain and not isinstance(cell, list | dict | bytes)
        text = str(cell).strip() if self.are_plain else ""
        self.are_numbers = self.are_numbers and bool(re.fullmatch(r"-?[\d.]+", text))
        self.are_verdicts = self.are_verdicts and is_verdict_word(text)
        self.are_short = self.are_short and len(text) < _SHORTEST_DOCUMENT
        self.with_spaces += " " in text
        self.figures += bool(_FIGURE.fullmatch(text))
        self.values.add(text)

    @property
    def are_figures(self) -> bool:
        """Whether they are numbers or dates. A stray remark among them does not count."""
        return self.figures >= (1 - _STRAY_SHARE) * self.count

    @property
    def is_constant(self) -> bool:
        return self.count > 1 and self.values.is_open and len(self.values.groups) == 1

    @property
    def are_varied(self) -> bool:
        """Whether they are texts that differ from row to row."""
        return not (self.are_figures or self.is_constant or self.values.labels)

    @property
    def are_prose(self) -> bool:
        return self.are_varied and self.with_spaces > _STRAY_SHARE * self.count


@dataclass
class Answers:
    """The last reply of each conversation."""

    count: int = 0
    spellings: Spellings = field(default_factory=Spellings)
    sample: list[str] = field(default_factory=list)
    """Drawn evenly from the whole source. A reply that is only a tool call is empty here."""
    longest: str = ""
    """With its reasoning."""
    are_json: bool = True
    are_short: bool = True
    are_boxed: bool = True
    endings: set[str] | None = field(default_factory=set)
    """The end of each, for as long as all have a digit there."""
    bare_widths: Counter[int] = field(default_factory=Counter)
    """For the answers that are digits alone, how many digits."""
    asked_for_identifier: int = 0
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def add(self, question: str, answer: str, reasoning: str) -> None:
        self.count += 1
        self.longest = max(self.longest, reasoning + answer, key=len)
        self.spellings.add(answer)
        answer = answer.strip()
        if len(self.sample) < _SAMPLED_ANSWERS:
            self.sample.append(answer)
        elif self._random.randrange(self.count) < _SAMPLED_ANSWERS:
            self.sample[self._random.randrange(_SAMPLED_ANSWERS)] = answer
        self.are_json = self.are_json and _is_json(answer)
        self.are_short = self.are_short and len(answer.split()) <= 4
        self.are_boxed = self.are_boxed and "\\boxed{" in answer
        ending = answer[-_ENDING_CHARS:]
        if self.endings is None or not re.search(r"\d", ending):
            self.endings = None
            return
        self.endings.add(ending)
        self.asked_for_identifier += bool(IDENTIFIER.search(question))
        if answer.isdecimal():
            self.bare_widths[len(answer)] += 1

    @property
    def are_amounts(self) -> bool:
        """Whether they end in numbers that count something. ZIP codes, ids and phone numbers do not."""
        long = [count for width, count in self.bare_widths.items() if width >= 4]
        is_fixed_width = max(long, default=0) >= 0.8 * self.count
        are_all_long = self.bare_widths.total() == self.count and min(self.bare_widths, default=0) >= 5
        if is_fixed_width or are_all_long or self.asked_for_identifier > self.count / 2:
            return False
        return are_quantities(sorted(self.endings or ()))


@dataclass
class Survey:
    rows: int = 0
    cells: dict[str, Cells] = field(default_factory=dict)
    answers: Answers = field(default_factory=Answers)
    understood: int = 0
    """The rows that are conversations or pairs, learned or not."""
    first_kind: tuple[Kind, str] | None = None
    """With its format. All rows must be of one kind."""
    lacks_system: bool = False
    """Whether some conversation has no system turn."""
    with_calls: Conversation | None = None
    """The first that calls a tool."""
    with_tools: Conversation | None = None
    """The first that defines tools."""
    bad: int = 0
    first_bad: str = ""
    """Its place and cause."""
    first_misread: str = ""
    """The same for the first bad row that is neither empty nor broken, and so may show that the file is misread."""
    first_error: BadRow | None = None

    def add(self, entry: Entry, source: Source) -> None:
        meaning = entry.meaning
        if isinstance(meaning, Piece) and not meaning.first:
            return
        self.rows += 1
        for name, cell in (entry.row or {}).items():
            if name in self.cells or len(self.cells) < _MOST_COLUMNS:
                cells = self.cells.setdefault(name, Cells())
                if cell not in (None, "") and cell == cell:  # NaN is not
                    cells.add(cell)
        if isinstance(meaning, tuple | LeftOut):
            self.understood += 1
        if not isinstance(meaning, BadRow):
            self.first_kind = self.first_kind or (kind_of(meaning), entry.shape)
            if kind_of(meaning) != self.first_kind[0]:
                meaning = BadRow(f"this row's shape is {entry.shape}, but the first row's is {self.first_kind[1]}")
        if isinstance(meaning, tuple):
            self._add_conversations(meaning)
        elif isinstance(meaning, BadRow) and not isinstance(meaning, LeftOut):
            self._add_bad(entry, meaning, source)

    def _add_conversations(self, sides: tuple[Conversation, ...]) -> None:
        for side in sides:
            if not self.with_calls and any("tool_calls" in turn for turn in side.messages):
                self.with_calls = side
            if not self.with_tools and side.tools:
                self.with_tools = side
        if len(sides) == 1:
            [conversation] = sides
            last = conversation.learned[-1]
            self.lacks_system |= conversation.messages[0]["role"] != "system"
            reply = conversation.messages[last]
            answer = reply["content"].removeprefix(conversation.prefill)
            reasoning = next((reply[name] for name in REASONING if name in reply), "")
            self.answers.add(conversation.messages[last - 1]["content"], answer, reasoning)

    def _add_bad(self, entry: Entry, error: BadRow, source: Source) -> None:
        self.bad += 1
        self.first_error = self.first_error or error
        problem = f"{source.place(*entry.place)}: {error}"
        self.first_bad = self.first_bad or problem
        is_broken_line = entry.row is None and source.files[entry.place.file].container == "json"
        if not (isinstance(error, Incomplete) or is_broken_line):
            self.first_misread = self.first_misread or problem


def survey(source: Source) -> Survey:
    found = Survey()
    for entry in source.entries():
        found.add(entry, source)
    return found


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)
    except (ValueError, RecursionError):
        return False
