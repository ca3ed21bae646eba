"""The requests and responses of OpenAI's chat and completion API, as llama-server and vLLM speak it."""

import json
import shlex
from contextlib import suppress

from outlast.exports.runtimes.base import ClientRequest, RuntimeReply
from outlast.storage.records import Json
from outlast.system.ports import LOOPBACK

ADVICE_ON_SCHEMAS = (
    'Add `"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}` to the body.'
)


def route_of(request: ClientRequest) -> str:
    return "/v1/chat/completions" if request.messages else "/v1/completions"


def request_body(request: ClientRequest) -> Json:
    """Return the JSON body of a request. Greedy options are left to the caller, as their names differ by server."""
    body = {
        "messages": [_with_api_tool_calls(message) for message in request.messages],
        "prompt": request.text,
        "tools": request.tools,
        "chat_template_kwargs": request.template_kwargs,
        "max_tokens": request.max_tokens,
    }
    return {name: value for name, value in body.items() if value}


def parse_response(response: Json, prompt_tokens: list[int]) -> RuntimeReply:
    """Return the first choice of a chat or completion response as a reply."""
    choice = response["choices"][0]
    finished = choice["finish_reason"] != "length"
    if "message" not in choice:
        return RuntimeReply(prompt_tokens, choice["text"], finished)
    message = choice["message"]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = [_parse_tool_call(call["function"]) for call in message.get("tool_calls") or ()]
    return RuntimeReply(prompt_tokens, message.get("content") or "", finished, reasoning, calls)


def curl_command(port: int, route: str, body: Json) -> str:
    """Return a shell command that posts `body` to a server on this machine, quoted so that any text in it is safe."""
    data = shlex.quote(json.dumps(body, ensure_ascii=False))
    return f"curl http://{LOOPBACK}:{port}{route} -H 'Content-Type: application/json' -d {data}"


def _with_api_tool_calls(message: Json) -> Json:
    """Return a message with its tool calls in OpenAI's form: each has an id, and its arguments as a string."""
    if "tool_calls" not in message:
        return message
    calls = []
    for index, call in enumerate(message["tool_calls"]):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        calls.append({"id": f"call{index:05d}", "type": "function"} | call | {"function": function})
    return message | {"tool_calls": calls}


def _parse_tool_call(function: Json) -> Json:
    """Return a call's name and parsed arguments. Arguments that are not whole JSON, as in a cut call, stay text."""
    arguments = function["arguments"]
    with suppress(ValueError, TypeError):
        arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}
