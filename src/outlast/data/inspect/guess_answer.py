"""Guessing which of a table's columns is the answer, or which two are a preference pair, for `outlast init`."""

from outlast.data.formats.catalog import (
    METADATA_NAME,
    REPLY_NAMES,
    SEVERAL_ANSWERS,
    candidate_answers,
    field_of,
    normalized_name,
)
from outlast.data.formats.columns import Columns, quoted_names
from outlast.data.formats.turns import read_turns
from outlast.data.formats.verdict_words import is_verdict_name, may_be_verdict
from outlast.data.inspect.column_roles import (
    CHOSEN_FIELDS,
    LIKELY_ANSWER_NAMES,
    REJECTED_FIELDS,
    has_input_name,
    is_better_answer,
    is_id_or_date,
    is_metadata,
    is_worse_answer,
    may_be_prompt_or_answer,
)
from outlast.data.inspect.guess_prompt import PromptFinder, Undecided, column_option
from outlast.data.inspect.survey import ColumnStats, ColumnTable
from outlast.data.readers.rows import BadRow


def guess_columns(table: ColumnTable, row_count: int, prompt_finder: PromptFinder | None) -> Columns | None:
    """Return the settings that name a table's answer, and its prompt too unless `prompt_finder` is None.

    The result is None where the rows are best read under their own names. Raises `Undecided` if the user must choose.
    """
    worse = [name for name, stats in table.items() if is_worse_answer(name, stats)]
    better = [name for name, stats in table.items() if is_better_answer(name, stats)]
    better.sort(key=lambda name: field_of(name) not in CHOSEN_FIELDS)
    rejected = [name for name in worse if field_of(name) in REJECTED_FIELDS]
    candidates = [
        name
        for name, stats in table.items()
        if name not in worse + better and may_be_prompt_or_answer(name, stats, row_count)
    ]
    answers = _answers_by_name(candidates, table)

    if rejected or (better and len(worse) == 1):
        chosen = better or [name for name in answers if normalized_name(name) in REPLY_NAMES]
        if not chosen:
            return None
        return _settings_for({"chosen": chosen[0], "rejected": (rejected or worse)[0]}, table, prompt_finder)
    if better and field_of(better[0]) in CHOSEN_FIELDS:  # half a pair
        return None

    answers = answers or better[:1]
    rival_answers = candidate_answers(table)
    if rival_answers and not answers:
        other_fix = "Only if one column is always the answer, name it with --column completion=NAME."
        raise Undecided(f"in {quoted_names(rival_answers)} are {SEVERAL_ANSWERS}. {other_fix}")

    with_turns = [name for name in candidates if table[name].are_turns] if prompt_finder else []
    if with_turns and not answers:
        return Columns({"messages": with_turns[0]}) if len(with_turns) == 1 else None
    if with_turns and with_turns[0] != answers[0] and _is_whole_conversation(with_turns[0], table[with_turns[0]]):
        return Columns({"messages": with_turns[0]})

    if answers:
        return _settings_for({"completion": answers[0]}, table, prompt_finder)
    if worse:
        fix = "Name them, as in --column prompt=question --column completion=answer."
        raise Undecided(f"{quoted_names(worse)} looks like a rejected answer, and no column like a good one. {fix}")
    if prompt_finder and len(candidates) == 1:
        return _settings_for_single_column(candidates[0], table)
    answer = _answer_by_cells(candidates, table, is_prompt_named=not prompt_finder)
    return _settings_for({"completion": answer}, table, prompt_finder) if answer else None


def _answers_by_name(candidates: list[str], table: ColumnTable) -> list[str]:
    """Return the columns whose names say that they are answers, with the likeliest first."""
    answers = [name for name in candidates if normalized_name(name) in LIKELY_ANSWER_NAMES]
    has_reply = any(normalized_name(name) in REPLY_NAMES for name in answers)

    def unlikeliness(name: str) -> tuple[bool, bool, int]:
        judges_reply = has_reply and may_be_verdict(name) and table[name].are_verdicts
        # `label` is often the number of a class that another column spells out.
        may_number_a_class = table[name].are_numbers and normalized_name(name) not in REPLY_NAMES
        return judges_reply, may_number_a_class, LIKELY_ANSWER_NAMES.index(normalized_name(name))

    return sorted(answers, key=unlikeliness)


