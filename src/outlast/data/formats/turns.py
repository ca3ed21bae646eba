"""A conversation's turns, tool calls and tools, from their many spellings to the one that chat templates read."""

import json
import re
from typing import Any

from outlast.data.formats.parts import without_parts
from outlast.data.formats.verdict_words import (
    CLEAR_WORDS,
    WORDS,
    is_about_safety,
    is_blame,
    is_verdict_name,
    judging_cells,
    word_of,
)
from outlast.data.readers.json_rows import Written, parse_json
from outlast.data.readers.rows import BadRow
from outlast.models.chat.template import REASONING, Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatbot", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
# Other tools' ways to say whether a turn is learned, and the value that says that it is.
_FLAGS = {
    **dict.fromkeys(("kto_tag", "thumbs", "thumbs_up"), True),
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "learn"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn", "calculate_loss", "compute_loss"), True),
    **dict.fromkeys(("masked", "mask", "ignore_loss"), False),
}
_TRUTHS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_TRUTHS |= {"down": False, "up": True}
_BODIES = {"content", "value", "parts", "tool_calls", "function_call", "candidates"}
_EXCHANGE = ("human", "assistant")  # ms-swift keeps a question and its reply in one object
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_TURNS_IN_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value|parts)"')
# As pandas' `to_csv` writes a turn, or a list of them.
_TURNS_IN_PYTHON = re.compile(
    rf"\[?\{{(?='(role|content|from|value|parts)': ).*?'(role|from)': '({'|'.join(_ROLES)})'", re.S | re.I
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")


class Verbatim(str):
    """Text that is never taken for turns in JSON."""


def as_text(value: Any, name: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"{name} must be text, not {str(value)[:40]}")
    return value.text if isinstance(value, Written) else json.dumps(value) if isinstance(value, bool) else str(value)


def decoded(value: Any, name: str) -> Any:
    """CSV cells, and some fields of JSON, hold JSON as a string."""
    if isinstance(value, str) and value.startswith(("[{'", "{'")):
        fix = 'from pandas, save the table with to_json(path, orient="records", lines=True)'
        raise BadRow(f"{name} is in Python's notation, not JSON ({fix})")
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as error:
        raise BadRow(f"{name}: {error}") from None


def is_turns(value: Any) -> bool:
    """Whether it is a turn or a list of them. An object that only has a key such as `role` or `from` is data."""
    if isinstance(value, Verbatim):
        return False
    if isinstance(value, str):
        if not _TURNS_IN_JSON.match(value):
            return bool(_TURNS_IN_PYTHON.match(value))  # so that it is refused, and not learned as text
        try:
            return is_turns(parse_json(value))
        except BadRow:  # so that the fault in it is reported
            return '"role"' in value or '"value"' in value
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    if "parts" in first and first.keys() <= {"role", "parts"} and isinstance(value, list):
        return True
    if isinstance(value, list) and first.keys() == set(_EXCHANGE):
        return True
    if _speaker(first) in _ROLES:
        return not _BODIES.isdisjoint(first)
    return isinstance(value, list) and first.keys() >= {"role", "content"}


def is_transcript(value: Any) -> bool:
    """Whether it is a conversation in one string, as in Anthropic's hh-rlhf."""
    is_text = isinstance(value, str) and not isinstance(value, Verbatim)
    return is_text and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def read_transcript(text: str) -> list[Message]:
    pieces = _SPEAKER.split(text)[1:]
    speakers = (_ROLES[name.lower()] for name in pieces[::2])
    return [{"role": role, "content": said} for role, said in zip(speakers, pieces[1::2], strict=True)]


def read_turns(value: Any, name: str) -> list[Message]:
    value = decoded(value, name)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f"{name} must be a list of turns, each with a role and content, not {str(value)[:40]}")
    turns = [each for turn in turns for each in _apart(turn)]
    try:
        return [_turn(_weighted(plain)) for turn in turns for plain in without_parts(turn)]
    except BadRow as error:
        raise BadRow(f"in {name}, {error}") from None


def read_system(value: Any) -> str:
    """A system prompt: text, Bedrock's list of parts, or Gemini's turn."""
    if isinstance(value, str) and value.startswith(('[{"text"', '{"parts"', '{"role"')):
        value = decoded(value, "system")
    if not isinstance(value, list | dict):
        return as_text(value, "system")
    if not value:
        return ""
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", [value]))
    if isinstance(value, list):
        return "\n".join(read_turns({"role": "system", "parts": [part]}, "system")[0]["content"] for part in value)
    return read_system(value if isinstance(value, str) else [value])


def _apart(turn: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"role": role, "content": turn[role]} for role in _EXCHANGE] if turn.keys() == set(_EXCHANGE) else [turn]


