"""Both servers take apart the reasoning and the tool calls that a model writes as its template taught it."""

import json

import pytest
import torch
from support import tokenizers
from support.families import save_tiny, stock_model
from support.runtimes import llama_server, ollama
from support.serving import exported_from, turn
from support.templates import FOLDER, TOOLS

from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE

QUESTION = turn("user", "When?")
CALL = {"name": "tide", "arguments": {"port": "Oslo"}}
CASES = {
    "qwen3": (tokenizers.qwen, "Hm."),
    "llama3_1": (tokenizers.llama_3, ""),
    "default": (tokenizers.smollm, ""),
}


@pytest.fixture(scope="module", params=CASES)
def caller(request, tmp_path_factory):
    """The export of a tiny model that has learned one reply by heart, and that reply's reasoning."""
    folder = tmp_path_factory.mktemp(request.param)
    make, thought = CASES[request.param]
    tokenizer = make()
    file = FOLDER / f"{request.param}.jinja"
    tokenizer.chat_template = file.read_text() if file.exists() else DEFAULT_TEMPLATE
    template = ChatTemplate(tokenizer)
    reply = turn("assistant", tool_calls=[{"type": "function", "function": CALL}], reasoning_content=thought)
    prompt = template.render([QUESTION], TOOLS, prompt=True)
    stop = response_parser_of(template).tool_call_stop
    said = template.render([QUESTION, reply], TOOLS).removeprefix(prompt).rpartition(stop)[0] + stop
    asked, answer = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, said))

    start = save_tiny(folder / "start", "llama", tokenizer, num_hidden_layers=2, max_position_embeddings=2048)
    model = stock_model(start)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(400):
        labels = torch.tensor([[-100] * len(asked) + answer])
        loss = model(input_ids=torch.tensor([asked + answer]), labels=labels).loss
        if loss < 0.01:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.01
    model.save_pretrained(start)
    return exported_from(start, folder, "gguf")[1], thought


def in_llama_server(folder):
    with llama_server(folder / "model.gguf") as post:
        return post("v1/chat/completions", messages=[QUESTION], tools=TOOLS, max_tokens=100)["choices"][0]["message"]


def in_ollama(folder):
    with ollama(folder, folder.with_name("ollama")) as chat:
        return chat([QUESTION], "v1/chat/completions", tools=TOOLS, max_tokens=100)["choices"][0]["message"]


@pytest.mark.parametrize("asked", [in_llama_server, pytest.param(in_ollama, marks=pytest.mark.cluster)])
def test_a_client_gets_the_call_and_the_reasoning_apart_from_the_answer(caller, asked):
    folder, thought = caller
    reply = asked(folder)
    (call,) = reply["tool_calls"]
    assert {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])} == CALL
    assert not reply["content"]
    assert reply.get("reasoning_content", reply.get("reasoning", "")).strip() == thought
