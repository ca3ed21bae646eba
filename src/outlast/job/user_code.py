"""Finding the user's own functions."""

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

if TYPE_CHECKING:  # a reward function's process starts sooner without pydantic
    from outlast.job.settings.job import Job


def enter_workdir(job: "Job") -> None:
    if job.workdir and Path(job.workdir).is_dir():
        os.chdir(job.workdir)
        sys.path.append(job.workdir)


def load_function(reference: str, key: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{key}: write {reference} as file.py:function or module:function.", key)
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}: {source} does not exist. Paths are relative to the job file.", key)
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
        place = f"{source}:{frames[-1].lineno}" if frames else source
        raise InputError(f"{key} cannot be imported: {place}: {type(error).__name__}: {error}.", key) from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{key}: {source} has no function named {name}.", key)
    return function


def with_reasoning(function: Callable[..., Any]) -> Callable[[str, dict[str, Any], str], Any]:
    """A reward or match function, which gets the reasoning only if it has a further argument of that name."""
    if "reasoning" in list(inspect.signature(function).parameters)[2:]:
        return lambda prediction, row, reasoning: function(prediction, row, reasoning=reasoning)
    return lambda prediction, row, reasoning: function(prediction, row)


def _import_file(path: Path) -> ModuleType:
    # Under its own name where that is free, as a data loader's workers and `import loop` expect.
    for name in (path.stem, f"outlast_entrypoint_{path.stem}"):
        if name not in sys.modules:
            break
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
