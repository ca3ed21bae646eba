"""Decoding a saved tree's nodes, which `trees` describes, into values again.

A loop that resumes passes a fresh state: a tree like the one that it saved. Throughout this module, `like` is the value
that the fresh state has in the place being decoded, or None. It receives the saved values where it can, and supplies
what a checkpoint cannot hold, such as a module's code or an array's sharding.
"""

import base64
import copy
import warnings
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from outlast.checkpoint import arrays, classes
from outlast.checkpoint.stateful import state_of
from outlast.checkpoint.trees import Node, PerRank, Place, dotted, memory_identity
from outlast.errors import InputError
from outlast.storage.records import Json


class TreeDecoder:
    """Decodes the nodes of one checkpoint, for one load."""

    def __init__(
        self,
        fill_for: Callable[[Json], arrays.Fill],
        parts: Sequence[Json],
        rank: int | None,
        has_fresh_state: bool = False,
    ) -> None:
        """Prepare to decode. `fill_for` gives the reader for an array's node, and `parts` is what each rank stored.

        With a `rank` of None, each `PerRank` becomes a list of all ranks' values. Without a fresh state, named tuples
        and dataclasses become dicts, and tensors are plain and on the CPU.
        """
        self._fill_for = fill_for
        self._parts = parts
        self._rank = rank
        self._has_fresh_state = has_fresh_state
        self._wants_records = has_fresh_state
        self._names_classes = parts[0].get("has_types", False)
        """Whether the checkpoint stores its values' classes. If not, they can come only from the fresh state."""
        self._find_class = cache(classes.find_class)
        self._filled: dict[object, tuple[Any, Any]] = {}
        """What was loaded into each array or record of the fresh state, which may hold one such object in two places.

        The object itself is kept too, so that its id or address cannot be reused meanwhile.
        """

    def decode(self, node: Node, like: Any = None, place: Place = ()) -> Any:
        """Return the value of a node. If `like` is a module, an optimizer or an array, it is restored in place."""
        if isinstance(node, dict) and "own" in node:
            return self._decode_per_rank(node["own"], like, place)
        if like is None:
            if self._has_fresh_state and isinstance(node, dict) and "object" in node:
                _warn_class_lost(place, node["object"], "the state that was passed has no such object in its place")
        elif not arrays.is_array(like) and (stateful := state_of(like, node)):
            return stateful.restore(self._decode_value(node, stateful.state, place))
        return self._decode_value(node, like, place)

    def decode_key(self, node: Node) -> Any:
        """Return the value of a node that is a dict's key or a set's item, and so must be hashable."""
        return _make_hashable(self._decode_with_records(node))

    def _decode_with_records(self, node: Node, like: Any = None, place: Place = ()) -> Any:
        """Decode a node, giving named tuples and dataclasses their classes even in a load that has no fresh state."""
        wanted_records = self._wants_records
        self._wants_records = True
        try:
            return self.decode(node, like, place)
        finally:
            self._wants_records = wanted_records

    def _decode_value(self, node: Node, like: Any, place: Place) -> Any:
        """Decode a node as data: first into built-in types, and then into the class that it or `like` calls for."""
        if not isinstance(node, dict):
            plain = node
        elif "array" in node:
            return self._decode_array(node, like, place)
        else:
            plain = self._decode_plain(node, like, place)
            if "type" in node:
                return self._restore_class(node, plain, like, place)
            if type(plain) is dict and _is_record(like):
                return self._refill_record(node, like, plain)
        return plain if self._names_classes else _convert_to_class_of(like, plain)

    def _decode_plain(self, node: Json, like: Any, place: Place) -> Any:
        """Return a node's contents in the built-in type that its form names, whatever its `type` says."""
        if "dict" in node:
            return self._decode_dict(node["dict"], like, place)
        for form in classes.SEQUENCES:
            if form in node:
                return self._decode_sequence(node, form, like, place)
        if "masked" in node:
            data, mask, fill_value = self.decode(node["masked"])
            return np.ma.MaskedArray(data, mask, fill_value=fill_value)
        if "value" in node:
            return self._decode_with_records(node["value"])
        if "text" in node:
            return base64.b64decode(node["text"]).decode(errors="surrogatepass")
        if "float" in node:
            return float(node["float"])
        return base64.b64decode(node["bytes"])

    def _decode_sequence(self, node: Json, form: str, like: Any, place: Place) -> Any:
        """Return the list, tuple, set, frozenset or deque that `form` names, pairing items with those of `like`."""
        if form in ("set", "frozenset"):
            return classes.SEQUENCES[form](map(self.decode_key, node[form]))
        likes = dict(enumerate(like)) if isinstance(like, list | tuple | deque) else {}
        items = [self.decode(item, likes.get(index), (*place, index)) for index, item in enumerate(node[form])]
        if form == "deque":
            return deque(items, node.get("maxlen", getattr(like, "maxlen", None)))
        return classes.SEQUENCES[form](items)

    def _decode_dict(self, pairs: list[Any], like: Any, place: Place) -> dict[Any, Any]:
        """Decode a dict's pairs of nodes. Raises InputError if the dict lacks an array that `like` has."""
        nodes = {self.decode_key(key): node for key, node in pairs}
        likes = _items_of(like)
        for key, value in likes.items():
            if key not in nodes and arrays.is_array(value):
                raise InputError(f"The checkpoint has no {dotted((*place, key))}. Has the model changed?")
        if isinstance(like, defaultdict) and like.default_factory:
            for key, node in nodes.items():
                if key not in likes and self._needs_fresh_value(node):
                    likes[key] = like.default_factory()
        # Modules go first: their tensors must be the ones that are filled in place, whoever else holds them.
        order = sorted(nodes, key=lambda key: not isinstance(likes.get(key), torch.nn.Module))
        values = {key: self.decode(nodes[key], likes.get(key), (*place, key)) for key in order}
        return {key: values[key] for key in nodes}

    def _needs_fresh_value(self, node: Node) -> bool:
        """Return whether a node can be restored in full only with the help of a fresh value of the same kind."""
        if not self._names_classes:
            return isinstance(node, dict) and "array" not in node
        if isinstance(node, dict):
            if node.keys() & {"object", "incomplete", "opaque"}:
                return True
            class_name = node.get("type")
            if isinstance(class_name, str) and self._find_class(class_name) is None:
                return True
            return any(map(self._needs_fresh_value, node.values()))
        return isinstance(node, list) and any(map(self._needs_fresh_value, node))

    def _restore_class(self, node: Json, plain: Any, like: Any, place: Place) -> Any:
        """Return `plain` as an instance of the class that its node names, with its attributes.

        The class is that of `like` if the name fits, and is otherwise looked up in its module. If it is not found, or
        the value cannot be made whole, `plain` itself is returned.
        """
        like_has_class = classes.name_of(type(like)) == node["type"]
        cls = type(like) if like_has_class else self._find_class(node["type"])
        if cls and not classes.can_hold(cls, plain):
            cls = None
        if cls and classes.is_record(cls) and not self._wants_records:
            return plain
        is_complete = "incomplete" not in node

        if type(plain) is dict and _is_record(like) and (like_has_class or not cls):
            value = self._refill_record(node, like, plain)
        elif not is_complete and like_has_class and isinstance(like, classes.MUTABLE_CONTAINERS):
            value = classes.refill(like, plain)
        elif cls and is_complete:
            value = classes.instantiate(cls, plain)
        elif cls and classes.is_record(cls):
            warnings.warn(f"The checkpoint's {dotted(place)} lacks attributes that could not be saved.", stacklevel=1)
            value = classes.instantiate(cls, plain)
        else:
            if self._has_fresh_state:
                reason = "not all of it could be saved" if cls else "no imported module has that class at its top level"
                _warn_class_lost(place, node["type"], reason)
            return plain

        if isinstance(value, defaultdict):
            value.default_factory = self._decode_factory(node, like)
        return self._restore_attributes(node, value, like if like_has_class else None, place)

    def _restore_attributes(self, node: Json, value: Any, like: Any, place: Place) -> Any:
        """Set the attributes that a node holds on `value`, and return `value`."""
        saved = node.get("attributes")
        if saved is None:
            return value
        if saved == "items":  # A dict whose items are also its attributes.
            return classes.set_attributes(value, {"__dict__": value})
        likes = {} if like is None else classes.attributes_of(like)
        attributes = {}
        for name, attribute_node in saved.items():
            attributes[name] = self._decode_with_records(attribute_node, likes.get(name), (*place, name))
        return classes.set_attributes(value, attributes)

    def _refill_record(self, node: Json, record: Any, fields: dict[str, Any]) -> Any:
        """Put saved fields into a record of the fresh state, or into a copy if it has already received other values."""
        first_node, _ = self._filled.setdefault(id(record), (node, record))
        if first_node != node:
            record = copy.copy(record)
        return classes.refill(record, fields)

    def _decode_factory(self, node: Json, like: Any) -> Callable[[], Any] | None:
        """Return a defaultdict's factory: the type that was saved, or else that of `like`, or else the saved sample."""
        if "factory" in node:
            return classes.FACTORIES.get(node["factory"])
        if isinstance(like, defaultdict) and like.default_factory:
            return like.default_factory
        if "default" in node:
            return partial(copy.deepcopy, self._decode_with_records(node["default"]))
        return None

    def _decode_array(self, node: Json, like: Any, place: Place) -> Any:
        """Return a saved array, loaded into `like` where that loses nothing. Raises InputError if the shapes differ."""
        fill = self._fill_for(node)
        if not arrays.is_array(like):
            array = arrays.rebuild(node, fill, None)
            return arrays.with_tensor_flags(array, node) if self._has_fresh_state else array
        is_random_key = "key" in node  # A JAX key is saved as its raw data, which has one more dimension.
        if not is_random_key and list(like.shape) != node["shape"]:
            raise InputError(f"{dotted(place)} has shape {list(like.shape)}, and was saved with {node['shape']}.")
        memory = memory_identity(like)
        if memory is None:
            return arrays.rebuild(node, fill, like)
        first_key, _ = self._filled.setdefault(memory, (node["array"], like))
        if first_key != node["array"]:
            # The fresh state has one array in two places, and by the save the two had become separate arrays, as "the
            # best weights so far" and the model's do. The first has been loaded already, and must not be overwritten.
            separate = arrays.rebuild(node, fill, arrays.empty_like(like))
            return like if bool((separate == like).all()) else separate
        filled = arrays.rebuild(node, fill, like)
        if arrays.would_lose_values(node, like):
            return arrays.with_tensor_flags(arrays.rebuild(node, fill, None), node)
        return filled

    def _decode_per_rank(self, key: str, like: Any, place: Place) -> Any:
        """Return this rank's `PerRank`, or outside a rank, a list of all ranks' values.

        A rank that did not exist at the save keeps the value in `like`.
        """
        if self._rank is None:
            return [self.decode(part["own"].get(key), None, place) for part in self._parts]
        per_rank = like if isinstance(like, PerRank) else PerRank(like)
        nodes = self._parts[self._rank]["own"] if self._rank < len(self._parts) else {}
        if key in nodes:
            per_rank.value = self.decode(nodes[key], per_rank.value, place)
        return per_rank


