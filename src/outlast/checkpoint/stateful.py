"""Objects that give their state and take another: modules, optimizers, generators, JAX's trees and their like."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from outlast.checkpoint.classes import SEQUENCES
from outlast.storage.records import Json


def open_object(value: Any, saved: Any = None) -> tuple[Any, Callable[[Any], Any]] | None:
    """For an object that holds state: that state as containers, and how to make the object hold another."""

    def after(load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda state: (load(state), value)[1]

    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value, saved), after(value.load_state_dict)
    if isinstance(value, torch.nn.Module):
        module = value.module if isinstance(value, torch.nn.parallel.DistributedDataParallel) else value
        return dict(module.state_dict()), after(module.load_state_dict)
    # A mapping may answer for any attribute with its items.
    owner = type(value) if isinstance(value, Mapping) else value
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return value.state_dict(), after(value.load_state_dict)
    if isinstance(value, torch.Generator):
        return value.get_state(), after(value.set_state)
    if isinstance(value, random.Random):
        return value.getstate(), after(value.setstate)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state, after(lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False), after(value.set_state)
    if value is None or isinstance(value, (Mapping, *SEQUENCES.values())):
        return None
    if "jax" in sys.modules and not (trees := sys.modules["jax"].tree_util).all_leaves([value]):
        leaves, structure = trees.tree_flatten(value)
        return leaves, structure.unflatten
    return None


def _optimizer_state(optimizer: torch.optim.Optimizer, saved: Any) -> Json:
    """Before its first step an optimizer has no state to show how it is sharded: that follows the parameters."""
    state = optimizer.state_dict()
    if saved and not state["state"]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, slots in dict(saved["dict"])["state"]["dict"]:
            state["state"][index] = {
                name: torch.empty_like(parameters[index], dtype=getattr(torch, node["dtype"]))
                for name, node in slots["dict"]
                if index < len(parameters) and isinstance(node, dict) and name != "step"
                if node.get("shape") == list(parameters[index].shape)
            }
    return state
