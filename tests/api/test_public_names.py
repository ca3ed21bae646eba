"""Every command has its function, and `import outlast` shows them all without importing any."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import outlast
from outlast.cli.main import build_app

FUNCTIONS = {
    "import": "import_job",
    "eval": "evaluate",
    "scaling": "fit_scaling_law",
    "cache": "cache_usage",
    "chat": "Run.chat",
    "predict": "Run.predict",
    "export": "Run.export",
    "submit": "Client.submit",
    "queue": "Client.queue",
    "cancel": "RemoteRun.cancel",
    "requeue": "RemoteRun.requeue",
    "user add": "add_user",
    "user list": "list_users",
    "user budget": "set_budget",
    "user revoke": "revoke_user",
}
"""For the commands whose function has another name."""
ARGUMENTS = {"--from": "parent", "--no-score": "score"}
NOT_ARGUMENTS = {
    ("diff", "--limit"): "only shortens what is printed",
    ("eval", "--intervals"): "only chooses what is printed",
    ("status", "--all"): "only chooses what is printed",
    ("metrics", "--csv"): "only chooses how it is printed",
    ("run", "--dry-run"): "is outlast.dry_run",
    ("cache", "--free"): "is outlast.free_cache",
    ("cache", "--yes"): "is outlast.free_cache",
}
REFERENCE = Path(__file__).parents[2] / "docs/reference/python.md"


def commands(group=None, prefix=""):
    for name, command in (group or typer.main.get_command(build_app())).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


@pytest.mark.parametrize(("name", "declared"), list(commands()), ids=[name for name, _ in commands()])
def test_a_command_has_a_function_with_an_argument_for_each_flag(name, declared):
    function_name = FUNCTIONS.get(name, name)
    signature = inspect.signature(attrgetter(function_name)(outlast))
    flags = [parameter.opts[0] for parameter in declared.params if parameter.opts[0].startswith("--")]
    for flag in flags:
        if flag != "--json" and (name, flag) not in NOT_ARGUMENTS:
            assert ARGUMENTS.get(flag, flag[2:].replace("-", "_")) in signature.parameters, flag
    assert signature.return_annotation is not signature.empty
    assert re.search(rf"(?m)^\| `{name}` \| `[\w.]*\b{function_name.rpartition('.')[2]}\(", REFERENCE.read_text())


def test_each_public_name_is_seen_by_dir_type_checkers_and_the_reference():
    tree = ast.parse(Path(outlast.__file__).read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "outlast" in node.module]
    for_type_checkers = {
        alias.asname or alias.name: (node.module, alias.name) for node in imports for alias in node.names
    }
    assert sorted(for_type_checkers) == sorted(outlast.__all__) and set(outlast.__all__) < set(dir(outlast))
    for name, (module, original) in for_type_checkers.items():
        assert getattr(outlast, name) is pkgutil.resolve_name(f"{module}:{original}")
        assert re.search(rf"`(outlast\.)?{name}\b", REFERENCE.read_text()), name
    assert not hasattr(outlast, "chek")


def test_no_subpackage_can_replace_a_public_name():
    assert {module.name for module in pkgutil.iter_modules(outlast.__path__)}.isdisjoint(outlast.__all__)


def test_importing_outlast_and_looking_up_its_functions_imports_no_torch():
    script = """
import random, sys, outlast
before = random.getstate()
assert {name for name in sys.modules if name.startswith("outlast.")} <= {"outlast.errors", "outlast.text"}
for name in filter(str.islower, outlast.__all__):
    getattr(outlast, name)
assert "torch" not in sys.modules and random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
