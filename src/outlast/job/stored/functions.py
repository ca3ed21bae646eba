"""Turning a function object into something that another process can load: a path to its module, or its source.

A function at the top level of a real module is named by that module. Any other, such as one from a notebook's cell,
is written to a file of its own, with the imports and the other such functions that it uses. Values are never copied:
a function that reads a variable of the notebook is refused.
"""

import ast
import builtins
import dis
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from outlast.errors import InputError
from outlast.job.stored.files import write_to_cache

Definition = ast.FunctionDef | ast.Lambda

_LAMBDA_NAME = "function"
_IN_A_FILE = "put it in a .py file and give it as file.py:name"
_UNDEFINED = object()


def function_path(function: Callable[..., Any], key: str) -> str:
    """Return the `file.py:name`, `module:name` or `stored://` path by which a worker can load the function."""
    if home := _importable_home(function):
        return _path_in_module(*home)
    module = _ModuleSource(key)
    name = getattr(inspect.unwrap(function), "__name__", "")
    if not name.isidentifier():
        name = _LAMBDA_NAME
    module.define(function, name)
    file = write_to_cache([module.text().encode()], ".py")
    return f"{file.url}:{name}"


def _importable_home(value: Any) -> tuple[ModuleType, str] | None:
    """Return the module and the name under which another process finds this function or class, if there is one."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    name = getattr(value, "__name__", None)
    if module is None or module.__name__ == "__main__" or module.__spec__ is None or not isinstance(name, str):
        return None
    return (module, name) if getattr(module, name, None) is value else None


def _path_in_module(module: ModuleType, name: str) -> str:
    """Name a user's single file by its path, since a worker's `sys.path` may lack the file's folder."""
    file = getattr(module, "__file__", None) or ""
    if file.endswith(".py") and not module.__package__ and not _is_installed(module):
        return f"{Path(file).absolute()}:{name}"
    return f"{module.__name__}:{name}"


def _is_installed(module: ModuleType) -> bool:
    """Return whether a module is part of Python or of an installed package."""
    file = getattr(module, "__file__", None)
    return file is None or is_installed_file(Path(file))


def is_installed_file(file: Path) -> bool:
    """Return whether a file is part of Python or of an installed package."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    return "site-packages" in file.parts or any(file.is_relative_to(folder) for folder in folders)


class _ModuleSource:
    """The source of a module that defines a function, and everything that the function names."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._values: dict[str, object] = {}
        """What each of the module's global names stands for in this process."""
        self._imports: set[str] = set()
        self._definitions: list[str] = []

    def text(self) -> str:
        # Annotations are then never evaluated, so the names in them need not exist.
        imports = "\n".join(["from __future__ import annotations", "", *sorted(self._imports)])
        return "\n\n\n".join([imports.rstrip(), *self._definitions]) + "\n"

    def define(self, function: Any, name: str) -> None:
        """Add the definition of a function under `name`, after all that the function depends on."""
        inner = self._plain_function(function)
        definition = self._definition_of(inner)
        decorators = [] if isinstance(definition, ast.Lambda) else definition.decorator_list
        if _count_wrappers(function) > len(decorators):
            raise self._refusal(
                f"{name} was wrapped by a call, which cannot be repeated. Write the wrapper as an @decorator on its def"
            )
        if isinstance(definition, ast.Lambda):
            self._claim(name, function, name)
            statement = f"{name} = {ast.unparse(definition)}"
        else:
            if inner is function:  # This object is the bare function, whatever its decorators made of it.
                definition.decorator_list = []
            self._claim(definition.name, function, name)
            statement = ast.unparse(definition)
            if name != definition.name:
                self._claim(name, function, name)
                statement += f"\n{name} = {definition.name}"
        self._add_dependencies(inner, statement, name)
        self._require_same_defaults(inner, definition, name)
        self._definitions.append(statement)

    def _plain_function(self, function: Any) -> FunctionType:
        """Return the function under any decorators, whose source holds the decorators too."""
        inner = inspect.unwrap(function)
        if not isinstance(inner, FunctionType) or inspect.ismethod(function):
            kind = "functools.partial" if isinstance(inner, functools.partial) else type(function).__name__
            raise self._refusal(f"a {kind} object holds values that cannot be stored. Write a def, or {_IN_A_FILE}")
        if inspect.iscoroutinefunction(inner):
            raise self._refusal(f"{inner.__name__} is async. Write a plain def, which may call asyncio.run")
        return inner

    def _definition_of(self, function: FunctionType) -> Definition:
        """Find the `def` or `lambda` in the text of the cell or file that made this very function object."""
        code = function.__code__
        try:
            tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        except SyntaxError:
            tree = ast.Module([], [])
        candidates = [node for node in ast.walk(tree) if isinstance(node, Definition) and _is_source_of(node, code)]
        if not candidates and code.co_filename.startswith(("<timed", "<magic")):
            raise self._refusal(
                f"{function.__name__} was defined under %%time or a like magic, which keeps no source. "
                "Define it in a cell without the magic"
            )
        if not candidates:
            raise self._refusal(
                f"the source of {function.__name__} cannot be found. Define it in a notebook's cell, or {_IN_A_FILE}"
            )
        # A lambda that returns a lambda encloses the inner one's code too, and `ast.walk` gives the outer one first.
        return candidates[-1]

    def _add_dependencies(self, function: FunctionType, statement: str, user: str) -> None:
        """Add whatever the definition `statement` of `function` names. `user` is the function's name in errors."""
        try:
            names = _global_names(statement)
        except SyntaxError as error:  # It declares a variable of the function around it nonlocal.
            raise self._refusal(f"{user} cannot stand alone ({error.msg}). Define the variable inside it") from None
        for name in names:
            value = _look_up(function, name)
            if name == "__name__" or _is_builtin(name, value):
                continue
            if value is _UNDEFINED:
                raise self._refusal(
                    f"{user} uses {name}, which is not defined where it can be found. Define it inside the function"
                )
            if name in self._values:
                self._claim(name, value, user)
            else:
                self._add_value(name, value, user)
            if isinstance(value, ModuleType):
                self._imports.update(_submodule_imports(statement, name, value))

    def _require_same_defaults(self, function: FunctionType, definition: Definition, user: str) -> None:
        """Refuse a default, such as `k=k` in a loop, whose name has been given another value since the definition."""
        expressions = [*definition.args.defaults, *filter(None, definition.args.kw_defaults)]
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for expression, value in zip(expressions, values, strict=False):
            if isinstance(expression, ast.Name) and expression.id in self._values:
                self._claim(expression.id, value, user)

    def _add_value(self, name: str, value: Any, user: str) -> None:
        """Add the import or the definition that gives `name` its value, or refuse the function that uses it."""
        if isinstance(value, ModuleType) and value.__name__ != "__main__":
            self._claim(name, value, user)
            alias = "" if value.__name__ == name else f" as {name}"
            self._imports.add(f"import {value.__name__}{alias}")
        elif home := _importable_home(value):
            self._claim(name, value, user)
            module, original = home
            alias = "" if original == name else f" as {name}"
            self._imports.add(f"from {module.__name__} import {original}{alias}")
        elif callable(value) and isinstance(inspect.unwrap(value), FunctionType) and not inspect.ismethod(value):
            self.define(value, name)
        else:
            raise self._refusal(
                f"{user} uses the variable {name} ({type(value).__name__}), which is defined outside it, and it runs "
                f"in another process. Define {name} inside the function, or make it a column and read it from the "
                f"row, or {_IN_A_FILE}"
            )

    def _claim(self, name: str, value: object, user: str) -> None:
        """Note what a global name of the module stands for. One name cannot stand for two things there."""
        if self._values.setdefault(name, value) is not value:
            raise self._refusal(
                f"{user} needs two different things that are both named {name}, as when a cell has been edited. "
                "Run the cells that define them again, or rename one"
            )

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._key}: {problem}.", self._key)


