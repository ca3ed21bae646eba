"""Encoding a tree of state as JSON plus named arrays. Nothing is pickled, so loading runs no stored code.

Each value becomes a node. None, a bool, a finite number or valid text is its own node. Any other node is a JSON object
with one key that gives its form: `dict`, `list`, `tuple`, `set`, `frozenset`, `deque`, `array`, `masked`, `value`,
`float`, `text`, `bytes`, or `own` for a `PerRank`. It may have these keys too:

- `type` names the value's class, and `attributes` holds what the value has besides its contents.
- `object` names the class of the object, such as a module, whose state the node is.
- `factory` or `default` describes the factory of a defaultdict.
- `incomplete` says that an attribute could not be saved, and `opaque` that a defaultdict's factory could not.
"""

import base64
import dataclasses
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
import torch

from outlast.checkpoint import arrays, classes
from outlast.checkpoint.stateful import state_of
from outlast.errors import InputError
from outlast.storage.records import Json

Node = Any
"""An encoded value, as the module's docstring describes it."""
Place = tuple[Any, ...]
"""The keys and indices that lead from the top of a tree to a value."""

# Each file costs a sync or a request, and a flat `state_dict` has a top-level key for each tensor.
_MAX_FILES = 8
_SHARED_FILE = "state"
_SURROGATE = re.compile("[\ud800-\udfff]")
# For each scalar type, a way to get the built-in value of a subclass that the subclass cannot override.
_SCALARS: dict[type, Callable[[Any], object]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
}


@dataclasses.dataclass
class PerRank:
    """Marks a part of a checkpoint that differs between ranks. Each rank gets its own back, as `.value`."""

    value: Any


