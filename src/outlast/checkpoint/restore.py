"""A saved tree's nodes as values again, in the form of a tree like it where there is one."""

import base64
import copy
import warnings
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from outlast.checkpoint import arrays, classes
from outlast.checkpoint.stateful import open_object
from outlast.checkpoint.trees import PerRank, Place, dotted, identity
from outlast.errors import InputError
from outlast.storage.records import Json


class Restorer:
    """For one load."""

    def __init__(
        self, fill: Callable[[Json], arrays.Fill], ranks: Sequence[Json], rank: int | None, continuing: bool = False
    ) -> None:
        """A `rank` of None gives a list for each `PerRank`. Unless `continuing`, named tuples and dataclasses are
        dicts, and tensors are plain and on the CPU."""
        self._fill, self._ranks, self._rank, self._continuing = fill, ranks, rank, continuing
        self._wants_records = continuing
        self._has_types = ranks[0].get("has_types", False)
        self._defined = cache(classes.defined_classes)
        self._filled: dict[object, tuple[Any, Any]] = {}
        """What has been put into each array or record of the fresh state, which may hold one in two places."""

    def decode(self, node: Any, like: Any = None, place: Place = ()) -> Any:
        if isinstance(node, dict) and "own" in node:
            return self._per_rank(node["own"], like, place)
        if like is not None and not arrays.is_array(like) and (opened := open_object(like, node)):
            inside, close = opened
            return close(self._value(node, inside, place))
        if like is None and self._continuing and isinstance(node, dict) and "object" in node:
            _warn(place, node["object"], "the state that was passed has no such object in its place")
        return self._value(node, like, place)

    def key(self, node: Any) -> Any:
        """A dict's key or a set's item, which cannot be a dict."""
        return _hashable(self._with_classes(node))

    def _with_classes(self, node: Any, like: Any = None, place: Place = ()) -> Any:
        outer, self._wants_records = self._wants_records, True
        try:
            return self.decode(node, like, place)
        finally:
            self._wants_records = outer

    def _value(self, node: Any, like: Any, place: Place) -> Any:
        if not isinstance(node, dict):
            return node if self._has_types else _as_class_of(like, node)
        if "array" in node:
            return self._array(node, like, place)
        plain = self._plain(node, like, place)
        if "type" in node:
            return self._typed(node, plain, like, place)
        if type(plain) is dict and _is_record(like):
            return self._refilled(node, like, plain)
        return plain if self._has_types else _as_class_of(like, plain)

    def _plain(self, node: Json, like: Any, place: Place) -> Any:
        if "dict" in node:
            return self._dict(node["dict"], like, place)
        if name := next((name for name in classes.SEQUENCES if name in node), None):
            if name in ("set", "frozenset"):
                return classes.SEQUENCES[name](map(self.key, node[name]))
            likes = dict(enumerate(like)) if isinstance(like, list | tuple | deque) else {}
            items = [self.decode(item, likes.get(index), (*place, index)) for index, item in enumerate(node[name])]
            if name == "deque":
                return deque(items, node.get("maxlen", getattr(like, "maxlen", None)))
            return classes.SEQUENCES[name](items)
        if "masked" in node:
            data, mask, fill_value = self.decode(node["masked"])
            return np.ma.MaskedArray(data, mask, fill_value=fill_value)
        if "value" in node:
            return self._with_classes(node["value"])
        if "text" in node:
            return base64.b64decode(node["text"]).decode(errors="surrogatepass")
        return float(node["float"]) if "float" in node else base64.b64decode(node["bytes"])

    def _dict(self, saved: list[Any], like: Any, place: Place) -> dict[Any, Any]:
        items = {self.key(key): item for key, item in saved}
        if _is_record(like):
            likes = {name: getattr(like, name, None) for name in classes.field_names(type(like)) or ()}
        else:
            likes = dict(like.items()) if isinstance(like, Mapping) else {}
        if absent := [key for key, value in likes.items() if key not in items and arrays.is_array(value)]:
            raise InputError(f"The checkpoint has no {dotted((*place, absent[0]))}. Has the model changed?")
        if isinstance(like, defaultdict) and like.default_factory:
            for key, item in items.items():
                needs_one = _leans_on_like(item) if self._has_types else isinstance(item, dict) and "array" not in item
                if needs_one and key not in likes:
                    likes[key] = like.default_factory()
        # Modules first: their tensors must be the ones that are filled in place, whoever else holds them.
        order = sorted(items, key=lambda key: not isinstance(likes.get(key), torch.nn.Module))
        values = {key: self.decode(items[key], likes.get(key), (*place, key)) for key in order}
        return {key: values[key] for key in items}

    def _typed(self, node: Json, plain: Any, like: Any, place: Place) -> Any:
        is_alike = classes.name_of(type(like)) == node["type"]
        found = [type(like)] if is_alike else self._defined(node["type"])
        cls = next((cls for cls in reversed(found) if classes.can_hold(cls, plain)), None)
        if cls and classes.field_names(cls) is not None and not self._wants_records:
            return plain
        if type(plain) is dict and _is_record(like) and (is_alike or not cls):
            made = self._refilled(node, like, plain)
        elif "incomplete" in node and is_alike and isinstance(like, classes.REFILLABLE):
            made = classes.refilled(like, plain)
        elif cls and "incomplete" not in node:
            made = classes.instance(cls, plain)
        elif cls and classes.field_names(cls) is not None:
            warnings.warn(f"The checkpoint's {dotted(place)} lacks attributes that could not be saved.", stacklevel=1)
            made = classes.instance(cls, plain)
        else:
            if self._continuing:
                _warn(place, node["type"], "not all of it could be saved" if cls else "that class is not defined yet")
            return plain
        if isinstance(made, defaultdict):
            made.default_factory = self._factory(node, like)
        if node.get("attributes") == "items":
            return classes.with_attributes(made, {"__dict__": made})
        likes = classes.attributes_of(like) if is_alike and "attributes" in node else {}
        saved = node.get("attributes", {}).items()
        attributes = {name: self._with_classes(item, likes.get(name), (*place, name)) for name, item in saved}
        return classes.with_attributes(made, attributes)

    def _refilled(self, node: Json, record: Any, fields: dict[str, Any]) -> Any:
        is_taken = self._filled.setdefault(id(record), (node, record))[0] != node
        return classes.refilled(copy.copy(record) if is_taken else record, fields)

    def _factory(self, node: Json, like: Any) -> Any:
        if "factory" in node:
            return classes.FACTORIES.get(node["factory"])
        given = like.default_factory if isinstance(like, defaultdict) else None
        return given or (partial(copy.deepcopy, self._with_classes(node["default"])) if "default" in node else None)

    def _array(self, node: Json, like: Any, place: Place) -> Any:
        key, fill = node["array"], self._fill(node)
        if not arrays.is_array(like):
            array = arrays.rebuild(node, fill, None)
            return arrays.with_traits(array, node) if self._continuing else array
        if "key" not in node and list(like.shape) != node["shape"]:
            raise InputError(f"{dotted(place)} has shape {list(like.shape)}, and was saved with {node['shape']}.")
        same = identity(like)
        if same and self._filled.setdefault(same, (key, like))[0] != key:
            # One array of the fresh state stands for two that may since have parted, as "the best weights so far" do.
            other = arrays.rebuild(node, fill, arrays.blank(like))
            return like if bool((other == like).all()) else other
        filled = arrays.rebuild(node, fill, like)
        if same and arrays.loses_values(node, like):
            return arrays.with_traits(arrays.rebuild(node, fill, None), node)
        return filled

    def _per_rank(self, key: str, like: Any, place: Place) -> Any:
        if self._rank is None:
            return [self.decode(part["own"].get(key), None, place) for part in self._ranks]
        like = like if isinstance(like, PerRank) else PerRank(like)
        if self._rank < len(self._ranks) and key in (own := self._ranks[self._rank]["own"]):
            like.value = self.decode(own[key], like.value, place)
        return like


