"""Reading YAML, and so JSON, into plain values, with the line of every key."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent, NodeEvent
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from outlast.errors import InputError
from outlast.job.limits import MAX_BYTES, MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_LARGE

_TOO_MANY = f"with aliases expanded, over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels."
_NO_BREAK_SPACE = "\xa0"


def read_text(path: Path) -> str:
    """Return the text of a file of settings. A file that is missing, too large or not UTF-8 is an `InputError`."""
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
    """Return the value of a YAML text, and the place of each dotted key, such as `job.yaml:14`.

    `source` is the name that places and errors give the text.
    """
    try:
        _check_size_as_written(text, source)
        root = _safe_yaml().compose(text)
        if not root:
            return None, {"": source}
        # Loading copies what merge keys name, so the limits on the expanded size are checked first.
        places = _places_within_limits(root, source)
        return _yaml_with_dates_as_text().load(text), places
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        raise _syntax_error(error, text, source) from None


def _safe_yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _yaml_with_dates_as_text() -> YAML:
    """Return a loader that leaves dates as text: a date is a fine name or revision, and JSON has no type for one."""
    yaml = _safe_yaml()
    as_text = {"tag:yaml.org,2002:timestamp": lambda _, node: node.value}
    yaml.constructor.yaml_constructors = yaml.constructor.yaml_constructors | as_text
    return yaml


def _syntax_error(error: Exception, text: str, source: str) -> InputError:
    """Return the parser's error with its file and line, and the likeliest fix."""
    mark = getattr(error, "problem_mark", None)
    place = f"{source}:{mark.line + 1}" if mark else source
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    if isinstance(error, DuplicateKeyError):
        fix = "Keep one of the two."
    elif _NO_BREAK_SPACE in text:
        line = text.count("\n", 0, text.index(_NO_BREAK_SPACE)) + 1
        fix = f"Line {line} has a no-break space, as text pasted from a page often does: type a plain one."
    else:
        fix = "This is not valid YAML: check the indentation (spaces, not tabs), brackets and quotes."
    return InputError(f"{place}: {problem:.300}. {fix}")


def _check_size_as_written(text: str, source: str) -> None:
    """Refuse a text that is nested too deeply or has too many nodes, before any tree is built from it."""
    depth = 0
    nodes = 0
    for event in _safe_yaml().parse(text):
        if isinstance(event, CollectionStartEvent):
            depth += 1
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        if isinstance(event, NodeEvent):
            nodes += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{source}:{event.start_mark.line + 1}: {TOO_DEEP}")
        if nodes > 2 * MAX_VALUES:  # A key is a node too.
            raise InputError(f"{source}:{event.start_mark.line + 1}: {_TOO_MANY}")


def _places_within_limits(root: Node, source: str) -> dict[str, str]:
    """Return the place of each dotted key, and refuse a document that exceeds the limits with its aliases expanded.

    Each value is counted before anything is kept for it, so that a small file cannot use much memory.
    """
    places = {"": source}
    values = 1
    characters = 0
    pending = [] if isinstance(root, ScalarNode) else [("", 1, root)]
    while pending:
        prefix, depth, node = pending.pop()
        for index, item in enumerate(node.value):
            name, child, place = _child(node, index, item, source)
            key = prefix + name
            values += 1
            characters += len(key) + (len(child.value) if isinstance(child, ScalarNode) else 0)
            if characters > MAX_CHARACTERS:
                raise InputError(f"{place}: {TOO_LARGE}")
            if values >= MAX_VALUES or depth > MAX_DEPTH:
                raise InputError(f"{place}: {_TOO_MANY}")
            places[key] = place
            if not isinstance(child, ScalarNode):
                pending.append((f"{key}.", depth + 1, child))
    return places


def _child(parent: Node, index: int, item: Any, source: str) -> tuple[str, Node, str]:
    """Return the key, the node and the place of one item of a list or a mapping. In a list, the key is the index."""
    if isinstance(parent, SequenceNode):
        return str(index), item, f"{source}:{item.start_mark.line + 1}"
    key_node, value_node = item
    place = f"{source}:{key_node.start_mark.line + 1}"
    if not isinstance(key_node, ScalarNode):
        raise InputError(f"{place}: a key must be text. Quote {{{{ }}}} and [ ].")
    return key_node.value, value_node, place
