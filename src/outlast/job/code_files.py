"""Finding the user's own source files behind the functions that a job names. Nothing is imported or run."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from outlast.job.paths import PathKind, map_paths
from outlast.job.stored.files import StoredFile
from outlast.job.stored.functions import is_installed_file
from outlast.storage.records import Json


def functions_by_key(settings: Json) -> dict[str, str]:
    """Return each `file.py:name`, `module:name` or stored function in a job's settings, by its dotted key."""
    functions = {}

    def collect(key: str, kind: PathKind, path: str) -> str:
        if kind == "code":
            functions[key] = path
        return path

    map_paths(settings, collect)
    return functions


def defining_file(function: str, workdir: str | None) -> Path | None:
    """Return the user's file that defines a function, or None if the function is stored, a library's, or missing."""
    source = function.rpartition(":")[0]
    if StoredFile.named_by(source):
        return None
    if source.endswith(".py"):
        return Path(source) if Path(source).is_file() else None
    return _module_file(source, Path(workdir or "."))


def files_used_by(function: str, workdir: str | None) -> list[Path]:
    """Return the user's own files that define a function or that it imports, directly or not."""
    if stored := StoredFile.named_by(function):
        pending = list(_imported_files(stored.cache_path, Path(workdir or ".")))
    else:
        file = defining_file(function, workdir)
        pending = [file] if file else []
    files = []
    while pending:
        file = pending.pop()
        if file not in files:
            files.append(file)
            pending += _imported_files(file, file.parent)
    return files


def _imported_files(file: Path, folder: Path) -> Iterator[Path]:
    """Yield the files of the user's own modules that a file's `import` statements name."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from filter(None, (_module_file(alias.name, folder) for alias in node.names))
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            # What is imported from a package may be a module itself.
            for parts in (package, *([*package, alias.name] for alias in node.names)):
                if node.level:
                    found = _source_at(file.parent.joinpath(*[".."] * (node.level - 1), *parts).resolve())
                else:
                    found = _module_file(".".join(parts), folder)
                if found:
                    yield found


def _module_file(name: str, folder: Path) -> Path | None:
    """Return the file of one of the user's own modules, which is sought on `sys.path` and then in `folder`."""
    top_level, *inner = name.split(".")
    if not top_level or top_level in ("outlast", "__main__"):
        return None
    spec = None
    with suppress(ValueError):  # A module that was made in memory has no spec.
        spec = find_spec(top_level)
    if spec is None:
        return _source_at(folder.joinpath(top_level, *inner))
    if inner:
        candidates = [_source_at(Path(location, *inner)) for location in spec.submodule_search_locations or ()]
        file = next(filter(None, candidates), None)
    else:
        file = Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    return file if file and file.is_file() and not is_installed_file(file) else None


def _source_at(path: Path) -> Path | None:
    """Return the source file of the package or module at `path`, which has no ending, or None if there is none."""
    return next((file for file in (path / "__init__.py", Path(f"{path}.py")) if file.is_file()), None)
