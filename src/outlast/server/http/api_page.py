"""The OpenAPI description as a page. FastAPI's own loads a script from the network, into the origin that holds keys."""

import json
from html import escape
from typing import Any

Schema = dict[str, Any]
_STYLE = """:root{color-scheme:light dark}
body{font:15px/1.5 system-ui,sans-serif;max-width:56rem;margin:2rem auto;padding:0 1rem;overflow-wrap:break-word}
h2{margin-top:2.5rem}h3{margin:2rem 0 .3rem;font-family:monospace;overflow-wrap:anywhere}p{margin:.4rem 0}
pre{margin:.4rem 0;padding:.6rem .8rem;overflow-x:auto;border-radius:6px;background:#8882;font-size:13px}
td{padding:.1rem 1rem .1rem 0;vertical-align:top}td:first-child{font-family:monospace}
table{display:block;overflow-x:auto}summary{cursor:pointer}"""
FIRST_REQUESTS = r"""auth="Authorization: Bearer $OUTLAST_KEY"
ask() { curl --silent --fail-with-body --header @<(echo "$auth") "$OUTLAST_URL/api$1" "${@:2}"; }

ask /me
sha256=$(sha256sum train.jsonl | cut -c 1-64)
ask "/files/$sha256" --upload-file train.jsonl
run=$(ask /runs --json '{
  "job": {
    "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {}},
    "data": {"train": "upload://train.jsonl"},
    "budget": {"time": "30min"}
  },
  "files": {"train.jsonl": "'"$sha256"'"}
}' | jq -r .run)
ask "/runs/$run" | jq .state"""
_ERRORS = {
    401: "The key is missing, wrong or revoked.",
    402: "The job would reserve more than your balance.",
    403: "Only a trusted user, or an administrator, may do that.",
    404: "You have no such run, export or file.",
    409: "The run's state does not allow it; or upload the files that are `missing`, and ask again.",
    413: "The body is over the limit.",
    422: "The request or the job is wrong.",
    429: "Too many requests. Wait for as long as Retry-After says.",
    503: "The server cannot use its database or its folder. Every request is safe to repeat.",
}
_BLANKS = {"string": "", "integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}, "null": None}


def api_page(spec: Schema) -> str:
    schemas = spec["components"]["schemas"]
    parts = [
        '<!doctype html><meta charset=utf-8><meta name=viewport content="width=device-width, initial-scale=1">',
        f"<title>outlast API</title><style>{_STYLE}</style><h1>outlast {escape(spec['info']['version'])}</h1>",
        _prose(spec["info"]["description"]),
        _prose("The administrator makes your key with `outlast user add`. From Python, use `outlast.Client`."),
        '<p>For tools: <a href="openapi.json">openapi.json</a>.</p><h2>A first job</h2>',
        _prose(
            "In bash, with `OUTLAST_URL` and `OUTLAST_KEY` set: see your balance, upload a file, submit a job that "
            "names it, and ask how it is. The model must be among those that `/api/me` lists as `allowed`."
        ),
        f"<pre id=first>{escape(FIRST_REQUESTS)}</pre><h2>Errors</h2>",
        '<p>Each has a <a href="#Problem">Problem</a> as its body.</p>',
        _table([(str(status), {}, text) for status, text in _ERRORS.items()]),
        "<h2>Routes</h2>",
    ]
    for path, methods in spec["paths"].items():
        for method, route in methods.items():
            parts += [f"<h3>{method.upper()} {escape(path)}</h3>", _route(route, schemas)]
    parts.append("<h2>Bodies</h2>")
    for name, schema in schemas.items():
        fields = [(field, each, each.get("description", "")) for field, each in schema.get("properties", {}).items()]
        parts.append(
            f'<h3 id="{escape(name)}">{escape(name)}</h3>{_prose(schema.get("description", ""))}{_table(fields)}'
        )
    return "\n".join(parts)


def _route(route: Schema, schemas: Schema) -> str:
    rows, examples = [], []
    for each in route.get("parameters", ()):
        default = f"; by default {json.dumps(each['schema']['default'])}" if "default" in each["schema"] else ""
        rows.append((each["name"], each["schema"], f"in the {each['in']}{default}"))
    replies = [(f"reply {status}", reply) for status, reply in route["responses"].items() if status.startswith("2")]
    for label, message in [("body", route.get("requestBody", {})), *replies]:
        for kind, content in (message.get("content") or ({"empty": {}} if message else {})).items():
            rows.append((label, schema := content.get("schema", {}), kind))
            if example := kind == "application/json" and _example(schema, schemas):
                shown = escape(json.dumps(example, indent=2))
                examples.append(f"<details><summary>An example of the {label}</summary><pre>{shown}</pre></details>")
    return _prose(route.get("description", "")) + _table(rows) + "".join(examples)


def _example(schema: Schema, schemas: Schema) -> Any:
    if examples := schema.get("examples") or schema.get("enum"):
        return examples[0]
    if "$ref" in schema or "anyOf" in schema:
        return _example(schemas[_name(schema)] if "$ref" in schema else schema["anyOf"][0], schemas)
    if "properties" in schema:
        return {name: _example(each, schemas) for name, each in schema["properties"].items()}
    if "$ref" in (inner := _inner(schema)):
        return [_example(inner, schemas)] if "items" in schema else {"NAME": _example(inner, schemas)}
    return _BLANKS.get(schema.get("type", ""))


def _prose(text: str) -> str:
    return "".join(f"<p>{_marked(paragraph)}</p>" for paragraph in text.split("\n\n") if paragraph)


def _marked(text: str) -> str:
    return "".join(f"<code>{part}</code>" if n % 2 else part for n, part in enumerate(escape(text).split("`")))


def _table(rows: list[tuple[str, Schema, str]]) -> str:
    cells = (f"<tr><td>{escape(name)}<td>{_type(schema)}<td>{_marked(text)}" for name, schema, text in rows)
    return f"<table>{''.join(cells)}</table>"


def _name(reference: Schema) -> str:
    return str(reference["$ref"].rpartition("/")[2])


def _inner(schema: Schema) -> Schema:
    inner = schema.get("items") or schema.get("additionalProperties")
    return inner if isinstance(inner, dict) else {}


def _type(schema: Schema) -> str:
    if "$ref" in schema:
        return f'<a href="#{escape(_name(schema))}">{escape(_name(schema))}</a>'
    if choices := schema.get("anyOf"):
        return " or ".join(map(_type, choices))
    own = escape(", ".join(map(str, schema.get("enum", ()))) or schema.get("type", ""))
    return f"{own} of {_type(_inner(schema))}" if _inner(schema) else own
