"""Giving a saved value its class back. Nothing is imported and no constructor of the user's runs: a checkpoint only
chooses among the containers, enums and dataclasses that this process has defined already."""

import collections
import copy
import dataclasses
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MappingProxyType
from typing import Any

SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
FACTORIES: dict[str, type] = SEQUENCES | {
    kind.__name__: kind for kind in (bool, int, float, str, bytes, dict, Counter, OrderedDict, defaultdict)
}
REFILLABLE = (dict, UserDict, list, set, deque)


def name_of(cls: type) -> str:
    return f"{getattr(cls, '__module__', '')}:{cls.__qualname__}"


def defined_classes(name: str) -> list[type]:
    """Those of that name, also from inside functions, with the latest last."""
    qualname, waiting, seen = name.partition(":")[2], deque([object]), dict[int, type]()
    while waiting:
        new = [cls for cls in type.__subclasses__(waiting.popleft()) if id(cls) not in seen]
        seen |= {id(cls): cls for cls in new}
        waiting += new
    return [cls for cls in seen.values() if cls.__qualname__ == qualname and name_of(cls) == name]


def field_names(cls: type) -> tuple[str, ...] | None:
    """For a named tuple or a dataclass."""
    if issubclass(cls, tuple):
        return getattr(cls, "_fields", None)
    is_record = dataclasses.is_dataclass(cls) and not issubclass(cls, (Mapping, Enum, *SEQUENCES.values()))
    return tuple(field.name for field in dataclasses.fields(cls)) if is_record else None  # type: ignore[arg-type]


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object holds besides its items or fields."""
    state = object.__getstate__(value)
    parts: Any = state if isinstance(state, tuple) else (state,)
    skipped = {*(field_names(type(value)) or ()), "__orig_class__"}
    if type(value) is OrderedDict:
        skipped.add("_metadata")  # torch's table of versions, which is as long as the `state_dict` that carries it
    return {name: item for part in parts for name, item in (part or {}).items() if name not in skipped}


def can_hold(cls: type, plain: Any) -> bool:
    if issubclass(cls, Enum):
        return True
    if (fields := field_names(cls)) is not None:
        return type(plain) is dict and set(fields) == set(plain)
    return issubclass(cls, Mapping if type(plain) is dict else type(plain))


def instance(cls: Any, plain: Any) -> Any:
    """A `cls` with the contents of `plain`, and as yet no other attributes."""
    if issubclass(cls, Enum) or cls is MappingProxyType:
        return cls(plain)
    if (fields := field_names(cls)) is not None:
        if issubclass(cls, tuple):
            return tuple.__new__(cls, [plain[name] for name in fields])
        return with_attributes(object.__new__(cls), plain)
    base: Any = OrderedDict if issubclass(cls, OrderedDict) else type(plain)
    if not issubclass(cls, base):
        return object.__new__(cls)  # a mapping whose items are among its attributes
    if not issubclass(cls, REFILLABLE):
        try:
            return base.__new__(cls, plain)
        except TypeError:
            return cls(plain)  # written in C, as torch.Size is
    made = base.__new__(cls)
    if isinstance(plain, dict):
        for key, item in plain.items():
            base.__setitem__(made, key, item)
    else:
        base.__init__(made, plain, *([plain.maxlen] if base is deque else []))
    return made


def refilled(like: Any, plain: Any) -> Any:
    """`like`, a record or one of `REFILLABLE`, with other contents. It keeps its attributes."""
    if field_names(type(like)) is not None:
        if isinstance(like, tuple):
            return with_attributes(like._replace(**plain), attributes_of(like))  # type: ignore[attr-defined]
        return with_attributes(copy.copy(like) if like.__dataclass_params__.frozen else like, plain)
    like.clear()
    (like.extend if isinstance(like, list | deque) else like.update)(plain)
    return like


def with_attributes(target: Any, attributes: Mapping[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(target, name, item)
    return target


def is_constant(factory: Callable[[], Any]) -> bool:
    """Whether a defaultdict's factory surely has no effect, and always gives the same: then a sample describes it."""
    if isinstance(factory, partial):
        return factory.func is copy.deepcopy or factory.func in FACTORIES.values()
    if not isinstance(factory, FunctionType) or factory.__closure__ or factory.__code__.co_argcount:
        return False
    scope = factory.__globals__
    return all(
        scope.get(name) is collections or (name in FACTORIES and scope.get(name, FACTORIES[name]) is FACTORIES[name])
        for name in _names(factory.__code__)
    )


def _names(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names(each))]
