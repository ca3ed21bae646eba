"""Plain completions, and lm-evaluation-harness through them."""

import json

import pytest
from support.evals import write_rows
from support.harness_tasks import LAST_WORD, MULTIPLE_CHOICE, harness_task
from support.hosting import finished_run, http_client
from support.samplers import lively

import outlast


def test_prompts_as_text_or_tokens_are_continued_whole_or_streamed(client):
    request = {"model": "parrot", "max_tokens": 12, "temperature": 1.5, "seed": 1, "n": 2, "logprobs": 2, "echo": True}
    # The client's own types do not allow the null that OpenAI gives an echoed prompt's first token.
    choices = client.completions.with_raw_response.create(prompt=["Thé", "Or"], **request).http_response.json()[
        "choices"
    ]
    assert [choice["text"][:2] for choice in choices] == ["Th", "Th", "Or", "Or"]
    scores = choices[0]["logprobs"]
    assert scores["token_logprobs"][0] is None and scores["text_offset"][:5] == [0, 1, 2, 3, 3]
    plain = request | {"echo": False, "n": 1}
    (as_tokens,) = client.completions.create(prompt=list("Thé".encode()), **plain).choices
    assert "Thé" + as_tokens.text == choices[0]["text"]
    assert as_tokens.logprobs.token_logprobs == scores["token_logprobs"][4:]


def test_a_stream_adds_up_and_no_new_tokens_only_score_the_prompt(server):
    request = {"model": "parrot", "prompt": "Thé. O", "max_tokens": 20, "echo": True, "logprobs": 0, "stop": "END"}
    with http_client(server) as http:
        (whole,) = http.post("completions", json=request).json()["choices"]
        *events, done = http.post("completions", json=request | {"stream": True}).text.split("\n\n")[:-1]
        scored = http.post("completions", json=request | {"max_tokens": 0}).json()
    parts = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert done == "data: [DONE]" and "".join(part["text"] for part in parts) == whole["text"]
    assert [token for part in parts for token in part["logprobs"]["tokens"]] == whole["logprobs"]["tokens"]
    assert scored["choices"][0]["logprobs"]["token_logprobs"] == whole["logprobs"]["token_logprobs"][:7]
    assert scored["choices"][0]["text"] == "Thé. O" and scored["usage"]["completion_tokens"] == 0


def test_the_harness_through_the_url_gets_the_scores_of_our_harness_eval(tmp_path, spawner, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    lively(tmp_path / "base", "llama")
    questions = [{"query": f"Q{n}? ", "choices": ["ab", "cd", "ef"], "gold": n % 3} for n in range(12)]
    endings = [{"context": f"Line {n} ends in", "continuation": "a"} for n in range(6)]
    tasks = [
        harness_task(tmp_path, "choices", write_rows(tmp_path / "questions.jsonl", questions), MULTIPLE_CHOICE),
        harness_task(tmp_path, "endings", write_rows(tmp_path / "endings.jsonl", endings), LAST_WORD),
    ]
    job = {"model": {"pretrained": str(tmp_path / "base")}, "evals": {"tasks": {"type": "harness", "tasks": tasks}}}
    run = finished_run(job | {"train": {"precision": "fp32"}}, tmp_path / "scored", spawner)
    ours = {score["metric"]: score["value"] for score in run.scores()}
    with outlast.host(run, port=0, cache_gb=0.05) as server:
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        arguments = {"base_url": f"{server.url}/completions", "model": "scored", "tokenizer": str(tmp_path / "base")}
        arguments |= {"tokenizer_backend": "huggingface", "batch_size": 4, "max_retries": 1}
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        theirs = simple_evaluate(
            "local-completions", arguments, ["choices", "endings"], task_manager=manager, bootstrap_iters=0
        )
    assert 0 < ours["choices/acc"] < 1 and ours["choices/acc"] == theirs["results"]["choices"]["acc,none"]
    assert ours["endings/perplexity"] == pytest.approx(theirs["results"]["endings"]["perplexity,none"], rel=1e-4)
