"""Columns that give a verdict, which is whether a row's answer is good: KTO's `label`, thumbs, and their like."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from outlast.data.formats.catalog import CLASS_NAMES, normalized_name
from outlast.data.formats.columns import Columns, cell_of, has_cell
from outlast.data.formats.row_errors import UnreadColumn
from outlast.data.formats.verdict_words import (
    CLEAR_VERDICTS,
    VERDICT_WORDS,
    is_about_safety,
    is_verdict_name,
    normalized_word,
    possible_verdict_cells,
    true_means_bad,
)
from outlast.data.readers.rows import Row

_ColumnRole = Literal["verdict", "unclear", "other"]
"""A column that judges answers, a column of which only the user can tell, or a column that holds something else."""

_BOOLEAN_ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_DISTINCT_WORDS = 50


@dataclass
class _ColumnScan:
    """What one column holds, over the rows that have an answer."""

    words: set[str] = field(default_factory=set)
    first_answers: set[str] = field(default_factory=set)
    """The first three different answers of those rows."""
    repeats_answer: bool = True
    """Whether each row's answer only says the cell's truth value again, as in a task with yes and no for answers."""


class Verdicts:
    """Finds the verdicts on the rows of one source.

    Whether a column gives verdicts follows from its cells in all rows. So when a column is first met, the source is
    read again through `rows_with_answers`, which yields each row that has an answer, with that answer.
    """

    def __init__(self, columns: Columns, rows_with_answers: Callable[[], Iterator[tuple[Row, str]]]) -> None:
        self._columns = columns
        self._rows_with_answers = rows_with_answers
        self._roles: dict[str, _ColumnRole] = {}

    @property
    def verdict_columns(self) -> list[str]:
        """The paths of the verdicts that have been found so far, and the columns that those paths begin with."""
        paths = [name for name, role in self._roles.items() if role == "verdict"]
        outer_columns = [path.partition(".")[0] for path in paths]
        return list(dict.fromkeys(paths + outer_columns))

    def for_row(self, row: Row) -> dict[str, bool]:
        """Return, for each column that judges the row's answer, whether it calls the answer good.

        Raises `UnreadColumn` for a column that may be a verdict, unless `data.columns` names it as `good`.
        """
        candidates = possible_verdict_cells(row)
        cells = {name: cell for name, cell in candidates.items() if self._is_unclaimed(name)}
        named_by_job = self._columns.renamed.get("good")
        if named_by_job and has_cell(row, named_by_job):
            cells[named_by_job] = cell_of(row, named_by_job)
        elif named_by_job in candidates:  # it lies within a cell of JSON text
            cells[named_by_job] = candidates[named_by_job]

        verdicts = {}
        for name, cell in cells.items():
            role = "verdict" if name == named_by_job else self._role_of(name)
            if role == "unclear":
                fix = f"if it does, set data.columns: {{good: {name}}}, and only the good ones are learned"
                raise UnreadColumn(name, f"may say which answers are good ({fix})")
            if role == "verdict":
                verdicts[name] = _calls_answer_good(name, normalized_word(cell))
        return verdicts

    def _is_unclaimed(self, path: str) -> bool:
        return self._columns.is_unclaimed(path) and self._columns.is_unclaimed(path.partition(".")[0])

    def _role_of(self, name: str) -> _ColumnRole:
        if name not in self._roles:
            self._roles[name] = "other" if self._numbers_the_answer(name) else self._decide_role(name, self._scan(name))
        return self._roles[name]

    def _numbers_the_answer(self, name: str) -> bool:
        """Return whether the column is a `label` that numbers a class, whose name in `label_text` is the answer."""
        answer_is_class = any(normalized_name(column) in CLASS_NAMES for column in self._columns.answer_columns)
        return answer_is_class and normalized_name(name) == "label"

    def _scan(self, name: str) -> _ColumnScan:
        """Read a column's cells through the source, until they have shown enough to decide its role."""
        scan = _ColumnScan()
        for row, answer in self._rows_with_answers():
            word = normalized_word(possible_verdict_cells(row).get(name))
            if not word:
                continue
            scan.words.add(word)
            if len(scan.first_answers) < 3:
                scan.first_answers.add(answer)
            answer_truth = _BOOLEAN_ANSWERS.get(answer.strip().rstrip(".").lower())
            if answer_truth is None or answer_truth != VERDICT_WORDS.get(word):
                scan.repeats_answer = False
            is_surely_verdict = word in CLEAR_VERDICTS and not scan.repeats_answer and not is_about_safety(name)
            if is_surely_verdict or len(scan.words) > _MAX_DISTINCT_WORDS:
                break
        return scan

    def _decide_role(self, name: str, scan: _ColumnScan) -> _ColumnRole:
        """Decide from a column's name and the words in its cells whether it gives verdicts."""
        words = scan.words
        if not words:
            return "other"
        if is_about_safety(name):
            marks_some_unsafe = any(VERDICT_WORDS.get(word) == true_means_bad(name) for word in words)
            return "unclear" if marks_some_unsafe else "other"
        if words & CLEAR_VERDICTS.keys():
            return "unclear" if scan.repeats_answer and not is_verdict_name(name) else "verdict"
        if words <= VERDICT_WORDS.keys():
            if is_verdict_name(name):
                return "verdict"
            if all(VERDICT_WORDS[word] for word in words):
                return "other"
            # This is TRL's format for KTO, unless the answers are two classes that the label numbers.
            is_kto = normalized_name(name) == "label" and words <= {"0", "1"} and not self._columns.answer_columns
            return "verdict" if is_kto and len(scan.first_answers) > 2 else "unclear"
        # Counts, stars and the numbers of classes are no verdicts; good, neutral and bad may be.
        has_negative_word = any(word.isalpha() and VERDICT_WORDS.get(word) is False for word in words)
        return "unclear" if has_negative_word and len(words) <= 5 else "other"


def _calls_answer_good(column: str, word: str) -> bool:
    """Return whether `word` in a verdict's column marks the answer as good. An empty cell counts as false."""
    if not word:
        return true_means_bad(column)
    if word not in VERDICT_WORDS:
        raise UnreadColumn(column, f"says whether the answer is good, and must be true or false, not {word!r}")
    return VERDICT_WORDS[word] != true_means_bad(column)
