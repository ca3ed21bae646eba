import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import data_of, spec_of

from outlast.data.prompting.prompts import load_prompts
from outlast.data.sampling.order import Order
from outlast.data.sampling.training_data import load_data
from outlast.data.tokenize import encoder_pool
from outlast.errors import InputError
from outlast.models.chat.tokenizer import load_tokenizer


def numbered(count, tag="q"):
    return [{"prompt": f"{tag}{n}", "completion": "a" * (1 + n % 7)} for n in range(count)]


def test_running_text_is_full_windows_that_lose_no_token(write, load, shown):
    data = load(write([{"text": "abcde"}, {"text": ""}, {"text": "fgh"}]), seq_len=4)
    assert shown(data.train) == ["a«bcd»", "e«¶fg»", "fg«h¶»"]
    assert (data.kind, data.train.tokens, data.train.longest, data.position_after(5)) == ("text", 12, 4, 2)


def test_a_pair_is_cut_only_in_its_shared_prompt(write, load, shown):
    rows = [{"prompt": "^abcdefghijklmno", "chosen": "yes", "rejected": rejected} for rejected in ("no way", "n" * 14)]
    data = load(write(rows), seq_len=20, chat_template="none", truncate="prompt")
    assert shown(data.train) == ["^abcdeijklmno«yes¶»", "^abcdeijklmno«no way¶»"]
    assert data.train.longest == data.train.tokens == 37
    assert "cuts 1 pair (losing the middle of the prompt) and leaves out 1 pair" in data.warnings[0]


def test_a_pair_that_is_too_long_is_left_out_unless_its_prompt_may_be_cut(write, load, shown):
    rows = [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in ("Is it?", "Is it " + "so " * 30 + "?")]
    data = load(write(rows), seq_len=60)
    assert [text.count("Is it?") for text in shown(data.train)] == [1, 1]
    assert "leaves out 1 pair" in data.warnings[0] and "data.truncate=prompt" in data.warnings[0]
    cut = shown(load(write(rows), seq_len=60, truncate="prompt").train)[2:]
    assert all(text.startswith("### User:\nIs it so") and "so ?\n\n### Assistant:\n«" in text for text in cut) and cut


@pytest.mark.parametrize(
    ("rows", "share", "held"), [(200, None, 4), (200, 0.25, 50), (10, None, 0), (3, 0.01, 1), (1, 0.9, 0)]
)
def test_validation_rows_are_held_out_whatever_the_seed(rows, share, held, write, load, shown):
    path = write(numbered(rows))
    data = load(path, validation=share)
    train, validation = shown(data.train), shown(data.validation or [])
    assert len(validation) == held
    assert sorted(train + validation) == sorted(shown(load(path).train))
    assert shown(load(path, validation=share, seed=5).validation or []) == validation


@pytest.mark.parametrize("share", [None, 0.1])
def test_a_source_withholds_the_same_rows_in_any_mix(share, write, load):
    a, b = write("x" * 79_999, "a.txt"), write("y" * 60_003, "b.txt")
    alone = load(a, seq_len=4, validation=share).train.parts[0].held_out.tolist()
    scored = []
    for train, place in (([a, b], 0), ([b, a], 1), ([{"path": a, "weight": 9}, {"path": b, "weight": 1}], 0)):
        data = load(train, seq_len=4, validation=share)
        assert data.train.parts[place].held_out.tolist() == alone
        scored.append(data.validation.parts[place].held_out.tolist())
        assert len(data.validation) == (3500 if share else 499)
    assert scored[0] == scored[1] == scored[2] and set(scored[0]) <= set(alone)


def test_a_text_file_is_held_out_by_windows_and_by_default_at_most_500(write, load):
    data = load(write("x" * 199_999, "a.txt"), seq_len=4, validation=None)
    assert (len(data.train), len(data.validation)) == (49_500, 500)


def test_validation_files_may_use_the_training_columns_or_ours(write, load, shown):
    files = [write([{"q": "1", "a": "2"}]), write([{"prompt": "3", "completion": "4"}])]
    data = load(
        write([{"q": "5", "a": "6"}]),
        validation=files,
        columns={"prompt": "q", "completion": "a"},
        chat_template="none",
    )
    assert shown(data.validation) == ["1«2¶»", "3«4¶»"]
    with pytest.raises(InputError, match="one objective cannot use both"):
        load(files[1], validation=write([{"prompt": "Q", "chosen": "a", "rejected": "b"}]))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 600), seed=st.integers(0, 2**32 - 1), start=st.integers(0, 1000))
def test_each_epoch_takes_every_example_once_from_wherever_it_is_asked(size, seed, start):
    order = Order([size], [1.0], seed, True)
    whole = order.at(np.arange(3 * size))
    epochs = whole.reshape(3, size).tolist()
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 20 or epochs[0] != epochs[1] != list(range(size))
    assert order.at(np.arange(min(start, 3 * size), 3 * size)).tolist() == whole[start:].tolist()


