"""Turns made of parts, as Gemini, Bedrock and Anthropic write them, respelt as OpenAI's turns."""

import json
from typing import Any

from outlast.data.readers.rows import BadRow

Json = dict[str, Any]

# The key under which a part holds its content, or else its `type`.
_CALLS = ("functionCall", "function_call", "toolUse", "tool_use")
_RESULTS = ("functionResponse", "function_response", "toolResult", "tool_result")
_THOUGHTS = ("thinking", "reasoning", "reasoningContent")
_MEDIA = ("image", "video", "audio", "document", "inlineData", "inline_data", "fileData", "file_data")
_TEXT_TYPES = ("text", "input_text", "output_text")


def is_parts(content: Any) -> bool:
    """Whether a turn's content is a list of parts. Other lists of objects are data."""
    return isinstance(content, list) and all(isinstance(part, dict) and _kind(part) for part in content)


def is_text_parts(content: Any) -> bool:
    """Whether it is a list of parts that hold text and nothing else."""
    if not content or not is_parts(content):
        return False
    return all(_kind(part) == "text" and part.keys() <= {"type", "text"} for part in content)


def without_parts(turn: Json) -> list[Json]:
    """The turn with its text joined and its calls listed, after one turn for each tool's result that it holds."""
    parts = turn.get("parts") or turn.get("content")
    if isinstance(parts, dict) and "parts" in turn:
        parts = [parts]
    if "parts" in turn and isinstance(parts, list):
        parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    if not parts or not is_parts(parts):
        return [turn | {"content": parts}] if turn.get("parts") else [turn]
    kinds = [_kind(part) for part in parts]
    if turn.get("role") in ("tool", "function") and not set(kinds) <= {"text", *_RESULTS}:
        _refuse_media(kinds)
        return [turn]  # a tool may return any list of objects

    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Any] = []
    results: list[Any] = []
    for kind, part in zip(kinds, parts, strict=True):
        body = part.get(kind, part)
        if kind == "text":
            (thoughts if part.get("thought") else texts).append(part["text"])
        elif kind in _THOUGHTS:
            thoughts.append(_thought(body))
        elif kind in _CALLS and isinstance(body, dict):
            arguments = body.get("args", body.get("input"))
            calls.append(
                {"id": body.get("id", body.get("toolUseId")), "name": body.get("name"), "arguments": arguments}
            )
        elif kind in _RESULTS and isinstance(body, dict):
            results.append(_result(body))
        else:
            raise _not_text(kind)
    if results and not (texts or calls):
        return results
    plain = turn | {"content": "".join(texts)}
    if thoughts:
        plain["reasoning_content"] = "".join(thoughts)
    if calls:
        plain["tool_calls"] = calls
    return [*results, plain]


def _kind(part: Json) -> str:
    """What a part holds, or nothing if it is no part."""
    stated = part.get("type")
    if isinstance(part.get("text"), str) and (stated is None or stated in _TEXT_TYPES):
        return "text"
    if isinstance(stated, str):
        return stated
    return next((key for key in (*_CALLS, *_RESULTS, *_THOUGHTS, *_MEDIA) if part.get(key) is not None), "")


def _thought(body: Any) -> str:
    if isinstance(body, list):
        return "".join(map(_thought, body))
    if isinstance(body, dict):
        return _thought(body.get("reasoningText", body.get("text")))
    return str(body or "")


def _result(body: Json) -> Json:
    content = body.get("response", body.get("content", ""))
    if "response" not in body and isinstance(content, list):
        content = "".join(map(_result_text, content))
    identity = body.get("id") or body.get("toolUseId") or body.get("tool_use_id")
    return {"role": "tool", "content": content, "name": body.get("name"), "tool_call_id": identity}


def _result_text(part: Any) -> str:
    if isinstance(part, dict) and _kind(part) == "text":
        return str(part["text"])
    if isinstance(part, dict):
        _refuse_media([_kind(part)])
        part = part.get("json", part)
    return json.dumps(part, ensure_ascii=False, default=str)


def _refuse_media(kinds: list[str]) -> None:
    for kind in kinds:
        if kind in _MEDIA or kind in ("image_url", "input_image", "input_audio"):
            raise _not_text(kind)


def _not_text(kind: str) -> BadRow:
    return BadRow(f"a content part is of type {kind[:30]}, and only text is trained on")
