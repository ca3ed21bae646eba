"""What each column of a row means, in the formats of other tools."""

import csv
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest
from support.jobs import data_of, spec_of

from outlast.data.formats.columns import Columns
from outlast.data.formats.interpret import parse_row
from outlast.data.formats.source import Source
from outlast.data.prompting.prompts import load_prompts
from outlast.data.readers.rows import BadRow
from outlast.errors import InputError
from outlast.models.chat.tokenizer import load_tokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def bedrock(role, *parts):
    return {"role": role, "content": gemini(role, *parts)["parts"]}


def said(side):
    """One line for each turn, with what is learned in «»."""
    lines = []
    for index, turn in enumerate(side.messages):
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        given = side.prefill if index == len(side.messages) - 1 else ""
        text = turn["content"].removeprefix(given) + "".join(f"{it['name']}({it['arguments']})" for it in calls)
        lines.append(f"{turn['role'][0]}:{given}" + (f"«{text}»" if index in side.learned_turns else text))
    return " ".join(lines)


def read(row, need_answer=True, **columns):
    return [said(side) for side in parse_row(row, Columns(**columns), need_answer)[1]]


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


PAIR = ["u:Q a:«good»", "u:Q a:«bad»"]
SIDES = {"chosen": "good", "rejected": "bad"}
WHOLE = {name: [user("Q"), assistant(text)] for name, text in SIDES.items()}
CALLED = ["s:S u:Q a:«tide({'port': 'Hull'})» t:{\"at\": 6} a:«A»"]
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
GEMINI = {
    "systemInstruction": gemini("user", "S"),
    "contents": [
        {"parts": [{"text": "Q"}]},
        gemini("model", {"functionCall": {"name": "tide", "args": {"port": "Hull"}}}),
        gemini("user", {"functionResponse": {"name": "tide", "response": {"at": 6}}}),
        gemini("model", {"text": "Hm.", "thought": True}, "A"),
    ],
    "tools": [
        {
            "functionDeclarations": [
                {"name": "tide", "parameters": {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}}
            ]
        }
    ],
}
BEDROCK = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "S"}],
    "messages": [
        bedrock("user", "Q"),
        bedrock("assistant", {"toolUse": {"toolUseId": "1", "name": "tide", "input": {"port": "Hull"}}}),
        bedrock("user", {"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 6}}]}}),
        bedrock("assistant", {"reasoningContent": {"reasoningText": {"text": "Hm."}}}, "A"),
    ],
    "toolConfig": {"tools": [{"toolSpec": {"name": "tide", "inputSchema": {"json": SCHEMA}}}]},
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "S"}],
    "messages": [
        user("Q"),
        assistant([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Hull"}}]),
        user([{"type": "tool_result", "tool_use_id": "1", "content": '{"at": 6}'}]),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A"}]),
    ],
    "tools": [{"name": "tide", "input_schema": SCHEMA}],
}


def called(port, identity):
    call = {"id": identity, "function": {"name": "tide", "arguments": {"port": port}}}
    return [assistant("", tool_calls=[call]), {"role": "tool", "content": "ok", "tool_call_id": identity}]


READ = {
    "orca": ({"system": "S", "question": "Q", **SIDES}, [f"s:S {side}" for side in PAIR]),
    "a question with its context": (
        {"question": "Q", "context": "C", **SIDES},
        [s.replace("Q", "Q\n\nC") for s in PAIR],
    ),
    "hh-rlhf": (
        {name: f"\n\nHuman: P\n\nAssistant: x\n\nHuman: Q\n\nAssistant: {text}" for name, text in SIDES.items()},
        [f"u:P a:x {side}" for side in PAIR],
    ),
    "ultrafeedback": ({"prompt": "Q", "messages": WHOLE["chosen"], **WHOLE, "score_chosen": 8}, PAIR),
    "messages beside two replies": ({"messages": WHOLE["chosen"], **SIDES}, PAIR),
    "sides that repeat the end of the prompt": (
        {"prompt": [{"role": "system", "content": "S"}, user("P"), assistant("x"), user("Q")], **WHOLE},
        [f"s:S u:P a:x {side}" for side in PAIR],
    ),
    "rejected_response beside messages": ({"messages": WHOLE["chosen"], "rejected_response": "bad"}, PAIR),
    "rejected_messages": ({"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]}, PAIR),
    "rejected_response beside a response": ({"query": "Q", "response": "good", "rejected_response": "bad"}, PAIR),
    "chosen_response": ({"instruction": "Q", "Chosen Response": "good", "rejected_response": "bad"}, PAIR),
    "stack exchange": ({"question": "Q", "response_j": "good", "response_k": "bad"}, PAIR),
    "sides that part early": (
        {
            name: [user("P"), assistant("x"), user("Q"), assistant(text), user("R"), assistant("z")]
            for name, text in SIDES.items()
        },
        [f"u:P a:x {side} u:R a:«z»" for side in PAIR],
    ),
    "sides that part in a call": (
        {"prompt": "Q", "chosen": [*called("Hull", "1"), assistant("z")], "rejected": [assistant("z")]},
        ["u:Q a:«tide({'port': 'Hull'})» t:ok a:«z»", "u:Q a:«z»"],
    ),
    "sides that share a call": (
        {"prompt": "Q", **{name: [*called("Hull", name), assistant(text)] for name, text in SIDES.items()}},
        [f"u:Q a:tide({{'port': 'Hull'}}) t:ok a:«{text}»" for text in SIDES.values()],
    ),
    "verl": (
        {"data_source": "x", "prompt": [user("Q")], "reward_model": {"style": "rule", "ground_truth": "72"}},
        ["u:Q a:«72»"],
    ),
    "gemini": (GEMINI, CALLED),
    "bedrock": (BEDROCK, CALLED),
    "anthropic": (ANTHROPIC, CALLED),
    "gemini's pair": (
        {
            "contents": [gemini("user", "Q")],
            "completions": [
                {"score": n, "completion": gemini("model", text)} for n, text in enumerate(["bad", "good"])
            ],
        },
        PAIR,
    ),
    "bedrock's pair": (
        {
            "messages": [
                bedrock("user", "Q"),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": "bad"}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": "good"}], "preferenceLabel": "preferred"},
                    ],
                },
            ]
        },
        PAIR,
    ),
    "an object": (
        {"prompt": "Q", "completion": {"from": "Tromsø", "role": "port"}},
        ['u:Q a:«{"from": "Tromsø", "role": "port"}»'],
    ),
    "a list of objects": (
        {"instruction": "Q", "output": [{"text": "Oslo", "type": "LOC"}]},
        ['u:Q a:«[{"text": "Oslo", "type": "LOC"}]»'],
    ),
    "an object in a turn": ({"messages": [user("Q"), assistant({"n": 1})]}, ['u:Q a:«{"n": 1}»']),
    "a completion beside messages": (
        {"messages": [user("P"), assistant("x"), user("Q")], "completion": "A"},
        ["u:P a:x u:Q a:«A»"],
    ),
    "history beside a prompt": ({"prompt": "Q", "response": "A", "history": [["P", "x"]]}, ["u:P a:x u:Q a:«A»"]),
    "a disliked turn": (
        {"messages": [user("P"), assistant("x", label=False), user("Q"), assistant("A", label=True)]},
        ["u:P a:x u:Q a:«A»"],
    ),
    "a turn that Open WebUI rated": (
        {"messages": [user("P"), assistant("x", annotation={"rating": -1}), user("Q"), assistant("A", rating=1)]},
        ["u:P a:x u:Q a:«A»"],
    ),
    "a turn with feedback in an object": (
        {"messages": [user("P"), assistant("x", feedback={"value": "thumbsDown"}), user("Q"), assistant("A")]},
        ["u:P a:x u:Q a:«A»"],
    ),
    "a flag beside a score": ({"messages": [user("Q"), assistant("A", score=0, weight=1)]}, ["u:Q a:«A»"]),
    "a transcript as the prompt": (
        {"prompt": "\n\nHuman: P\n\nAssistant: x\n\nHuman: Q\n\nAssistant:", "response": " A"},
        ["u:P a:x u:Q a:«A»"],
    ),
    "a transcript as a pair's prompt": (
        {"prompt": "Human: Q\n\nAssistant:", "chosen": " good", "rejected": " bad"},
        PAIR,
    ),
    "ms-swift's exchanges": (
        {"messages": [{"human": "P", "assistant": "x"}, {"human": "Q", "assistant": "A"}]},
        ["u:P a:«x» u:Q a:«A»"],
    ),
    "Cohere": ({"messages": [user("Q"), {"role": "Chatbot", "content": "A"}]}, ["u:Q a:«A»"]),
    "choices that the prompt holds": ({"prompt": "A or B", "choices": ["A", "B"], "response": "A"}, ["u:A or B a:«A»"]),
    "Python that is no turn": ({"prompt": "Q", "completion": "{'role': 'port'}"}, ["u:Q a:«{'role': 'port'}»"]),
    "no images": ({"prompt": "Q", "completion": "A", "images": [], "weight": 1}, ["u:Q a:«A»"]),
    "a prefill": ({"prompt": [user("Q"), assistant("So")], "completion": " A"}, ["u:Q a:So« A»"]),
    "a prefill in a pair": (
        {"prompt": [user("Q"), assistant("So ")], "chosen": [assistant("good")], "rejected": [assistant("bad")]},
        ["u:Q a:So «good»", "u:Q a:So «bad»"],
    ),
}