def _answer_by_cells(candidates: list[str], table: ColumnTable, is_prompt_named: bool) -> str | None:
    """Choose the answer where no column is named as one: the only column of labels, or without labels the last column.

    Return None if the rows are running text. Raises `Undecided` if several columns could be the answer.
    """
    names = [name for name in candidates if not table[name].is_constant] or candidates
    text_column = next((name for name in names if field_of(name) == "text"), None)
    others = [name for name in names if name != text_column and not is_metadata(name)]
    label_columns = [name for name in others if table[name].spellings.labels]
    if text_column and not label_columns:
        label_columns = [name for name in table if is_verdict_name(name)]
        # A corpus has titles and figures beside its text.
        others = [name for name in others if normalized_name(name) != "title" and table[name].are_prose]

    if len(label_columns) == 1:
        is_corpus_score = bool(text_column) and normalized_name(label_columns[0]).endswith("score")
        has_rival = is_prompt_named and len(others) > 1
        if not is_corpus_score and not has_rival:
            return label_columns[0]
    if not label_columns and not others:
        return None
    if not label_columns and not text_column:
        if is_prompt_named and len(others) == 1:
            return others[0]
        # A last column named like `question` is the answer only where the others have such names too.
        last_may_be_answer = not has_input_name(names[-1], table) or all(has_input_name(name, table) for name in names)
        if last_may_be_answer and not is_prompt_named:
            return names[-1]

    unclear = label_columns if text_column and label_columns else others
    example = column_option("completion", (label_columns or others)[0])
    question = f"which column is the answer: {quoted_names(unclear)}? Name it, as in {example}."
    if text_column:
        question += f" If {text_column!r} is running text, say {column_option('text', text_column)}."
    raise Undecided(question)


def _is_whole_conversation(name: str, stats: ColumnStats) -> bool:
    """Return whether a column of turns, under a name that is not ours, ends in a reply and so is more than a prompt."""
    if field_of(name) in ("messages", "conversations", "prompt"):
        return False
    try:
        return read_turns(stats.first_cell, name)[-1]["role"] != "user"
    except BadRow:  # which the survey reports, with its place
        return False


def _settings_for_single_column(name: str, table: ColumnTable) -> Columns | None:
    """Return the settings for a table in which only the column `name` could be a prompt or an answer.

    Thumbs, or an id such as `order_id`, are then the answer to it. With only metadata beside it, it is running text.
    """
    others = [other for other in table if other != name and not is_id_or_date(other)]
    others = [other for other in others if is_verdict_name(other)] or others
    if len(others) == 1 and table[others[0]].are_scalars:
        (other,) = others
        is_id_lookup = normalized_name(other).endswith("_id") and table[name].are_short and field_of(name) != "text"
        if table[other].are_verdicts or is_id_lookup:
            return Columns({"prompt": name, "completion": other})
    may_be_text = table[name].are_scalars and field_of(name) not in ("prompt", "question", "instruction", "text")
    if may_be_text and all(METADATA_NAME.fullmatch(normalized_name(other)) for other in others):
        return Columns({"text": name})
    return None


def _settings_for(answers: dict[str, str], table: ColumnTable, prompt_finder: PromptFinder | None) -> Columns | None:
    """Return the settings that name these answers, given as a column for each field, and the prompt beside them.

    The result is None if a single answer has no prompt. The sides of a pair may hold their prompt themselves.
    """
    paths = {field: _path_of_answer(name, table[name].first_cell) for field, name in answers.items()}
    is_pair = len(answers) == 2
    prompt = prompt_finder.find(paths) if prompt_finder else Columns()
    if prompt is None:
        return Columns(paths) if is_pair else None
    if prompt.formats and not is_pair and table[answers["completion"]].are_scalars:
        return Columns(formats={**prompt.formats, "completion": f"{{{answers['completion']}}}"})
    return Columns({**prompt.renamed, **paths}, prompt.formats)


def _path_of_answer(name: str, cell: object) -> str:
    """Return the path to the answer's text in the column `name`, which is usually the column itself.

    SQuAD keeps the text beside its offset in the passage, and that offset is not to be learned.
    """
    if isinstance(cell, dict) and cell.keys() >= {"text", "answer_start"}:
        return f"{name}.text.0" if isinstance(cell["text"], list) else f"{name}.text"
    if isinstance(cell, list) and cell and _path_of_answer(name, cell[0]) != name:
        return _path_of_answer(f"{name}.0", cell[0])
    return name
