import json
from pathlib import Path

import pytest

from outlast.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def asked(question):
    return f"### User:\n{question}\n\n### Assistant:\n"


SYSTEM = "### System:\nS\n\n"
ONE = [asked("Q") + "«A¶»"]
PAIR = [asked("Q") + "«good¶»", asked("Q") + "«bad¶»"]
LATER_PAIR = [asked("P") + "x¶" + side for side in PAIR]
EARLIER = [user("P"), assistant("x"), user("Q")]
CASES = {
    "text": ({"text": "one", "id": 3}, ["o«ne¶»"]),
    "text that ends itself": ({"text": "one<|endoftext|>"}, ["o«ne¶»"]),
    "prompt": ({"prompt": "Q", "completion": "A<|endoftext|>\n"}, ONE),
    "prompt as turns": ({"prompt": EARLIER, "completion": [assistant("A")]}, [asked("P") + "x¶" + ONE[0]]),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A", "text": "both"}, ONE),
    "alpaca with more": (
        {"system": "S", "history": [["P", "x"]], "instruction": "Q", "input": "I", "output": "A"},
        [SYSTEM + asked("P") + "x¶" + asked("Q\n\nI") + "«A¶»"],
    ),
    "chat": ({"messages": [*EARLIER, assistant("A")]}, [asked("P") + "«x¶»" + ONE[0]]),
    "chat as a string": ({"messages": json.dumps([user("Q"), assistant("A")])}, ONE),
    "parts": ({"messages": [user([{"type": "text", "text": t} for t in ("", "Q")]), assistant("A")]}, ONE),
    "weight": (
        {"messages": [user("P"), assistant("x", weight=0), user("Q"), assistant("A")]},
        [asked("P") + "x¶" + ONE[0]],
    ),
    "sharegpt": (
        {
            "system": "S",
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            "tools": "[]",
        },
        [SYSTEM + ONE[0]],
    ),
    "preference": ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, PAIR),
    "preference over alpaca": ({"instruction": "Q", "output": "A", "chosen": "good", "rejected": "bad"}, PAIR),
    "whole conversations": (
        {"prompt": "Q", "chosen": [*EARLIER, assistant("good")], "rejected": [*EARLIER, assistant("bad")]},
        LATER_PAIR,
    ),
    "torchtune": (
        {
            "chosen_conversations": [user("Q"), assistant("good")],
            "rejected_conversations": [user("Q"), assistant("bad")],
        },
        PAIR,
    ),
    "sharegpt preference": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            **{side: {"from": "gpt", "value": text} for side, text in (("chosen", "good"), ("rejected", "bad"))},
        },
        PAIR,
    ),
    "openai preference": (
        {
            "input": {"messages": EARLIER},
            "preferred_output": [assistant("good")],
            "non_preferred_output": [assistant("bad")],
        },
        LATER_PAIR,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_shape_is_recognised_and_learns_the_right_tokens(name, write, load, shown):
    row, expected = CASES[name]
    data = load(write([row]))
    assert shown(data.train) == expected
    assert data.kind == ("preference" if len(expected) == 2 else "text" if name.startswith("text") else "supervised")


def test_tool_calls_have_no_nulls_no_none_and_no_double_escaping(write, load, shown):
    tools = [{"name": "weather", "parameters": {"city": {}}}, {"name": "stock", "parameters": {"symbol": {}}}]
    arguments = {"city": 'Tromsø "N"'}

    def openai(given):
        call = {"type": "function", "function": {"name": "weather", "arguments": given}}
        turns = [user("Q"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "cold"}, assistant("A")]
        return {"messages": turns, "tools": [{"type": "function", "function": tool} for tool in tools]}

    call = json.dumps({"name": "weather", "arguments": arguments})
    turns = zip(("human", "function_call", "observation", "gpt"), ("Q", call, "cold", "A"), strict=True)
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps(tools)}
    expected = (
        '### Tools:\n{"type": "function", "function": {"name": "weather", "parameters": {"city": {}}}}\n'
        '{"type": "function", "function": {"name": "stock", "parameters": {"symbol": {}}}}\n\n'
        + asked("Q")
        + '«<tool_call>{"name": "weather", "arguments": {"city": "Tromsø \\"N\\""}}</tool_call>¶»'
        + "### Tool:\ncold\n\n### Assistant:\n«A¶»"
    )
    assert shown(load(write([openai(arguments), openai(json.dumps(arguments)), sharegpt])).train) == [expected] * 3


def test_columns_name_other_fields_and_decide_the_shape(write, load, shown):
    path = write([{"instruction": "Q", "output": "A", "chosen": "good", "rejected": "bad"}])
    assert shown(load(path, columns={"prompt": "instruction", "completion": "output"}).train) == ONE
    assert shown(load(path, columns={"text": "chosen"}).train) == ["g«ood¶»"]
    with pytest.raises(InputError, match=r"data\.columns names 'outptu', but the row's fields are 'instruction'"):
        load(path, columns={"output": "outptu"})
    with pytest.raises(InputError, match="Write prompt: question"):
        load(path, columns={"question": "prompt"})


def test_unknown_fields_are_answered_with_the_columns_to_write(write, load):
    with pytest.raises(InputError, match=r":1: .*data\.columns: \{prompt: question, completion: answer\}\.$"):
        load(write([{"id": "1", "question": "Q", "answer": "A"}]))


def test_another_objective_learns_the_chosen_reply(write, load, shown):
    data = load(write([CASES["preference"][0]]), objective="next_token")
    assert (data.kind, shown(data.train)) == ("supervised", PAIR[:1])
    assert "only the chosen reply" in data.warnings[0]


BAD = {
    "no assistant turn to learn from": {"messages": [user("Q"), assistant("A", weight=0)]},
    "turn 2, the assistant's, is empty": {"messages": [user("Q"), assistant(None)]},
    "the role 'narrator' is unknown": {"messages": [{"role": "narrator", "content": "Q"}]},
    "of type image_url": {"messages": [user([{"type": "image_url"}]), assistant("A")]},
    "weight must be 0 or 1": {"messages": [user("Q"), assistant("A", weight=0.5)]},
    "arguments of f: not valid JSON": {
        "messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]
    },
    "completion is missing or null": {"prompt": "Q", "completion": None},
    "completion must be text": {"prompt": "Q", "completion": ["A", "B"]},
    "prompt is empty": {"prompt": " ", "completion": "A"},
    "rejected is missing or null": {"instruction": "Q", "output": "A", "chosen": "good"},
    "chosen has no prompt beside it": {"chosen": "good", "rejected": "bad"},
    "shape is text, but the first row's is prompt and completion": {"text": "one"},
}


def test_a_bad_row_is_an_error_with_its_line_or_is_counted_and_listed(write, load, shown):
    good = {"prompt": "Q", "completion": "A"}
    for cause, row in BAD.items():
        with pytest.raises(InputError, match=rf"\.jsonl:2: .*{cause}.*set data\.on_bad_row=skip\.$"):
            load(write([good, row]))
    path = write([good, *BAD.values(), good])
    data = load(path, on_bad_row="skip")
    assert shown(data.train) == ONE * 2
    assert f"skipped {len(BAD)} bad rows:\n  {path}:2: no assistant turn" in data.warnings[0]
    assert len(Path(data.warnings[0].rpartition("listed in ")[2]).read_text().splitlines()) == len(BAD)
    with pytest.raises(InputError, match=":2: no assistant turn"):  # the cache does not hide them
        load(path)
    with pytest.raises(InputError, match=r"no row to use\. All 1 are bad"):
        load(write([{"prompt": "Q", "completion": ""}]), on_bad_row="skip")
