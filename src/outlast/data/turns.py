"""A conversation's turns, tool calls and tools, from their many spellings to the one that chat templates read."""

import json
from typing import Any

from outlast.data.readers.json_rows import Written, parse_json
from outlast.data.readers.rows import BadRow
from outlast.models.chat_template import REASONING, Message

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
# Other tools' ways to say whether a turn is learned, and the value that says that it is.
_FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "learn"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn", "calculate_loss", "compute_loss"), True),
    **dict.fromkeys(("masked", "mask", "ignore_loss"), False),
}
_TRUTHS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_THOUGHTS = ("thinking", "reasoning")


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
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadRow as error:
        raise BadRow(f"{name}: {error}") from None


def is_turns(value: Any) -> bool:
    if isinstance(value, Verbatim):
        return False
    if isinstance(value, str):
        return value.startswith(('[{"role"', '[{"content"', '[{"from"')) and ('"role"' in value or '"value"' in value)
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def read_turns(value: Any, name: str) -> list[Message]:
    value = decoded(value, name)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow(f"{name} must be a list of turns, each with a role and content, not {str(value)[:40]}")
    try:
        return [_turn(_respelt(turn)) for turn in turns]
    except BadRow as error:
        raise BadRow(f"in {name}, {error}") from None


def _respelt(turn: dict[str, Any]) -> dict[str, Any]:
    """With any flag as its weight, and any parts of reasoning as a field."""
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
    turn = turn | {"weight": int(all(learned))} if learned else turn
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    if thoughts := [part for part in parts if isinstance(part, dict) and part.get("type") in _THOUGHTS]:
        texts = [_content(part.get(part["type"], part.get("text")), "assistant") for part in thoughts]
        return turn | {REASONING[0]: "".join(texts), "content": [part for part in parts if part not in thoughts]}
    return turn


def _turn(given: dict[str, Any]) -> Message:
    given = {name: value for name, value in given.items() if value is not None}
    speaker = str(given.get("role", given.get("from", ""))).strip().lower()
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
        if given["weight"] not in (0, 1, "0", "1"):
            raise BadRow(f"a turn's weight must be 0 or 1, not {str(given['weight'])[:20]}")
        turn["weight"] = int(given["weight"])
    return turn


def _content(content: Any, role: str) -> str:
    parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if parts and all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    if role == "tool" and isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    if parts:
        other = next(part["type"] for part in content if not isinstance(part.get("text"), str))
        raise BadRow(f"a content part is of type {str(other)[:30]}, and only text is trained on")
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
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools must be a list of JSON objects")
    return [_schema(tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools] or None


def _schema(value: Any) -> Any:
    """A file that was once an Arrow table gives each tool the other tools' parameters, as nulls."""
    if isinstance(value, dict):
        return {name: _schema(item) for name, item in value.items() if item is not None or name in ("default", "const")}
    return value
