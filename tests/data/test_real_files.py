"""Public fine-tuning files, against conversations built here without the package's help."""

import json
from itertools import chain

import pytest
from support.jobs import data_of, spec_of

from outlast.data.sampling.training_data import load_data
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE, load_tokenizer


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def alpaca(row, answer):
    return chat(row["instruction"] + (f"\n\n{row['input']}" if row["input"] else ""), row[answer])


def openai(row):
    for call in (call for turn in row["messages"] for call in turn.get("tool_calls", [])):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return [(row["messages"], row.get("tools"))]


def sharegpt(row):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    turns = [
        {"role": roles[turn["from"]], "content": turn["value"]}
        if turn["from"] in roles
        else {"role": "assistant", "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}]}
        for turn in row["conversations"]
    ]
    return [(turns, [{"type": "function", "function": tool} for tool in json.loads(row["tools"])] or None)]


FILES = {
    "alpaca_instruction_data.json": lambda row: [(alpaca(row, "output"), None)],
    "gsm8k_train_2000.jsonl": lambda row: [(chat(row["question"], row["answer"]), None)],
    "openai_messages_gsm8k.jsonl": openai,
    "openai_tool_calls_stock.jsonl": openai,
    "preference_flat_chosen_rejected.json": lambda row: [(alpaca(row, side), None) for side in ("chosen", "rejected")],
    "preference_openai_dpo_orca_200.jsonl": lambda row: [
        (row["input"]["messages"] + row[side], None) for side in ("preferred_output", "non_preferred_output")
    ],
    "prompt_completion_commongen.jsonl": lambda row: [(chat(row["prompt"], row["completion"][:-13]), None)],
    "sharegpt_glaive_toolcall.json": sharegpt,
}
COLUMNS = {"gsm8k_train_2000.jsonl": {"prompt": "question", "completion": "answer"}}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("real_tokenizer", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tokens_equal_apply_chat_templates(name, real_tokenizer, real_data, make_job, write):
    path = real_data / "finetune" / name
    job = make_job(
        str(path),
        model={"pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct"} if real_tokenizer else None,
        chat_template=write(DEFAULT_TEMPLATE, "tools.jinja") if "tool" in name else None,
        columns=COLUMNS.get(name, {}),
        seq_len=100_000,
    )
    tokenizer, text = load_tokenizer(spec_of(job)), path.read_text(encoding="utf-8")
    rows = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.split("\n") if line]
    rows = [row for row in rows if "chosen" not in row or row["chosen"] != row["rejected"]]
    conversations = [FILES[name](row) for row in rows]
    examples = list(load_data(data_of(job), tokenizer).train)
    assert list(map(len, examples)) == list(map(len, conversations))
    conversations = list(chain.from_iterable(conversations))
    samples = list(chain.from_iterable(examples))
    if "tool" in name:
        expected = [tokenizer.apply_chat_template(turns, tools)["input_ids"] for turns, tools in conversations]
    else:
        # One call for all rows is quicker, and is possible only where no row has tools of its own.
        assert not any(tools for _, tools in conversations)
        expected = tokenizer.apply_chat_template([turns for turns, _ in conversations])["input_ids"]
        learned = tokenizer.decode([sample.tokens[sample.loss_mask].tolist() for sample in samples])
        for text, (turns, _) in zip(learned, conversations, strict=True):
            assert text.strip() == turns[-1]["content"].lstrip() + tokenizer.eos_token
    for sample, tokens in zip(samples, expected, strict=True):
        assert sample.tokens.tolist() == tokens
