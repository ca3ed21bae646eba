"""OpenAI's chat and completion API, as llama-server and vLLM speak it."""

import json
import shlex
from contextlib import suppress

from outlast.exports.runtimes.base import Json, Reply, Request
from outlast.exports.runtimes.processes import LOOPBACK


def route_of(request: Request) -> str:
    return "/v1/chat/completions" if request.messages else "/v1/completions"


def body_of(request: Request) -> Json:
    """Without the options that make it greedy, whose names differ by server."""
    body = {
        "messages": [_with_text_arguments(turn) for turn in request.messages],
        "prompt": request.text,
        "tools": request.tools,
        "chat_template_kwargs": request.template_kwargs,
        "max_tokens": request.max_tokens,
    }
    return {name: value for name, value in body.items() if value}


def reply_of(response: Json, prompt: list[int]) -> Reply:
    choice = response["choices"][0]
    has_stopped = choice["finish_reason"] != "length"
    if "message" not in choice:
        return Reply(prompt, choice["text"], has_stopped)
    message = choice["message"]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = [_parsed(call["function"]) for call in message.get("tool_calls") or ()]
    return Reply(prompt, message.get("content") or "", has_stopped, reasoning, calls)


def curl(port: int, route: str, body: Json) -> str:
    data = shlex.quote(json.dumps(body, ensure_ascii=False))
    return f"curl http://{LOOPBACK}:{port}{route} -H 'Content-Type: application/json' -d {data}"


def _with_text_arguments(turn: Json) -> Json:
    """The API has a call's arguments as a string of JSON, and wants an id for each call."""
    if "tool_calls" not in turn:
        return turn
    calls = []
    for number, call in enumerate(turn["tool_calls"]):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call{number:05d}", "type": "function"} | call | {"function": function})
    return turn | {"tool_calls": calls}


def _parsed(function: Json) -> Json:
    arguments = function["arguments"]
    with suppress(ValueError, TypeError):  # A call that is cut off has no whole JSON.
        arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}
