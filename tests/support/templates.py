"""The chat templates that TRL ships, over the bytes tokenizer with each template's own tokens."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

from outlast.data.tokenize.encoder import Encoder
from outlast.models.chat.byte_level import bytes_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
PUBLISHED = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_TOKEN = r"""<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\|"\|>|</?(?:think|tool_call|assistant|s)>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"""
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High water.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}},
        },
    }
]


def tokenizer_with(template):
    """Of a published template's name, or of a template."""
    source = template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
    tokenizer = bytes_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokens = sorted(set(re.findall(_TOKEN, source)))
    tokenizer.add_tokens([token for token in tokens if "think>" not in token], special_tokens=True)
    tokenizer.add_tokens([token for token in tokens if "think>" in token])
    tokenizer.chat_template = source
    return tokenizer


def encoded(tokenizer, *sides):
    """One conversation or pair as tokens, or the reason why it has none."""
    return Encoder(tokenizer, None).encode([sides])[0]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, thought=None, ports=()):
    calls = [
        {"id": f"call{port}0", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    thinking = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought) if thought else {}
    return {"role": "assistant", "content": text, **thinking, **({"tool_calls": calls} if calls else {})}


def result(port):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call{port}0", "content": f"RESULT{port.upper()}"}


def conversation(thinks, ports):
    """Two questions; for the second the assistant first asks for the tides at `ports`, which have four letters."""
    thoughts = [f"THOUGHT{n}" if thinks else None for n in range(3)]
    calls = [assistant("", thoughts[1], ports), *map(result, ports)] if ports else []
    return [user("ASK0"), assistant("SAY0", thoughts[0]), user("ASK1"), *calls, assistant("SAY1", thoughts[2])]


def stock_renderings(tokenizer, turns, tools, prompt):
    """As the turns are, or spelt as some templates need them."""

    def with_text_arguments(calls):
        return [c | {"function": c["function"] | {"arguments": json.dumps(c["function"]["arguments"])}} for c in calls]

    as_text = [it | {"tool_calls": with_text_arguments(it["tool_calls"])} if "tool_calls" in it else it for it in turns]
    spellings = [turns, as_text, [it | {"content": [{"type": "text", "text": it["content"]}]} for it in turns]]
    spellings += [[it | {"content": it["content"] or None} for it in each] for each in (turns, as_text)]
    for each in spellings:
        try:
            yield tokenizer.apply_chat_template(each, tools, tokenize=False, add_generation_prompt=prompt)
        except Exception:
            continue
