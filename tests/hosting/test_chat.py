"""OpenAI's own client, with strict validation of replies, against a real server."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from support.hosting import LEARNED, PORT, STRICT, TOOLS, asking, whole_and_streamed

TEA = LEARNED["aaaa"][0]["content"]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_an_answer_is_predicts_and_is_counted_in_tokens(client, parrot):
    choice = whole_and_streamed(client, asking("aaaa"))
    assert choice.message.content == TEA == parrot.predict([{"prompt": "aaaa"}])[0]["prediction"]
    reply = client.chat.completions.create(**asking([{"type": "text", "text": "aaaa"}]))
    assert (reply.model, reply.system_fingerprint, choice.finish_reason) == ("parrot", "step-180", "stop")
    assert reply.usage.completion_tokens == len(TEA.encode()) + 1
    assert [model.id for model in client.models.list()] == [client.models.retrieve("parrot").id] == ["parrot"]


@pytest.mark.parametrize(
    ("options", "content", "finish_reason"),
    [
        ({"stop": "END"}, "Thé. Or 茶; ", "stop"),
        ({"stop": ["Or x", "茶; E"]}, "Thé. Or ", "stop"),
        ({"stop": ["here and"]}, TEA, "stop"),
        ({"max_completion_tokens": 5}, "Thé.", "length"),
        ({"logit_bias": {"90": 100}, "max_tokens": 3}, "ZZZ", "length"),
    ],
)
def test_an_answer_ends_where_it_is_told_to(client, options, content, finish_reason):
    choice = whole_and_streamed(client, asking("aaaa", **options))
    assert (choice.message.content, choice.finish_reason) == (content, finish_reason)


def test_reasoning_is_apart_from_content(client):
    message = whole_and_streamed(client, asking("bbbb")).message
    assert (message.reasoning_content, message.content) == ("Why", "Six")


def test_log_probabilities_spell_the_answer(client):
    scores = whole_and_streamed(client, asking("aaaa", logprobs=True, top_logprobs=3)).logprobs.content
    assert bytes(byte for score in scores for byte in score.bytes).decode() == TEA
    assert all(len(score.top_logprobs) == 3 and score.top_logprobs[0].logprob == score.logprob < 0 for score in scores)


def test_a_seed_repeats_its_choices_and_no_seed_does_not(client):
    def sampled(**options):
        reply = client.chat.completions.create(**asking("?", temperature=2, max_tokens=30, **options))
        assert [choice.index for choice in reply.choices] == list(range(options.get("n", 1)))
        return [choice.message.content for choice in reply.choices]

    three = sampled(n=3, seed=-5)
    assert len(set(three)) == 3 and sampled(seed=-5) == three[:1] and sampled(n=3, seed=5) != three
    assert sampled(n=3) != sampled(n=3)


class Order(pydantic.BaseModel):
    size: Literal["S", "M"]
    urgent: bool


def test_parse_gets_an_object_or_learns_that_it_was_cut(client):
    assert isinstance(
        client.chat.completions.parse(**asking("aaaa"), response_format=Order).choices[0].message.parsed, Order
    )
    with client.chat.completions.stream(**asking("aaaa"), response_format=Order) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Order)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**asking("aaaa", max_tokens=4), response_format=Order)
    any_object = whole_and_streamed(client, asking("aaaa", response_format={"type": "json_object"}, max_tokens=9))
    assert any_object.message.content.lstrip().startswith("{")


def test_calls_are_parsed_and_can_be_sent_back_with_their_results(client):
    request = asking("cccc", tools=TOOLS)
    choice = whole_and_streamed(client, request)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Wait.")
    assert calls_of(choice) == [("tide", {"port": "Hull"}), ("tide", {"port": "Oban"})]
    assert len(calls_of(whole_and_streamed(client, request | {"parallel_tool_calls": False}))) == 1
    results = [{"role": "tool", "tool_call_id": call.id, "content": "4 m"} for call in choice.message.tool_calls]
    messages = [*request["messages"], choice.message, *results]
    first, second = (
        client.chat.completions.create(**request | {"messages": turns, "max_tokens": 1})
        for turns in (request["messages"], messages)
    )
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + 100


def test_a_call_that_breaks_a_promise_is_made_again_within_it(client):
    assert calls_of(whole_and_streamed(client, asking("dddd", tools=TOOLS))) == [("tide", {"port": "Mars"})]
    for request in (asking("gggg", tools=STRICT), asking("ffff", tools=TOOLS)):
        calls = calls_of(whole_and_streamed(client, request | {"parallel_tool_calls": False}))
        assert calls and all(call in [("tide", {"port": "Hull"}), ("tide", {"port": "Oban"})] for call in calls)


def test_tool_choice_is_obeyed_and_a_cut_call_is_no_call(client):
    free = whole_and_streamed(client, asking("eeee", tools=TOOLS))
    assert (free.message.content, free.finish_reason) == ("No <need", "stop")
    for tool_choice in ("required", {"type": "function", "function": {"name": "tide"}}):
        forced = whole_and_streamed(
            client, asking("eeee", tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
        )
        assert forced.message.content is None and calls_of(forced)[0][1]["port"] in ("Hull", "Oban")
    assert whole_and_streamed(client, asking("aaaa", tools=TOOLS, tool_choice="none")).message.content == TEA
    cut = whole_and_streamed(client, asking("cccc", tools=TOOLS, max_tokens=30))
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == ("Wait.", None, "length")


def test_with_tools_and_a_format_the_model_calls_or_fits(client):
    schema = PORT | {"additionalProperties": False}
    options = {
        "tools": TOOLS,
        "response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": schema}},
    }
    assert len(calls_of(whole_and_streamed(client, asking("cccc", **options)))) == 2
    assert list(json.loads(whole_and_streamed(client, asking("eeee", **options)).message.content)) == ["port"]


def test_a_whole_call_is_kept_when_the_next_is_cut(client):
    cut = whole_and_streamed(client, asking("cccc", tools=TOOLS, max_tokens=110))
    assert (calls_of(cut), cut.finish_reason) == ([("tide", {"port": "Hull"})], "length")


def test_what_asks_for_nothing_is_accepted(client):
    nothing = {
        "top_k": -1,
        "repetition_penalty": 1.0,
        "min_p": 0,
        "stop": "",
        "reasoning_effort": "none",
        "audio": None,
    }
    parts = [{"type": "text", "text": "aaaa", "cache_control": {"type": "ephemeral"}}]
    assert client.chat.completions.create(**asking(parts), extra_body=nothing).choices[0].message.content == TEA
