"""transformers, in a process that has none of our code, and that runs the card's own lines."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pprint import pformat
from typing import Any

from outlast.evals.generate import USUAL_NEW_TOKENS
from outlast.exports.runtimes.base import Json, Reply, Request, Running, Runtime, RuntimeFailedError
from outlast.exports.runtimes.processes import Process, environment_with, process

# It reads lines of {"code", "names", "result"}, runs the code with those names, and answers with the result's value.
_INTERPRETER = """
import json, os, sys, traceback
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
names = {}
for line in sys.stdin:
    asked = json.loads(line)
    names.update(asked["names"])
    try:
        exec(asked["code"], names)
        answer = {"value": eval(asked["result"], names)}
    except Exception as error:
        answer = {"error": "".join(traceback.format_exception_only(error)).strip()}
    print(json.dumps(answer), file=answers, flush=True)
"""
_REPLY = "[inputs['input_ids'][0].tolist(), answer, new_tokens.tolist(), model.generation_config.eos_token_id]"
_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


class StockTransformers(Runtime):
    language = "python"

    def is_installed(self) -> bool:
        return True

    def example(self, lines: Sequence[str], request: Request) -> list[str]:
        return [*_answering(request), "print(answer)"]

    @contextmanager
    def start(self, lines: Sequence[str], names: Mapping[str, str], tokenizer: Any) -> Iterator[Running]:
        with process([sys.executable, "-P", "-c", _INTERPRETER], environment_with({}), has_pipes=True) as python:
            config = _run(python, lines, "model.generation_config.to_dict()", names)
            yield Running(partial(_ask, python), _decoding(config))


def _answering(request: Request) -> list[str]:
    if request.messages:
        given = {"tools": request.tools} if request.tools else {}
        given |= request.template_kwargs
        lines = [f"messages = {_literal(request.messages)}"]
        lines += [f"variables = {_literal(given)}"] if given else []
        options = 'add_generation_prompt=True, return_dict=True, return_tensors="pt"' + ", **variables" * bool(given)
        lines.append(f"inputs = tokenizer.apply_chat_template(messages, {options})")
    else:
        lines = [f'inputs = tokenizer({request.text!r}, return_tensors="pt")']
    options = f"max_new_tokens={request.max_tokens or USUAL_NEW_TOKENS}"
    options += ", do_sample=False, repetition_penalty=1.0" if request.greedy else ""
    return [
        *lines,
        f'new_tokens = model.generate(**inputs, {options})[0, inputs["input_ids"].shape[1] :]',
        "answer = tokenizer.decode(new_tokens, skip_special_tokens=True)",
    ]


def _literal(value: Any) -> str:
    return pformat(json.loads(json.dumps(value)), width=110, sort_dicts=False)


def _decoding(config: Json) -> dict[str, float]:
    decoding = {name: usual if config.get(name) is None else config[name] for name, usual in _DEFAULTS.items()}
    return decoding if config.get("do_sample") else decoding | {"temperature": 0.0}


def _ask(python: Process, request: Request) -> Reply:
    prompt, text, tokens, stops = _run(python, _answering(request), _REPLY, {})
    return Reply(prompt, text, tokens[-1] in (stops if isinstance(stops, list) else [stops]))


def _run(python: Process, lines: Sequence[str], result: str, names: Mapping[str, str]) -> Any:
    assert python.child.stdin and python.child.stdout
    asked = {"code": "\n".join(lines), "names": dict(names), "result": result}
    with suppress(BrokenPipeError):  # It has ended, and its output says why.
        print(json.dumps(asked), file=python.child.stdin, flush=True)
    line = python.child.stdout.readline()
    if not line:
        raise python.failure("It ended")
    answer = json.loads(line)
    if "error" in answer:
        raise RuntimeFailedError(answer["error"][:400])
    return answer["value"]
