"""The rows of an in-context-learning task, and the prompts that llm-foundry makes of them."""

import random
from collections.abc import Iterator
from typing import Any

from outlast.data.formats.stream import read_rows
from outlast.errors import InputError
from outlast.job.settings.evals import IclTask

Row = dict[str, Any]

_FIELDS = {
    "language_modeling": ("context", "continuation"),
    "multiple_choice": ("query", "choices", "gold"),
    "schema": ("context_options", "continuation", "gold"),
    "generation_task_with_answers": ("context", "answer"),
}
_LISTS = ("choices", "context_options", "aliases")


def read_task(task: IclTask, key: str) -> list[Row]:
    """Every row of the task's file, checked, with its `place`. Any of them may be drawn as an example."""
    rows = [_checked(task, place, row) for place, row in read_rows(task.dataset_uri, key)]
    if not rows:
        raise InputError(f"{task.dataset_uri} has no rows. Name a file with one JSON object a line.", key)
    return rows


def _checked(task: IclTask, place: str, given: Row) -> Row:
    needed = [*_FIELDS[task.icl_task_type], *(["category"] if task.has_categories else [])]
    optional = ["aliases", "chain_of_thought"] if "answer" in needed else []
    row: Row = {"place": place}
    for name in needed + [name for name in optional if given.get(name) is not None]:
        value = given.get(name)
        if value is None:
            raise InputError(
                f"{place}: the row has no {name}. A row of this {task.icl_task_type} task needs {', '.join(needed)}. "
                "Fix the row, or the task's settings."
            )
        if name == "gold":
            row[name] = _gold(value, len(row.get("choices") or row["context_options"]), place)
        elif name not in _LISTS:
            text = _text(value, name, place)
            row[name] = text.strip() if task.strip_dataset else text
        elif isinstance(value, list) and (value or name == "aliases"):
            row[name] = [_text(item, f"each of {name}", place) for item in value]
        else:
            raise InputError(f"{place}: {name} must be a list of texts, not {value!r:.60}. Fix the row.")
    if row.get("answer") == "" or row.get("continuation") == "":
        raise InputError(f"{place}: the {'answer' if optional else 'continuation'} is empty. Fix or remove the row.")
    return row


def _text(value: Any, name: str, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}. Fix the row.")
    return str(value)


def _gold(value: Any, options: int, place: str) -> int:
    # A table's export writes 1 as 1.0 or "1".
    for index in range(options):
        if not isinstance(value, bool) and value in (index, str(index)):
            return index
    fix = f"Give a number from 0 to {options - 1}."
    raise InputError(f"{place}: gold is {value!r:.60}, and the row has {options} options. {fix}")


def fewshot_picks(rows: int, shots: int, seed: int) -> Iterator[list[int]]:
    """For each row in turn, the rows that are its examples. The draws and their order are llm-foundry's."""
    generator = random.Random(seed)
    for row in range(rows):
        picks = set(generator.sample(range(rows), min(shots, rows - 1)))
        if row in picks:
            picks.remove(row)
            while (other := generator.choice(range(rows))) in picks or other == row:
                pass
            picks.add(other)
        yield list(picks)


def preamble(task: IclTask, examples: list[Row]) -> str:
    text = task.prompt_string
    for row in examples:
        context = row["context_options"][row["gold"]] if "context_options" in row else _context(row)
        text += _lead_in(task, text) + context + task.continuation_delimiter + worked_answer(task, row)
    return text


def questions(task: IclTask, row: Row, before: str) -> list[str]:
    """What follows the preamble `before`: one text, or one for each option of a schema."""
    delimiter = task.continuation_delimiter
    if task.icl_task_type != "schema":
        text = _lead_in(task, before) + _context(row) + delimiter
        return [text.rstrip() if task.strip_dataset else text]
    delimiter = "" if not before else delimiter.rstrip() if task.strip_dataset else delimiter
    return [_lead_in(task, before) + option + delimiter for option in row["context_options"]]


def worked_answer(task: IclTask, row: Row) -> str:
    """The right answer as an example shows it."""
    if "choices" in row:
        return row["choices"][row["gold"]]
    if "chain_of_thought" in row:
        return row["chain_of_thought"] + task.cot_delimiter + row["answer"]
    return row["answer" if "answer" in row else "continuation"]


def _context(row: Row) -> str:
    return row["query" if "query" in row else "context"]


def _lead_in(task: IclTask, before: str) -> str:
    delimiter = task.example_delimiter if before else ""
    if task.icl_task_type == "schema":
        return task.question_prelimiter + delimiter
    return delimiter + task.question_prelimiter
