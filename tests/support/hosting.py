"""Runs to host, and OpenAI's own client for them."""

import httpx2
import openai

from outlast import Run
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start

PORT = {"type": "object", "properties": {"port": {"enum": ["Hull", "Oban"]}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT | {"additionalProperties": False}}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def _calling(*ports, name="tide", content=""):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"port": port}}} for port in ports]
    return {"content": content, "tool_calls": calls}


LEARNED = {
    "aaaa": ({"content": "Thé. Or 茶; END here"}, None),
    "bbbb": ({"content": "<think>\nWhy\n</think>\n\nSix"}, None),
    "cccc": (_calling("Hull", "Oban", content="Wait."), TOOLS),
    "dddd": (_calling("Mars"), TOOLS),
    "eeee": ({"content": "No <need"}, TOOLS),
    "gggg": (_calling("Mars"), STRICT),
    "ffff": (_calling("Hull", name="wind"), TOOLS),
}
"""Each question's reply, and the tools of its row."""


def finished_run(job, folder, spawner):
    start(read_job({"drift": False, "exports": {}} | job), open_store(folder), spawner, False, None)
    run = Run(open_store(folder))
    assert run.state == "completed", run.status()["message"]
    return run


def client_of(server, **options):
    settings = {"base_url": server.url, "api_key": server.key, "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(http_client=openai.DefaultHttpxClient(trust_env=False), **settings | options)


def http_client(server):
    headers = {"Authorization": f"Bearer {server.key}"}
    return httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=120)


def asking(question, model="parrot", **options):
    return {"model": model, "messages": [{"role": "user", "content": question}], **options}


def whole_and_streamed(client, request):
    """The first choice of a plain request, after checking that a streamed one adds up to the same."""
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    (choice,) = whole.choices
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert last.usage == whole.usage and not last.choices and deltas[0].role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [choice.finish_reason]
    for field in ("content", "reasoning_content"):
        assert "".join(getattr(delta, field, "") or "" for delta in deltas) == (
            getattr(choice.message, field, "") or ""
        )
    streamed_calls = [call.function.model_dump() for delta in deltas for call in delta.tool_calls or ()]
    assert streamed_calls == [call.function.model_dump() for call in choice.message.tool_calls or ()]
    scores = [each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content]
    assert scores == (choice.logprobs.content if choice.logprobs else [])
    return choice