class TreeEncoder:
    """Encodes one rank's tree for one save, and collects the tree's arrays. It does not copy them."""

    def __init__(self, rank: int) -> None:
        self.arrays: dict[str, arrays.Array] = {}
        """Every array met so far, by the key with which its node refers to it."""
        self.per_rank: Json = {}
        """The node of each value that is saved separately by each rank, such as that of a `PerRank`, by key."""
        self.own_copies: dict[str, str] = {}
        """For the key of each array that turned out to differ from rank 0's, the key of this rank's copy."""
        self.warnings: list[str] = []
        self._rank = rank
        self._inside_per_rank = False
        self._is_flat_state_dict = False
        self._file_labels: dict[str, str] = {}
        """For each array's key, the top-level key that the array lies under."""
        self._key_clashes: Counter[str] = Counter()
        self._array_nodes: dict[object, Json] = {}
        self._buffer_addresses: set[int] = set()
        self._ancestor_ids: set[int] = set()
        self._find_class = cache(classes.find_class)

    @property
    def files(self) -> dict[str, dict[str, arrays.Array]]:
        """The arrays, grouped into files by their top-level keys.

        If that would make too many files, the keys that have a single array share one file. If there are still too
        many, all arrays share one file.
        """
        array_counts = Counter(self._file_labels[key] for key in self.arrays)
        with_own_file = set(array_counts)
        if len(with_own_file) > _MAX_FILES + 1:  # One more file is for the random generators.
            with_own_file = {label for label, count in array_counts.items() if count > 1}
        if len(with_own_file) > _MAX_FILES + 1:
            with_own_file = set()
        files: dict[str, dict[str, arrays.Array]] = defaultdict(dict)
        for key, array in self.arrays.items():
            label = self._file_labels[key]
            files[label if label in with_own_file else _SHARED_FILE][key] = array
        return files

    def encode(self, value: Any, place: Place = ()) -> Node:
        """Return the node for a value, adding its arrays to `arrays`. Raises InputError if it cannot be saved."""
        cls = type(value)
        if cls is float and not math.isfinite(value):
            return {"float": str(value)}
        if cls is str and not value.isascii() and _SURROGATE.search(value):
            return {"text": base64.b64encode(value.encode(errors="surrogatepass")).decode()}
        if value is None or cls in (bool, int, float, str):
            return value
        if cls is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, np.ma.MaskedArray):
            return {"masked": self.encode([value.data, value.mask, value.fill_value], place)}
        if arrays.is_array(value):
            return self._encode_array(value, place)
        if id(value) in self._ancestor_ids:
            raise _cannot_save(place, "a container inside itself")
        self._ancestor_ids.add(id(value))
        try:
            return self._encode_compound(value, place)
        finally:
            self._ancestor_ids.remove(id(value))

    def encode_per_rank(self, key: str, value: Any, place: Place) -> None:
        """Encode a value that every rank saves for itself, and put its node in `per_rank` under `key`."""
        self.per_rank[key] = None  # Reserve the key, so that a `PerRank` inside the value chooses another.
        was_inside = self._inside_per_rank
        self._inside_per_rank = True
        try:
            self.per_rank[key] = self.encode(value, place)
        finally:
            self._inside_per_rank = was_inside

    def keep_own_copy(self, key: str) -> None:
        """Have this rank write its own copy of an array that differs between ranks. The tree refers to rank 0's."""
        self.arrays[key].replicated = False
        if self._rank != 0:
            array = self.arrays.pop(key)
            self.own_copies[key] = self._add_array(f"{key}@rank{self._rank}", self._file_labels[key], array)

    def _encode_compound(self, value: Any, place: Place) -> Node:
        """Return the node for a value that is neither an array nor exactly a built-in scalar."""
        cls = type(value)
        if isinstance(value, PerRank):
            key = ascii(place)
            while key in self.per_rank:
                key += "'"
            self.encode_per_rank(key, value.value, place)
            return {"own": key}
        if isinstance(value, Enum):
            return {"value": self.encode(value.value, place)} | self._encode_class(cls, place)
        if stateful := state_of(value):
            if isinstance(value, torch.nn.Module):
                self._buffer_addresses |= {buffer.data_ptr() for buffer in value.buffers() if _is_plain_tensor(buffer)}
            node = self.encode(stateful.state, place)
            return node | {"object": classes.name_of(cls)} if isinstance(node, dict) else node
        node = self._encode_contents(value, place)
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if cls is dict or cls in classes.SEQUENCES.values():
            return node
        if isinstance(value, defaultdict):
            node |= self._encode_factory(value.default_factory, place)
        return node | self._encode_class(cls, place) | self._encode_attributes(value, place)

    def _encode_contents(self, value: Any, place: Place) -> Json:
        """Return the node for a record, a container or a subclass of a scalar, as if it were of the built-in type."""
        fields = classes.field_names(type(value))
        if fields is not None:
            return {"dict": [[name, self.encode(getattr(value, name), (*place, name))] for name in fields]}
        if isinstance(value, Mapping):
            if not place and sum(map(arrays.is_array, value.values())) > _MAX_FILES:
                self._is_flat_state_dict = True
            pairs = [[self.encode(key, place), self.encode(item, (*place, key))] for key, item in value.items()]
            return {"dict": pairs}
        for form, sequence_type in classes.SEQUENCES.items():
            if isinstance(value, sequence_type):
                items: Any = value
                return {form: [self.encode(item, (*place, index)) for index, item in enumerate(items)]}
        for scalar_type, to_builtin in _SCALARS.items():
            if isinstance(value, scalar_type):
                return {"value": self.encode(to_builtin(value), place)}
        raise _cannot_save(place, f"a {type(value).__qualname__}")

    def _encode_class(self, cls: type, place: Place) -> Json:
        """Return the key that names a value's class, and warn if a load will not find the class by that name."""
        name = classes.name_of(cls)
        if self._find_class(name) is None:
            self._warn_not_saved(place, f"class {cls.__name__} (define it at the top of a module)")
        return {"type": name}

    def _encode_factory(self, factory: Any, place: Place) -> Json:
        """Return the keys that describe a defaultdict's factory: a type's name, a sample value, or else `opaque`."""
        if factory is None:
            return {"factory": None}
        if factory in classes.FACTORIES.values():
            return {"factory": factory.__name__}
        if classes.is_constant(factory):
            with suppress(InputError):
                return {"default": self.encode(factory(), place)}
        self._warn_not_saved(place, "default_factory")
        return {"opaque": True}

    def _encode_attributes(self, value: Any, place: Place) -> Json:
        """Return the keys that hold a value's attributes. An attribute that cannot be saved gives only a warning."""
        if getattr(value, "__dict__", None) is value:  # A dict whose items are also its attributes.
            return {"attributes": "items"}
        keys: Json = {}
        attributes = {}
        for name, item in classes.attributes_of(value).items():
            try:
                attributes[name] = self.encode(item, (*place, name))
            except InputError:
                keys["incomplete"] = True
                self._warn_of_attribute(value, name, place)
        if attributes:
            keys["attributes"] = attributes
        return keys

    def _warn_of_attribute(self, value: Any, name: str, place: Place) -> None:
        """Warn that an attribute cannot be saved. Only a value that can be refilled gets it back from a fresh state."""
        if isinstance(value, classes.MUTABLE_CONTAINERS) or classes.is_record(type(value)):
            self._warn_not_saved(place, f"attribute {name}")
        else:
            self.warnings.append(
                f"The checkpoint's {dotted(place)} is a {type(value).__qualname__} whose attributes cannot be "
                "saved, so it comes back as a plain value. Save a plain value, and convert it after loading."
            )

    def _warn_not_saved(self, place: Place, what: str) -> None:
        """Warn that `what` of the value at `place` is not saved, and comes back only from the state given to `load`."""
        # Indices are left out, so that a list of such values gives one warning.
        where = dotted(tuple("*" if type(key) is int else key for key in place))
        self.warnings.append(
            f"The {what} of the checkpoint's {where} cannot be saved. It comes back only through load(state), from "
            "the value in its place in that state."
        )

    def _encode_array(self, value: Any, place: Place) -> Json:
        """Return an array's node, and add the array to `arrays` unless its file has it already, as tied weights do."""
        label = self._file_label(place)
        memory = memory_identity(value)
        identity = (label, self._inside_per_rank, memory)
        if memory is None or identity not in self._array_nodes:
            try:
                array = arrays.split(value)
            except TypeError as error:
                raise _cannot_save(place, str(error)) from None
            if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
                self._warn_not_saved(place, "class")
            array.is_buffer = _is_plain_tensor(value) and value.data_ptr() in self._buffer_addresses
            name = dotted(place)
            if self._inside_per_rank:
                array.replicated = False
                name += f"@rank{self._rank}"
            self._array_nodes[identity] = {"array": self._add_array(name, label, array), **array.description}
        return self._array_nodes[identity] | arrays.tensor_flags(value)

    def _file_label(self, place: Place) -> str:
        """Return the name of the file for an array at `place`: its top-level key, if that key names a group."""
        is_entry_of_flat_dict = self._is_flat_state_dict and len(place) == 1
        if place and isinstance(place[0], str) and not is_entry_of_flat_dict:
            return str(place[0])
        return _SHARED_FILE

    def _add_array(self, name: str, label: str, array: arrays.Array) -> str:
        """Add an array to `arrays` and return its key: `name`, with a number after it if that key is taken."""
        key = name
        while key in self._file_labels or key == "__metadata__":  # safetensors reserves that name.
            self._key_clashes[name] += 1
            key = f"{name}'{self._key_clashes[name]}"
        self.arrays[key] = array
        self._file_labels[key] = label
        return key


def memory_identity(value: Any) -> object:
    """Return a key that is equal for two live arrays that are the same view of the same memory, or None if unknown."""
    if _is_plain_tensor(value) and value.numel():
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    if type(value) is np.ndarray and value.size:
        return value.ctypes.data, value.dtype, value.shape, value.strides
    return None


def dotted(place: Place) -> str:
    """Return a place as text, such as `model.layers.0.weight`. The top of the tree is `state`."""
    return ".".join(map(str, place)).encode(errors="backslashreplace").decode() or "state"


def _is_plain_tensor(value: Any) -> bool:
    """Return whether a value is a dense tensor or parameter, and not of a subclass such as DTensor."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _cannot_save(place: Place, what: str) -> InputError:
    return InputError(
        f"The checkpoint's {dotted(place)} is {what}, which cannot be saved. Use arrays, plain values, containers "
        "of them, or an object with state_dict() and load_state_dict(); or write a folder and report its path."
    )
