"""Guessing which of a table's columns make the prompt, for `outlast init`.

A column may hold what the answer depends on, or give the answer away, and its cells seldom show which. So a column
joins others in the prompt, or is left out, only where its name or its cells say what it is. Otherwise init asks.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from outlast.data.formats.catalog import METADATA_NAME, normalized_name
from outlast.data.formats.columns import Columns, quoted_names, refers_to_column
from outlast.data.formats.verdict_words import may_be_verdict
from outlast.data.inspect.column_roles import LIKELY_ANSWER_NAMES, has_input_name, may_be_in_prompt
from outlast.data.inspect.survey import ColumnStats, ColumnTable

_NOTE_NAME = re.compile(r"author|annotator|user(_?name)?|customer|agent|channel|priority|status|difficulty|topic")
_LANGUAGE_NAME = re.compile(r"(.*_)?lang(uage)?")


class Undecided(Exception):
    """Only the user can tell what a column is. The message is the question, with the options that answer it."""


@dataclass(frozen=True)
class PromptFinder:
    """Finds the columns of a table's prompt, once those of its answer are known."""

    unclaimed: ColumnTable
    """The columns that the user has neither named nor ignored."""
    all_columns: ColumnTable

    def find(self, answers: Mapping[str, str]) -> Columns | None:
        """Return the settings that name or build the prompt, or None if no column could be in it.

        `answers` has, for each field that is an answer, its column or its path within a column. Raises `Undecided`.
        """
        answer_columns = [
            name for name in self.all_columns if any(refers_to_column(path, name) for path in answers.values())
        ]
        if not answer_columns:
            return None
        others = {
            name: stats
            for name, stats in self.unclaimed.items()
            if name not in answer_columns and may_be_in_prompt(name, stats)
        }
        answer_options = " ".join(column_option(field, path) for field, path in answers.items())
        names = _choose_prompt_columns(others, self.all_columns[answer_columns[0]], answer_options)
        if _is_one_readable_column(names, others):
            return Columns({"prompt": names[0]})
        return Columns(formats={"prompt": labelled_lines_pattern(names)}) if names else None


def labelled_lines_pattern(names: Sequence[str]) -> str:
    """Return the `data.format` pattern of a prompt that has each of these columns on a line, after its name."""
    return "\n".join(f"{name}: {{{name}}}" for name in names)


def column_option(field: str, name: str) -> str:
    """Return the option of `outlast init` that takes a field from the column `name`, quoted for a shell."""
    return f"--column {shlex.quote(f'{field}={name}')}"


def _choose_prompt_columns(others: ColumnTable, answer: ColumnStats, answer_options: str) -> list[str]:
    """Return those of the columns beside the answer that the model is to be given.

    Raises `Undecided` if the prompt has several columns, and it is unclear whether one belongs. The question repeats
    `answer_options`, the command's options that name the answer.
    """
    answer_is_label = bool(answer.spellings.labels)
    candidates = [
        name
        for name, stats in others.items()
        if has_input_name(name, others) or not _is_side_note(name, stats, answer_is_label)
    ]
    if any(others[name].are_varied for name in candidates):
        candidates = [name for name in candidates if has_input_name(name, others) or not others[name].are_figures]
    if not candidates:
        candidates = [name for name, stats in others.items() if stats.are_scalars and not stats.is_constant]
    if _is_one_readable_column(candidates, others):
        return candidates

    with_turns = [name for name in candidates if others[name].are_turns]
    if with_turns:
        sure = with_turns[:1]  # turns cannot be joined with other columns
    else:
        named_as_input = [name for name in candidates if has_input_name(name, others)]
        sure = [name for name in named_as_input if not _repeats_prompt_and_answer(name, others, answer)]
    unsure = [name for name in candidates if name not in sure]
    if unsure:
        raise Undecided(_question_about(unsure, sure, answer_options))
    return sure


def _is_one_readable_column(names: list[str], table: ColumnTable) -> bool:
    """Return whether `names` is a single column that can be a prompt as it stands, because it holds text or turns."""
    return len(names) == 1 and (table[names[0]].are_scalars or table[names[0]].are_turns)


def _repeats_prompt_and_answer(name: str, table: ColumnTable, answer: ColumnStats) -> bool:
    """Return whether a column holds another column's prompt and the answer, as a `text` for another trainer does."""
    text = str(table[name].first_cell)
    prompts = [str(stats.first_cell) for other, stats in table.items() if other != name and stats.are_prose]
    return any(prompt in text and str(answer.first_cell) in text.replace(prompt, "") for prompt in prompts)


def _is_side_note(name: str, stats: ColumnStats, answer_is_label: bool) -> bool:
    """Return whether a column is a note about the row or another answer, and so does not belong in the prompt."""
    normalized = normalized_name(name)
    if stats.is_constant:
        return True
    if normalized in LIKELY_ANSWER_NAMES or may_be_verdict(name):
        # A label may be about a text beside it, as a grade is about a solution, or a stance about its target.
        may_be_what_is_labelled = not stats.are_figures and (normalized == "target" or stats.are_prose)
        return not (answer_is_label and may_be_what_is_labelled)
    if _LANGUAGE_NAME.fullmatch(normalized):  # it may be the language to answer in
        return answer_is_label
    return bool(METADATA_NAME.fullmatch(normalized) or _NOTE_NAME.fullmatch(normalized)) and not stats.are_prose


def _question_about(unsure: list[str], sure: list[str], answer_options: str) -> str:
    """Ask the user whether the `unsure` columns belong in the prompt, and give the options to answer with."""
    sure_options = " ".join([answer_options, *(column_option("prompt", name) for name in sure)])
    unsure_options = " ".join(column_option("prompt", name) for name in unsure[:12])
    return (
        f"is the model to be given {quoted_names(unsure)}? "
        "Such a column may hold what the answer depends on, or give the "
        "answer away. Name the columns yourself:\n"
        f"  these seem sure: {sure_options}\n"
        f"  add what the model is to see: {unsure_options}"
    )
