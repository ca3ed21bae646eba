"""Loading the user's own functions, which a job names as `file.py:name` or `module:name`."""

import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from outlast.errors import InputError
from outlast.job.stored.files import StoredFile

if TYPE_CHECKING:  # A reward function's process starts sooner without pydantic.
    from outlast.job.settings.job import Job

HOW_FUNCTIONS_ARE_CALLED = (
    "Write a function as f(prediction, row). It is called for one answer at a time, with the answer's text and a dict "
    "of the row's columns."
)


def enter_workdir(job: "Job") -> None:
    """Move this process to the job's `workdir` and let it import from there, if this machine has that folder."""
    if job.workdir and Path(job.workdir).is_dir():
        os.chdir(job.workdir)
        sys.path.append(job.workdir)


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """Import and return the function that `reference` names. Any failure is an `InputError` about the setting `key`."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{key}: write {reference} as file.py:function or module:function.", key)
    if stored := StoredFile.named_by(source):
        source = str(stored.require_cached(key))
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise InputError(f"{key}: {source} does not exist. Paths are relative to the job file.", key)
    try:
        module = _import_file(Path(source)) if is_file else import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        place = f"{source}:{frames[-1].lineno}" if frames else source
        raise InputError(f"{key} cannot be imported: {place}: {type(error).__name__}: {error}.", key) from None
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {source} has no function named {name}.", key)
    return function


def with_reasoning(function: Callable[..., Any]) -> Callable[[str, dict[str, Any], str], Any]:
    """Wrap a reward or match function so that it can always be called with a prediction, a row and the reasoning.

    The function itself gets the reasoning only if it has a third or later parameter named `reasoning`.
    """
    if "reasoning" in list(inspect.signature(function).parameters)[2:]:
        return lambda prediction, row, reasoning: function(prediction, row, reasoning=reasoning)
    return lambda prediction, row, reasoning: function(prediction, row)


def _import_file(path: Path) -> ModuleType:
    """Import a Python file once. It gets its own name if that is free, as `import loop` and data loaders expect."""
    for name in (path.stem, f"outlast_entrypoint_{path.stem}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