def _count_wrappers(function: object) -> int:
    """Return how many wrappers that `functools.wraps` has marked lie around a function."""
    count = 0
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
        count += 1
    return count


def _is_source_of(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return node.name == code.co_name and first_line == code.co_firstlineno
    if code.co_name != "<lambda>" or node.lineno != code.co_firstlineno:
        return False
    # Several lambdas may share a line, so the columns of the instructions decide.
    body_start = (node.body.lineno, node.body.col_offset)
    body_end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    spans = list(_instruction_spans(code))
    return all(body_start <= start and end <= body_end for start, end in spans)


def _instruction_spans(code: CodeType) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Yield the start and end, each a line and a column, of the source of the instructions that have any."""
    for instruction in dis.get_instructions(code):
        line, end_line, column, end_column = instruction.positions or (None, None, None, None)
        if instruction.opname != "RETURN_VALUE" and line and end_line and column is not None and end_column:
            yield (line, column), (end_line, end_column)


def _global_names(statement: str) -> list[str]:
    """Return the names that a definition reads from its module: in its body, its defaults and its decorators."""
    source = f"from __future__ import annotations\n{statement}"
    names: dict[str, None] = {}
    pending = [compile(source, "<function>", "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        instructions = list(dis.get_instructions(code))
        assigned = {each.argval for each in instructions if each.opname == "STORE_NAME"}
        for instruction in instructions:
            is_outer_name = instruction.opname == "LOAD_NAME" and instruction.argval not in assigned
            if instruction.opname == "LOAD_GLOBAL" or is_outer_name:
                names[instruction.argval] = None
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return list(names)


def _look_up(function: FunctionType, name: str) -> object:
    """Return what a name means to a function, in its closure or else in its globals."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        return function.__globals__.get(name, _UNDEFINED)
    try:
        return cells[name].cell_contents
    except ValueError:
        return _UNDEFINED


def _submodule_imports(statement: str, name: str, module: ModuleType) -> Iterator[str]:
    """Yield an import for each submodule that a definition reaches through `name`, as in `xml.etree.ElementTree`."""
    for node in ast.walk(ast.parse(statement)):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            submodule = f"{module.__name__}.{rest}"
            if root == name and submodule in sys.modules:
                yield f"__import__({submodule!r})"


def _is_builtin(name: str, value: object) -> bool:
    """Return whether a name that a function uses stands for one of Python's builtins, given what it is bound to."""
    if not hasattr(builtins, name):
        return False
    # IPython puts its own wrapper of `open` among the notebook's variables.
    is_ipythons = isinstance(value, FunctionType) and value.__globals__.get("__name__", "").startswith("IPython.")
    return value is _UNDEFINED or is_ipythons
