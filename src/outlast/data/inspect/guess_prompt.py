"""Which of a table's columns make the prompt, for `outlast init`.

A column may hold what the answer depends on, or give the answer away, and its cells seldom show which. So a column
joins others in the prompt, or is left out, only where its name or its cells say what it is. Otherwise init asks.
"""

import re
import shlex
from collections.abc import Sequence

from outlast.data.formats.catalog import ANSWER_NAMES, CLASS_NAMES, METADATA, is_part_of_prompt, plain_name
from outlast.data.formats.columns import listed
from outlast.data.formats.verdict_words import may_be_verdict
from outlast.data.inspect.survey import Cells

Table = dict[str, Cells]

ANSWERS = (*ANSWER_NAMES, *CLASS_NAMES, "answers", "solution", "translation", "ground_truth", "json", "entities")
# Matched without underscores.
_PART = re.compile(
    r"(user|customer|ticket|e?mail|review|article|product|issue|post|question|input|source)?"
    r"(prompt|instruction|question|query|problem|input|context|passage|paragraph|document|article|knowledge|schema|"
    r"subject|title|headline|body|text|content|description|message|sentence|premise|hypothesis|claim|evidence)s?[12ab]?"
)
_NOTE = re.compile(r"author|annotator|user(_?name)?|customer|agent|channel|priority|status|difficulty|topic")
_LANGUAGE = re.compile(r"(.*_)?lang(uage)?")


class Undecided(Exception):
    """Only the user can say. The message is the question, with the options that answer it."""


def prompt_columns(others: Table, answer: Cells, answer_options: str) -> list[str]:
    """Of the columns beside the answer, those that the model is given. `answer_options` name the answer."""
    is_label = bool(answer.values.labels)
    asked = [name for name, cells in others.items() if is_part(name, others) or not _is_aside(name, cells, is_label)]
    if any(others[name].are_varied for name in asked):
        asked = [name for name in asked if is_part(name, others) or not others[name].are_figures]
    asked = asked or [name for name, cells in others.items() if cells.are_plain and not cells.is_constant]
    if len(asked) == 1 and (others[asked[0]].are_plain or others[asked[0]].are_turns):
        return asked
    # Turns cannot be joined with other columns.
    turns = [name for name in asked if others[name].are_turns]
    known = turns[:1] or [name for name in asked if is_part(name, others) and not _is_example(name, others, answer)]
    unknown = [name for name in asked if name not in known]
    if unknown:
        raise Undecided(_question(answer_options, known, unknown))
    return known


def joined(names: Sequence[str]) -> str:
    """The `data.format` of a prompt that has each of these columns on a line."""
    return "\n".join(f"{name}: {{{name}}}" for name in names)


def column_option(field: str, name: str) -> str:
    return f"--column {shlex.quote(f'{field}={name}')}"


def is_part(name: str, table: Table) -> bool:
    """Whether the name is a usual one for a part of a task."""
    return is_part_of_prompt(name, table) or bool(_PART.fullmatch(plain_name(name).replace("_", "")))


def _is_example(name: str, table: Table, answer: Cells) -> bool:
    """Whether the column is the prompt and the answer again, as a `text` that was made for another trainer is."""
    text = str(table[name].first)
    prompts = [str(cells.first) for other, cells in table.items() if other != name and cells.are_prose]
    return any(prompt in text and str(answer.first) in text.replace(prompt, "") for prompt in prompts)


def _is_aside(name: str, cells: Cells, is_label: bool) -> bool:
    """Whether the column is a note about the row, or another answer."""
    plain = plain_name(name)
    if cells.is_constant:
        return True
    if plain in ANSWERS or may_be_verdict(name):
        # A class may be about a text beside it, as a grade is about a solution, or a stance about its target.
        return not is_label or cells.are_figures or (plain != "target" and not cells.are_prose)
    if _LANGUAGE.fullmatch(plain):  # it may be the language to answer in
        return is_label
    return bool(METADATA.fullmatch(plain) or _NOTE.fullmatch(plain)) and not cells.are_prose


def _question(answer_options: str, known: list[str], unknown: list[str]) -> str:
    sure = " ".join([answer_options, *(column_option("prompt", name) for name in known)])
    unsure = " ".join(column_option("prompt", name) for name in unknown[:12])
    return (
        f"is the model to be given {listed(unknown)}? Such a column may hold what the answer depends on, or give the "
        f"answer away. Name the columns yourself:\n  these seem sure: {sure}\n  add what the model is to see: {unsure}"
    )
