"""Finding, loading and hashing the tasks of lm-evaluation-harness, an optional dependency that is imported on use."""

import re
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from outlast.errors import InputError
from outlast.evals.base import digest_of
from outlast.job.settings.evals import HarnessEval
from outlast.models.hub.retries import with_retries
from outlast.text import did_you_mean

if TYPE_CHECKING:
    from lm_eval.api.task import Task

HARNESS_SEED = 1234
"""The harness's own default seed."""
_NO_RIGHT_CHOICE = -100
"""The target by which the harness marks a row that has no right choice."""


class LoadedTasks(TypedDict):
    """The parts that we read of what the harness's `TaskManager.load` returns."""

    tasks: dict[str, "Task"]
    groups: dict[str, object]


def load_tasks(spec: HarnessEval, key: str) -> LoadedTasks:
    """Load the tasks that an eval names, with their data and their number of few-shot examples set.

    Raises InputError for a task that is unknown, fails to load, or would run code that the model writes.
    """
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False, include_path=folders_to_index(spec.tasks, key))
    for name in spec.tasks:
        if not Path(name).is_absolute() and name not in manager.task_index:
            known = {file.stem for file in _built_in_folder().glob("*/[!_]*.yaml")} - {name}
            fix = did_you_mean(name, known) or " Name one of its tasks, or a YAML file."
            raise InputError(f"{key}: lm-evaluation-harness has no task {name}.{fix}", key)
    try:
        loaded = with_retries(lambda: manager.load(list(spec.tasks)))
    except Exception as error:  # a task is templates and code, and reads its data here, so any error is possible
        raise InputError(f"{key}: {_one_line(error)}. Check the task and that its data can be read.", key) from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"{key}: {name} runs code that the model writes. Use a command eval in a sandbox.", key)
        task_shots = task.get_config("num_fewshot")
        # As in the harness, a task that fixes zero examples keeps zero.
        if spec.num_fewshot is None or task_shots == 0:
            task.set_config("num_fewshot", task_shots or 0)
        else:
            task.set_config("num_fewshot", spec.num_fewshot)
        task.set_fewshot_seed(HARNESS_SEED)
    return loaded


def folders_to_index(tasks: list[str], key: str) -> list[Path]:
    """Return the folders of task definitions that the harness must index to find these tasks, its own folders first.

    A task is a built-in name or the absolute path of a YAML file. Indexing all the built-in tasks takes 20 seconds,
    whereas searching their text for a name takes one.
    """
    built_in = _built_in_folder()
    files = [Path(task) for task in tasks if Path(task).is_absolute()]
    names = [task for task in tasks if not Path(task).is_absolute()]
    folders = set()
    for file in files:
        if not file.is_file():
            raise InputError(f"{key}: there is no file {file}. Check the path.", key)
        defines_group = re.search(rb"(?m)^group:", file.read_bytes())
        if defines_group:
            folders |= {built_in, file.parent}
    if names:
        folders |= _built_in_folders_that_mention(names)
    if built_in in folders:
        folders = {folder for folder in folders if built_in not in folder.parents}
    return sorted(folders, key=lambda folder: (not folder.is_relative_to(built_in), folder))


def _built_in_folder() -> Path:
    import lm_eval.tasks

    return Path(lm_eval.tasks.__file__).parent


def _built_in_folders_that_mention(names: list[str]) -> set[Path]:
    """Return the harness's task folders in which a YAML file has one of these names as a value.

    If a name is that of a group, whose members may be anywhere, the result includes the root of all the folders.
    """
    built_in = _built_in_folder()
    any_name = rf"[\"']?(?:{'|'.join(map(re.escape, names))})[\"']?"
    as_value = re.compile(rf"(?m)[:\-\[,] *{any_name} *(?:$|[,\]#])")
    as_group = re.compile(rf"(?m)^\W?group\W+{any_name}")
    folders = set()
    for file in built_in.glob("*/**/*"):
        if not file.name.endswith(("yaml", "yml")):
            continue
        text = file.read_text(encoding="utf-8")
        if not as_value.search(text):
            continue
        if as_group.search(text):
            folders.add(built_in)
        else:
            folders.add(built_in / file.relative_to(built_in).parts[0])
    return folders


def data_files_of(task: "Task") -> list[str]:
    """Return a task's data files, of all its splits, or else the name of its dataset."""
    source = (task.config.dataset_kwargs or {}).get("data_files") or task.config.dataset_path or []
    splits = source.values() if isinstance(source, dict) else [source]
    files = []
    for split in splits:
        files += split if isinstance(split, list) else [split]
    return list(map(str, files))


def task_digest(task: "Task", limit: int | None, key: str) -> str:
    """Return a hash of all that decides a task's scores. Raises InputError for a row that would fail in scoring."""
    return _prompts_digest(task, limit, key) + _rows_digest(task, limit)


def _prompts_digest(task: "Task", limit: int | None, key: str) -> str:
    """Hash a task's settings with the rendered prompt, target and choices of each of its first `limit` rows."""
    rendered = []
    for index, doc in task.doc_iterator(limit=limit):
        try:
            rendered.append(_render_row(task, doc))
        except Exception as error:  # a task's templates and code can raise anything
            raise InputError(f"{key}: row {index + 1} of {task.task_name}: {_one_line(error)}. Fix it.", key) from None
    settings = {name: value for name, value in task.dump_config().items() if name not in ("metadata", "dataset_kwargs")}
    return digest_of([rendered, _stable_repr(settings)])


def _render_row(task: "Task", doc: object) -> tuple[object, object, object]:
    """Return a row's prompt, target and choices. Raises ValueError if its right choice is not among the choices."""
    choices = task.doc_to_choice(doc) if task.config.doc_to_choice is not None else None
    text = task.doc_to_text(doc)
    target = task.doc_to_target(doc)
    # Where the choices are the contexts, as in Winograd, the harness keeps the right choice's index in the text.
    gold = text if getattr(task, "multiple_input", False) else target
    if choices and type(gold) is int and gold != _NO_RIGHT_CHOICE and not 0 <= gold < len(choices):
        raise ValueError(f"the target is {gold}, and the row has {len(choices)} choices")
    return text, target, choices


def _rows_digest(task: "Task", limit: int | None) -> str:
    """Hash the raw rows, which covers what is not rendered: few-shot examples, and fields that a task's code reads."""
    fewshot_docs = task.fewshot_docs() if task.get_config("num_fewshot") else None
    scored_docs = (doc for _, doc in task.doc_iterator(limit=limit))
    return digest_of([digest_of(_stable_repr(doc)) for doc in chain(scored_docs, fewshot_docs or ())])


def _stable_repr(value: object) -> str:
    """Return a value's `repr` without the memory addresses that the reprs of functions contain."""
    return re.sub(r" at 0x[0-9a-f]+", "", ascii(value))


def _one_line(error: Exception) -> str:
    """Return an exception's type and message on one line, with at most 300 characters of the message."""
    message = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {message:.300}"
