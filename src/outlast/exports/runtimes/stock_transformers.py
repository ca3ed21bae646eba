"""The runtime `transformers`: a Python process that has none of our code, and runs the card's own lines."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pprint import pformat
from typing import Any

from transformers import PreTrainedTokenizerBase

from outlast.evals.generate import DEFAULT_MAX_NEW_TOKENS
from outlast.exports.runtimes.base import ClientRequest, RunningModel, Runtime, RuntimeFailedError, RuntimeReply
from outlast.exports.runtimes.processes import RuntimeProcess, run_process, runtime_environment
from outlast.storage.records import Json

# For each line of JSON input, this program sets `variables`, runs `code`, and replies with `expression`'s value.
_INTERPRETER = """
import json, os, sys, traceback
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
namespace = {}
for line in sys.stdin:
    request = json.loads(line)
    namespace.update(request["variables"])
    try:
        exec(request["code"], namespace)
        reply = {"value": eval(request["expression"], namespace)}
    except Exception as error:
        reply = {"error": "".join(traceback.format_exception_only(error)).strip()}
    print(json.dumps(reply), file=replies, flush=True)
"""
_REPLY_EXPRESSION = (
    "[inputs['input_ids'][0].tolist(), answer, new_tokens.tolist(), model.generation_config.eos_token_id]"
)
_TRANSFORMERS_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class StockTransformers(Runtime):
    """Loads an export and generates from it with nothing but transformers, and peft for an adapter."""

    language = "python"

    def is_installed(self) -> bool:
        return True

    def request_lines(self, start_lines: Sequence[str], request: ClientRequest) -> list[str]:
        return [*_answer_lines(request), "print(answer)"]

    @contextmanager
    def start(
        self, start_lines: Sequence[str], placeholders: Mapping[str, str], tokenizer: PreTrainedTokenizerBase
    ) -> Iterator[RunningModel]:
        argv = [sys.executable, "-P", "-c", _INTERPRETER]
        with run_process(argv, runtime_environment({}), pipe_stdout=True) as python:
            generation_config = _execute(python, start_lines, "model.generation_config.to_dict()", placeholders)
            yield RunningModel(partial(_ask, python), _default_decoding(generation_config))


def _answer_lines(request: ClientRequest) -> list[str]:
    """Return Python that answers a request with `model` and `tokenizer`, and leaves the text in `answer`."""
    options = f"max_new_tokens={request.max_tokens or DEFAULT_MAX_NEW_TOKENS}"
    if request.greedy:
        options += ", do_sample=False, repetition_penalty=1.0"
    return [
        *_input_lines(request),
        f'new_tokens = model.generate(**inputs, {options})[0, inputs["input_ids"].shape[1] :]',
        "answer = tokenizer.decode(new_tokens, skip_special_tokens=True)",
    ]


def _input_lines(request: ClientRequest) -> list[str]:
    """Return Python that tokenizes a request's prompt into `inputs`, through the chat template if it has messages."""
    if not request.messages:
        return [f'inputs = tokenizer({request.text!r}, return_tensors="pt")']
    lines = [f"messages = {_python_literal(request.messages)}"]
    options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"'
    variables = {"tools": request.tools} if request.tools else {}
    variables |= request.template_kwargs
    if variables:
        lines.append(f"variables = {_python_literal(variables)}")
        options += ", **variables"
    lines.append(f"inputs = tokenizer.apply_chat_template(messages, {options})")
    return lines


def _python_literal(value: object) -> str:
    """Return Python source for a JSON-like value. The round trip through JSON leaves only types that have literals."""
    return pformat(json.loads(json.dumps(value)), width=110, sort_dicts=False)


def _default_decoding(generation_config: Json) -> dict[str, float]:
    """Return the decoding that transformers uses under a generation config, with a temperature of 0 if it is greedy."""
    decoding = {
        name: default if generation_config.get(name) is None else generation_config[name]
        for name, default in _TRANSFORMERS_DEFAULTS.items()
    }
    if not generation_config.get("do_sample"):
        decoding["temperature"] = 0.0
    return decoding


def _ask(python: RuntimeProcess, request: ClientRequest) -> RuntimeReply:
    prompt_tokens, answer, new_tokens, eos = _execute(python, _answer_lines(request), _REPLY_EXPRESSION, {})
    stop_tokens = eos if isinstance(eos, list) else [eos]
    return RuntimeReply(prompt_tokens, answer, finished=new_tokens[-1] in stop_tokens)


def _execute(python: RuntimeProcess, lines: Sequence[str], expression: str, variables: Mapping[str, str]) -> Any:
    """Run lines of code in the interpreter process with `variables` set, and return the JSON value of `expression`."""
    assert python.child.stdin and python.child.stdout
    request = {"code": "\n".join(lines), "variables": dict(variables), "expression": expression}
    with suppress(BrokenPipeError):  # the process has ended, which is reported below with its output
        print(json.dumps(request), file=python.child.stdin, flush=True)
    line = python.child.stdout.readline()
    if not line:
        raise python.failure("It ended")
    reply = json.loads(line)
    if "error" in reply:
        raise RuntimeFailedError(reply["error"][:400])
    return reply["value"]
