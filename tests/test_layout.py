"""The rules of the tree that import-linter cannot hold."""

import ast
import re
from pathlib import Path

import pytest

import outlast

SOURCE = Path(outlast.__file__).parent
TESTS = Path(__file__).parent
PACKAGES = [file.parent.relative_to(SOURCE) for file in SOURCE.rglob("*/__init__.py")]


@pytest.fixture(scope="module")
def nodes():
    """All the syntax nodes of each module, by the module's path within the package."""
    files = SOURCE.rglob("*.py")
    return {file.relative_to(SOURCE).as_posix(): list(ast.walk(ast.parse(file.read_text()))) for file in files}


def private_attributes(nodes, own):
    """Those that a module takes from `self`, or else from other objects."""
    private = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_"))
    return {node.attr for node in private if (getattr(node.value, "id", "") == "self") == own and node.attr[1] != "_"}


def imported_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_using(nodes, names, text):
    """The modules that import or reach a dotted name that matches `names`, or have a string that matches `text`."""

    def uses(node):
        if isinstance(node, ast.Attribute):
            return re.match(names, f"{getattr(node.value, 'id', '')}.{node.attr}")
        return isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(text, node.value)

    return {
        module
        for module, own in nodes.items()
        if any(map(uses, own)) or any(re.match(names, name) for name in imported_names(own))
    }


def test_no_module_reads_the_private_attributes_of_another(nodes):
    owned = {module: private_attributes(own, own=True) for module, own in nodes.items()}
    ours = set().union(*owned.values()) - {"_replace"}  # a named tuple's public method
    for module, own in nodes.items():
        owned[module] |= {node.name for node in own if isinstance(node, ast.FunctionDef)}
    read = {module: private_attributes(own, own=False) & ours - owned[module] for module, own in nodes.items()}
    assert "_journal" in ours and {module: found for module, found in read.items() if found} == {}


def test_one_place_knows_the_device(nodes):
    modules = modules_using(nodes, r"torch\.cuda|\w*\.(is_)?cuda$", r"cuda(:\d*)?|nccl|CUDA_VISIBLE_DEVICES")
    assert "devices/cuda.py" in modules
    assert {
        module for module in modules if not module.startswith(("devices/", "kernels/cuda/", "system/gpus"))
    } == set()


def test_one_place_knows_the_operating_system(nodes):
    modules = modules_using(nodes, r"fcntl|sys\.platform|os\.(fsync|sched_\w+)$", r"/(proc|sys)(/.*)?")
    assert "system/files.py" in modules
    assert {module for module in modules if not module.startswith("system/")} == set()


def test_the_source_patches_nothing_and_has_one_http_client(nodes):
    names = {name for own in nodes.values() for name in imported_names(own)}
    assert "httpx2" in names
    assert {
        name for name in names if re.match(r"unittest|urllib\.request\.(urlopen|Request|build_opener)", name)
    } == set()


def test_no_folder_but_the_commands_has_over_15_modules():
    sizes = {str(package): len(list((SOURCE / package).glob("*.py"))) for package in PACKAGES}
    assert {package for package, size in sizes.items() if size > 15} == {"cli"}


def test_the_tests_mirror_the_tree():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.glob("*/**/test_*.py")}
    assert folders - set(PACKAGES) == {Path("rehearsal")}
    assert {package for package in PACKAGES if len(package.parts) == 1} <= {Path(each.parts[0]) for each in folders}


def test_each_name_in_the_settings_has_its_row():
    from typing import get_args

    from outlast.exports.formats import FORMATS
    from outlast.job.settings.job import Compute, Export, Trackers, Train
    from outlast.launchers import LAUNCHERS
    from outlast.trackers import TRACKERS
    from outlast.training.objectives import OBJECTIVES
    from outlast.training.optim.optimizer import OPTIMIZERS

    def names(section, key):
        return set(get_args(section.model_fields[key].annotation))

    assert names(Export, "format") == FORMATS.keys() and names(Compute, "launcher") == LAUNCHERS.keys()
    assert names(Train, "optimizer") == {"auto", *OPTIMIZERS} and Trackers.model_fields.keys() == TRACKERS.keys()
    assert {name for each in names(Train, "objective") for name in get_args(each)} == OBJECTIVES.keys()
