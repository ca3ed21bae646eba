"""llama.cpp's server."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from outlast.exports.runtimes import openai_api
from outlast.exports.runtimes.base import Json, Reply, Request, Running, Runtime, RuntimeFailedError, miscounted
from outlast.exports.runtimes.processes import LOOPBACK, Server, command_of, environment_with, free_port, server

# llama-server defines these whether or not a client does. Ollama passes on the first.
SERVERS_VARIABLES = (
    "enable_thinking",
    "date_string",
    "datetime",
    "preserve_reasoning",
    "preserve_thinking",
    "clear_thinking",
    "drop_thinking",
    "truncate_history_thinking",
)
_USUAL_PORT = 8080
_GREEDY = {"temperature": 0, "repeat_penalty": 1}
_DECODING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_DECODING["repetition_penalty"] = "repeat_penalty"


class LlamaServer(Runtime):
    def is_installed(self) -> bool:
        return bool(shutil.which("llama-server"))

    def example(self, lines: Sequence[str], request: Request) -> list[str]:
        return [openai_api.curl(_USUAL_PORT, openai_api.route_of(request), _body_of(request))]

    @contextmanager
    def start(self, lines: Sequence[str], names: Mapping[str, str], tokenizer: Any) -> Iterator[Running]:
        port = free_port()
        argv = [*command_of(lines[0], names), "--host", LOOPBACK, "--port", str(port), "--offline"]
        environment = environment_with({"LLAMA_ARG_THREADS": str(torch.get_num_threads())})
        with server(argv, environment, port, "/health") as started:
            defaults = started.call("/props")["default_generation_settings"]["params"]
            yield Running(partial(_ask, started), {ours: defaults[theirs] for ours, theirs in _DECODING.items()})


def _body_of(request: Request) -> Json:
    """A variable that the server defines by itself reaches a GGUF's template only as `force_NAME`."""
    forced = {f"force_{name}": value for name, value in request.template_kwargs.items() if name in SERVERS_VARIABLES}
    body = openai_api.body_of(replace(request, template_kwargs=request.template_kwargs | forced))
    return body | (_GREEDY if request.greedy else {})


def _ask(started: Server, request: Request) -> Reply:
    body = _body_of(request)
    text = started.call("/apply-template", body)["prompt"] if request.messages else request.text
    prompt = started.call("/tokenize", {"content": text, "add_special": True})["tokens"]
    try:
        response = started.call(openai_api.route_of(request), body)
    except RuntimeFailedError as error:  # as when the model writes a tool call that cannot be parsed
        error.prompt = prompt
        raise
    used = response["usage"]["prompt_tokens"]
    if used != len(prompt):
        raise miscounted(len(prompt), used)
    return openai_api.reply_of(response, prompt)
