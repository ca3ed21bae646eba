"""The runtime `vllm`, which is vLLM's HTTP server."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from transformers import PreTrainedTokenizerBase

from outlast.exports.runtimes import openai_api
from outlast.exports.runtimes.base import ClientRequest, RunningModel, Runtime, RuntimeReply
from outlast.exports.runtimes.processes import Server, command_of, run_server, runtime_environment
from outlast.storage.records import Json
from outlast.system.ports import LOOPBACK, free_ports

_DEFAULT_PORT = 8000
_GREEDY_OPTIONS = {"temperature": 0, "repetition_penalty": 1}


class Vllm(Runtime):
    """Serves a model folder, or an adapter on its base model, through OpenAI's API."""

    advice_on_schemas = openai_api.ADVICE_ON_SCHEMAS
    samples_by_default = True

    def is_installed(self) -> bool:
        return bool(shutil.which("vllm"))

    def request_lines(self, start_lines: Sequence[str], request: ClientRequest) -> list[str]:
        body = _request_body(request, _adapter_name(start_lines))
        return [openai_api.curl_command(_DEFAULT_PORT, openai_api.route_of(request), body)]

    @contextmanager
    def start(
        self, start_lines: Sequence[str], placeholders: Mapping[str, str], tokenizer: PreTrainedTokenizerBase
    ) -> Iterator[RunningModel]:
        (port,) = free_ports(1)
        argv = [*command_of(start_lines[0], placeholders), "--host", LOOPBACK, "--port", str(port)]
        environment = runtime_environment({"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": LOOPBACK})
        with run_server(argv, environment, port, "/health") as server:
            yield RunningModel(partial(_ask, server, _adapter_name(start_lines)), default_decoding={})


def _adapter_name(start_lines: Sequence[str]) -> str | None:
    """Return the name under which a `vllm serve` line loads an adapter, or None if it loads none."""
    found = re.search(r"--lora-modules (\w+)=", start_lines[0])
    return found[1] if found else None


def _request_body(request: ClientRequest, adapter: str | None) -> Json:
    """Return the JSON body of a request to vLLM. Unless the body names the adapter, the base model would answer."""
    body: Json = {"model": adapter} if adapter else {}
    body |= openai_api.request_body(request)
    if request.greedy:
        body |= _GREEDY_OPTIONS
    return body


def _ask(server: Server, adapter: str | None, request: ClientRequest) -> RuntimeReply:
    response = server.call(openai_api.route_of(request), _request_body(request, adapter) | {"return_token_ids": True})
    # A chat response has the prompt's tokens at its top level, and a completion has them in each choice.
    holder = response if request.messages else response["choices"][0]
    return openai_api.parse_response(response, holder["prompt_token_ids"])
