"""What a file suggests, for `outlast init`: which columns to read, and how to score answers."""

import re
from dataclasses import dataclass, replace

from outlast.data.columns import Columns, listed
from outlast.data.formats import (
    ANSWER_NAMES,
    BESIDE,
    BETTER,
    CLASS_NAMES,
    METADATA,
    REPLY_NAMES,
    WORSE,
    field_of,
    plain_name,
    why_refused,
)
from outlast.data.reading import Source
from outlast.data.row_errors import Incomplete, UnreadColumn, Unrecognised
from outlast.data.survey import IDENTIFIER, Cells, Survey, survey
from outlast.data.verdicts import is_verdict_name, may_be_verdict
from outlast.errors import InputError

Table = dict[str, Cells]

_ANSWERS = (*ANSWER_NAMES, *CLASS_NAMES, "solution", "translation", "ground_truth", "json", "entities")
_REJECTED = ("rejected", "rejected_response", "non_preferred_output")
_CHOSEN = ("chosen", "preferred_output")
_NOT_TASK = re.compile(r"(|.*_)(idx|index|uuid|url|date|time|timestamp)|id|unnamed:_\d+||.*[{}].*")
# A model that is given these in training would need them in use, where there are none.
_ABOUT_THE_ANSWER = re.compile(r".*(chosen|rejected).*|reasoning(_content)?|thinking|rationale|explanation|cot")
_CANDIDATE = re.compile(r"(response|answer|reply|output|completion|summary|candidate|human_ref)_?([a-d]|\d)")
_WAY_OUT = "Name them, as in --column prompt=question --column completion=answer."


@dataclass(frozen=True)
class Guess:
    columns: Columns
    survey: Survey
    """Of the rows as those columns read them."""

    @property
    def labels(self) -> list[str]:
        """All the answers, if they are few and short."""
        return self.survey.answers.spellings.labels

    @property
    def match(self) -> str:
        """Every answer must allow it, or the eval would refuse the row."""
        answers = self.survey.answers
        if self.labels:
            return "label"
        if answers.are_json:
            return "json"
        is_named_identifier = any(IDENTIFIER.search(_in_words(name)) for name in self.columns.answers)
        if answers.are_amounts and not is_named_identifier:
            return "last_number"
        return "exact" if answers.are_short else "none"


def guess(source: Source) -> Guess:
    """Reads the whole source. Its `columns` hold what the user has already said."""
    found = survey(source)
    given = source.columns
    if given.renamed.keys() <= set(BESIDE) and _needs_columns(found):
        table = {name: cells for name, cells in found.cells.items() if cells.count and given.is_free(name)}
        guessed = _columns(table, found.rows, source.path)
        if guessed:
            columns = replace(given, renamed={**guessed.renamed, **given.renamed}, formats=guessed.formats)
            source = replace(source, columns=columns)
            found = survey(source)
    return Guess(replace(source.columns, spellings=found.answers.spellings.varied), found)


def _needs_columns(found: Survey) -> bool:
    """Rows in a known format keep their own names, also where they are refused: a guess would hide the cause."""
    error = found.first_error
    if found.understood > found.rows / 2:
        return False
    if isinstance(error, UnreadColumn):
        return field_of(error.column) in ("input", "context", "history") or "text" in map(field_of, found.cells)
    return error is None or isinstance(error, Unrecognised | Incomplete)


def _columns(table: Table, rows: int, path: str) -> Columns | None:
    """None where the row's own names are best, or where only its user can say."""
    worse = [name for name, cells in table.items() if _is_worse(name, cells)]
    better = [name for name, cells in table.items() if _is_better(name, cells)]
    better.sort(key=lambda name: field_of(name) not in _CHOSEN)
    names = [name for name, cells in table.items() if name not in worse + better and _is_task(name, cells, rows)]
    named = _named_answers(names, table)
    rejected = [name for name in worse if field_of(name) in _REJECTED]

    if rejected or (better and len(worse) == 1):
        chosen = better or [name for name in named if plain_name(name) in REPLY_NAMES]
        if not chosen:
            return None
        return _with_prompt({"chosen": chosen[0], "rejected": (rejected or worse)[0]}, names, table)
    if better and field_of(better[0]) in _CHOSEN:  # half a pair
        return None
    named = better[:1] + named if better and not named else named
    turns = [name for name in names if table[name].are_turns]
    if turns and not named:
        return Columns({"messages": turns[0]}) if len(turns) == 1 else None
    if turns and turns[0] != named[0]:
        is_whole = field_of(turns[0]) not in ("messages", "conversations", "prompt")
        return Columns({"messages": turns[0]}) if is_whole else Columns({"prompt": turns[0], "completion": named[0]})
    if named:
        return _with_prompt({"completion": named[0]}, names, table)
    if worse:
        raise InputError(
            f"{path}: {listed(worse)} looks like a rejected answer, and no column like a good one. {_WAY_OUT}"
        )
    return _without_named_answer(names, table, path)


