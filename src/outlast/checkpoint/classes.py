"""Giving a saved value its class back.

Nothing is imported, and no constructor of the user's runs. A checkpoint can only choose among the containers, enums and
dataclasses of modules that this process has imported already.

A record is a named tuple or a dataclass. A plain value is a saved value as built-in types: a record is a dict there.
"""

import collections
import copy
import dataclasses
import inspect
import sys
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

SEQUENCES: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque)}
"""The built-in collections other than mappings, by the key that marks each in a saved node."""
FACTORIES: dict[str, type] = SEQUENCES | {
    cls.__name__: cls for cls in (bool, int, float, str, bytes, dict, Counter, OrderedDict, defaultdict)
}
"""The types that a checkpoint may name as the factory of a defaultdict."""
MUTABLE_CONTAINERS = (dict, UserDict, list, set, deque)


def name_of(cls: type) -> str:
    """Return the name under which a checkpoint stores a class: `module:qualified.name`."""
    return f"{getattr(cls, '__module__', '')}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """Return the class that has this `name_of`, or None if no imported module has it.

    A class that is defined inside a function is not found. The lookup reads namespaces directly, so that it cannot
    trigger a lazy import or run any other code of the module's.
    """
    if name == name_of(MappingProxyType):  # It claims to be in `builtins`, and is not.
        return MappingProxyType
    module_name, _, qualified_name = name.partition(":")
    module = sys.modules.get(module_name)
    if not issubclass(type(module), ModuleType):
        return None
    under_its_name: object = module
    for part in qualified_name.split("."):
        under_its_name = inspect.getattr_static(under_its_name, part, None)
    # A module may also hold a class under another name, as after `Pair = namedtuple("pair", ...)`.
    for candidate in (under_its_name, *object.__getattribute__(module, "__dict__").values()):
        if issubclass(type(candidate), type) and name_of(candidate) == name:  # type: ignore[arg-type]
            return candidate  # type: ignore[return-value]
    return None


def field_names(cls: type) -> tuple[str, ...] | None:
    """Return the fields of a named tuple or a dataclass, or None for another class.

    A dataclass that is also a container or an enum counts as that, and so gives None.
    """
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None)
    if dataclasses.is_dataclass(cls) and not issubclass(cls, (Mapping, Enum, *SEQUENCES.values())):
        return tuple(field.name for field in dataclasses.fields(cls))
    return None


def is_record(cls: type) -> bool:
    """Return whether a class is a named tuple or a dataclass, and so is saved as a dict of its fields."""
    return field_names(cls) is not None


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's attributes, from its `__dict__` and its slots, other than the fields of a record."""
    skipped = {*(field_names(type(value)) or ()), "__orig_class__"}
    if type(value) is OrderedDict:
        skipped.add("_metadata")  # torch's table of versions, which is as long as the `state_dict` that carries it
    # This gives the `__dict__` or None, or for a class with slots, a pair of that and the slots' values.
    state: Any = object.__getstate__(value)
    attributes: dict[str, Any] = {}
    for namespace in state if isinstance(state, tuple) else (state,):
        attributes.update(namespace or {})
    return {name: item for name, item in attributes.items() if name not in skipped}


def can_hold(cls: type, plain: object) -> bool:
    """Return whether `cls` is an enum, a record with just these fields, or a container of the same kind as `plain`.

    This is what keeps a checkpoint from having any other kind of class instantiated.
    """
    if issubclass(cls, Enum):
        return True
    fields = field_names(cls)
    if fields is not None:
        return type(plain) is dict and set(fields) == set(plain)
    return issubclass(cls, Mapping if type(plain) is dict else type(plain))


def instantiate(cls: Any, plain: Any) -> Any:
    """Return a new `cls` with the contents of `plain` and no other attributes, without calling a user's `__init__`."""
    if issubclass(cls, Enum) or cls is MappingProxyType:
        return cls(plain)
    fields = field_names(cls)
    if fields is not None:
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [plain[name] for name in fields])
        return set_attributes(object.__new__(cls), plain)
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else type(plain)
    if not issubclass(cls, base):
        return object.__new__(cls)  # A mapping such as UserDict, whose items come back with its attributes.
    if not issubclass(cls, MUTABLE_CONTAINERS):
        try:
            return base.__new__(cls, plain)
        except TypeError:
            return cls(plain)  # The class is written in C, as torch.Size is.
    container = base.__new__(cls)
    if isinstance(plain, dict):
        for key, item in plain.items():
            base.__setitem__(container, key, item)
    elif base is deque:
        base.__init__(container, plain, plain.maxlen)
    else:
        base.__init__(container, plain)
    return container


def refill(target: Any, plain: Any) -> Any:
    """Replace the contents of a record or a mutable container by those of `plain`, keeping its other attributes.

    Returns `target`, or a changed copy if `target` is a named tuple or a frozen dataclass.
    """
    if is_record(type(target)):
        if isinstance(target, tuple):
            return set_attributes(target._replace(**plain), attributes_of(target))  # type: ignore[attr-defined]
        if target.__dataclass_params__.frozen:
            target = copy.copy(target)
        return set_attributes(target, plain)
    target.clear()
    if isinstance(target, list | deque):
        target.extend(plain)
    else:
        target.update(plain)
    return target


def set_attributes(target: Any, attributes: Mapping[str, Any]) -> Any:
    """Set attributes on `target`, bypassing its own `__setattr__` and any freezing, and return `target`."""
    for name, item in attributes.items():
        object.__setattr__(target, name, item)
    return target


def is_constant(factory: Callable[[], Any]) -> bool:
    """Return whether a defaultdict's factory surely has no side effect, and returns an equal value every time.

    Such a factory can be saved as one sample of what it returns. A function qualifies if it has no arguments and no
    closure, and uses no name but those of `FACTORIES` and the `collections` module.
    """
    if isinstance(factory, partial):
        # A factory that was loaded from a sample is a partial of `deepcopy`.
        return factory.func is copy.deepcopy or factory.func in FACTORIES.values()
    if not isinstance(factory, FunctionType) or factory.__closure__ or factory.__code__.co_argcount:
        return False
    scope = factory.__globals__
    for name in _names_used(factory.__code__):
        is_known_type = name in FACTORIES and scope.get(name, FACTORIES[name]) is FACTORIES[name]
        if not is_known_type and scope.get(name) is not collections:
            return False
    return True


def _names_used(code: CodeType) -> list[str]:
    """Return the global and attribute names that compiled code uses, including the code of functions nested in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_used(constant)
    return names
