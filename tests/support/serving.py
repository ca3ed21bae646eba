"""Exports of tiny models, and the conversations that a client sends them."""

import json

from support.evals import planned, write_rows
from support.families import save_tiny
from support.jobs import write_export
from support.templates import FOLDER

# Braces, quotes, escapes, and the syntax of Jinja, of Go and of a Modelfile.
BEFORE = 'Sort {{ .No }} {% if x %} #} """ \'é\' \\n `\x01\t🙂\n'
AFTER = '\n"} {{- end }} %}\\'
PATTERN = f"{BEFORE}{{text}}{AFTER}"
FORMAT = {"prompt": PATTERN, "completion": "{label}"}
_NO_PARAMETERS = {"type": "object", "properties": {}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": 'High water: when, "where" <é> & a\\b.',
            "parameters": {
                "type": "object",
                "properties": {
                    "port": {"type": "string", "description": "A port.", "enum": ["Oslo", "Cork"]},
                    "days": {"type": "array", "items": {"type": "integer"}},
                },
                "required": ["port"],
            },
        },
    }
    for name in ("tide", "wind")
]
TOOLS.append(
    {"type": "function", "function": {"name": "now", "description": "The time.", "parameters": _NO_PARAMETERS}}
)


def exported(folder, tokenizer, model_type="llama", template=None, format="gguf", generation=None, evals=(), **data):
    """The plan of a job on tickets, and the folder of its starting model's export."""
    if template:
        tokenizer.chat_template = template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
    config = {"query_pre_attn_scalar": 32} if model_type == "gemma3_text" else {}
    start = save_tiny(folder / "start", model_type, tokenizer, max_position_embeddings=4096, **config)
    if generation:
        (start / "generation_config.json").write_text(json.dumps(generation))
    return exported_from(start, folder, format, evals, **data)


def exported_from(start, folder, format="hf", evals=(), **data):
    question, answer = ("text", "label") if "row_format" in data else ("prompt", "completion")
    if "row_format" in data:
        data["format"] = data.pop("row_format")
    rows = [{question: f"crash {number}", answer: "bug"} for number in range(8)]
    (folder / "export").mkdir(parents=True)
    data = {"train": write_rows(folder / "rows.jsonl", rows), "validation": 0.25} | data
    plan = planned(start, data=data, evals=dict(evals), exports={"it": {"format": format}})
    write_export(plan.job, "it", None, folder / "export")
    return plan, folder / "export"


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def calls(*ports, content="", **more):
    made = [
        {"id": f"call{port}0", "type": "function", "function": {"name": "tide", "arguments": arguments(port)}}
        for port in ports
    ]
    return turn("assistant", content, tool_calls=made, **more)


def arguments(port):
    return {"days": [1, 2], "note": 'a, b: "c" <é> \\u003c', "port": port}


def result(port):
    return turn("tool", f'{{"{port}": "<4"}}', tool_call_id=f"call{port}0")
