"""Converting turns, tool calls and tool definitions from their many spellings to the one that chat templates read.

Where a function takes `name`, that is the name of the field being read, for its errors.
"""

import json
import re
from typing import Any

from outlast.data.formats.parts import flatten_parts
from outlast.data.formats.verdict_words import (
    CLEAR_VERDICTS,
    VERDICT_WORDS,
    is_about_safety,
    is_verdict_name,
    normalized_word,
    possible_verdict_cells,
    true_means_bad,
)
from outlast.data.readers.json_rows import FloatWithText, parse_json
from outlast.data.readers.rows import BadRow
from outlast.models.chat.template import REASONING_KEYS, Message
from outlast.storage.records import Json

_ROLE_OF_SPEAKER = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatbot", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
# The keys with which other tools say whether a turn is learned, each with the value that means that it is.
_LOSS_FLAGS = {
    **dict.fromkeys(("kto_tag", "thumbs", "thumbs_up"), True),
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "learn"), True),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn", "calculate_loss", "compute_loss"), True),
    **dict.fromkeys(("masked", "mask", "ignore_loss"), False),
}
_FLAG_VALUES = {
    **dict.fromkeys(("0", "0.0", "false", "down"), False),
    **dict.fromkeys(("1", "1.0", "true", "up"), True),
}
_CONTENT_KEYS = {"content", "value", "parts", "tool_calls", "function_call", "candidates"}
_EXCHANGE_KEYS = ("human", "assistant")  # ms-swift keeps a question and its reply in one object
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_TURNS_IN_JSON = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value|parts)"')
# As pandas' `to_csv` writes a turn, or a list of them.
_TURNS_IN_PYTHON = re.compile(
    rf"\[?\{{(?='(role|content|from|value|parts)': ).*?'(role|from)': '({'|'.join(_ROLE_OF_SPEAKER)})'", re.S | re.I
)
_SPEAKER_IN_TRANSCRIPT = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):[ ]?")


class Verbatim(str):
    """Text that is never taken for turns in JSON or for a transcript, such as what `data.format` has built."""


