"""The runtime `llama-server`, which is llama.cpp's HTTP server."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedTokenizerBase

from outlast.exports.runtimes import openai_api
from outlast.exports.runtimes.base import (
    ClientRequest,
    RunningModel,
    Runtime,
    RuntimeFailedError,
    RuntimeReply,
    prompt_length_error,
)
from outlast.exports.runtimes.processes import Server, command_of, run_server, runtime_environment
from outlast.storage.records import Json
from outlast.system.ports import LOOPBACK, free_ports

SERVER_DEFINED_VARIABLES = (
    "enable_thinking",
    "date_string",
    "datetime",
    "preserve_reasoning",
    "preserve_thinking",
    "clear_thinking",
    "drop_thinking",
    "truncate_history_thinking",
)
"""The chat template's variables that llama-server defines whether or not a client does. Ollama passes on the first."""
_DEFAULT_PORT = 8080
_GREEDY_OPTIONS = {"temperature": 0, "repeat_penalty": 1}
# llama-server's name for each of transformers' decoding settings.
_DECODING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


class LlamaServer(Runtime):
    """Serves a GGUF through OpenAI's API, rendering prompts with the file's Jinja template."""

    advice_on_schemas = openai_api.ADVICE_ON_SCHEMAS

    def is_installed(self) -> bool:
        return bool(shutil.which("llama-server"))

    def request_lines(self, start_lines: Sequence[str], request: ClientRequest) -> list[str]:
        return [openai_api.curl_command(_DEFAULT_PORT, openai_api.route_of(request), _request_body(request))]

    @contextmanager
    def start(
        self, start_lines: Sequence[str], placeholders: Mapping[str, str], tokenizer: PreTrainedTokenizerBase
    ) -> Iterator[RunningModel]:
        (port,) = free_ports(1)
        argv = [*command_of(start_lines[0], placeholders), "--host", LOOPBACK, "--port", str(port), "--offline"]
        environment = runtime_environment({"LLAMA_ARG_THREADS": str(torch.get_num_threads())})
        with run_server(argv, environment, port, "/health") as server:
            defaults = server.call("/props")["default_generation_settings"]["params"]
            decoding = {name: defaults[server_name] for name, server_name in _DECODING_NAMES.items()}
            yield RunningModel(partial(_ask, server), decoding)


def _request_body(request: ClientRequest) -> Json:
    """Return the JSON body of a request to llama-server.

    Our GGUF templates reset the variables that the server defines, so a row's own values are also sent as `force_NAME`.
    """
    variables = request.template_kwargs
    forced = {f"force_{name}": value for name, value in variables.items() if name in SERVER_DEFINED_VARIABLES}
    body = openai_api.request_body(replace(request, template_kwargs=variables | forced))
    if request.greedy:
        body |= _GREEDY_OPTIONS
    return body


def _ask(server: Server, request: ClientRequest) -> RuntimeReply:
    """Send a request to llama-server, after having it render and tokenize the prompt so that the reply can show it."""
    body = _request_body(request)
    prompt = server.call("/apply-template", body)["prompt"] if request.messages else request.text
    prompt_tokens = server.call("/tokenize", {"content": prompt, "add_special": True})["tokens"]
    try:
        response = server.call(openai_api.route_of(request), body)
    except RuntimeFailedError as error:  # as when the model writes a tool call that cannot be parsed
        error.prompt_tokens = prompt_tokens
        raise
    used_count = response["usage"]["prompt_tokens"]
    if used_count != len(prompt_tokens):
        raise prompt_length_error(len(prompt_tokens), used_count)
    return openai_api.parse_response(response, prompt_tokens)
