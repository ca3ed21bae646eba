"""Ollama, with a store and a server of its own, so that the user's are left alone."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from outlast.exports.runtimes import openai_api
from outlast.exports.runtimes.base import Json, Reply, Request, Running, Runtime, RuntimeFailedError, miscounted
from outlast.exports.runtimes.processes import (
    LOOPBACK,
    Server,
    command_of,
    environment_with,
    free_port,
    process,
    server,
)
from outlast.system.scratch import temporary_folder

MODEL = "my-model"
_USUAL_PORT = 11434
_GREEDY = {"temperature": 0, "repeat_penalty": 1}
# What it uses for a parameter that the Modelfile leaves out.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "repeat_penalty": 1.1}


class Ollama(Runtime):
    condition = ", while `ollama serve` runs"
    advice_on_tools = (
        "Ollama drops some keys of a tool's schema, and sorts the arguments of earlier calls alphabetically. Write "
        "them so in the training rows, or use llama-server."
    )

    def is_installed(self) -> bool:
        return bool(shutil.which("ollama"))

    def example(self, lines: Sequence[str], request: Request) -> list[str]:
        return [openai_api.curl(_USUAL_PORT, _route_of(request), _body_of(request))]

    @contextmanager
    def start(self, lines: Sequence[str], names: Mapping[str, str], tokenizer: Any) -> Iterator[Running]:
        port = free_port()
        with temporary_folder() as home:
            own = {"OLLAMA_HOST": f"{LOOPBACK}:{port}", "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
            environment = environment_with(own | {"HOME": str(home)})
            with server(["ollama", "serve"], environment, port, "/") as started:
                with process(command_of(lines[0], names), environment) as creating:
                    if creating.child.wait():
                        raise creating.failure("It could not create the model")
                yield Running(partial(_ask, started, tokenizer), _decoding(started))


def _route_of(request: Request) -> str:
    return "/api/chat" if request.messages else "/api/generate"


def _body_of(request: Request) -> Json:
    options = ({"num_predict": request.max_tokens} if request.max_tokens else {}) | (_GREEDY if request.greedy else {})
    given = {"messages": list(map(_turn, request.messages)), "prompt": request.text, "tools": request.tools}
    body: Json = {"model": MODEL} | {name: value for name, value in (given | {"options": options}).items() if value}
    if not request.messages:
        body["raw"] = True
    # It passes no other variable to a template.
    if "enable_thinking" in request.template_kwargs:
        body["think"] = request.template_kwargs["enable_thinking"]
    return body | {"stream": False}


def _turn(turn: Json) -> Json:
    """Under Ollama's names."""
    renamed = {"reasoning_content": "thinking", "name": "tool_name"}
    return {renamed.get(name, name): value for name, value in turn.items()}


def _decoding(started: Server) -> dict[str, float]:
    decoding = dict(_DEFAULTS)
    for line in started.call("/api/show", {"model": MODEL}).get("parameters", "").splitlines():
        name, _, value = line.partition(" ")
        if name in decoding:
            decoding[name] = float(value)
    decoding["repetition_penalty"] = decoding.pop("repeat_penalty")
    return decoding


def _ask(started: Server, tokenizer: Any, request: Request) -> Reply:
    route = _route_of(request)
    body = _with_our_threads(_body_of(request))
    rendered = started.call(route, body | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
    prompt = _tokens_of(started, rendered, tokenizer)
    response = started.call(route, body)
    # Only the count shows that it put BOS first.
    used = response["prompt_eval_count"]
    if used == len(prompt) + 1 and tokenizer.bos_token_id is not None:
        prompt = [tokenizer.bos_token_id, *prompt]
    if used != len(prompt):
        raise miscounted(len(prompt), used)
    has_stopped = response["done_reason"] == "stop"
    if not request.messages:
        return Reply(prompt, response["response"], has_stopped)
    message = response["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
    return Reply(prompt, message["content"], has_stopped, message.get("thinking", ""), calls)


def _with_our_threads(body: Json) -> Json:
    """It would take every core, and its threads spin for minutes where some of those are busy."""
    return body | {"options": body.get("options", {}) | {"num_thread": torch.get_num_threads()}}


def _tokens_of(started: Server, text: str, tokenizer: Any) -> list[int]:
    """It has no route that tokenizes. But `context` holds the tokens of a prompt and its answer, here parted by EOS."""
    body = {"model": MODEL, "prompt": text + tokenizer.eos_token, "template": "{{ .Prompt }}"}
    body |= {"options": {"num_predict": 1}, "think": False, "stream": False}
    tokens = started.call("/api/generate", _with_our_threads(body)).get("context", [])
    ends = [place for place, token in enumerate(tokens) if token == tokenizer.eos_token_id]
    if not ends:
        raise RuntimeFailedError(f"It does not read {tokenizer.eos_token} as one token, or gives no tokens back.")
    return list(tokens[: ends[-1]])
