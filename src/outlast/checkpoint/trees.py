"""Trees of state as JSON plus named arrays. Nothing is pickled, so loading runs no stored code.

A node is a plain value, or an object with one key for its form (`dict`, `list`, `array`, `value`, ...). Beside that,
`type` names its class, `attributes` holds what else it has, and `object` names the class whose state it is.
`incomplete` says that an attribute could not be saved, and `opaque` that a defaultdict's factory could not.
"""

import base64
import dataclasses
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from outlast.checkpoint import arrays, classes
from outlast.checkpoint.stateful import open_object
from outlast.errors import InputError
from outlast.storage.records import Json

Place = tuple[Any, ...]
"""The keys that lead from the top of a tree to a value."""

# Each file costs a sync or a request, and a flat `state_dict` has a top-level key for each tensor.
_MOST_FILES = 8
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = {int: int.__int__, float: float.__float__, str: str.__str__, bytes: bytes.__bytes__}


@dataclasses.dataclass
class PerRank:
    """Marks a part of a checkpoint that differs between ranks. Each rank gets its own back, as `.value`."""

    value: Any


class Flattener:
    """Encodes one rank's tree, and collects its arrays."""

    def __init__(self, rank: int) -> None:
        self.arrays: dict[str, arrays.Array] = {}
        self.own: Json = {}
        """The encoded values of `PerRank`, by place."""
        self.copies: dict[str, str] = {}
        """For each array that turned out to differ from rank 0's, the key of this rank's."""
        self.warnings: list[str] = []
        self._rank, self._in_own, self._is_flat = rank, False, False
        self._labels: dict[str, str] = {}
        self._clashes: Counter[str] = Counter()
        self._seen: dict[object, Json] = {}
        self._buffers: set[int] = set()
        self._above: set[int] = set()

    @property
    def files(self) -> dict[str, dict[str, arrays.Array]]:
        """The arrays by top-level key. Where those are many, the ones with a single array share a file, or all do."""
        keys = defaultdict(list)
        for key in self.arrays:
            keys[self._labels[key]].append(key)
        apart = set(keys) if len(keys) <= _MOST_FILES + 1 else {label for label in keys if len(keys[label]) > 1}
        files = defaultdict[str, dict[str, arrays.Array]](dict)
        for key, array in self.arrays.items():
            is_apart = self._labels[key] in apart and len(apart) <= _MOST_FILES + 1
            files[self._labels[key] if is_apart else "state"][key] = array
        return files

    def encode(self, value: Any, place: Place = ()) -> Any:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"float": str(value)}
        if kind is str and not value.isascii() and _SURROGATE.search(value):
            return {"text": base64.b64encode(value.encode(errors="surrogatepass")).decode()}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": self.encode([value.data, value.mask, value.fill_value], place)}
        if arrays.is_array(value):
            return self._array(value, place)
        if id(value) in self._above:
            raise _unsaveable(place, "a container inside itself")
        self._above.add(id(value))
        try:
            return self._compound(value, place)
        finally:
            self._above.remove(id(value))

    def encode_own(self, key: str, value: Any, place: Place) -> None:
        self.own[key] = None  # taken before any `PerRank` inside it asks
        outer, self._in_own = self._in_own, True
        try:
            self.own[key] = self.encode(value, place)
        finally:
            self._in_own = outer

    def keep_own(self, key: str) -> None:
        """Have this rank write its copy of an array that differs between ranks. Rank 0's stays the tree's."""
        self.arrays[key].replicated = False
        if self._rank:
            self.copies[key] = self._add(f"{key}@rank{self._rank}", self._labels[key], self.arrays.pop(key))

    def _compound(self, value: Any, place: Place) -> Any:
        cls, name = type(value), classes.name_of(type(value))
        if isinstance(value, PerRank):
            key = ascii(place)
            while key in self.own:
                key += "'"
            self.encode_own(key, value.value, place)
            return {"own": key}
        if isinstance(value, Enum):
            return {"value": self.encode(value.value, place), "type": name}
        if opened := open_object(value):
            if isinstance(value, torch.nn.Module):
                self._buffers |= {buffer.data_ptr() for buffer in value.buffers() if _is_plain_tensor(buffer)}
            node = self.encode(opened[0], place)
            return node | {"object": name} if isinstance(node, dict) else node
        node = self._contents(value, place)
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if cls is dict or cls in classes.SEQUENCES.values():
            return node
        if isinstance(value, defaultdict):
            node |= self._factory(value.default_factory, place)
        return node | {"type": name} | self._attributes(value, place)

    def _contents(self, value: Any, place: Place) -> Json:
        if (fields := classes.field_names(type(value))) is not None:
            return {"dict": [[name, self.encode(getattr(value, name), (*place, name))] for name in fields]}
        if isinstance(value, Mapping):
            self._is_flat |= not place and sum(map(arrays.is_array, value.values())) > _MOST_FILES
            return {"dict": [[self.encode(k, place), self.encode(v, (*place, k))] for k, v in value.items()]}
        for name, kind in classes.SEQUENCES.items():
            if isinstance(value, kind):
                items: Any = value
                return {name: [self.encode(item, (*place, index)) for index, item in enumerate(items)]}
        for kind, plain in _SCALARS.items():
            if isinstance(value, kind):
                return {"value": self.encode(plain(value), place)}  # type: ignore[operator]
        raise _unsaveable(place, f"a {type(value).__qualname__}")

    def _factory(self, factory: Any, place: Place) -> Json:
        if factory is None or factory in classes.FACTORIES.values():
            return {"factory": factory and factory.__name__}
        if classes.is_constant(factory):
            try:
                return {"default": self.encode(factory(), place)}
            except InputError:
                pass
        self._warn(place, "default_factory")
        return {"opaque": True}

    def _attributes(self, value: Any, place: Place) -> Json:
        if getattr(value, "__dict__", None) is value:
            return {"attributes": "items"}
        saved, node = {}, Json()
        for name, item in classes.attributes_of(value).items():
            try:
                saved[name] = self.encode(item, (*place, name))
            except InputError:
                node["incomplete"] = True
                if isinstance(value, classes.REFILLABLE) or classes.field_names(type(value)) is not None:
                    self._warn(place, f"attribute {name}")
                else:
                    self.warnings.append(
                        f"The checkpoint's {dotted(place)} is a {type(value).__qualname__} whose attributes cannot be "
                        "saved, so it comes back as a plain value. Save a plain value, and convert it after loading."
                    )
        return node | ({"attributes": saved} if saved else {})

    def _warn(self, place: Place, what: str) -> None:
        # With no indices, so that a list of such values is one warning.
        where = dotted(tuple("*" if type(key) is int else key for key in place))
        self.warnings.append(
            f"The {what} of the checkpoint's {where} cannot be saved. It comes back only through load(state), from "
            "the value in its place in that state."
        )

    def _array(self, value: Any, place: Place) -> Json:
        is_labelled = place and isinstance(place[0], str) and not (self._is_flat and len(place) == 1)
        label = str(place[0]) if is_labelled else "state"
        # Tied weights are one array under two names.
        same = (label, self._in_own, identity(value))
        if same[-1] and same in self._seen:
            return self._seen[same] | arrays.traits(value)
        try:
            array = arrays.split(value)
        except TypeError as error:
            raise _unsaveable(place, str(error)) from None
        if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
            self._warn(place, "class")
        array.replicated &= not self._in_own
        array.is_buffer = _is_plain_tensor(value) and value.data_ptr() in self._buffers
        key = self._add(dotted(place) + (f"@rank{self._rank}" if self._in_own else ""), label, array)
        self._seen[same] = {"array": key, **array.about}
        return self._seen[same] | arrays.traits(value)

    def _add(self, name: str, label: str, array: arrays.Array) -> str:
        key = name
        while key in self._labels or key == "__metadata__":
            self._clashes[name] += 1
            key = f"{name}'{self._clashes[name]}"
        self.arrays[key], self._labels[key] = array, label
        return key


def identity(value: Any) -> object:
    """Equal for two live arrays that are the same values in the same memory. None where that is not known."""
    if _is_plain_tensor(value) and value.numel():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    if type(value) is np.ndarray and value.size:
        return value.ctypes.data, value.dtype, value.shape, value.strides
    return None


def dotted(place: Place) -> str:
    return ".".join(map(str, place)).encode(errors="backslashreplace").decode() or "state"


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _unsaveable(place: Place, what: str) -> InputError:
    return InputError(
        f"The checkpoint's {dotted(place)} is {what}, which cannot be saved. Use arrays, plain values, containers "
        "of them, or an object with state_dict() and load_state_dict(); or write a folder and report its path."
    )
