"""What import-linter cannot hold."""

import ast
from pathlib import Path

import outlast

SOURCE = Path(outlast.__file__).parent


def private_attributes(tree, own):
    """Those that a module takes from `self`, or else from other objects."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr.startswith("_"))
    return {node.attr for node in nodes if (getattr(node.value, "id", "") == "self") == own and node.attr[1] != "_"}


def test_no_module_reads_the_private_attributes_of_another():
    trees = {file: ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
    owned = {file: private_attributes(tree, own=True) for file, tree in trees.items()}
    ours = set().union(*owned.values())
    for file, tree in trees.items():
        owned[file] |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    read = {file.name: private_attributes(tree, own=False) & ours - owned[file] for file, tree in trees.items()}
    assert "_journal" in ours and {name: found for name, found in read.items() if found} == {}


def test_every_package_has_its_folder_of_tests():
    packages = {file.parent.name for file in SOURCE.glob("*/__init__.py")}
    assert packages | {"rehearsal"} == {file.parent.name for file in Path(__file__).parent.glob("*/test_*.py")}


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
