"""Objects that are saved by their state: modules, optimizers, random generators, JAX's pytrees and their like."""

import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from outlast.checkpoint.classes import SEQUENCES
from outlast.storage.records import Json


class ObjectState(NamedTuple):
    """An object's state, and the way to give the object another."""

    state: Any
    """A tree of containers, arrays and plain values."""
    restore: Callable[[Any], Any]
    """Takes a tree like `state`, and returns an object that has it: the same object, unless that is immutable."""


def state_of(value: Any, saved_node: Any = None) -> ObjectState | None:
    """Return the state of an object that is saved by its state, or None for a container or any other value.

    When loading, `saved_node` is the node that is about to be loaded into the object.
    """

    def in_place(state: Any, load: Callable[[Any], object]) -> ObjectState:
        def restore(new_state: Any) -> Any:
            load(new_state)
            return value

        return ObjectState(state, restore)

    if isinstance(value, torch.optim.Optimizer):
        return in_place(_optimizer_state(value, saved_node), value.load_state_dict)
    if isinstance(value, torch.nn.Module):
        module = value.module if isinstance(value, torch.nn.parallel.DistributedDataParallel) else value
        return in_place(dict(module.state_dict()), module.load_state_dict)
    # Ask a mapping's class and not the mapping, which may answer for any attribute with its items.
    owner = type(value) if isinstance(value, Mapping) else value
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return in_place(value.state_dict(), value.load_state_dict)
    if isinstance(value, torch.Generator):
        return in_place(value.get_state(), value.set_state)
    if isinstance(value, random.Random):
        return in_place(value.getstate(), value.setstate)
    if isinstance(value, np.random.Generator):
        return in_place(value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, np.random.RandomState):
        return in_place(value.get_state(legacy=False), value.set_state)
    if value is None or isinstance(value, (Mapping, *SEQUENCES.values())):
        return None
    return _pytree_state(value)


def _pytree_state(value: object) -> ObjectState | None:
    """Return the leaves of an object that is registered as a JAX pytree, or None for any other object."""
    jax = sys.modules.get("jax")
    if jax is None or jax.tree_util.all_leaves([value]):
        return None
    leaves, structure = jax.tree_util.tree_flatten(value)
    return ObjectState(leaves, structure.unflatten)


def _optimizer_state(optimizer: torch.optim.Optimizer, saved_node: Any) -> Json:
    """Return an optimizer's `state_dict`. For a load before its first step, add empty tensors to load into.

    A new optimizer has no state that would show how its moments are sharded. So each saved tensor that has the shape of
    its parameter gets an empty tensor that is sharded like that parameter.
    """
    state_dict = optimizer.state_dict()
    if not saved_node or state_dict["state"]:
        return state_dict
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, saved_slots in dict(saved_node["dict"])["state"]["dict"]:
        slots = state_dict["state"][index] = {}
        if index >= len(parameters):
            continue
        parameter = parameters[index]
        for name, node in saved_slots["dict"]:
            if name != "step" and isinstance(node, dict) and node.get("shape") == list(parameter.shape):
                slots[name] = torch.empty_like(parameter, dtype=getattr(torch, node["dtype"]))
    return state_dict
