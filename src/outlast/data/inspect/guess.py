"""What a file suggests, for `outlast init`: which columns to read, and how to score answers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from outlast.data.formats.catalog import (
    BESIDE,
    BETTER,
    FORMATS,
    METADATA,
    REPLY_NAMES,
    SEVERAL_ANSWERS,
    WORSE,
    candidate_answers,
    field_of,
    fields_of,
    is_part_of_prompt,
    plain_name,
    why_refused,
)
from outlast.data.formats.columns import Columns, listed, names_column
from outlast.data.formats.row_errors import Incomplete, UnreadColumn, Unrecognised
from outlast.data.formats.stream import Source
from outlast.data.formats.turns import read_turns
from outlast.data.formats.verdict_words import is_verdict_name, may_be_verdict
from outlast.data.inspect.guess_prompt import ANSWERS, Table, Undecided, column_option, is_part, joined, prompt_columns
from outlast.data.inspect.survey import IDENTIFIER, Cells, Survey, survey
from outlast.data.readers.file_formats import read_file
from outlast.data.readers.rows import BadRow, Piece
from outlast.errors import InputError

_REJECTED = ("rejected", "rejected_response", "non_preferred_output")
_CHOSEN = ("chosen", "preferred_output")
_NOT_TASK = re.compile(r"(|.*_)(idx|index|uuid|url|date|time|timestamp)|id|unnamed:_\d+||.*[{}].*")
_CLASS_NUMBER = re.compile(r"(class|label|category|intent|answer)_(id|idx|index)")
# A model that is given these in training would need them in use, where there are none.
_ABOUT_THE_ANSWER = re.compile(r".*(chosen|rejected).*|reasoning(_content)?|thinking|rationale|explanation|cot")
_WAY_OUT = "Name them, as in --column prompt=question --column completion=answer."


@dataclass(frozen=True)
class Guess:
    columns: Columns
    survey: Survey
    """Of the rows as those columns read them."""
    unused: list[str]
    """The columns that are in neither the prompt nor the answer."""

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
    is_text_file = all(file.ending == ".txt" for file in source.files)
    if is_text_file and source.columns.renamed == {"text": "text"}:  # the job needs no such line
        source = replace(source, columns=replace(source.columns, renamed={}))
    elif is_text_file:
        _require_no_table_as_text(source)
    found = survey(source)
    given = source.columns
    if _needs_columns(found):
        guessed = _completed(given, found, source.path)
        if guessed:
            renamed = {**guessed.renamed, **given.renamed}
            columns = replace(given, renamed=renamed, formats={**guessed.formats, **given.formats})
            source = replace(source, columns=columns)
            found = survey(source)
    shapes = [name for name in FORMATS if found.first_kind and name == found.first_kind[1]]
    unused = source.columns.unused(_free(source.columns, found), fields_of(shapes))
    unused = [name for name in unused if name not in source.verdict_columns]
    return Guess(replace(source.columns, spellings=found.answers.spellings.varied), found, unused)


def _require_no_table_as_text(source: Source) -> None:
    """Excel saves a table with tabs under a name that ends in `.txt`, and that name means one document."""
    file = source.files[0]
    start = next(
        (item.text for _, item, _ in read_file(file, source.key, source.options) if isinstance(item, Piece)), ""
    )
    lines = [line.strip() for line in start.split("\n")[:-1] if line.strip()]
    for ending, is_row in ((".tsv", lambda line: "\t" in line), (".jsonl", lambda line: line.startswith('{"'))):
        if len(lines) > 1 and sum(map(is_row, lines)) >= 0.9 * len(lines):
            cause = "its lines look like rows, and a .txt file is learned as one document"
            fix = f"If they are rows, rename it to end in {ending}; if it is running text, say --column text=text."
            raise InputError(f"{file.name}: {cause}. {fix}")


def _free(columns: Columns, found: Survey) -> Table:
    """The columns that hold something, and that are neither named nor ignored."""
    return {
        name: cells
        for name, cells in found.cells.items()
        if cells.count and columns.is_free(name) and not any(names_column(it, name) for it, _ in columns.named)
    }


def _completed(given: Columns, found: Survey, path: str) -> Columns | None:
    """The prompt, the answer or both: whichever the user has not named."""
    table = _free(given, found)
    said = {*given.renamed, *given.formats} - set(BESIDE)
    try:
        if not said:
            return _columns(table, found.rows, _Prompts(table, found.cells))
        if said == {"prompt"}:
            return _columns(table, found.rows, None)
        if said in ({"completion"}, {"chosen", "rejected"}) and given.answers:
            answers = {field: given.renamed.get(field, given.answers[-1]) for field in sorted(said)}
            return _Prompts(table, found.cells).beside(answers)
    except Undecided as question:
        raise InputError(f"{path}: {question}") from None
    return None


@dataclass(frozen=True)
class _Prompts:
    """Finds the prompt among the free columns of a table."""

    free: Table
    every: Table

    def beside(self, answers: Mapping[str, str]) -> Columns | None:
        """`answers` has the column, or the path in one, of each field that is an answer."""
        taken = [name for name in self.every if any(names_column(path, name) for path in answers.values())]
        others = {name: cells for name, cells in self.free.items() if name not in taken and _may_be_given(name, cells)}
        options = " ".join(column_option(field, path) for field, path in answers.items())
        names = prompt_columns(others, self.every[taken[0]], options) if taken else []
        if len(names) == 1 and (others[names[0]].are_plain or others[names[0]].are_turns):
            return Columns({"prompt": names[0]})
        return Columns(formats={"prompt": joined(names)}) if names else None


def _needs_columns(found: Survey) -> bool:
    """Rows in a known format keep their own names, also where they are refused: a guess would hide the cause."""
    error = found.first_error
    if found.understood > found.rows / 2:
        return False
    if isinstance(error, UnreadColumn):
        is_input = is_part_of_prompt(error.column, found.cells) or field_of(error.column) == "history"
        return is_input or "text" in map(field_of, found.cells)
    return error is None or isinstance(error, Unrecognised | Incomplete)


def _columns(table: Table, rows: int, prompts: _Prompts | None) -> Columns | None:
    """None where the row's own names are best. There are no `prompts` to find where the user has named the prompt."""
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
        return _with_prompt({"chosen": chosen[0], "rejected": (rejected or worse)[0]}, table, prompts)
    if better and field_of(better[0]) in _CHOSEN:  # half a pair
        return None
    named = better[:1] + named if better and not named else named
    candidates = candidate_answers(table)
    if candidates and not named:
        other = "Only if one column is always the answer, name it with --column completion=NAME."
        raise Undecided(f"in {listed(candidates)} are {SEVERAL_ANSWERS}. {other}")
    turns = [name for name in names if table[name].are_turns] if prompts else []
    if turns and not named:
        return Columns({"messages": turns[0]}) if len(turns) == 1 else None
    if turns and turns[0] != named[0] and _is_whole_conversation(turns[0], table[turns[0]]):
        return Columns({"messages": turns[0]})
    if named:
        return _with_prompt({"completion": named[0]}, table, prompts)
    if worse:
        raise Undecided(f"{listed(worse)} looks like a rejected answer, and no column like a good one. {_WAY_OUT}")
    if prompts and len(names) == 1:
        return _beside_one_column(names[0], table)
    answer = _unnamed_answer(names, table, is_prompt_named=not prompts)
    return _with_prompt({"completion": answer}, table, prompts) if answer else None