def as_text(value: Any, name: str) -> str:
    """Return a cell as text: None is empty, and a number or a boolean is spelt as in JSON. Other values are refused."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"{name} must be text, not {str(value)[:40]}")
    if isinstance(value, FloatWithText):
        return value.text
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def decode_cell(value: Any, name: str) -> Any:
    """Parse a string as JSON, and return any other value as it is. CSV cells, and some JSON fields, hold JSON text."""
    if not isinstance(value, str):
        return value
    if value.startswith(("[{'", "{'")):
        fix = 'from pandas, save the table with to_json(path, orient="records", lines=True)'
        raise BadRow(f"{name} is in Python's notation, not JSON ({fix})")
    try:
        return parse_json(value)
    except BadRow as error:
        raise BadRow(f"{name}: {error}") from None


def is_structured(value: Any) -> bool:
    """Return whether an answer is an object or a list of objects. A list of strings may as well be several answers."""
    return isinstance(value, dict) or (isinstance(value, list) and all(isinstance(item, dict) for item in value))


def is_turns(value: Any) -> bool:
    """Return whether a cell holds a turn or a list of turns, either as objects or as JSON text.

    An object that merely has a key such as `role` or `from` is data, and no turn.
    """
    if isinstance(value, str):
        return _is_turns_as_text(value)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    is_list = isinstance(value, list)
    is_gemini_turn = "parts" in first and first.keys() <= {"role", "parts"}
    if is_list and (is_gemini_turn or first.keys() == set(_EXCHANGE_KEYS)):
        return True
    if _speaker(first) in _ROLE_OF_SPEAKER:
        return not _CONTENT_KEYS.isdisjoint(first)
    return is_list and first.keys() >= {"role", "content"}


def _is_turns_as_text(text: str) -> bool:
    """Return whether a string is meant to hold turns. Malformed turns count, so that they are refused, not learned."""
    if isinstance(text, Verbatim):
        return False
    if not _TURNS_IN_JSON.match(text):
        return bool(_TURNS_IN_PYTHON.match(text))
    try:
        return is_turns(parse_json(text))
    except BadRow:
        return '"role"' in text or '"value"' in text


def is_transcript(value: Any) -> bool:
    """Return whether a cell is a whole conversation in one string, as in Anthropic's hh-rlhf."""
    is_text = isinstance(value, str) and not isinstance(value, Verbatim)
    return is_text and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def read_transcript(text: str) -> list[Message]:
    """Split a transcript into turns, at each `Human:` and `Assistant:`."""
    pieces = _SPEAKER_IN_TRANSCRIPT.split(text)[1:]
    return [
        {"role": _ROLE_OF_SPEAKER[speaker.lower()], "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def read_turns(value: Any, name: str) -> list[Message]:
    """Convert a cell that holds a turn or a list of turns, in any known spelling, to OpenAI's form.

    A turn that says whether it is to be learned gets a `weight` of 1 or 0.
    """
    value = decode_cell(value, name)
    raw_turns = [value] if isinstance(value, dict) else value
    if not isinstance(raw_turns, list) or not all(isinstance(turn, dict) for turn in raw_turns):
        raise BadRow(f"{name} must be a list of turns, each with a role and content, not {str(value)[:40]}")
    single_turns = [turn for raw_turn in raw_turns for turn in _split_exchange(raw_turn)]
    try:
        return [_as_message(_with_weight(flat)) for turn in single_turns for flat in flatten_parts(turn)]
    except BadRow as error:
        raise BadRow(f"in {name}, {error}") from None


def read_system(value: Any) -> str:
    """Return the text of a system prompt that is given as text, as Bedrock's list of parts, or as Gemini's turn."""
    if isinstance(value, str) and value.startswith(('[{"text"', '{"parts"', '{"role"')):
        value = decode_cell(value, "system")
    if not isinstance(value, list | dict):
        return as_text(value, "system")
    if not value:
        return ""
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", [value]))
    if isinstance(value, list):
        return "\n".join(read_turns({"role": "system", "parts": [part]}, "system")[0]["content"] for part in value)
    return read_system(value if isinstance(value, str) else [value])


def _split_exchange(turn: Json) -> list[Json]:
    """Return ms-swift's `{"human": ..., "assistant": ...}` as two turns, and any other turn alone."""
    if turn.keys() != set(_EXCHANGE_KEYS):
        return [turn]
    return [{"role": speaker, "content": turn[speaker]} for speaker in _EXCHANGE_KEYS]


def _speaker(turn: Json) -> str:
    """Return who speaks in a turn, in the file's own word, such as `gpt`. Gemini leaves it out of a user's turn."""
    default = "user" if "parts" in turn else ""
    return str(turn.get("role") or turn.get("from") or default).strip().lower()


def _with_weight(turn: Json) -> Json:
    """Give a turn a `weight` of 1 or 0, if a flag or feedback in it says whether it is to be learned."""
    if turn.get("train_detail"):
        raise BadRow("train_detail marks a part of a turn, and a turn is learned whole or not at all")
    votes_to_learn = []
    for name in sorted(_LOSS_FLAGS.keys() & turn.keys()):
        value = turn[name]
        if value is None:
            continue
        truth = _FLAG_VALUES.get(str(value).strip().lower())
        if truth is None:
            raise BadRow(f"a turn's {name} must be 0 or 1, not {str(value)[:20]}")
        if name == "mask" and str(value)[0].isdigit():
            raise BadRow(f"mask: {value} means learned to some tools and hidden to others (write weight: 0 or 1)")
        votes_to_learn.append(truth == _LOSS_FLAGS[name])
    is_reply = _ROLE_OF_SPEAKER.get(_speaker(turn)) == "assistant"
    if is_reply and _has_bad_feedback(turn, has_loss_flag=bool(votes_to_learn)):
        votes_to_learn.append(False)
    if not votes_to_learn:
        return turn
    return turn | {"weight": int(all(votes_to_learn))}


def _has_bad_feedback(turn: Json, has_loss_flag: bool) -> bool:
    """Return whether feedback within an assistant's turn calls the reply bad.

    Feedback that may mean something else, such as `label: 0`, raises `BadRow`, unless the turn has a flag that decides.
    """
    for name, cell in possible_verdict_cells(turn).items():
        word = normalized_word(cell)
        sounds_bad = VERDICT_WORDS.get(word) == true_means_bad(name)
        if name in _LOSS_FLAGS or not sounds_bad:
            continue
        may_be_class_or_count = name.endswith("label") or word == "0"
        is_clear_word = word in CLEAR_VERDICTS or not may_be_class_or_count
        if is_verdict_name(name) or (is_clear_word and not is_about_safety(name)):
            return True
        if not has_loss_flag:
            raise BadRow(f"a turn's {name} is {word}, which may mean that it is bad (give it weight: 0 if so, else 1)")
    return False


def _as_message(raw_turn: Json) -> Message:
    """Convert one turn to OpenAI's form, keeping only the keys that chat templates read and any `weight`."""
    turn = {key: value for key, value in raw_turn.items() if value is not None}
    speaker = _speaker(turn)
    for key in _MEDIA_KEYS:
        if turn.get(key):
            raise BadRow(f"a turn has {key}, and only text is trained on")
    if speaker not in _ROLE_OF_SPEAKER:
        problem = f"the role {speaker[:30]!r} is unknown" if speaker else "a turn has no role"
        raise BadRow(f"{problem} (the roles are system, user, assistant and tool)")
    role = _ROLE_OF_SPEAKER[speaker]

    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":  # ShareGPT writes a call as the content of a turn of its own
        calls = content
        content = ""
    elif content is None and not calls and role != "assistant":
        raise BadRow(f"a {speaker} turn has no content")

    message: Message = {"role": role, "content": _content_text(content, role)}
    for key in ("name", "tool_call_id", *REASONING_KEYS):
        if turn.get(key):
            message[key] = as_text(turn[key], key)
    calls = decode_cell(calls or [], "tool_calls")
    if calls:
        message["tool_calls"] = [_as_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if "weight" in turn:
        message["weight"] = turn["weight"]
    return message


def _content_text(content: Any, role: str) -> str:
    """Return a turn's content as text. A tool's data, and an object that the assistant answers with, become JSON."""
    if role == "tool" and isinstance(content, list | dict):
        return as_json(content)
    if content == []:
        return ""
    if role == "assistant" and isinstance(content, dict):
        return as_json(content)
    return as_text(content, "content")


def _as_tool_call(call: Any) -> Json:
    """Convert a tool call to OpenAI's form, with its arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no function name")
    arguments = decode_cell(function.get("arguments") or {}, f"the arguments of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} must be a JSON object")
    call_id = {"id": str(call["id"])} if call.get("id") else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[Json] | None:
    """Convert a cell of tool definitions to OpenAI's form. Return None if it defines no tool."""
    tools = decode_cell(value or [], "tools")
    if isinstance(tools, dict):  # Bedrock's toolConfig
        tools = tools.get("tools", tools)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("tools must be a list of JSON objects")
    return [_without_null_keys(definition) for tool in tools for definition in _tool_definitions(tool)] or None


def _tool_definitions(tool: Json) -> list[Json]:
    """Convert one entry of a list of tools to OpenAI's form. An entry of Gemini's holds several tools."""
    if "function" in tool:
        return [tool]
    declarations = tool.get("functionDeclarations", tool.get("function_declarations"))
    if isinstance(declarations, list):
        return [{"type": "function", "function": _with_lowercase_types(function)} for function in declarations]
    function = dict(tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool)
    for key in ("inputSchema", "input_schema"):
        if isinstance(function.get(key), dict):
            schema = function.pop(key)
            function["parameters"] = schema.get("json", schema)
    return [{"type": "function", "function": function}]


def _with_lowercase_types(schema: Any) -> Any:
    """Lowercase every `type` in a schema. Gemini writes `STRING` where chat templates expect JSON Schema's `string`."""
    if not isinstance(schema, dict):
        return schema
    converted = {key: _with_lowercase_types(value) for key, value in schema.items()}
    if isinstance(schema.get("type"), str):
        converted["type"] = schema["type"].lower()
    return converted


def _without_null_keys(schema: Any) -> Any:
    """Remove the null keys from a tool's definition, except a `default` or a `const`.

    A file that was once an Arrow table gives each tool the other tools' parameters, as nulls.
    """
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
    return {key: _without_null_keys(value) for key, value in kept.items()}
