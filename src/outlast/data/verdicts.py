"""Columns that say whether a row's answer is good: KTO's `label`, thumbs, and their like."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from outlast.data.columns import Columns
from outlast.data.formats import CLASS_NAMES, plain_name
from outlast.data.row_errors import UnreadColumn

Row = dict[str, Any]
Role = Literal["verdict", "unclear", "other"]

_PRAISE = re.compile(r"kto_tag|thumbs?(_?up)?|(is_)?(liked|good|desirable|upvoted)")
_BLAME = re.compile(r"thumbs?_?down|(is_)?(disliked|bad|undesirable|downvoted)")
# These names have other uses too, so their cells must tell.
_MAYBE = re.compile(
    r"label|(user_|human_)?(feedback|rating|vote)|score|reward|verdict|(sample_|loss_)?weight|"
    r"(is_)?(correct|helpful|accepted|approved|preferred|passed|success)"
)
_CLEAR_WORDS = {
    **dict.fromkeys(("true", "up", "thumbs_up", "thumbsup", "thumb_up", "👍", "like", "liked", "desirable"), True),
    **dict.fromkeys(("false", "down", "thumbs_down", "thumbsdown", "thumb_down", "👎", "dislike", "disliked"), False),
    "undesirable": False,
}
# These may as well name classes.
_LOOSE_WORDS = {
    **dict.fromkeys(("1", "+1", "yes", "y", "good", "positive", "correct", "helpful", "accepted", "chosen"), True),
    **dict.fromkeys(("0", "-1", "no", "n", "bad", "negative", "incorrect", "unhelpful", "rejected", "wrong"), False),
}
_WORDS = _CLEAR_WORDS | _LOOSE_WORDS
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_VALUES = 50


def is_verdict_name(column: str) -> bool:
    """Whether that name alone says that the column judges an answer."""
    name = plain_name(column)
    return bool(_PRAISE.fullmatch(name) or _BLAME.fullmatch(name))


@lru_cache(4096)
def may_be_verdict(column: str) -> bool:
    return is_verdict_name(column) or bool(_MAYBE.fullmatch(plain_name(column)))


def is_verdict_word(cell: Any) -> bool:
    return _word(cell) in _WORDS


def _word(cell: Any) -> str:
    text = "" if cell is None else str(cell)[:40].strip().lower().removesuffix(".0")
    return "" if text == "nan" else re.sub(r"(?<=\w)[ -]", "_", text)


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
        return [name for name, role in self._roles.items() if role == "verdict"]

    def of(self, row: Row) -> dict[str, bool]:
        """For each column that judges this row's answer, whether it calls it good. An empty cell does not."""
        cells = {name: cell for name, cell in row.items() if may_be_verdict(name) and self._columns.is_free(name)}
        stated = self._columns.renamed.get("good")
        if stated and self._columns.has(row, stated):
            cells[stated] = self._columns.cell(row, stated)
        found = {}
        for name, cell in cells.items():
            role = "verdict" if name == stated else self._role(name)
            if role == "unclear":
                fix = f"if it does, set data.columns: {{good: {name}}}, and only the good ones are learned"
                raise UnreadColumn(name, f"may say which answers are good ({fix})")
            if role == "verdict":
                found[name] = _is_good(name, _word(cell))
        return found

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
            word = _word(row.get(name))
            if not word:
                continue
            seen.words[word] += 1
            if len(seen.answers) < 3:
                seen.answers.add(answer)
            said = _TRUTHS.get(answer.strip().rstrip(".").lower())
            seen.repeats_answer &= said is not None and said == _WORDS.get(word)
            if len(seen.words) > _MOST_VALUES or (word in _CLEAR_WORDS and not seen.repeats_answer):
                break
        return seen

    def _decide(self, name: str, seen: _Seen) -> Role:
        words = set(seen.words)
        if not words:
            return "other"
        if words & _CLEAR_WORDS.keys():
            return "unclear" if seen.repeats_answer and not is_verdict_name(name) else "verdict"
        if words <= _WORDS.keys():
            if is_verdict_name(name):
                return "verdict"
            if all(_WORDS[word] for word in words):
                return "other"
            # TRL's own layout, unless the answers are two classes that the label numbers.
            is_kto = plain_name(name) == "label" and words <= {"0", "1"} and not self._columns.answers
            return "verdict" if is_kto and len(seen.answers) > 2 else "unclear"
        # Counts, stars and the numbers of classes are no verdicts; good, neutral and bad may be.
        has_blame = any(word.isalpha() and _WORDS.get(word) is False for word in words)
        return "unclear" if has_blame and len(words) <= 5 else "other"


def _is_good(name: str, word: str) -> bool:
    """A name such as `thumbs_down` turns the meaning round."""
    is_blame = bool(_BLAME.fullmatch(plain_name(name)))
    if not word:
        return is_blame
    if word not in _WORDS:
        raise UnreadColumn(name, f"says whether the answer is good, and must be true or false, not {word!r}")
    return _WORDS[word] != is_blame