def test_the_order_is_even_needs_no_table_and_never_changes():
    firsts = Counter(int(first) for first in Order([10], [1.0], 0, True).at(np.arange(0, 50_000, 10)))
    assert all(420 < firsts[index] < 580 for index in range(10))
    # Runs in progress depend on these.
    assert Order([10**12], [1.0], 7, True).at(np.array([0, 10**13])).tolist() == [141912489924, 721887998556]
    assert Order([5], [1.0], 7, False).at(np.arange(3, 8)).tolist() == [3, 4, 0, 1, 2]


def test_sources_mix_by_weight_in_every_stretch_and_each_is_used_evenly(write, load):
    sources = [
        {"path": write(numbered(size, tag)), "weight": w} for size, tag, w in ((5, "a", 6), (300, "b", 3), (9, "c", 1))
    ]
    data = load(sources)
    taken = data.indices(0, 1000)
    for start in range(0, 1000, 50):
        counts = np.bincount([data.train.locate(index)[0] for index in taken[start : start + 50]])
        assert np.abs(counts - [30, 15, 5]).max() <= 1
    assert [taken.count(index) for index in (0, 4, 5, 304)] == [120, 120, 1, 1]
    with pytest.raises(InputError, match="every source of train, or to none"):
        load([sources[0], sources[1]["path"]])


@pytest.mark.parametrize("weight", [None, 1])
def test_position_after_counts_the_tokens_in_training_order(weight, write, load):
    data = load(
        [{"path": path, "weight": weight} for path in (write(numbered(30)), write("text " * 99, "a.txt"))], seq_len=64
    )
    seen = np.cumsum([0, *(len(data.train[index][0].tokens) for index in data.indices(0, 1500))])
    for tokens in (0, 1, seen[7], seen[7] + 1, data.train.tokens, data.train.tokens + 1, seen[-1] - 1):
        assert data.position_after(tokens) == np.searchsorted(seen, tokens)


def test_the_cache_and_the_identity_follow_content_not_names(write, load, shown, tmp_path):
    path = write(numbered(3, "cached"))
    first = load(path)
    made = first.sources[0].prepared.folder / "tokens"
    written = made.stat().st_mtime_ns
    moved = load(shutil.copy(path, str(tmp_path / "moved.jsonl")), seq_len=999)
    assert (moved.content, moved.sources[0].prepared.folder, made.stat().st_mtime_ns) == (
        first.content,
        made.parent,
        written,
    )

    changed = load(write(numbered(3, "edited"), Path(path).name))
    assert "edited" in shown(changed.train)[0]
    assert [label for label in first.content if changed.content[label] != first.content[label]] == ["data.train"]
    assert load(path, chat_template="none").content["chat template"] != first.content["chat template"]


def test_ranks_share_one_preparation_and_a_killed_one_is_done_again(write, load):
    path = write(numbered(300, "shared"))
    folder = load(path).sources[0].prepared.folder
    folder.rename(folder.with_suffix(".partial"))
    with ThreadPoolExecutor(3) as ranks:
        assert [len(data.train) for data in ranks.map(load, [path] * 3)] == [300] * 3
    assert not folder.with_suffix(".partial").exists()


@pytest.mark.slow
def test_worker_processes_give_the_same_tokens(write, load, shown, monkeypatch):
    rows = [*numbered(200), {"prompt": "bad"}, *numbered(200, "more")]
    alone = load(write(rows), on_bad_row="skip")
    monkeypatch.setattr(encoder_pool, "BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(encoder_pool, "BATCH_CHARS", 5000)
    together = load(write(rows, "other.ndjson"), on_bad_row="skip")
    assert together.sources[0].prepared.folder != alone.sources[0].prepared.folder
    assert shown(together.train) == shown(alone.train)
    assert "other.ndjson:201" in together.warnings[0]


def test_prompts_are_the_held_out_rows_up_to_their_answers(write, make_job):
    path = write([{"prompt": "x" * 99, "completion": "dropped"}, *numbered(40)])
    job = make_job(path, validation=0.1, seq_len=64)
    tokenizer = load_tokenizer(spec_of(job))
    prompts = load_prompts(None, data_of(job), tokenizer, "evals.e")
    assert len(prompts) == 4
    for prompt, (row,) in zip(prompts, load_data(data_of(job), tokenizer).validation, strict=True):
        assert [*prompt.tokens, *prompt.answer.encode(), 256] == row.tokens.tolist()
        assert prompt.place == f"{path}:{int(prompt.text[1:]) + 2}"

    asked = write([{"prompt": "Q"}, {"instruction": "Q"}, {"messages": [{"role": "user", "content": "Q"}]}])
    found = {
        (tokenizer.decode(p.tokens), p.text, p.answer)
        for p in load_prompts([asked], data_of(job), tokenizer, "evals.e")
    }
    assert found == {("### User:\nQ\n\n### Assistant:\n", "Q", None)}