def _speaker(turn: dict[str, Any]) -> str:
    # Gemini leaves the role out of a user's turn.
    return str(turn.get("role") or turn.get("from") or ("user" if "parts" in turn else "")).strip().lower()


def _weighted(turn: dict[str, Any]) -> dict[str, Any]:
    """The turn, with any flag as its weight."""
    if turn.get("train_detail"):
        raise BadRow("train_detail marks a part of a turn, and a turn is learned whole or not at all")
    learned = []
    for name in sorted(_FLAGS.keys() & turn.keys()):
        if (value := turn[name]) is None:
            continue
        if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
            raise BadRow(f"a turn's {name} must be 0 or 1, not {str(value)[:20]}")
        if name == "mask" and str(value)[0].isdigit():
            raise BadRow(f"mask: {value} means learned to some tools and hidden to others (write weight: 0 or 1)")
        learned.append(truth == _FLAGS[name])
    if _ROLES.get(_speaker(turn)) == "assistant" and _is_disliked(turn, has_flag=bool(learned)):
        learned.append(False)
    return turn | {"weight": int(all(learned))} if learned else turn


def _is_disliked(turn: dict[str, Any], has_flag: bool) -> bool:
    """Whether feedback on a reply calls it bad. A word that may mean something else needs a flag beside it."""
    for name, cell in judging_cells(turn).items():
        word = word_of(cell)
        if name in _FLAGS or WORDS.get(word) != is_blame(name):
            continue
        is_class_or_count = name.endswith("label") or word == "0"
        if is_verdict_name(name) or (not is_about_safety(name) and (word in CLEAR_WORDS or not is_class_or_count)):
            return True
        if not has_flag:
            raise BadRow(f"a turn's {name} is {word}, which may mean that it is bad (give it weight: 0 if so, else 1)")
    return False


def _turn(given: dict[str, Any]) -> Message:
    given = {name: value for name, value in given.items() if value is not None}
    speaker = _speaker(given)
    for name in _MEDIA:
        if given.get(name):
            raise BadRow(f"a turn has {name}, and only text is trained on")
    if speaker not in _ROLES:
        problem = f"the role {speaker[:30]!r} is unknown" if speaker else "a turn has no role"
        raise BadRow(f"{problem} (the roles are system, user, assistant and tool)")
    content, calls = given.get("content", given.get("value")), given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    elif content is None and not calls and _ROLES[speaker] != "assistant":
        raise BadRow(f"a {speaker} turn has no content")
    turn: Message = {"role": _ROLES[speaker], "content": _content(content, _ROLES[speaker])}
    turn |= {name: as_text(given[name], name) for name in ("name", "tool_call_id", *REASONING) if given.get(name)}
    if calls := decoded(calls or [], "tool_calls"):
        turn["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if "weight" in given:
        turn["weight"] = given["weight"]
    return turn


def is_structured(value: Any) -> bool:
    """Whether an answer is an object, or a list of them. A list of strings may as well be several answers."""
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _content(content: Any, role: str) -> str:
    if role == "tool" and isinstance(content, list | dict):
        return as_json(content)
    if content == []:
        return ""
    if role == "assistant" and isinstance(content, dict):
        return as_json(content)
    return as_text(content, "content")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no function name")
    arguments = decoded(function.get("arguments") or {}, f"the arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} must be a JSON object")
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = decoded(value or [], "tools")
    if isinstance(tools, dict):  # Bedrock's toolConfig
        tools = tools.get("tools", tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools must be a list of JSON objects")
    return [_schema(function) for tool in tools for function in _functions(tool)] or None


def _functions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """One entry of a list of tools, as OpenAI writes them. Gemini's entry holds several."""
    if "function" in tool:
        return [tool]
    declared = tool.get("functionDeclarations", tool.get("function_declarations"))
    if isinstance(declared, list):
        return [{"type": "function", "function": _with_lower_types(function)} for function in declared]
    function = dict(tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool)
    for name in ("inputSchema", "input_schema"):
        if isinstance(function.get(name), dict):
            schema = function.pop(name)
            function["parameters"] = schema.get("json", schema)
    return [{"type": "function", "function": function}]


def _with_lower_types(schema: Any) -> Any:
    """Gemini writes `STRING` where JSON Schema, which chat templates read, has `string`."""
    if not isinstance(schema, dict):
        return schema
    lowered = {name: _with_lower_types(item) for name, item in schema.items()}
    if isinstance(schema.get("type"), str):
        lowered["type"] = schema["type"].lower()
    return lowered


def _schema(value: Any) -> Any:
    """A file that was once an Arrow table gives each tool the other tools' parameters, as nulls."""
    if isinstance(value, dict):
        return {name: _schema(item) for name, item in value.items() if item is not None or name in ("default", "const")}
    return value
