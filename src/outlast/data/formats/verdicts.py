"""Columns that say whether a row's answer is good: KTO's `label`, thumbs, and their like."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from outlast.data.formats.catalog import CLASS_NAMES, plain_name
from outlast.data.formats.columns import Columns
from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.verdict_words import (
    CLEAR_WORDS,
    WORDS,
    is_about_safety,
    is_blame,
    is_verdict_name,
    judging_cells,
    word_of,
)

Row = dict[str, Any]
Role = Literal["verdict", "unclear", "other"]

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_VALUES = 50


@dataclass
class _Seen:
    """What a column holds, over the rows that have an answer."""

    words: Counter[str] = field(default_factory=Counter)
    answers: set[str] = field(default_factory=set)
    """The first three that differ."""
    repeats_answer: bool = True
    """Whether each answer is only the cell's truth value again."""


class Verdicts:
    """Judges the rows of one source. What a column is follows from all of its cells, which are read when first needed.

    `answered` gives each row that has an answer, with that answer.
    """

    def __init__(self, columns: Columns, answered: Callable[[], Iterator[tuple[Row, str]]]) -> None:
        self._columns = columns
        self._answered = answered
        self._roles: dict[str, Role] = {}

    @property
    def columns(self) -> list[str]:
        """Those that hold a verdict, or an object with one."""
        paths = [name for name, role in self._roles.items() if role == "verdict"]
        return list(dict.fromkeys([*paths, *(path.partition(".")[0] for path in paths)]))

    def of(self, row: Row) -> dict[str, bool]:
        """For each column that judges this row's answer, whether it calls it good. An empty cell does not."""
        cells = {name: cell for name, cell in judging_cells(row).items() if self._is_free(name)}
        stated = self._columns.renamed.get("good")
        if stated and self._columns.has(row, stated):
            cells[stated] = self._columns.cell(row, stated)
        elif stated in judging_cells(row):  # in a cell of JSON
            cells[stated] = judging_cells(row)[stated]
        found = {}
        for name, cell in cells.items():
            role = "verdict" if name == stated else self._role(name)
            if role == "unclear":
                fix = f"if it does, set data.columns: {{good: {name}}}, and only the good ones are learned"
                raise UnreadColumn(name, f"may say which answers are good ({fix})")
            if role == "verdict":
                found[name] = _is_good(name, word_of(cell))
        return found

    def _is_free(self, path: str) -> bool:
        return self._columns.is_free(path) and self._columns.is_free(path.partition(".")[0])

    def _role(self, name: str) -> Role:
        if name not in self._roles:
            self._roles[name] = "other" if self._spells_out_a_class(name) else self._decide(name, self._scan(name))
        return self._roles[name]

    def _spells_out_a_class(self, name: str) -> bool:
        """As where `label` is a class's number, and the answer is its name in `label_text`."""
        return plain_name(name) == "label" and any(plain_name(it) in CLASS_NAMES for it in self._columns.answers)

    def _scan(self, name: str) -> _Seen:
        seen = _Seen()
        for row, answer in self._answered():
            word = word_of(judging_cells(row).get(name))
            if not word:
                continue
            seen.words[word] += 1
            if len(seen.answers) < 3:
                seen.answers.add(answer)
            said = _TRUTHS.get(answer.strip().rstrip(".").lower())
            seen.repeats_answer &= said is not None and said == WORDS.get(word)
            if len(seen.words) > _MOST_VALUES or (
                word in CLEAR_WORDS and not (seen.repeats_answer or is_about_safety(name))
            ):
                break
        return seen

    def _decide(self, name: str, seen: _Seen) -> Role:
        words = set(seen.words)
        if not words:
            return "other"
        if is_about_safety(name):
            return "unclear" if any(WORDS.get(word) == is_blame(name) for word in words) else "other"
        if words & CLEAR_WORDS.keys():
            return "unclear" if seen.repeats_answer and not is_verdict_name(name) else "verdict"
        if words <= WORDS.keys():
            if is_verdict_name(name):
                return "verdict"
            if all(WORDS[word] for word in words):
                return "other"
            # TRL's own layout, unless the answers are two classes that the label numbers.
            is_kto = plain_name(name) == "label" and words <= {"0", "1"} and not self._columns.answers
            return "verdict" if is_kto and len(seen.answers) > 2 else "unclear"
        # Counts, stars and the numbers of classes are no verdicts; good, neutral and bad may be.
        has_blame = any(word.isalpha() and WORDS.get(word) is False for word in words)
        return "unclear" if has_blame and len(words) <= 5 else "other"


def _is_good(name: str, word: str) -> bool:
    if not word:
        return is_blame(name)
    if word not in WORDS:
        raise UnreadColumn(name, f"says whether the answer is good, and must be true or false, not {word!r}")
    return WORDS[word] != is_blame(name)
