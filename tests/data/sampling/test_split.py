"""Held out means never seen."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.models import tiny_model
from support.training import plan_of, small_job

from outlast.data.formats.source import Source
from outlast.data.sampling.held_out_files import require_no_held_out_split
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.job.settings.job import Job
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.training.planning.plan import plan_training
from outlast.workers.model_set_up import prepare_model


def asking(numbers):
    return [{"prompt": f"ticket {number}:", "completion": "x"} for number in numbers]


def prompts(examples):
    texts = (bytes(row.tokens[: row.loss_mask.argmax()].tolist()).decode() for row, *_ in examples or ())
    return {" ".join(text.lower().split()) for text in texts}


SPELLINGS = ("ticket {}:", "Ticket  {}:", " TICKET {}:")
FILES = st.lists(
    st.lists(st.tuples(st.integers(0, 25), st.integers(0, 2)), min_size=2, max_size=40), min_size=1, max_size=3
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(FILES, st.sampled_from([None, 0.1, 0.5])), min_size=1, max_size=2))
def test_no_held_out_prompt_is_trained_on_by_a_run_or_its_parent(write, load_after, runs):
    data, trained = None, set()
    for files, share in runs:
        rows = [[{"prompt": SPELLINGS[way].format(n), "completion": str(way)} for n, way in file] for file in files]
        data = load_after(data, list(map(write, rows)), validation=share)
        trained |= prompts(data.train)
        assert not trained & prompts(data.validation)
        assert all(map(len, data.train.parts)) and len(data.train) + len(data.validation or ()) == sum(map(len, files))


def test_a_file_of_repeated_rows_still_gives_its_share(write, load):
    data = load(write(asking(range(100)) * 3), validation=0.1, chat_template="none")
    assert (len(data.validation), len(prompts(data.validation)), len(data.train)) == (30, 10, 270)


def test_a_prompt_that_fills_much_of_the_file_is_trained_on(write, load):
    for place in range(8):
        rows = asking([*range(place), *[99] * 8, *range(place, 8)])
        assert "ticket 99:" in prompts(load(write(rows), validation=0.25, chat_template="none").train)


def test_conversations_that_begin_alike_stay_together_unless_that_is_a_greeting(write, load, shown):
    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": it} for n, it in enumerate(texts)]}

    rows = [chat(f"q{n}", "a", *more) for n in range(30) for more in ((), ("and?", "b"))]
    data = load(write(rows), validation=0.2, chat_template="none")
    assert len(data.validation) == 12 and not prompts(data.validation) & prompts(data.train)
    data = load(write([chat("Hi", "Hello", f"q{n}", "a") for n in range(30)] * 2), validation=0.2)
    assert len(data.validation) == 12 and not set(shown(data.validation)) & set(shown(data.train))


def test_training_gives_up_the_prompts_of_a_validation_file(write, load):
    held = write(asking([3, 4, 50]))
    data = load(write(asking(range(10))), validation=held, chat_template="none")
    assert (len(data.train), len(data.validation)) == (8, 3) and not prompts(data.train) & prompts(data.validation)
    assert "training leaves out 2 examples whose prompts are in data.validation" in data.warnings[0]
    with pytest.raises(InputError, match="none is left to train on"):
        load(held, validation=held)


def test_a_validation_file_is_scored_without_what_the_parent_trained_on(write, load_after):
    parent = load_after(None, write(asking(range(10))))
    data = load_after(parent, write(asking(range(20, 30))), validation=write(asking([9, 10])))
    assert prompts(data.validation) == {"ticket 10:"} and "the score leaves out 1 example" in data.warnings[0]
    with pytest.raises(InputError, match="trains on all of it"):
        load_after(parent, write(asking(range(20, 30))), validation=write(asking([9])))


FORMS = [
    {"columns": {"prompt": "body", "completion": "label"}},
    {"format": {"prompt": "Ticket: {body}", "completion": "{label}"}},
    {"format": {"prompt": "{subject}\n{body}", "completion": "It is {label}."}},
    {"format": {"prompt": "Body: {body} Subject: {subject}", "completion": "{label}"}},
]


@pytest.mark.parametrize(
    ("first", "second", "is_renumbered"),
    [(0, 1, True), (1, 0, True), (2, 3, True), (0, 2, False), (3, 1, False)],
)
def test_rewording_the_prompt_frees_no_row_that_the_parent_trained_on(first, second, is_renumbered, write, load_after):
    rows = [{"id": n, "subject": f"s{n}", "body": f"b{n}.", "label": "x"} for n in range(40)]
    parent = load_after(None, write(rows), validation=0.1, **FORMS[first])
    later = [row | {"id": row["id"] + 100 * is_renumbered} for row in reversed(rows)]
    child = load_after(parent, write(later), validation=0.5, **FORMS[second])
    (held,), (again,) = (
        [{number for _, number in part.rows()} for part in it.validation.parts] for it in (parent, child)
    )
    assert {41 - number for number in again} == held


def tokens(examples):
    return {token for (row,) in examples or () for token in row.tokens[row.loss_mask].tolist()}


@pytest.mark.parametrize("seq_len", [4, 8, 24])
def test_a_branch_on_running_text_scores_only_its_parents_held_out_windows(seq_len, write, load_after):
    np.save(path := write("", "a.npy"), np.arange(256, dtype=np.uint16))
    parent = load_after(None, path, seq_len=8, validation=0.1)
    branch = load_after(parent, path, seq_len=seq_len, validation=0.3)
    assert tokens(branch.validation) == tokens(parent.validation) != set()
    assert not tokens(branch.validation) & (tokens(parent.train) | tokens(branch.train))


def test_windows_are_not_held_out_of_documents_that_repeat_or_that_the_parent_had(write, load_after):
    documents = [{"text": letter * 63} for letter in "abcdefgh"]
    parent = load_after(None, write(documents[:3]), seq_len=16)
    data = load_after(parent, write([*documents, documents[3]]), seq_len=16, validation=0.5)
    assert tokens(data.validation) == {*b"efgh", 256}


def held_out_by(run):
    data = plan_training(Job.model_validate(run.settings)).data
    return prompts(data.validation), prompts(data.train)


def test_runs_that_start_from_a_run_never_hold_out_what_it_or_its_parent_trained_on(run_job, tmp_path, write):
    data = {"validation": 0.2, "chat_template": "none"}
    job = small_job(tiny_model(tmp_path / "model"), write(asking(range(40)), "a.jsonl"), data=data)
    job = job | {"train": {"duration": "1steps", "batch_size": 2}, "exports": {"model": {}}}
    first = run_job(job, dir=tmp_path / "first")
    _, trained = held_out_by(first)
    write(asking(range(59, -1, -1)), "a.jsonl")
    second = run_job(job, "train.duration=2steps", dir=tmp_path / "second", parent=first.path)
    held, more = held_out_by(second)
    assert len(held) == 12 and not held & trained and verify(open_store(second.path)) == []

    shutil.rmtree(first.path)
    write(asking(range(0, 80)), "a.jsonl")
    for model in (second.path, f"{second.path}/exports/model"):
        held = prompts(plan_of(job | {"model": {"pretrained": model}}).data.validation)
        assert len(held) == 16 and not held & (trained | more)

    (stored,) = (tmp_path / "second/prompts").iterdir()
    stored.write_bytes(b"")
    assert str(stored) in verify(open_store(second.path))[0]
    with pytest.raises(InputError, match="trained on are unknown"):
        plan_of(job | {"model": {"pretrained": second.path}})


@pytest.mark.parametrize(
    ("names", "held"),
    [
        (["train.jsonl", "test.jsonl"], "test.jsonl"),
        (["train/0.jsonl", "validation/0.jsonl"], "validation/0.jsonl"),
        (["wiki.train.txt", "wiki.valid.txt"], "wiki.valid.txt"),
        (["rows.jsonl", "held_out.jsonl"], "held_out.jsonl"),
        (["notes.txt", "blood_test_notes.txt"], None),
        (["train.py", "test.py"], None),
        (["test-0-of-2.jsonl", "test-1-of-2.jsonl"], None),
        (["train.jsonl", "train_dev.jsonl"], None),
    ],
)
def test_a_held_out_split_is_not_trained_on_with_its_folder(names, held, write, tmp_path):
    paths = [write(asking(range(3)), f"test/{name}") for name in names]
    for path in paths:
        require_no_held_out_split(Source(path, "data.train.0"))
    with pytest.raises(InputError, match=f"holds .*/{held}, which") if held else nullcontext():
        require_no_held_out_split(Source(str(tmp_path / "test"), "data.train.0"))


def test_a_new_run_refuses_a_folder_with_a_test_split_and_takes_the_files_by_name(write, tmp_path):
    paths = [write(asking(range(start, start + 4)), f"set/{name}.jsonl") for start, name in ((0, "train"), (4, "test"))]
    job = read_job(small_job(tiny_model(tmp_path / "model"), str(tmp_path / "set")))
    with pytest.raises(InputError, match="would be trained on"):
        prepare_model(job, None, None)
    by_name = read_job(small_job(tmp_path / "model", "", data={"train": paths}))
    assert prepare_model(by_name, None, None)[0].facts["examples"] == 8


def test_a_prompt_is_the_same_however_its_accents_are_encoded(write, load):
    rows = [{"prompt": prompt, "completion": "a"} for prompt in ("caf\u00e9", "tea")]
    data = load(write(rows), validation=[write([{"prompt": "cafe\u0301", "completion": "b"}])])
    assert len(data.train) == 1


def test_a_question_that_a_training_chat_asks_in_a_later_turn_is_never_scored(load, load_after, write):
    def chat(*questions):
        turns = [turn for question in questions for turn in (("user", question), ("assistant", "x"))]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    def scored(data):
        text = " ".join(prompts(data.validation))
        return {number for number in range(40) if f"ticket {number}:" in text}

    chats = write([chat(f"opening {number}", f"Ticket  {number}:") for number in range(30)])
    singles = write([chat(f"ticket {number}:") for number in range(40)])
    assert set() < scored(load([chats, singles], validation=0.2)) <= set(range(30, 40))
    assert scored(load(chats, validation=singles)) == set(range(30, 40))
    assert set() < scored(load_after(load(chats), write(asking(range(40))), validation=0.2)) <= set(range(30, 40))
