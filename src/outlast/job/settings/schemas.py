"""The JSON schema of a `generate` eval or of `predict`, from a mapping or a file."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from outlast.errors import InputError
from outlast.job.limits import expanded_size
from outlast.job.yaml_files import parse_yaml, read_text
from outlast.storage.records import Json

_KEYWORDS_THAT_CONSTRAIN = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_EXAMPLE = '{"type": "object", "properties": {"city": {"type": "string"}}}'


def bare_schema(given: object) -> Json:
    """Return a schema without OpenAI's `response_format` around it. Raises `ValueError` for what is no schema."""
    if not isinstance(given, dict):
        raise ValueError(f"a schema is a mapping, such as {_EXAMPLE}, not {given!r:.60}")
    schema = given
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    if schema == {"type": "json_object"}:
        return {"type": "object"}
    # JSON Schema ignores unknown keywords, so an example of an answer would pass as a schema that allows anything.
    if not _KEYWORDS_THAT_CONSTRAIN & schema.keys():
        raise ValueError(f"this is no JSON schema, since it has no type or properties. Write one such as {_EXAMPLE}")
    return schema


Schema = Annotated[dict[str, Any], BeforeValidator(bare_schema)]


def read_schema(path: Path) -> Json:
    """Return the schema in a JSON or YAML file, with its keys in the file's order. Raises `InputError`."""
    text = read_text(path)
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            text = json.dumps(parse_yaml(text, str(path))[0], default=str)
        given = json.loads(text, object_pairs_hook=_without_repeated_keys, parse_constant=_refuse_constant)
        expanded_size(given, str(path))
        return bare_schema(given)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        fix = "A schema file holds one JSON object: check the quotes, commas and brackets."
        raise InputError(f"{path}:{error.lineno}: {error.msg} (column {error.colno}). {fix}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: {error}.") from None


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key {key!r:.60} twice. Keep one of the two")
    return dict(pairs)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no JSON number. Remove it")
