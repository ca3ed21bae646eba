"""Another tool's config file, with a record of which of its settings have been carried over into the job."""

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
# YAML would read {{name}} as a mapping, so its braces become private-use characters while the file is parsed.
_OPEN = "\ue000"
_CLOSE = "\ue001"
# The first group is the name of a {{placeholder}}, and the second that of an OmegaConf ${reference}.
_SLOT = re.compile(rf"{_OPEN}(\w+){_CLOSE}|\$\{{([^${{}}]+)\}}")
_SECRET_KEY = re.compile(r"(^|[._])(token|api_key|secret|password|access_key)\w*(?<!tokenizer)(?<!tokens)$", re.I)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a mapping",
}
# Each value counts for at least this many characters, so that a great many empty ones reach the limit too.
_CHARACTERS_PER_VALUE = 20
_ABSENT = object()


class Placeholders:
    """The values that `--set` gave for placeholders, and the names that the importers have asked for."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given = given
        self.asked: set[str] = set()

    def get(self, name: str) -> str:
        """Return a placeholder's value, or `{{name}}` for the user to fill in if it has none."""
        self.asked.add(name)
        return self.given.get(name, "{{" + name + "}}")

    def optional(self, name: str) -> str | None:
        """Return a placeholder's value, or None if it has none."""
        self.asked.add(name)
        return self.given.get(name)


