"""The key, the limits, bad requests, and clients that leave."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
import pytest
from support.hosting import LEARNED, TOOLS, asking, client_of, http_client
from support.runs import wait_for

import outlast
from outlast.kernels.cpu.decoder import FusedDecoder
from outlast.system.threads import in_background

IMAGE = [{"type": "image_url", "image_url": {"url": "x"}}]
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": "{"}}]}


def test_every_route_needs_the_key(server):
    with client_of(server, api_key="sk-wrong") as stranger:
        for call in (stranger.models.list, lambda: stranger.chat.completions.create(**asking("aaaa"))):
            with pytest.raises(openai.AuthenticationError) as refusal:
                call()
            assert refusal.value.code == "invalid_api_key" and server.key not in str(refusal.value)
    assert server.key not in repr(server) and server.url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "gpt-4o"}, 404, "model"),
        ({"store": True}, 400, "store"),
        ({"web_search_options": {}}, 400, "web_search_options"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"temperature": 3}, 400, "temperature"),
        ({"n": 9}, 400, "n"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"max_tokens": 1024}, 400, "messages"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 7_000_000}]}, 400, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 8_000_000}]}, 413, None),
        ({"messages": [{"role": "user", "content": IMAGE}]}, 400, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, ""),
        ({"messages": [{"role": "user", "content": "a"}, BAD_CALL]}, 400, "messages"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, 400, "tool_choice"),
        (
            {"tools": [{"type": "function", "function": {"name": "x", "parameters": UNENFORCEABLE, "strict": True}}]},
            400,
            "tools",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNENFORCEABLE}}},
            400,
            "response_format",
        ),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, 400, "stop"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_in_openais_words(server, changes, status, param):
    with http_client(server) as http:
        reply = http.post("chat/completions", content=json.dumps(asking("aaaa", stream=True) | changes))
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param or None), error
    assert error.keys() == {"message", "type", "param", "code"} and error["message"].endswith(".")


def test_other_routes_and_bodies_get_an_error_body_too(server):
    with http_client(server) as http:
        replies = [http.post("responses", json={}), http.get("completions"), http.post("completions", content="[")]
    assert [reply.status_code for reply in replies] == [404, 405, 400]
    assert "/v1/chat/completions" in replies[0].json()["error"]["message"]


@pytest.fixture
def passes_wait(monkeypatch):
    """Each forward pass waits until the returned event is set. Its `spans` lists the sequences in each pass."""
    may_go = threading.Event()
    may_go.spans = []
    logits = FusedDecoder.logits

    def waiting(decoder, spans, cache):
        may_go.spans.append(len(spans))
        may_go.wait()
        return logits(decoder, spans, cache)

    monkeypatch.setattr(FusedDecoder, "logits", waiting)
    yield may_go
    may_go.set()


@contextmanager
def unread_request(server, body):
    content = json.dumps(body)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.key}\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_says_429_and_a_client_that_leaves_frees_its_places(server, client, passes_wait, stream):
    def status():
        with http_client(server) as http:
            return http.post("chat/completions", json={"model": "parrot"}).status_code

    with unread_request(server, asking("aaaa", n=8, max_tokens=900, logit_bias={"90": 100}, stream=stream)):
        wait_for(lambda: passes_wait.spans)
        with pytest.raises(openai.RateLimitError) as refusal:
            client.chat.completions.create(**asking("aaaa"))
        assert refusal.value.response.headers["Retry-After"] == "1"
    wait_for(lambda: status() == 400)
    passes_wait.set()
    reply = client.chat.completions.create(**asking("aaaa"))
    assert reply.choices[0].message.content == LEARNED["aaaa"][0]["content"]
    assert len(passes_wait.spans) <= reply.usage.completion_tokens + 2, "nothing more was generated for who left"


@pytest.mark.parametrize("stream", [False, True])
def test_a_pass_that_fails_is_a_500_and_the_next_request_is_right(client, monkeypatch, stream):
    request = asking(f"aaaa{stream}", max_tokens=5, logprobs=True)
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="Generating failed"):
        patch.setattr(FusedDecoder, "logits", lambda *_: 1 / 0)
        list(client.chat.completions.create(**request, stream=stream))
    after_failure = client.chat.completions.create(**request).choices[0].logprobs
    assert all(-20 < score.logprob <= 0 for score in after_failure.content)
    assert client.chat.completions.create(**asking("aaaa")).choices[0].message.content == LEARNED["aaaa"][0]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outlasts_the_server_is_told_so(parrot, monkeypatch, caplog, stream):
    has_begun = threading.Event()
    logits = FusedDecoder.logits

    def slowly(*arguments):
        has_begun.set()
        time.sleep(0.05)
        return logits(*arguments)

    with outlast.host(parrot, port=0, cache_gb=0.05) as server:
        monkeypatch.setattr(FusedDecoder, "logits", slowly)
        request = asking("aaaa", max_tokens=900, logit_bias={"90": 100}, stream=stream)
        asked = in_background(lambda: list(client_of(server).chat.completions.create(**request)))
        assert has_begun.wait(60)
    with pytest.raises(openai.APIError, match="shutting down"):
        asked.result()
    assert not any(record.exc_info for record in caplog.records)
