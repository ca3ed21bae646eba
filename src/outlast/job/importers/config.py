"""Another tool's file, with a record of which of its settings were carried over."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outlast.errors import InputError
from outlast.job.limits import MAX_CHARACTERS, MAX_DEPTH
from outlast.job.settings.job import place_of
from outlast.job.yaml_files import parse_yaml, read_text

_PLACEHOLDER = re.compile(r"\{\{ *(\w+) *\}\}")
# YAML would read {{name}} as a mapping, so it is hidden behind private-use characters while the file is parsed.
_OPEN, _CLOSE = "\ue000", "\ue001"
_SLOT = re.compile(rf"{_OPEN}(\w+){_CLOSE}|\$\{{([^${{}}]+)\}}")
_SECRET = re.compile(r"(^|[._])(token|api_key|secret|password|access_key)\w*(?<!tokenizer)(?<!tokens)$", re.I)
_NAMES = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}
_NAMES |= {dict: "a mapping"}


class Values:
    """What `--set` gave for placeholders, and which were asked for."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given, self.asked = given, set[str]()

    def get(self, name: str) -> str:
        self.asked.add(name)
        return self.given.get(name, f"{{{{{name}}}}}")

    def optional(self, name: str) -> str | None:
        self.asked.add(name)
        return self.given.get(name)


class Config:
    def __init__(self, path: Path, values: Values) -> None:
        self.path, self.values = path, values
        tree, self._places = parse_yaml(_PLACEHOLDER.sub(rf"{_OPEN}\1{_CLOSE}", read_text(path)), str(path))
        if not isinstance(tree, dict):
            raise InputError(f"{path}:1: a config is a mapping of settings, and this is not.")
        self._raw, self._room = tree, MAX_CHARACTERS
        self._taken: set[str] = set()
        self._reasons = {"": ""}
        self.tree = self._resolved(tree, "", 0)

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"{place_of(key, self._places)}: {key:.200} {cause}.")

    def peek(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """A setting's value, or `default` if it is absent or null."""
        value = _find(self.tree, key)
        if value is None:
            return default
        if isinstance(value, str) and kind in (int, float, bool):
            if unset := _PLACEHOLDER.search(value):
                raise self.error(key, f"needs a value. Add --set {unset[1]}=VALUE")
            value = parse_yaml(value, str(self.path))[0] if re.fullmatch(r"[\w.+-]+", value) else value
        if kind in (int, float) and type(value) in (int, float) and (kind is float or value % 1 == 0):
            return kind(value)
        if kind is str and type(value) in (int, float):
            return str(value)
        if kind in (int, float) or not isinstance(value, kind):
            raise self.error(key, f"must be {_NAMES[kind]}, not {value!r:.60}")
        return value

    def take(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """As `peek`, and the setting counts as carried over, with all that is inside it."""
        self._taken.add(key)
        return self.peek(key, kind, default)

    def take_if(self, key: str, *harmless: Any) -> None:
        """A setting that we do not have counts as carried over when its value asks for what we do anyway."""
        if self.peek(key) in (None, *harmless):
            self._taken.add(key)

    def explain(self, reasons: dict[str, str]) -> None:
        self._reasons |= reasons

    def left_over(self) -> Iterator[str]:
        """A line for each setting that was not taken. Those that share a reason give it once."""
        last = ""
        for key, value in self._leaves(self.tree, ""):
            reason = place_of(key, self._reasons)  # its own, or that of the nearest section around it
            shown = "(hidden)" if _SECRET.search(key) else json.dumps(value, ensure_ascii=False, default=str)
            shown = re.sub(r"(?<=://)[^/]*@", "", shown)
            yield f"{key}: {shown}" + (f"  ({reason})" if reason and reason != last else "")
            last = reason

    def _leaves(self, value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if key in self._taken:
            return
        if isinstance(value, dict) and value:
            for name, item in value.items():
                yield from self._leaves(item, f"{key}.{name}".removeprefix("."))
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            for index, item in enumerate(value):
                yield from self._leaves(item, f"{key}.{index}")
        else:
            yield key, value

    def _resolved(self, value: Any, key: str, depth: int) -> Any:
        self._count(20 + len(key) + (len(value) if isinstance(value, str) else 0), key, depth)
        if isinstance(value, dict):
            return {
                str(name): self._resolved(item, f"{key}.{name}".removeprefix("."), depth + 1)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._resolved(item, f"{key}.{index}", depth + 1) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value

        def filled(slot: re.Match[str]) -> Any:
            # Counted as text: --set gives any length, and the text of a list within a text doubles its backslashes.
            found = self._slot(slot, key, depth)
            self._count(len(str(found)), key, depth)
            return found

        whole = _SLOT.fullmatch(value)
        return filled(whole) if whole else _SLOT.sub(lambda slot: str(filled(slot)), value)

    def _count(self, characters: int, key: str, depth: int) -> None:
        self._room -= characters
        if depth > 2 * MAX_DEPTH or self._room < 0:
            limit = f"the limit of {MAX_CHARACTERS:,} characters"
            raise self.error(key, f"refers to itself, or grows past {limit} when its ${{references}} are filled in")

    def _slot(self, slot: re.Match[str], key: str, depth: int) -> Any:
        if slot[1]:
            return self.values.get(slot[1])
        name = slot[2].strip()
        if name.startswith("oc.env:"):  # the environment is not read: it may hold secrets, and it is not the run's
            name, comma, default = name.removeprefix("oc.env:").partition(",")
            return default.strip() if comma and name not in self.values.given else self.values.get(name)
        if name in self.values.given or (target := _find(self._raw, name, ...)) is ...:
            self._taken.add(name)
            return self.values.get(name)
        if name.startswith("variables."):
            self._taken.add(name)
        return self._resolved(target, key, depth + 1)


def _find(tree: Any, key: str, absent: Any = None) -> Any:
    for name in key.split("."):
        if isinstance(tree, list) and name.isdecimal() and int(name) < len(tree):
            tree = tree[int(name)]
        elif isinstance(tree, dict) and name in tree:
            tree = tree[name]
        else:
            return absent
    return tree