class Config:
    """A config file with its placeholders and references filled in.

    An importer reads a setting with `take` to mark it as carried over, or with `peek` to leave it unmarked. The
    unmarked ones are listed at the end of the job file.
    """

    def __init__(self, path: Path, placeholders: Placeholders) -> None:
        self.path = path
        self.placeholders = placeholders
        text = _PLACEHOLDER.sub(rf"{_OPEN}\1{_CLOSE}", read_text(path))
        self._as_written, self._places = parse_yaml(text, str(path))
        if not isinstance(self._as_written, dict):
            raise InputError(f"{path}:1: a config is a mapping of settings, and this is not.")
        self._characters_left = MAX_CHARACTERS
        self._taken: set[str] = set()
        self._reasons = {"": ""}
        self.tree = self._filled_in(self._as_written, "", 0)

    def error(self, key: str, cause: str) -> InputError:
        """Return an error that gives the file and line of a dotted key, the key, and then `cause`."""
        return InputError(f"{place_of(key, self._places)}: {key:.200} {cause}.")

    def peek(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """Return the value at a dotted key as the type `kind`, or `default` if it is absent or null."""
        value = _find(self.tree, key)
        if value is None:
            return default
        if isinstance(value, str) and kind in (int, float, bool):
            value = self._parsed_scalar(key, value)
        is_number = type(value) in (int, float)
        if is_number and (kind in (float, str) or (kind is int and value % 1 == 0)):
            return kind(value)
        if kind in (int, float) or not isinstance(value, kind):
            raise self.error(key, f"must be {_TYPE_NAMES[kind]}, not {value!r:.60}")
        return value

    def take(self, key: str, kind: Any = object, default: Any = None) -> Any:
        """Return what `peek` does, and mark the setting, with all that is inside it, as carried over."""
        self._taken.add(key)
        return self.peek(key, kind, default)

    def take_if(self, key: str, *harmless: Any) -> None:
        """Mark a setting that a job lacks as carried over if it is null, or `harmless`: what a job does anyway."""
        if self.peek(key) in (None, *harmless):
            self._taken.add(key)

    def explain(self, reasons: dict[str, str]) -> None:
        """Give, by dotted key, the reason to show if a setting or anything inside it is not carried over."""
        self._reasons |= reasons

    def left_over(self) -> Iterator[str]:
        """Yield a line for each setting that was not taken, without secrets. A shared reason is given only once."""
        previous_reason = ""
        for key, value in self._untaken_leaves(self.tree, ""):
            shown = "(hidden)" if _SECRET_KEY.search(key) else json.dumps(value, ensure_ascii=False, default=str)
            line = f"{key}: {_URL_CREDENTIALS.sub('', shown)}"
            # The reason is the key's own, or else that of the nearest section around it.
            reason = place_of(key, self._reasons)
            if reason and reason != previous_reason:
                line += f"  ({reason})"
            previous_reason = reason
            yield line

    def _parsed_scalar(self, key: str, text: str) -> Any:
        """Read text where a number or a flag is wanted, since a placeholder's value always arrives as text."""
        if unfilled := _PLACEHOLDER.search(text):
            raise self.error(key, f"needs a value. Add --set {unfilled[1]}=VALUE")
        return parse_yaml(text, str(self.path))[0] if re.fullmatch(r"[\w.+-]+", text) else text

    def _untaken_leaves(self, value: Any, key: str) -> Iterator[tuple[str, Any]]:
        """Yield the dotted key and value of each untaken setting. A list without mappings is one setting."""
        if key in self._taken:
            return
        if isinstance(value, dict) and value:
            for name, item in value.items():
                yield from self._untaken_leaves(item, _joined(key, name))
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            for index, item in enumerate(value):
                yield from self._untaken_leaves(item, f"{key}.{index}")
        else:
            yield key, value

    def _filled_in(self, value: Any, key: str, depth: int) -> Any:
        """Return a copy of a value in which each placeholder and reference is replaced by what it stands for."""
        text_length = len(value) if isinstance(value, str) else 0
        self._count_characters(_CHARACTERS_PER_VALUE + len(key) + text_length, key, depth)
        if isinstance(value, dict):
            return {str(name): self._filled_in(item, _joined(key, name), depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self._filled_in(item, f"{key}.{index}", depth + 1) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value

        def fill(slot: re.Match[str]) -> Any:
            filling = self._value_of_slot(slot, key, depth)
            # It is counted as text: --set gives any length, and a list's text within a text doubles its backslashes.
            self._count_characters(len(str(filling)), key, depth)
            return filling

        # A slot that is the whole text keeps the type of its value.
        if whole := _SLOT.fullmatch(value):
            return fill(whole)
        return _SLOT.sub(lambda slot: str(fill(slot)), value)

    def _count_characters(self, characters: int, key: str, depth: int) -> None:
        """Refuse a file whose references form a cycle or expand past the size limit."""
        self._characters_left -= characters
        if depth > 2 * MAX_DEPTH or self._characters_left < 0:
            limit = f"the limit of {MAX_CHARACTERS:,} characters"
            raise self.error(key, f"refers to itself, or grows past {limit} when its ${{references}} are filled in")

    def _value_of_slot(self, slot: re.Match[str], key: str, depth: int) -> Any:
        """Return what a placeholder or a reference stands for. A reference that names nothing is a placeholder."""
        placeholder, reference = slot.groups()
        if placeholder:
            return self.placeholders.get(placeholder)
        name = reference.strip()
        if name.startswith("oc.env:"):
            # The environment is not read: it may hold secrets, and it is not the one in which the job will run.
            variable, comma, default = name.removeprefix("oc.env:").partition(",")
            if comma and variable not in self.placeholders.given:
                return default.strip()
            return self.placeholders.get(variable)
        target = _find(self._as_written, name, _ABSENT)
        if name in self.placeholders.given or target is _ABSENT:
            self._taken.add(name)
            return self.placeholders.get(name)
        if name.startswith("variables."):  # These exist only to be referred to.
            self._taken.add(name)
        return self._filled_in(target, key, depth + 1)


def _joined(section: str, name: object) -> str:
    return f"{section}.{name}".removeprefix(".")


def _find(tree: Any, key: str, absent: Any = None) -> Any:
    """Return the value at a dotted key, in which a number indexes a list; or `absent` if there is none."""
    for name in key.split("."):
        if isinstance(tree, list) and name.isdecimal() and int(name) < len(tree):
            tree = tree[int(name)]
        elif isinstance(tree, dict) and name in tree:
            tree = tree[name]
        else:
            return absent
    return tree
