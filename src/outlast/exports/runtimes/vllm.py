"""vLLM's server."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from outlast.exports.runtimes import openai_api
from outlast.exports.runtimes.base import Json, Reply, Request, Running, Runtime
from outlast.exports.runtimes.processes import LOOPBACK, Server, command_of, environment_with, free_port, server

_USUAL_PORT = 8000
_GREEDY = {"temperature": 0, "repetition_penalty": 1}


class Vllm(Runtime):
    samples_unless_told = True

    def is_installed(self) -> bool:
        return bool(shutil.which("vllm"))

    def example(self, lines: Sequence[str], request: Request) -> list[str]:
        return [openai_api.curl(_USUAL_PORT, openai_api.route_of(request), _body_of(_chosen_model(lines), request))]

    @contextmanager
    def start(self, lines: Sequence[str], names: Mapping[str, str], tokenizer: Any) -> Iterator[Running]:
        port = free_port()
        argv = [*command_of(lines[0], names), "--host", LOOPBACK, "--port", str(port)]
        environment = environment_with({"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK})
        with server(argv, environment, port, "/health") as started:
            yield Running(partial(_ask, started, _chosen_model(lines)), {})


def _chosen_model(lines: Sequence[str]) -> Json:
    """A request that names no adapter is answered by the base model."""
    adapter = re.search(r"--lora-modules (\w+)=", lines[0])
    return {"model": adapter[1]} if adapter else {}


def _body_of(model: Json, request: Request) -> Json:
    return model | openai_api.body_of(request) | (_GREEDY if request.greedy else {})


def _ask(started: Server, model: Json, request: Request) -> Reply:
    response = started.call(openai_api.route_of(request), _body_of(model, request) | {"return_token_ids": True})
    holder = response if request.messages else response["choices"][0]
    return openai_api.reply_of(response, holder["prompt_token_ids"])
