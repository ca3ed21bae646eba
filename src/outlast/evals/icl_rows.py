"""Reading the rows of an in-context-learning task, and building few-shot prompts from them as llm-foundry does."""

import random
from collections.abc import Iterator

from outlast.data.formats.source import read_rows
from outlast.errors import InputError
from outlast.job.settings.evals import IclTask
from outlast.storage.records import Json

TaskRow = Json
"""A checked row of a task: its `place` in the file, the fields of its task type, and any optional fields."""

_REQUIRED_FIELDS = {
    "language_modeling": ("context", "continuation"),
    "multiple_choice": ("query", "choices", "gold"),
    "schema": ("context_options", "continuation", "gold"),
    "generation_task_with_answers": ("context", "answer"),
}
_OPTIONAL_FIELDS = {"generation_task_with_answers": ("aliases", "chain_of_thought")}
_LIST_FIELDS = ("choices", "context_options", "aliases")


def read_task_rows(task: IclTask, key: str) -> list[TaskRow]:
    """Read and check every row of a task's file, whatever the eval's limit, since any may be a few-shot example."""
    rows = [_check_row(task, place, row) for place, row in read_rows(task.dataset_uri, key)]
    if not rows:
        raise InputError(f"{task.dataset_uri} has no rows. Name a file with one JSON object a line.", key)
    return rows


def _check_row(task: IclTask, place: str, raw_row: Json) -> TaskRow:
    """Return the fields of a row that the task uses, in their proper types. Raises InputError for a bad row."""
    required = list(_REQUIRED_FIELDS[task.icl_task_type])
    if task.has_categories:
        required.append("category")
    optional = [name for name in _OPTIONAL_FIELDS.get(task.icl_task_type, ()) if raw_row.get(name) is not None]
    row: TaskRow = {"place": place}
    for name in required + optional:
        value = raw_row.get(name)
        if value is None:
            raise InputError(
                f"{place}: the row has no {name}. A row of this {task.icl_task_type} task needs {', '.join(required)}. "
                "Fix the row, or the task's settings."
            )
        if name == "gold":
            row[name] = _as_option_index(value, len(options_of(row)), place)
        elif name in _LIST_FIELDS:
            row[name] = _as_texts(value, name, place)
        else:
            text = _as_text(value, name, place)
            row[name] = text.strip() if task.strip_dataset else text
    for name in ("answer", "continuation"):
        if row.get(name) == "":
            raise InputError(f"{place}: the {name} is empty. Fix or remove the row.")
    return row


def _as_text(value: object, name: str, place: str) -> str:
    """Return a field that holds a string or a number as a string. Raises InputError for any other type."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{place}: {name} must be text, not {value!r:.60}. Fix the row.")
    return str(value)


def _as_texts(value: object, name: str, place: str) -> list[str]:
    """Return a field as a list of strings, or raise InputError. Only `aliases` may be an empty list."""
    if not isinstance(value, list) or (not value and name != "aliases"):
        raise InputError(f"{place}: {name} must be a list of texts, not {value!r:.60}. Fix the row.")
    return [_as_text(item, f"each of {name}", place) for item in value]


def _as_option_index(gold: object, option_count: int, place: str) -> int:
    """Return a row's `gold` field as the index of its right option. A table's export may write 1 as 1.0 or "1"."""
    for index in range(option_count):
        if not isinstance(gold, bool) and gold in (index, str(index)):
            return index
    fix = f"Give a number from 0 to {option_count - 1}."
    raise InputError(f"{place}: gold is {gold!r:.60}, and the row has {option_count} options. {fix}")


def options_of(row: TaskRow) -> list[str]:
    """Return what a row asks the model to choose among: a question's answers, or a schema's contexts."""
    return row.get("choices") or row["context_options"]


def fewshot_indices(row_count: int, shots: int, seed: int) -> Iterator[list[int]]:
    """Yield, for each row in turn, the indices of the other rows that serve as its few-shot examples.

    The random draws and the order of the examples, which is that of a Python set, are the same as llm-foundry's.
    """
    rng = random.Random(seed)
    for row in range(row_count):
        examples = set(rng.sample(range(row_count), min(shots, row_count - 1)))
        if row in examples:
            examples.remove(row)
            replacement = rng.choice(range(row_count))
            while replacement in examples or replacement == row:
                replacement = rng.choice(range(row_count))
            examples.add(replacement)
        yield list(examples)


def fewshot_preamble(task: IclTask, examples: list[TaskRow]) -> str:
    """Return the text that comes before a row's own question: the task's prompt string, and the answered examples."""
    text = task.prompt_string
    for row in examples:
        question = row["context_options"][row["gold"]] if "context_options" in row else _question_of(row)
        text += _question_prefix(task, text) + question + task.continuation_delimiter + worked_answer(task, row)
    return text


def question_texts(task: IclTask, row: TaskRow, preamble: str) -> list[str]:
    """Return the text that follows the preamble in a row's prompt: one for each option of a schema, and else one."""
    prefix = _question_prefix(task, preamble)
    if task.icl_task_type != "schema":
        text = prefix + _question_of(row) + task.continuation_delimiter
        return [text.rstrip() if task.strip_dataset else text]
    if not preamble:
        delimiter = ""
    elif task.strip_dataset:
        delimiter = task.continuation_delimiter.rstrip()
    else:
        delimiter = task.continuation_delimiter
    return [prefix + option + delimiter for option in row["context_options"]]


def worked_answer(task: IclTask, row: TaskRow) -> str:
    """Return a row's right answer as a few-shot example shows it, after its chain of thought if it has one."""
    if "choices" in row:
        return row["choices"][row["gold"]]
    if "chain_of_thought" in row:
        return row["chain_of_thought"] + task.cot_delimiter + row["answer"]
    if "answer" in row:
        return row["answer"]
    return row["continuation"]


def _question_of(row: TaskRow) -> str:
    return row["query"] if "query" in row else row["context"]


def _question_prefix(task: IclTask, preceding_text: str) -> str:
    """Return the delimiters that go before a question. llm-foundry puts them in the opposite order in a schema task."""
    example_delimiter = task.example_delimiter if preceding_text else ""
    if task.icl_task_type == "schema":
        return task.question_prelimiter + example_delimiter
    return example_delimiter + task.question_prelimiter