def _is_record(value: Any) -> bool:
    """Return whether a value is a named tuple or a dataclass of the user's. `PerRank` does not count."""
    return classes.is_record(type(value)) and not isinstance(value, PerRank)


def _items_of(value: Any) -> dict[Any, Any]:
    """Return a new dict of a record's fields or a mapping's items, or an empty dict for any other value."""
    if _is_record(value):
        return {name: getattr(value, name, None) for name in classes.field_names(type(value)) or ()}
    return dict(value.items()) if isinstance(value, Mapping) else {}


def _convert_to_class_of(like: Any, plain: Any) -> Any:
    """Return `plain` in the class of `like`, if that is a subclass of its type.

    This is for a checkpoint that names no classes, where only the fresh state shows what they were.
    """
    cls = type(like)
    is_subclass = isinstance(like, dict | UserDict if type(plain) is dict else type(plain))
    if not is_subclass or cls in (type(plain), bool) or arrays.is_array(like):
        return plain
    if isinstance(like, classes.MUTABLE_CONTAINERS):
        return classes.refill(like, plain)
    if _is_record(like):
        return plain
    try:
        return classes.instantiate(cls, plain)
    except ValueError:  # An enum that has no member with this value.
        return plain


def _make_hashable(value: Any) -> Any:
    """Turn each dict in a key into a tuple of its values. Such a dict is a record whose class was not found."""
    if type(value) is dict:
        return tuple(map(_make_hashable, value.values()))
    if type(value) is tuple:
        return tuple(map(_make_hashable, value))
    return value


def _warn_class_lost(place: Place, class_name: str, reason: str) -> None:
    name = class_name.partition(":")[2]
    message = f"The checkpoint's {dotted(place)} was a {name}, and comes back as plain values: {reason}."
    warnings.warn(message, stacklevel=1)
