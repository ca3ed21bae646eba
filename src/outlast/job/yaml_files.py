"""Reading YAML (and so JSON) into plain values, with the line of every key."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from outlast.errors import InputError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # with every alias expanded
MAX_DEPTH = 40


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: over the limit of {MAX_BYTES // 1024} KiB for settings. Is it a data file?")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: the text is not UTF-8. Save the file as UTF-8.") from None


def parse_yaml(text: str, source: str) -> tuple[Any, dict[str, str]]:
    """The value, and for each dotted key its place, such as `job.yaml:14`."""
    yaml = YAML(typ="safe", pure=True)
    # A date is a fine name or revision, and JSON has no other way to hold one.
    yaml.constructor.yaml_constructors = yaml.constructor.yaml_constructors | {
        "tag:yaml.org,2002:timestamp": lambda _, node: node.value
    }
    try:
        _limit_depth(text, source)
        root = YAML(typ="safe", pure=True).compose(text)
        places = _places(root, source) if root else {"": source}
        return yaml.load(text), places
    except (YAMLError, ValueError, TypeError) as error:
        if isinstance(error, InputError):
            raise
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        fix = "Keep one of the two." if isinstance(error, DuplicateKeyError) else _YAML_HINT
        if "\xa0" in text and fix is _YAML_HINT:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            fix = f"Line {line} has a no-break space, as text pasted from a page often does: type a plain one."
        raise InputError(f"{source}{f':{mark.line + 1}' if mark else ''}: {problem}. {fix}") from None


_YAML_HINT = "This is not valid YAML: check the indentation (spaces, not tabs), brackets and quotes."


def _limit_depth(text: str, source: str) -> None:
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{source}:{event.start_mark.line + 1}: nested over the limit of {MAX_DEPTH} levels.")


def _places(root: Node, source: str) -> dict[str, str]:
    places = {"": source}
    todo: list[tuple[tuple[str, ...], Node]] = [((), root)]
    for _ in range(MAX_VALUES):
        if not todo:
            return places
        key, node = todo.pop()
        if len(key) > MAX_DEPTH:
            break
        children = []
        if isinstance(node, MappingNode):
            children = [(str(name.value), name, value) for name, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(str(index), item, item) for index, item in enumerate(node.value)]
        for name, start, child in children:
            if isinstance(node, MappingNode) and isinstance(start, MappingNode | SequenceNode):
                raise InputError(f"{source}:{start.start_mark.line + 1}: a key must be text. Quote {{{{ }}}} and [ ].")
            places[".".join((*key, name))] = f"{source}:{start.start_mark.line + 1}"
            todo.append(((*key, name), child))
    raise InputError(f"{source}: with aliases expanded, over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