def _without_named_answer(names: list[str], table: Table, path: str) -> Columns | None:
    candidates = [name for name in names if _CANDIDATE.fullmatch(plain_name(name))]
    if len(candidates) > 1:
        raise InputError(f"{path}: {listed(candidates)} are several answers, and one may be the worse. {_WAY_OUT}")
    labels = [name for name in names if table[name].values.labels and not METADATA.fullmatch(plain_name(name))]
    text = next((name for name in names if field_of(name) == "text"), None)
    if text:
        labels = [name for name in labels if name != text] or [name for name in table if is_verdict_name(name)]
        return Columns({"prompt": text, "completion": labels[0]}) if len(labels) == 1 else None
    if len(names) == 1:
        return _beside_one_column(names[0], table)
    if not names:
        return None
    # Labels beside one text are what is to be learned, whichever comes first.
    is_labelled = len(labels) == len(names) - 1
    return _with_prompt({"completion": labels[-1] if is_labelled else names[-1]}, names, table)


def _beside_one_column(name: str, table: Table) -> Columns | None:
    """Thumbs, or an id such as `order_id`, are the answer where nothing else can be."""
    others = [other for other in table if other != name and not _NOT_TASK.fullmatch(plain_name(other))]
    if len(others) == 1 and table[others[0]].are_plain:
        is_looked_up = plain_name(others[0]).endswith("_id") and table[name].are_short
        if table[others[0]].are_verdicts or is_looked_up:
            return Columns({"prompt": name, "completion": others[0]})
    is_prose = table[name].are_plain and field_of(name) not in ("prompt", "question", "instruction")
    return Columns({"text": name}) if is_prose and all(METADATA.fullmatch(plain_name(it)) for it in others) else None


def _with_prompt(answers: dict[str, str], names: list[str], table: Table) -> Columns | None:
    """Those answers, with the other columns as the prompt."""
    others = [
        name for name in names if name not in answers.values() and (table[name].are_plain or table[name].are_turns)
    ]
    inputs = [name for name in others if plain_name(name) not in _ANSWERS and not may_be_verdict(name)]
    inputs = inputs or [name for name in others if plain_name(name) not in REPLY_NAMES or len(answers) == 1]
    # Beside sentences, a column of single words is more often a note about the row than a part of the task.
    inputs = [name for name in inputs if table[name].has_spaces or table[name].are_turns] or inputs
    turns = [name for name in inputs if table[name].are_turns]
    if turns or len(inputs) == 1:
        return Columns({"prompt": (turns or inputs)[0], **answers})
    if not inputs:
        return Columns(answers) if len(answers) == 2 else None
    prompt = "\n".join(f"{name}: {{{name}}}" for name in inputs)
    if len(answers) == 2 or not all(table[name].are_plain for name in answers.values()):
        return Columns(answers, {"prompt": prompt})
    return Columns(formats={"prompt": prompt, "completion": f"{{{answers['completion']}}}"})


def _named_answers(names: list[str], table: Table) -> list[str]:
    """The columns whose names say that they are answers, the likeliest first."""
    named = [name for name in names if plain_name(name) in _ANSWERS]
    has_reply = any(plain_name(name) in REPLY_NAMES for name in named)

    def rank(name: str) -> tuple[bool, bool, int]:
        judges_reply = has_reply and may_be_verdict(name) and table[name].are_verdicts
        # `label` is often the number of a class that another column spells out.
        return (
            judges_reply,
            table[name].are_numbers and plain_name(name) not in REPLY_NAMES,
            _ANSWERS.index(plain_name(name)),
        )

    return sorted(named, key=rank)


def _is_task(name: str, cells: Cells, rows: int) -> bool:
    """Whether a column may be a part of the prompt, or the answer."""
    plain, field = plain_name(name), field_of(name)
    if _NOT_TASK.fullmatch(plain) or _ABOUT_THE_ANSWER.fullmatch(plain) or why_refused(field):
        return False
    if field in BESIDE or (field == "history" and not cells.are_plain):  # these are read under their own names
        return False
    if plain in _ANSWERS:
        return cells.are_plain or cells.are_structured or cells.are_turns
    if is_verdict_name(name) or (may_be_verdict(name) and cells.are_verdicts) or plain.endswith("_id"):
        return False
    is_readable = cells.are_plain or cells.are_turns or (cells.are_structured and not METADATA.fullmatch(plain))
    return is_readable and (cells.count > rows / 2 or field in ("input", "context"))


def _is_worse(name: str, cells: Cells) -> bool:
    return field_of(name) in _REJECTED or (bool(WORSE.fullmatch(plain_name(name))) and not cells.are_verdicts)


def _is_better(name: str, cells: Cells) -> bool:
    return field_of(name) in _CHOSEN or (bool(BETTER.fullmatch(plain_name(name))) and not cells.are_verdicts)


def _in_words(name: str) -> str:
    """`orderId` as `order Id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
