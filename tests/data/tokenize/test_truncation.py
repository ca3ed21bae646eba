"""No answer is learned cut off."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.training import plan_of

from outlast.data.inspect.report import describe_truncation
from outlast.errors import InputError
from outlast.training.planning import capacity

EOS = 256
TINY = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "max_position_embeddings": 3000}


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def test_a_long_row_loses_whole_later_turns_or_is_left_out_and_counted(write, load, shown):
    path = write([chat("long prompt", "x"), chat("ab", "long answer"), chat("a", "b", "c", "long"), chat("a", "b")])
    data = load(path, seq_len=6, chat_template="none")
    assert shown(data.train) == ["a«b¶»", "a«b¶»"]
    assert (data.train.tokens, data.train.longest) == (6, 3)
    assert "of 4, data.seq_len=6 cuts 1 row (losing whole later turns) and leaves out 2 rows" in data.warnings[0]
    cost = describe_truncation(data.sources)
    assert (cost["learned_tokens"], cost["learned_tokens_lost"]) == (23, 19)
    with pytest.raises(InputError, match=r"no row fits.*the longest row has \d+ tokens.*data.truncate=prompt"):
        load(path, seq_len=6)


def test_a_prompt_can_lose_its_middle_instead_and_keeps_the_templates_words(write, load, shown):
    path = write([chat("Summarize: " + "x" * 500 + " Be brief.", "Done.")])
    (row,) = shown(load(path, seq_len=80, truncate="prompt").train)
    assert row.startswith("### User:\nSummarize: xx") and row.endswith("x Be brief.\n\n### Assistant:\n«Done.¶»")
    assert len(row) - len("«»") == 80


TURNS = st.lists(st.tuples(st.integers(1, 90), st.integers(1, 30)), min_size=1, max_size=3)


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(TURNS, max_size=4), st.integers(40, 200), st.sampled_from(["turns", "prompt"]))
def test_every_learned_reply_is_whole_and_ends_in_its_stop_token(write, load, shown, rows, seq_len, truncate):
    chats = [chat(*(text for asked, said in turns for text in ("q" * asked, f"<{'a' * said}>"))) for turns in rows]
    data = load(write([chat("q", "<a>"), *chats]), seq_len=seq_len, truncate=truncate)
    for text in shown(data.train):
        replies = [part.partition("»")[0] for part in text.split("«")[1:]]
        assert replies and all(reply[0] + reply[-2:] == "<>¶" for reply in replies)
    lengths = [len(row.tokens) for (row,) in data.train]
    assert (data.train.longest, data.train.tokens) == (max(lengths), sum(lengths)) and max(lengths) <= seq_len


def planned(train, **data):
    return plan_of({"model": {"architecture": TINY}, "data": {"train": train, "validation": 0, **data}})


def test_with_no_seq_len_the_longest_conversation_fits_and_running_text_keeps_its_windows(write):
    plan = planned([write([chat("q", "a" * 900), chat("q", "a")]), write("t" * 2000, "a.txt")], chat_template="none")
    assert (plan.job.data.seq_len, plan.job.data.window) == (902, 512)
    assert [len(row.tokens) for (row,) in plan.data.train] == [902, 3, 512, 512, 512, 512]
    assert plan.data.train[0][0].tokens[-1] == EOS and not plan.warnings


def test_the_default_length_stays_within_the_context_and_the_memory(write, monkeypatch):
    path = write([chat("q", "a" * size) for size in (1, 2000, 4000)])
    assert planned(path).job.data.seq_len == 3000
    needs = [plan_of({"model": {"architecture": TINY}, "data": {"train": path, "seq_len": n}}) for n in (1000, 2500)]
    machine = capacity.Machine.for_job(needs[0].job)
    small, large = (
        machine.execution_plan(it.job, it.sizes, it.backend_choice, it.job.data.seq_len).expected_memory for it in needs
    )
    monkeypatch.setattr(capacity, "available_memory", lambda _: int(small / capacity.USABLE_SHARE))
    plan = planned(path)
    assert small < large and 512 < plan.job.data.seq_len < 2500
    assert f"data.seq_len={plan.job.data.seq_len} leaves out" in plan.warnings[0]