def _is_record(value: Any) -> bool:
    return classes.field_names(type(value)) is not None and not isinstance(value, PerRank)


def _leans_on_like(node: Any) -> bool:
    """Whether only a fresh value can give back all of this one."""
    if isinstance(node, dict):
        return bool(node.keys() & {"object", "incomplete", "opaque"}) or any(map(_leans_on_like, node.values()))
    return isinstance(node, list) and any(map(_leans_on_like, node))


def _as_class_of(like: Any, plain: Any) -> Any:
    """Where a checkpoint names no classes, the fresh state is the only witness."""
    cls = type(like)
    is_subclass = isinstance(like, dict | UserDict if type(plain) is dict else type(plain))
    if cls in (type(plain), bool) or arrays.is_array(like) or not is_subclass:
        return plain
    if isinstance(like, classes.REFILLABLE):
        return classes.refilled(like, plain)
    with suppress(ValueError):
        return plain if _is_record(like) else classes.instance(cls, plain)
    return plain


def _hashable(value: Any) -> Any:
    if type(value) in (dict, tuple):
        return tuple(map(_hashable, value.values() if isinstance(value, dict) else value))
    return value


def _warn(place: Place, name: str, why: str) -> None:
    message = f"The checkpoint's {dotted(place)} was a {name.partition(':')[2]}, and comes back as plain values: {why}."
    warnings.warn(message, stacklevel=1)