def _is_whole_conversation(name: str, cells: Cells) -> bool:
    if field_of(name) in ("messages", "conversations", "prompt"):
        return False
    try:
        return read_turns(cells.first, name)[-1]["role"] != "user"
    except BadRow:  # which the survey reports, with its place
        return False


def _unnamed_answer(names: list[str], table: Table, is_prompt_named: bool) -> str | None:
    """The one column of labels, or with none the last column. None where the rows are running text."""
    names = [name for name in names if not table[name].is_constant] or names
    text = next((name for name in names if field_of(name) == "text"), None)
    others = [name for name in names if name != text and not _is_metadata(name)]
    labels = [name for name in others if table[name].values.labels]
    if text and not labels:
        labels = [name for name in table if is_verdict_name(name)]
        # A corpus has titles and figures beside its text.
        others = [name for name in others if plain_name(name) != "title" and table[name].are_prose]
    is_corpus_score = bool(text and labels and plain_name(labels[0]).endswith("score"))
    if len(labels) == 1 and not is_corpus_score and not (is_prompt_named and len(others) > 1):
        return labels[0]
    if not labels and not others:
        return None
    if not labels and not text:
        if is_prompt_named and len(others) == 1:
            return others[0]
        # A last column named like `question` is the answer only where the others have such names too.
        is_in_order = not is_part(names[-1], table) or all(is_part(name, table) for name in names)
        if is_in_order and not is_prompt_named:
            return names[-1]
    unclear = labels if text and labels else others
    running = f" If {text!r} is running text, say {column_option('text', text)}." if text else ""
    example = column_option("completion", (labels or others)[0])
    raise Undecided(f"which column is the answer: {listed(unclear)}? Name it, as in {example}.{running}")


