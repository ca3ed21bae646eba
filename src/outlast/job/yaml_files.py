"""Reading YAML (and so JSON) into plain values, with the line of every key."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, NodeEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from outlast.errors import InputError
from outlast.job.limits import MAX_BYTES, MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LARGE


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
        _limit_as_written(text, source)
        if not (root := YAML(typ="safe", pure=True).compose(text)):
            return None, {"": source}
        # Constructing copies what merge keys name, so the limits come first.
        places = _places(root, source)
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
        raise InputError(f"{source}{f':{mark.line + 1}' if mark else ''}: {problem:.300}. {fix}") from None


_YAML_HINT = "This is not valid YAML: check the indentation (spaces, not tabs), brackets and quotes."
_TOO_MANY = f"with aliases expanded, over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels."


def _limit_as_written(text: str, source: str) -> None:
    depth = nodes = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        nodes += isinstance(event, NodeEvent)
        if depth > MAX_DEPTH or nodes > 2 * MAX_VALUES:  # A key is a node too.
            raise InputError(f"{source}:{event.start_mark.line + 1}: {TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY}")


def _places(root: Node, source: str) -> dict[str, str]:
    """It follows every alias, and counts each value before it holds anything for it."""
    places, values, size = {"": source}, 1, 0
    todo = [("", 1, root)]
    while todo:
        prefix, depth, node = todo.pop()
        for index, item in enumerate(() if isinstance(node, ScalarNode) else node.value):
            start, child = (item, item) if isinstance(node, SequenceNode) else item
            place = f"{source}:{start.start_mark.line + 1}"
            if isinstance(node, MappingNode) and not isinstance(start, ScalarNode):
                raise InputError(f"{place}: a key must be text. Quote {{{{ }}}} and [ ].")
            key = prefix + (str(index) if isinstance(node, SequenceNode) else start.value)
            values, size = values + 1, size + len(key) + (len(child.value) if isinstance(child, ScalarNode) else 0)
            if values >= MAX_VALUES or depth > MAX_DEPTH or size > MAX_CHARACTERS:
                raise InputError(f"{place}: {TOO_LARGE if size > MAX_CHARACTERS else _TOO_MANY}")
            places[key] = place
            if not isinstance(child, ScalarNode):
                todo.append((f"{key}.", depth + 1, child))
    return places
