"""Warning that a run's results may come from an earlier version of the user's own files.

A run names a function in a file or module, and continues whatever happens to that code, so that a fault can be mended.
In a notebook, though, an edit followed by the same call looks like a new experiment.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from outlast.job.paths import PathKind, map_paths
from outlast.job.stored.files import StoredFile
from outlast.job.stored.functions import is_installed
from outlast.runs.views.reader import RunReader
from outlast.storage.records import Json


def edited_code_warnings(run: RunReader) -> list[str]:
    """Return a sentence for each file of the user's code that was modified after the run began to use it."""
    job = run.settings
    functions = _functions_by_key(job)
    if not functions:
        return []
    claims = [event for event in run.events() if event["kind"] == "Claimed"]
    if not claims:
        return []
    training_functions = _functions_by_key({"train": job.get("train")}).values()
    warnings = []
    for key, function in functions.items():
        section, *names = key.split(".")
        if section != "evals":
            began = claims[0]["time"]
            stale = "the steps that it took before then"
            fix = "To train with the code as it is now, give the job a new name."
        elif function in training_functions:  # The warning on training covers it.
            continue
        else:
            began = _first_use(claims, f"eval/{names[0]}")
            stale = f"the scores that the eval {names[0]} gave before then"
            fix = "To score with the code as it is now, give the eval a new name."
        for file in _files_of(function, Path(job.get("workdir") or ".")):
            if file.stat().st_mtime > began:
                warnings.append(f"{file} was modified after this run first used it, and the run keeps {stale}. {fix}")
    return list(dict.fromkeys(warnings))


def _functions_by_key(job: Json) -> dict[str, str]:
    functions = {}

    def collect(key: str, kind: PathKind, path: str) -> str:
        if kind == "code":
            functions[key] = path
        return path

    map_paths(job, collect)
    return functions


def _first_use(claims: list[Json], work: str) -> float:
    """Return the time of the first claim in which an eval had the settings and the rows that it has now."""
    current_key = claims[-1]["fields"]["keys"].get(work)
    return float(next(claim["time"] for claim in claims if claim["fields"]["keys"].get(work) == current_key))


def _files_of(function: str, workdir: Path) -> list[Path]:
    """Return the user's own files that define a function or that it imports, directly or not."""
    source = function.rpartition(":")[0]
    if stored := StoredFile.named_by(source):
        pending = list(_imported_files(stored.cache_path, workdir))
    elif source.endswith(".py"):
        pending = [Path(source)]
    else:
        pending = list(_module_file(source, workdir))
    files = []
    while pending:
        file = pending.pop()
        if file not in files and file.is_file():
            files.append(file)
            pending += _imported_files(file, file.parent)
    return files


def _imported_files(file: Path, folder: Path) -> Iterator[Path]:
    """Yield the files of the user's own modules that a file's `import` statements may name."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_file(alias.name, folder)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from _module_file(node.module, folder)


def _module_file(name: str, folder: Path) -> Iterator[Path]:
    """Yield a module's file unless it is a library's. One that this process has not imported is sought in `folder`."""
    module = sys.modules.get(name)
    if module is None:
        yield folder / f"{name.replace('.', '/')}.py"
    elif not is_installed(module) and name.partition(".")[0] != "outlast":
        yield Path(str(module.__file__))
