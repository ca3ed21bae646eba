"""Gives constants of our modules other values, in every process that has OUTLAST_TEST_CONSTANTS."""

import dataclasses
import json
import os
from importlib.machinery import SourceFileLoader

CONSTANTS = json.loads(os.environ.get("OUTLAST_TEST_CONSTANTS", "{}"))
execute = SourceFileLoader.exec_module


def execute_and_change(loader, module):
    execute(loader, module)
    for name, value in CONSTANTS.get(module.__name__, {}).items():
        assert hasattr(module, name), f"{module.__name__} has no {name}"
        if dataclasses.is_dataclass(usual := getattr(module, name)):
            value = dataclasses.replace(usual, **value)
        setattr(module, name, value)


SourceFileLoader.exec_module = execute_and_change