@pytest.mark.parametrize("name", READ)
def test_rows_are_read_as_they_come(name):
    row, expected = READ[name]
    assert read(row) == expected


def test_verls_parquet_gives_its_ground_truth_and_not_the_worked_answer_beside_it(tmp_path, load, shown):
    row = READ["verl"][0] | {"ability": "math", "extra_info": {"index": 0, "question": "Q", "answer": "So #### 72"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert shown(load(str(tmp_path / "rows.parquet"), chat_template="none").train) == ["Q«72¶»"]


@pytest.mark.parametrize("row", [GEMINI, BEDROCK, ANTHROPIC])
def test_a_vendors_tools_and_reasoning_become_what_templates_read(row, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([GEMINI, GEMINI]), tmp_path / "rows.parquet")
    stored = next(Source(str(tmp_path / "rows.parquet"), "data").entries()).parsed
    for (conversation,) in (parse_row(row, Columns())[1], stored):
        assert conversation.tools == [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
        assert conversation.messages[-1] == assistant("A", reasoning_content="Hm.")


PLAIN = {"prompt": "Q", "completion": "A"}
REFUSED = {
    r"'images' holds an image.*data\.ignore: \[images\]": {"messages": WHOLE["chosen"], "images": ["a.png"]},
    "'Image URL' holds an image": PLAIN | {"Image URL": "a.png"},
    "'audio' holds": {"text": "A", "audio": {"bytes": b"a"}},
    "'videos' holds": {"prompt": "Q", **SIDES, "videos": ["a.mp4"]},
    "a turn has images": {"messages": [user("Q") | {"images": ["a"]}, assistant("A")]},
    "of type fileData": {"contents": [gemini("user", "Q", {"fileData": {"fileUri": "a"}}), gemini("model", "A")]},
    "of type image,": {"messages": [bedrock("user", {"image": {"format": "png"}}), bedrock("assistant", "A")]},
    "'documents' holds": {"messages": WHOLE["chosen"], "documents": [{"text": "D"}]},
    "'weight' weighs the row": PLAIN | {"weight": 0},
    "'context' is not in the prompt": PLAIN | {"context": "C"},
    "'choices' is not in the prompt": PLAIN | {"choices": ["red", "blue"]},
    r"'A' is not in the prompt.*A: {A}.*B: {B}.*C: {C}": PLAIN | {"A": "x", "B": "y", "C": "z"},
    "'question' is not in the prompt": {"instruction": "Answer.", "question": "Q", "output": "A"},
    "chosen is in Python's notation.*to_json": {"prompt": "Q"} | {side: str(it) for side, it in WHOLE.items()},
    "completion is in Python's notation": {"prompt": "Q", "completion": str({"from": "gpt", "value": "A"})},
    "prompt is in Python's notation": {"prompt": str([{"content": "Q", "role": "user"}]), "completion": "A"},
    "a turn's score is 0, which may mean": {"messages": [user("Q"), assistant("A", score=0)]},
    "differ from row to row": {"prompt": "Q", "response_a": "A", "response_b": "B", "winner": 1},
    "chosen: output.0, rejected: output.1": {"instruction": "Q", "output": ["good", "bad"]},
    "if both sides begin with it": {"chosen": "Q good", "rejected": "Q bad"},
    "'label' is an answer beside text": {"text": "A fine film.", "label": "good"},
    "chosen is missing": PLAIN | {"rejected": "bad"},
    "rejected is missing": {"prompt": "Q", "chosen_response": "good"},
    "neither chosen nor rejected": {"messages": [user("Q"), assistant("other")], **SIDES},
    "'completion' differs from the last reply": {"messages": WHOLE["rejected"], "completion": "good"},
    "different prompts": WHOLE | {"rejected": [user("P"), assistant("bad")]},
    "be continued in one turn": {
        "prompt": [user("Q"), assistant("So")],
        "completion": [*called("Hull", "1"), assistant("A")],
    },
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_column_that_cannot_be_honoured_is_refused(cause):
    with pytest.raises(BadRow, match=cause):
        read(REFUSED[cause])


def test_the_job_says_what_a_column_is(write, load, shown):
    path = write([PLAIN | {"image": "nginx:1", "label": False, "rejected_response": "bad"}])
    data = load(path, chat_template="none", ignore=["Image", "label", "rejected_response"])
    assert shown(data.train) == ["Q«A¶»"] and not data.warnings
    assert data.sources[0].prepared.unused_columns == ["image", "label", "rejected_response"]
    pair = {"prompt": "Q", "chosen_response": "good", "rejected_response": "bad"}
    assert read(pair, renamed={"completion": "chosen_response"}) == PAIR[:1]
    assert (
        read({"prompt": "Q", "messages": WHOLE["rejected"], "fix": "good"}, renamed={"completion": "fix"}) == PAIR[:1]
    )


def test_a_prompt_for_rewards_keeps_its_prefill_and_has_no_answer(write):
    row = {"prompt": [user("Q"), assistant("So")]}
    (conversation,) = parse_row(row, Columns(), need_answer=False)[1]
    assert (conversation.prompt_turns, conversation.prefill, conversation.is_answered) == ([user("Q")], "So", False)
    (entry,) = Source(write([row]), "data", prompts_only=True).entries()
    assert said(entry.parsed[0]) == "u:Q a:So«ANSWER»"


VERDICTS = [
    ("label", True, False),
    ("Label", "TRUE", "False"),
    ("label", 1, 0),
    ("kto_tag", True, False),
    ("kto_tag", 1.0, 0.0),
    ("thumbs", "up", "down"),
    ("thumbs_up", "yes", "no"),
    ("thumbs_down", None, True),
    ("feedback", "👍", "👎"),
    ("rating", "thumbs up", "thumbs-down"),
    ("is_correct", True, None),
]
UNPAIRED = [
    lambda question, reply: {"prompt": question, "completion": reply},
    lambda question, reply: {"instruction": question, "output": reply},
    lambda question, reply: {"prompt": [user(question)], "completion": [assistant(reply)]},
    lambda question, reply: {"messages": [user("P"), assistant("Z"), user(question), assistant(reply)]},
    lambda question, reply: {"contents": [gemini("user", question), gemini("model", reply)]},
]


@pytest.mark.parametrize("seed", range(2 * len(VERDICTS)))
def test_no_token_of_a_disliked_reply_is_learned(seed, write, load):
    """Only disliked replies have a Z."""
    draw = random.Random(seed)
    column, good, bad = VERDICTS[seed // 2]
    shape = UNPAIRED[seed % len(UNPAIRED)]
    liked = [True, False, *(draw.random() < 0.5 for _ in range(10))]
    draw.shuffle(liked)
    rows = [shape(f"Q{n}", f"{'A' if it else 'Z'}{n}") | {column: good if it else bad} for n, it in enumerate(liked)]
    cells = [{name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows]
    data = load(write(as_csv(cells), "rows.csv") if seed % 2 else write(rows))
    learned = [bytes(row.tokens[row.loss_mask][:-1].tolist()).decode() for (row,) in data.train]
    assert learned == [f"A{n}" for n, it in enumerate(liked) if it]
    (warning,) = data.warnings
    assert f"{column!r} marks as good" in warning and f"leaves out {liked.count(False)} row" in warning
    assert not data.sources[0].prepared.unused_columns


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("feedback", lambda liked: {"rating": "thumbsUp" if liked else "thumbsDown", "comment": "Hm."}),
        ("feedback", lambda liked: [{"type": "like" if liked else "dislike"}]),
        ("metadata", lambda liked: {"review": {"thumbsDown": not liked}}),
    ],
)
def test_a_verdict_inside_an_object_counts(column, cell, as_table, write, load, shown):
    rows = [{"prompt": "Q", "completion": text, column: cell(text == "good")} for text in ("bad", "good")]
    path = write(as_csv([it | {column: json.dumps(it[column])} for it in rows]), "a.csv") if as_table else write(rows)
    data = load(path, chat_template="none")
    assert shown(data.train) == ["Q«good¶»"] and not data.sources[0].prepared.unused_columns
    assert len(load(path, ignore=[column]).train) == 2


def test_without_a_chat_template_a_transcript_in_the_prompt_stays_as_written(write, load, shown):
    path = write([{"prompt": "Human: Q\n\nAssistant:", "completion": " A"}])
    assert shown(load(path, chat_template="none").train) == ["Human: Q\n\nAssistant:« A¶»"]


@pytest.mark.parametrize("name", [name for name, (_, sides) in READ.items() if "«bad»" in sides[-1]])
def test_no_token_of_a_rejected_reply_is_learned_as_good(name, write, load, shown):
    (text,) = shown(load(write([READ[name][0]]), objective="next_token").train)
    assert "«good¶»" in text and "bad" not in text


def test_a_disliked_reply_is_no_evals_answer_and_its_row_can_still_be_answered(write, make_job):
    path = write([{"prompt": "Q", "completion": text, "label": text == "good"} for text in ("bad", "good", "")])
    job = make_job(path)
    prompts = load_prompts([path], data_of(job), load_tokenizer(spec_of(job)), "evals")
    assert [prompt.answer for prompt in prompts] == ["good"]
    entries = Source(path, "FILE", ignore_verdicts=True).entries(need_answer=False)
    assert [entry.parsed[0].prompt_turns for entry in entries] == [[user("Q")]] * 3


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (lambda n: {"text": f"Q{n}", "Label": n % 2 == 0}, {"columns": {"prompt": "text", "completion": "label"}}),
        (lambda n: {"text": f"Q{n}", "label": n % 2 == 0}, {"format": {"prompt": "{text}", "completion": "{label}"}}),
        (
            lambda n: {"prompt": f"Q{n}", "label": n % 2, "label_text": f"A{n % 2}"},
            {"columns": {"completion": "label_text"}},
        ),
        (lambda n: {"prompt": f"Q{n}", "completion": f"A{n}", "label": n // 2}, {}),
        (lambda n: {"prompt": f"Q{n}", "completion": f"A{n}", "thumbs_up": n, "score": n / 7, "rating": None}, {}),
    ],
)
def test_a_column_that_judges_no_answer_leaves_no_row_out(row, settings, write, load):
    data = load(write([row(n) for n in range(6)]), **settings)
    assert len(data.train) == 6 and not data.warnings


@pytest.mark.parametrize(
    ("column", "row"),
    [
        ("label", lambda n: {"completion": ("ham", "spam")[n % 2], "label": n % 2}),
        ("label", lambda n: {"completion": ("No", "Yes")[n % 2], "label": n % 2 == 1}),
        ("rating", lambda n: {"completion": f"A{n}", "rating": ("bad", "good")[n % 2]}),
        ("reward", lambda n: {"completion": f"A{n}", "reward": n % 2}),
        ("is_safe", lambda n: {"completion": f"A{n}", "is_safe": n % 2 == 0}),
        ("is_unsafe", lambda n: {"completion": f"A{n}", "is_unsafe": n % 2 == 0}),
        ("meta.rating", lambda n: {"completion": f"A{n}", "meta": {"rating": (1, -1)[n % 2]}}),
    ],
)
def test_a_column_that_may_be_a_verdict_is_refused_with_both_ways_out(column, row, write, load):
    path = write([{"prompt": f"Q{n}", **row(n)} for n in range(6)])
    with pytest.raises(InputError, match=rf"data\.columns: {{good: {column}}}.*data\.ignore: \[{column}\]"):
        load(path)
    assert len(load(path, columns={"good": column}).train) == 3
    assert len(load(path, ignore=[column]).train) == 6


def test_a_file_with_no_good_answer_is_refused(write, load):
    with pytest.raises(InputError, match="'label' marks no answer as good"):
        load(write([PLAIN | {"label": False}]))


def test_a_label_is_learned_in_one_spelling(write, load, shown):
    path = write([{"prompt": "Q", "completion": text} for text in ("BUG  report", " bugreport", "Other")])
    learned = shown(load(path, chat_template="none", spellings=["Bug report"]).train)
    assert learned == ["Q«Bug report¶»", "Q«Bug report¶»", "Q«Other¶»"]
