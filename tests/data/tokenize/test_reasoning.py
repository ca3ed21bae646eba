"""Turns' flags, reasoning, and the template's variables, on published templates."""

import re

import pytest
from support.jobs import data_of, spec_of
from support.templates import assistant, conversation, tokenizer_with, user

from outlast.data.prompting.prompts import load_prompts
from outlast.data.sampling.training_data import load_data
from outlast.errors import InputError
from outlast.models.chat.response_parser import response_parser_of
from outlast.models.chat.template import ChatTemplate
from outlast.models.chat.tokenizer import load_tokenizer


@pytest.fixture
def under(write, make_job, shown, tmp_path):
    """The data, and each sequence's learned stretches."""

    def under(template, rows, **data):
        tokenizer_with(template).save_pretrained(tmp_path / template)
        model = {"architecture": {"model_type": "qwen3"}, "tokenizer": str(tmp_path / template)}
        under.job = job = make_job(write(rows), model=model, **data)
        under.tokenizer = tokenizer = load_tokenizer(spec_of(job))
        loaded = load_data(data_of(job), tokenizer)
        return loaded, [re.findall("«(.*?)»", text, re.DOTALL) for text in shown(loaded.train, tokenizer)]

    return under


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"masked": True}, {"training": "false"}, {"loss_mask": 0}, {"mask": True}]
)
def test_a_flagged_turn_is_shown_and_not_learned(flag, under):
    turns = [user("a"), assistant("WRONG") | flag, user("b"), assistant("RIGHT") | dict.fromkeys(flag)]
    assert under("smollm2", [{"messages": turns}])[1] == [["RIGHT<|im_end|>"]]


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"mask": 1}, {"train_detail": [{"begin_offset": 0}]}])
def test_a_flag_that_cannot_be_obeyed_is_an_error(flag, under):
    with pytest.raises(InputError, match=f"jsonl:1: in messages, .*{next(iter(flag))}"):
        under("smollm2", [{"messages": [user("a"), assistant("b") | flag]}])


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "glm4moe"])
def test_every_spelling_of_reasoning_is_learned_alike(template, under):
    parts = [{"type": "thinking", "thinking": "HMM"}, {"type": "text", "text": "YES"}]
    spellings = [{"thinking": "HMM"}, {"reasoning_content": "HMM"}, {"content": "<think>\nHMM\n</think>\n\nYES"}]
    rows = [{"messages": [user("a"), assistant("YES") | each]} for each in [*spellings, {"content": parts}]]
    data, learned = under(template, rows)
    assert learned == [learned[0]] * 4 and re.search("HMM.+YES", learned[0][0], re.DOTALL)
    prompts = load_prompts([under.job.data.train[0].path], data_of(under.job), under.tokenizer, "evals")
    assert [prompt.answer.strip() for prompt in prompts] == ["YES"] * 4 and not data.warnings


def test_earlier_reasoning_is_learned_in_its_own_sequence_and_held_out_with_its_row(under, shown):
    rows = [{"messages": [user(f"ROW{n}."), *conversation(True, ())[1:]]} for n in range(10)]
    data, learned = under("qwen3", rows, validation=0.2)
    assert [re.findall(r"THOUGHT\d", "".join(each)) for each in learned] == [["THOUGHT0"], ["THOUGHT2"]] * 8
    train, held = ({*re.findall(r"ROW\d", str(shown(it, under.tokenizer)))} for it in (data.train, data.validation))
    assert (len(train), len(held), train & held) == (8, 2, set())


def test_reasoning_that_no_rendering_keeps_gets_a_warning(under):
    data, learned = under("smollm2", [{"messages": conversation(True, ())}])
    assert "reasoning" in data.warnings[0] and "THOUGHT" not in str(learned)


def test_a_dropped_second_call_is_an_error_even_when_bad_rows_are_skipped(under):
    with pytest.raises(InputError, match="drops tool call 2 of turn 4"):
        under("gptoss", [{"messages": conversation(True, ("Hull", "Cork"))}], on_bad_row="skip")


def test_a_rows_variables_win_over_the_jobs(under):
    row = {"prompt": "a", "completion": "b"}
    rows = [row, row | {"chat_template_kwargs": {"enable_thinking": True}}]
    learned = under("qwen3", rows, template_kwargs={"enable_thinking": False})[1]
    assert learned == [["b<|im_end|>"], ["<think>\n\n</think>\n\nb<|im_end|>"]]


def test_a_long_plain_conversation_is_one_sequence(under):
    turns = [turn for n in range(600) for turn in (user("q"), assistant(str(n)))]
    assert under("smollm2", [{"messages": turns}], seq_len=2**16)[1] == [[f"{n}<|im_end|>" for n in range(600)]]


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "qwen3_5_think", "gemma4_v10"])
def test_a_growing_reply_never_shows_its_reasoning_as_the_answer(template, under):
    rows = [{"messages": [user("a"), assistant("The answer.", "Let me think.")]}]
    data, ((reply,),) = under(template, rows, template_kwargs={"enable_thinking": True})
    (row,), tokenizer = data.train[0], under.tokenizer
    prompt, tokens = (
        tokenizer.decode(row.tokens[: row.loss_mask.argmax()].tolist()),
        row.tokens[row.loss_mask][:-1].tolist(),
    )
    replies = response_parser_of(ChatTemplate(tokenizer))
    for count in range(len(tokens)):
        reasoning, answer = replies.split(prompt, tokenizer.decode(tokens[:count]), is_whole=False)
        assert "Let me think.".startswith(reasoning) and "The answer.".startswith(answer), reply
    assert replies.split(prompt, tokenizer.decode(tokens)) == ("Let me think.", "The answer.")
