"""A JSON schema as a rule in llguidance's Lark, and the place in a schema that keeps that rule from compiling."""

import json
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice

import llguidance

from outlast.storage.records import Json

# JSON may be compact, spaced or indented, as the model learned it. Endless white space would trap a weak model.
_OPTIONS = {"whitespace_pattern": r"[ ]|\r?\n[ \t]{0,40}", "json_allow_general_unicode_escapes": True}
_WITH_ONE_SCHEMA = ("items", "additionalProperties")
_WITH_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "prefixItems", "anyOf", "oneOf", "allOf")
_MAX_PARTS_TRIED = 300

# llguidance's own formats allow the year 0, February 29 of any year and a 60th second, which parsers refuse.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_ORDINARY_DAY = "(?:02-(?:[01][0-9]|2[0-8])|(?:0[13-9]|1[0-2])-[0-9]{2})"
_DATE = f"(?:{_YEAR}-{_ORDINARY_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_PATTERN_OF_FORMAT = {"date": f"^{_DATE}", "date-time": f"^{_DATE}.{_TIME}", "time": f"^{_TIME}"}


def json_rule(schema: Json) -> str:
    """Return a JSON schema in Lark. A keyword that llguidance cannot enforce makes the grammar fail to compile."""
    schema = deepcopy(schema)
    for _, part in list(_parts_of(schema, "")):
        pattern = _PATTERN_OF_FORMAT.get(str(part.get("format")))
        if pattern and isinstance(part.get("allOf", []), list):
            part["allOf"] = [*part.get("allOf", []), {"pattern": pattern}]
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}"


def place_at_fault(schema: Json) -> str:
    """Return the path of the first schema within a schema whose own keywords do not compile, or an empty string."""
    for place, part in islice(_parts_of(schema, ""), _MAX_PARTS_TRIED):
        own = {key: value for key, value in part.items() if key not in (*_WITH_ONE_SCHEMA, *_WITH_SCHEMAS, "$ref")}
        if llguidance.LLMatcher.validate_grammar(f"start: {json_rule(own)}"):
            return place
    return ""


def _parts_of(schema: object, place: str) -> Iterator[tuple[str, Json]]:
    """Yield a schema and each schema within it, with its path."""
    if not isinstance(schema, dict):
        return
    yield place, schema
    for keyword in _WITH_ONE_SCHEMA:
        yield from _parts_of(schema.get(keyword), f"{place}/{keyword}")
    for keyword in _WITH_SCHEMAS:
        inner = schema.get(keyword)
        named = dict(enumerate(inner)) if isinstance(inner, list) else inner
        for name, part in named.items() if isinstance(named, dict) else ():
            yield from _parts_of(part, f"{place}/{keyword}/{name}")
