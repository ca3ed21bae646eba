"""The OpenAPI description as a page. FastAPI's own loads a script from the network, into the origin that holds keys."""

from html import escape
from typing import Any

_STYLE = """body{font:15px/1.5 system-ui,sans-serif;max-width:56rem;margin:2rem auto;padding:0 1rem}
h3{margin:2rem 0 .3rem;font-family:monospace}p{margin:.3rem 0;white-space:pre-line}
td{padding:.1rem 1rem .1rem 0;vertical-align:top}td:first-child{font-family:monospace}"""


def api_page(spec: dict[str, Any]) -> str:
    parts = [f"<!doctype html><meta charset=utf-8><title>outlast API</title><style>{_STYLE}</style>"]
    parts.append(f"<h1>outlast {escape(spec['info']['version'])}</h1><p>{escape(spec['info']['description'])}</p>")
    parts.append('<p>For tools: <a href="openapi.json">openapi.json</a>.</p><h2>Routes</h2>')
    for path, methods in spec["paths"].items():
        for method, route in methods.items():
            rows = [(each["name"], each["schema"], f"in the {each['in']}") for each in route.get("parameters", ())]
            replies = [("reply", reply) for status, reply in route["responses"].items() if status.startswith("2")]
            for label, message in [("body", route.get("requestBody", {})), *replies]:
                rows += [(label, each.get("schema", {}), kind) for kind, each in message.get("content", {}).items()]
            parts.append(f"<h3>{method.upper()} {escape(path)}</h3><p>{escape(route.get('description', ''))}</p>")
            parts.append(_table(rows))
    parts.append("<h2>Bodies</h2>")
    for name, schema in spec["components"]["schemas"].items():
        fields = [(field, each, each.get("description", "")) for field, each in schema.get("properties", {}).items()]
        parts.append(f'<h3 id="{escape(name)}">{escape(name)}</h3>{_table(fields)}')
    return "\n".join(parts)


def _table(rows: list[tuple[str, dict[str, Any], str]]) -> str:
    cells = (f"<tr><td>{escape(name)}<td>{_type(schema)}<td>{escape(text)}" for name, schema, text in rows)
    return f"<table>{''.join(cells)}</table>"


def _type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if choices := schema.get("anyOf"):
        return " or ".join(map(_type, choices))
    inner = schema.get("items") or schema.get("additionalProperties")
    own = escape(", ".join(map(str, schema.get("enum", ()))) or schema.get("type", ""))
    return f"{own} of {_type(inner)}" if isinstance(inner, dict) else own
