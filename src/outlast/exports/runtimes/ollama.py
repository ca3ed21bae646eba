"""The runtime `ollama`. A check starts a server with a model store of its own, so the user's are left alone."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from outlast.exports.runtimes.processes import (
    Server,
    command_of,
    run_process,
    run_server,
    runtime_environment,
)
from outlast.storage.records import Json
from outlast.system.ports import LOOPBACK, free_ports
from outlast.system.scratch import temporary_folder

MODEL_NAME = "my-model"
_DEFAULT_PORT = 11434
_GREEDY_OPTIONS = {"temperature": 0, "repeat_penalty": 1}
# Ollama uses these for the parameters that a Modelfile leaves out.
_DEFAULT_PARAMETERS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "repeat_penalty": 1.1}
# Ollama's names for the fields of a message that it names differently.
_MESSAGE_FIELD_NAMES = {"reasoning_content": "thinking", "name": "tool_name"}


class Ollama(Runtime):
    """Serves a GGUF through Ollama's own API, after `ollama create` has read the export's Modelfile."""

    advice_on_schemas = 'Add `"format": SCHEMA` to the body.'
    precondition = ", while `ollama serve` runs"
    advice_on_tools = (
        "Ollama drops some keys of a tool's schema, and sorts the arguments of earlier calls alphabetically. Write "
        "them so in the training rows, or use llama-server."
    )

    def is_installed(self) -> bool:
        return bool(shutil.which("ollama"))

    def request_lines(self, start_lines: Sequence[str], request: ClientRequest) -> list[str]:
        return [openai_api.curl_command(_DEFAULT_PORT, _route_of(request), _request_body(request))]

    @contextmanager
    def start(
        self, start_lines: Sequence[str], placeholders: Mapping[str, str], tokenizer: PreTrainedTokenizerBase
    ) -> Iterator[RunningModel]:
        (port,) = free_ports(1)
        with temporary_folder() as home:
            variables = {
                "OLLAMA_HOST": f"{LOOPBACK}:{port}",
                "OLLAMA_MODELS": str(home / "models"),
                "OLLAMA_NO_CLOUD": "1",
                "HOME": str(home),
            }
            environment = runtime_environment(variables)
            with run_server(["ollama", "serve"], environment, port, "/") as server:
                with run_process(command_of(start_lines[0], placeholders), environment) as create:
                    if create.child.wait() != 0:
                        raise create.failure("It could not create the model")
                yield RunningModel(partial(_ask, server, tokenizer), _default_decoding(server))


def _route_of(request: ClientRequest) -> str:
    return "/api/chat" if request.messages else "/api/generate"


def _request_body(request: ClientRequest) -> Json:
    """Return the JSON body of a request to Ollama's own API, without the fields that would be empty."""
    options: Json = {}
    if request.max_tokens:
        options["num_predict"] = request.max_tokens
    if request.greedy:
        options |= _GREEDY_OPTIONS
    fields = {
        "model": MODEL_NAME,
        "messages": [_with_ollama_names(message) for message in request.messages],
        "prompt": request.text,
        "tools": request.tools,
        "options": options,
    }
    body: Json = {name: value for name, value in fields.items() if value}
    if not request.messages:
        body["raw"] = True
    # This is the only variable that Ollama passes on to a template.
    if "enable_thinking" in request.template_kwargs:
        body["think"] = request.template_kwargs["enable_thinking"]
    body["stream"] = False
    return body


def _with_ollama_names(message: Json) -> Json:
    return {_MESSAGE_FIELD_NAMES.get(name, name): value for name, value in message.items()}


def _default_decoding(server: Server) -> dict[str, float]:
    """Ask Ollama for the model's decoding parameters, and return them under transformers' names."""
    decoding = dict(_DEFAULT_PARAMETERS)
    for line in server.call("/api/show", {"model": MODEL_NAME}).get("parameters", "").splitlines():
        name, _, value = line.partition(" ")
        if name in decoding:
            decoding[name] = float(value)
    decoding["repetition_penalty"] = decoding.pop("repeat_penalty")
    return decoding


def _ask(server: Server, tokenizer: PreTrainedTokenizerBase, request: ClientRequest) -> RuntimeReply:
    """Send a request to Ollama, after having it render and tokenize the prompt so that the reply can show it."""
    route = _route_of(request)
    body = _with_thread_limit(_request_body(request))
    prompt = server.call(route, body | {"_debug_render_only": True})["_debug_info"]["rendered_template"]
    prompt_tokens = _tokenize(server, prompt, tokenizer)
    response = server.call(route, body)
    used_count = response["prompt_eval_count"]
    # Only the count shows that Ollama has put BOS first.
    if used_count == len(prompt_tokens) + 1 and tokenizer.bos_token_id is not None:
        prompt_tokens = [tokenizer.bos_token_id, *prompt_tokens]
    if used_count != len(prompt_tokens):
        raise prompt_length_error(len(prompt_tokens), used_count)
    finished = response["done_reason"] == "stop"
    if not request.messages:
        return RuntimeReply(prompt_tokens, response["response"], finished)
    message = response["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
    return RuntimeReply(prompt_tokens, message["content"], finished, message.get("thinking", ""), calls)


def _with_thread_limit(body: Json) -> Json:
    """Limit a request to torch's number of threads. Ollama would take every core, and spin for minutes on busy ones."""
    options = body.get("options", {}) | {"num_thread": torch.get_num_threads()}
    return body | {"options": options}


def _tokenize(server: Server, text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens that Ollama makes of a text.

    Ollama has no route that tokenizes. But a reply's `context` holds the tokens of the prompt and its answer, so this
    sends the text with EOS after it, and takes the tokens before that EOS.
    """
    body = {
        "model": MODEL_NAME,
        "prompt": text + tokenizer.eos_token,
        "template": "{{ .Prompt }}",
        "options": {"num_predict": 1},
        "think": False,
        "stream": False,
    }
    tokens = server.call("/api/generate", _with_thread_limit(body)).get("context", [])
    eos_indices = [index for index, token in enumerate(tokens) if token == tokenizer.eos_token_id]
    if not eos_indices:
        raise RuntimeFailedError(f"It does not read {tokenizer.eos_token} as one token, or gives no tokens back.")
    return list(tokens[: eos_indices[-1]])
