"""Converting turns whose content is a list of parts, as Gemini, Bedrock and Anthropic write it, to OpenAI's turns."""

import json
from typing import Any

from outlast.data.readers.rows import BadRow
from outlast.storage.records import Json

# The kinds of part. A kind is the key under which a part holds its content, or else the part's `type`.
_TOOL_CALLS = ("functionCall", "function_call", "toolUse", "tool_use")
_TOOL_RESULTS = ("functionResponse", "function_response", "toolResult", "tool_result")
_REASONING = ("thinking", "reasoning", "reasoningContent")
_MEDIA = ("image", "video", "audio", "document", "inlineData", "inline_data", "fileData", "file_data")
_TEXT_TYPES = ("text", "input_text", "output_text")


def is_parts(content: Any) -> bool:
    """Return whether a turn's content is a list of parts. Any other list of objects is data."""
    return isinstance(content, list) and all(isinstance(part, dict) and _kind_of_part(part) for part in content)


def is_text_parts(content: Any) -> bool:
    """Return whether `content` is a list of parts that hold text and nothing else."""
    if not content or not is_parts(content):
        return False
    return all(_kind_of_part(part) == "text" and part.keys() <= {"type", "text"} for part in content)


def flatten_parts(turn: Json) -> list[Json]:
    """Convert a turn that is made of parts to turns with plain text. Any other turn is returned alone in the list.

    Each tool result among the parts becomes a turn of its own. These come before the turn itself, which gets the joined
    text, the reasoning and the tool calls.
    """
    parts = turn.get("parts") or turn.get("content")
    if "parts" in turn and isinstance(parts, dict):
        parts = [parts]
    if "parts" in turn and isinstance(parts, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    if not parts or not is_parts(parts):
        return [turn | {"content": parts}] if turn.get("parts") else [turn]
    kinds = [_kind_of_part(part) for part in parts]
    if turn.get("role") in ("tool", "function") and not set(kinds) <= {"text", *_TOOL_RESULTS}:
        _refuse_media(kinds)
        return [turn]  # a tool may return any list of objects
    return _turns_of_parts(turn, parts)


def _turns_of_parts(turn: Json, parts: list[Json]) -> list[Json]:
    """Return a turn for each tool result in `parts`, and then `turn` with the rest of the parts, if any are left."""
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[Json] = []
    result_turns: list[Json] = []
    for part in parts:
        kind = _kind_of_part(part)
        body = part.get(kind, part)
        if kind == "text" and part.get("thought"):
            reasoning.append(part["text"])
        elif kind == "text":
            texts.append(part["text"])
        elif kind in _REASONING:
            reasoning.append(_reasoning_text(body))
        elif kind in _TOOL_CALLS and isinstance(body, dict):
            calls.append(_tool_call(body))
        elif kind in _TOOL_RESULTS and isinstance(body, dict):
            result_turns.append(_tool_result_turn(body))
        else:
            raise _not_text_error(kind)
    if result_turns and not (texts or calls):
        return result_turns
    flat_turn = turn | {"content": "".join(texts)}
    if reasoning:
        flat_turn["reasoning_content"] = "".join(reasoning)
    if calls:
        flat_turn["tool_calls"] = calls
    return [*result_turns, flat_turn]


def _kind_of_part(part: Json) -> str:
    """Return what a part holds, such as `text` or `tool_use`, or an empty string if the object is no part."""
    stated_type = part.get("type")
    if isinstance(part.get("text"), str) and (stated_type is None or stated_type in _TEXT_TYPES):
        return "text"
    if isinstance(stated_type, str):
        return stated_type
    keys = (*_TOOL_CALLS, *_TOOL_RESULTS, *_REASONING, *_MEDIA)
    return next((key for key in keys if part.get(key) is not None), "")


def _reasoning_text(body: Any) -> str:
    """Return the text of a reasoning part, which each provider nests in its own way."""
    if isinstance(body, list):
        return "".join(map(_reasoning_text, body))
    if isinstance(body, dict):
        return _reasoning_text(body.get("reasoningText", body.get("text")))
    return str(body or "")


def _tool_call(body: Json) -> Json:
    return {
        "id": body.get("id", body.get("toolUseId")),
        "name": body.get("name"),
        "arguments": body.get("args", body.get("input")),
    }


def _tool_result_turn(body: Json) -> Json:
    content = body.get("response", body.get("content", ""))
    if "response" not in body and isinstance(content, list):
        content = "".join(map(_tool_result_text, content))
    call_id = body.get("id") or body.get("toolUseId") or body.get("tool_use_id")
    return {"role": "tool", "content": content, "name": body.get("name"), "tool_call_id": call_id}


def _tool_result_text(part: Any) -> str:
    """Return one part of a tool's result as text. Data becomes JSON, and media is refused."""
    if isinstance(part, dict):
        kind = _kind_of_part(part)
        if kind == "text":
            return str(part["text"])
        _refuse_media([kind])
        part = part.get("json", part)
    return json.dumps(part, ensure_ascii=False, default=str)


def _refuse_media(kinds: list[str]) -> None:
    for kind in kinds:
        if kind in _MEDIA or kind in ("image_url", "input_image", "input_audio"):
            raise _not_text_error(kind)


def _not_text_error(kind: str) -> BadRow:
    return BadRow(f"a content part is of type {kind[:30]}, and only text is trained on")
