"""Trees of state as JSON plus named arrays, and back. Nothing is pickled, so loading runs no stored code."""

import base64
import copy
import dataclasses
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from outlast.context import arrays
from outlast.errors import InputError
from outlast.runs.entries import Json

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}


@dataclasses.dataclass
class PerRank:
    """Marks a part of a checkpoint that differs between ranks. Each rank gets its own back, as `.value`."""

    value: Any


class Flattener:
    """Encodes one rank's tree, and collects its arrays by the file that they go to."""

    def __init__(self, rank: int) -> None:
        self.files: dict[str, dict[str, arrays.Array]] = {}
        self.own: Json = {}
        """The encoded values of `PerRank`, by path."""
        self._rank, self._in_own = rank, False
        self._seen: dict[object, Json] = {}

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if arrays.is_array(value):
            return self._array(value, path)
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, PerRank):
            outer, self._in_own = self._in_own, True
            self.own[_dotted(path)] = self.encode(value.value, path)
            self._in_own = outer
            return {"own": _dotted(path)}
        if opened := _open(value):
            return self.encode(opened[0], path)
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in value.items()]}
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {name: [self.encode(item, (*path, index)) for index, item in enumerate(value)]}
        raise _unsaveable(path, f"a {type(value).__qualname__}")

    def _array(self, value: Any, path: tuple[Any, ...]) -> Json:
        # Tied weights are one array under two names.
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        same = (path[:1], self._in_own, value.data_ptr(), value.dtype, value.shape, value.stride()) if is_plain else 0
        if same in self._seen and value.numel():
            return self._seen[same]
        try:
            array = arrays.split(value)
        except TypeError as error:
            raise _unsaveable(path, str(error)) from None
        array.replicated &= not self._in_own
        file = self.files.setdefault(str(path[0]) if path and isinstance(path[0], str) else "state", {})
        key = _dotted(path) + (f"@rank{self._rank}" if self._in_own else "")
        while any(key in other for other in self.files.values()):
            key += "'"
        file[key] = array
        node = {"array": key, **array.about}
        if same:
            self._seen[same] = node
        return node


@dataclasses.dataclass
class Restorer:
    fill: Callable[[str], arrays.Fill]
    own: list[Json]
    """Each saved rank's `PerRank` values."""
    rank: int | None
    """None gives a list with every rank's value."""

    def decode(self, node: Any, like: Any = None, path: tuple[Any, ...] = ()) -> Any:
        """The saved value, in the form of `like` where there is one."""
        if isinstance(node, dict) and "own" in node:
            return self._own(node["own"], like, path)
        if not arrays.is_array(like) and (opened := _open(like, node)):
            inside, close = opened
            return close(self.decode(node, inside, path))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            if arrays.is_array(like) and "key" not in node and list(like.shape) != node["shape"]:
                raise InputError(f"{_dotted(path)} has shape {list(like.shape)}, and was saved with {node['shape']}.")
            return arrays.rebuild(node, self.fill(node["array"]), like)
        ((kind, saved),) = node.items()
        if kind == "dict":
            like = like if isinstance(like, Mapping) else {}
            items = {self.decode(key): item for key, item in saved}
            if absent := [key for key, value in like.items() if key not in items and arrays.is_array(value)]:
                raise InputError(f"The checkpoint has no {_dotted((*path, absent[0]))}. Has the model changed?")
            return {key: self.decode(item, like.get(key), (*path, key)) for key, item in items.items()}
        if kind in _SEQUENCES:
            likes = dict(enumerate(like)) if isinstance(like, list | tuple) else {}
            values = [self.decode(item, likes.get(index), (*path, index)) for index, item in enumerate(saved)]
            return deque(values, like.maxlen) if isinstance(like, deque) else _SEQUENCES[kind](values)
        return float(saved) if kind == "float" else base64.b64decode(saved)

    def _own(self, key: str, like: Any, path: tuple[Any, ...]) -> Any:
        if self.rank is None:
            return [self.decode(own.get(key), None, path) for own in self.own]
        like = like if isinstance(like, PerRank) else PerRank(like)
        if self.rank < len(self.own) and key in self.own[self.rank]:
            like.value = self.decode(self.own[self.rank][key], like.value, path)
        return like


def _open(value: Any, saved: Any = None) -> tuple[Any, Callable[[Any], Any]] | None:
    """For an object that holds state: that state as plain containers, and how to make the object hold another."""

    def after(load: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda state: (load(state), value)[1]

    if isinstance(value, torch.optim.Optimizer):
        return _optimizer_state(value, saved), after(value.load_state_dict)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return value.module.state_dict(), after(value.module.load_state_dict)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict(), after(value.load_state_dict)
    if isinstance(value, torch.Generator):
        return value.get_state(), after(value.set_state)
    if isinstance(value, random.Random):
        return value.getstate(), after(value.setstate)
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state, after(lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False), after(value.set_state)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._asdict(), lambda state: type(value)(**state)  # type: ignore[attr-defined]
    if value is None or isinstance(value, (Mapping, *_SEQUENCES.values())):
        return None
    if "jax" in sys.modules and not (trees := sys.modules["jax"].tree_util).all_leaves([value]):
        leaves, structure = trees.tree_flatten(value)
        return leaves, structure.unflatten
    if dataclasses.is_dataclass(value) and not isinstance(value, type | PerRank):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, lambda s: _with_fields(value, s)
    return None


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    target = copy.copy(value) if value.__dataclass_params__.frozen else value
    for name, item in fields.items():
        object.__setattr__(target, name, item)
    return target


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


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "state"


def _unsaveable(path: tuple[Any, ...], what: str) -> InputError:
    return InputError(
        f"The checkpoint's {_dotted(path)} is {what}, which cannot be saved. Use arrays, plain values, containers "
        "of them, or an object with state_dict() and load_state_dict(); or write a folder and report its path."
    )