def _is_metadata(name: str) -> bool:
    return bool(METADATA.fullmatch(plain_name(name))) and not _CLASS_NUMBER.fullmatch(plain_name(name))


def _beside_one_column(name: str, table: Table) -> Columns | None:
    """Thumbs, or an id such as `order_id`, are the answer where nothing else can be."""
    others = [other for other in table if other != name and not _NOT_TASK.fullmatch(plain_name(other))]
    others = [other for other in others if is_verdict_name(other)] or others
    if len(others) == 1 and table[others[0]].are_plain:
        is_looked_up = plain_name(others[0]).endswith("_id") and table[name].are_short and field_of(name) != "text"
        if table[others[0]].are_verdicts or is_looked_up:
            return Columns({"prompt": name, "completion": others[0]})
    is_prose = table[name].are_plain and field_of(name) not in ("prompt", "question", "instruction", "text")
    return Columns({"text": name}) if is_prose and all(METADATA.fullmatch(plain_name(it)) for it in others) else None


def _with_prompt(answers: dict[str, str], table: Table, prompts: _Prompts | None) -> Columns | None:
    paths = {field: _text_in(name, table[name].first) for field, name in answers.items()}
    prompt = prompts.beside(paths) if prompts else Columns()
    if prompt is None:
        return Columns(paths) if len(answers) == 2 else None
    if prompt.formats and len(answers) == 1 and table[answers["completion"]].are_plain:
        return Columns(formats={**prompt.formats, "completion": f"{{{answers['completion']}}}"})
    return Columns({**prompt.renamed, **paths}, prompt.formats)


def _text_in(name: str, cell: object) -> str:
    """The path of an answer's text. SQuAD keeps it beside its offset in the passage, which is not to be learned."""
    if isinstance(cell, dict) and cell.keys() >= {"text", "answer_start"}:
        return f"{name}.text.0" if isinstance(cell["text"], list) else f"{name}.text"
    if isinstance(cell, list) and cell and _text_in(name, cell[0]) != name:
        return _text_in(f"{name}.0", cell[0])
    return name


def _named_answers(names: list[str], table: Table) -> list[str]:
    """The columns whose names say that they are answers, the likeliest first."""
    named = [name for name in names if plain_name(name) in ANSWERS]
    has_reply = any(plain_name(name) in REPLY_NAMES for name in named)

    def rank(name: str) -> tuple[bool, bool, int]:
        judges_reply = has_reply and may_be_verdict(name) and table[name].are_verdicts
        # `label` is often the number of a class that another column spells out.
        return (
            judges_reply,
            table[name].are_numbers and plain_name(name) not in REPLY_NAMES,
            ANSWERS.index(plain_name(name)),
        )

    return sorted(named, key=rank)


def _is_bookkeeping(name: str, cells: Cells) -> bool:
    """Whether the column is an id or a verdict, is about the answer, or is read under its own name."""
    plain = plain_name(name)
    field = field_of(name)
    if plain in ANSWERS or _CLASS_NUMBER.fullmatch(plain):
        return False
    if _NOT_TASK.fullmatch(plain) or _ABOUT_THE_ANSWER.fullmatch(plain) or why_refused(field):
        return True
    if field in BESIDE or (field == "history" and not cells.are_plain):
        return True
    return is_verdict_name(name) or (may_be_verdict(name) and cells.are_verdicts) or plain.endswith("_id")


def _may_be_given(name: str, cells: Cells) -> bool:
    return not (_is_bookkeeping(name, cells) or _is_worse(name, cells) or _is_better(name, cells))


def _is_task(name: str, cells: Cells, rows: int) -> bool:
    """Whether a column may be the answer, or the whole prompt."""
    plain = plain_name(name)
    if _is_bookkeeping(name, cells):
        return False
    if plain in ANSWERS:
        return True
    is_readable = cells.are_plain or cells.are_turns or (cells.are_structured and not METADATA.fullmatch(plain))
    return is_readable and (cells.count > rows / 2 or field_of(name) in ("input", "context"))


def _is_worse(name: str, cells: Cells) -> bool:
    return field_of(name) in _REJECTED or (bool(WORSE.fullmatch(plain_name(name))) and not cells.are_verdicts)


def _is_better(name: str, cells: Cells) -> bool:
    return field_of(name) in _CHOSEN or (bool(BETTER.fullmatch(plain_name(name))) and not cells.are_verdicts)


def _in_words(name: str) -> str:
    """`orderId` as `order Id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
