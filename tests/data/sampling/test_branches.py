"""A branch goes on to each source's unseen examples."""

import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.jobs import data_of, spec_of
from support.killing import assert_same_bits, kills, resumed_from
from support.models import tiny_model
from support.training import plan_of, small_job

from outlast.data.sampling.training_data import load_data
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.training.data_position import DataPosition
from outlast.training.optim.schedule import TrainState

SIZES = {"a": 40, "b": 25, "c": 60}


@pytest.fixture
def files(write):
    def rows(name):
        return [{"prompt": f"{name}{n}:", "completion": "x"} for n in range(SIZES[name])]

    return {name: write(rows(name), f"{name}.jsonl") for name in SIZES}


@dataclass
class Leg:
    """A run's own steps, as the loop would take them."""

    rows: list[str]
    held_out: set[str]
    progress: TrainState
    course: DataPosition
    epochs: float


@pytest.fixture
def train(files, make_job):
    tokenizer = load_tokenizer(spec_of(make_job(files["a"], chat_template="none")))

    def names(examples):
        return [bytes(example[0].tokens[:-1].tolist()).decode().partition(":")[0] for example in examples]

    def train(mix, examples, parent=None, **data):
        """`mix` is the sources' names, or their weights by name."""
        weights = mix if isinstance(mix, dict) else dict.fromkeys(mix)
        sources = [{"path": files[name], "weight": weight} for name, weight in weights.items()]
        job = make_job(sources, chat_template="none", **data).changed(train={"batch_size": 1})
        loaded, before = load_data(data_of(job), tokenizer), parent.progress if parent else TrainState()
        course = parent.course.branch(job, loaded, before) if parent else DataPosition.of(job, loaded)
        course = DataPosition.load(course.saved())
        loaded.order, start = course.mix.order, before.position + job.data.skip_steps
        rows = names(loaded.train[index] for index in loaded.indices(start, start + examples))
        progress = TrainState(before.step + examples, start + examples, before.examples + examples)
        epochs = (progress.examples - course.start.elsewhere) / loaded.epoch
        return Leg(rows, set(names(loaded.validation or [])), progress, course, epochs)

    return train


NAMES = st.lists(st.sampled_from("abc"), min_size=1, unique=True)
MIXES = NAMES | NAMES.flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names, st.integers(1, 9))))
LEGS = st.tuples(MIXES, st.integers(1, 30), st.sampled_from([0, 0, 1]), st.sampled_from([True, True, False]))


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(legs=st.lists(LEGS, min_size=2, max_size=4))
def test_no_line_of_branches_repeats_a_row_before_its_source_is_used_up(legs, train):
    leg, rows, held_out = None, [], set()
    for mix, examples, seed, shuffle in legs:
        leg = train(mix, examples, leg, seed=seed, shuffle=shuffle, validation=0.2)
        rows, held_out = rows + leg.rows, held_out | leg.held_out
        assert leg.epochs == sum(row[0] in mix for row in rows) / sum(0.8 * SIZES[name] for name in mix)
    assert not held_out & set(rows)
    for name, size in SIZES.items():
        first_pass = [row for row in rows if row[0] == name][: round(0.8 * size)]
        assert len(set(first_pass)) == len(first_pass)


@pytest.mark.parametrize("before", [10, 40])
def test_an_epoch_of_a_mix_with_a_new_source_ends_with_each_row_seen_once(before, train):
    parent = train("a", before)
    branch = train("ba", 65 - before, parent)
    assert branch.epochs == 1 and len(set(parent.rows + branch.rows)) == 65
    assert set(Counter(train("ba", 130, branch).rows).values()) == {2}


def test_a_branch_that_changes_nothing_or_only_moves_a_file_takes_its_parents_next_rows(train, files, tmp_path):
    mix = {"a": 2, "b": 1}
    expected, parent = train(mix, 200).rows[77:], train(mix, 77)
    files["a"] = shutil.move(files["a"], str(tmp_path / "moved.ndjson"))
    assert train(mix, 123, parent).rows == expected
    assert train(mix, 120, parent, skip_steps=3).rows == expected[3:]


def test_skipped_rows_are_passed_over_for_good_and_count_for_no_epoch(train):
    skipped = train("a", 5).rows
    parent = train("a", 10, skip_steps=5)
    branch = train({"b": 1, "a": 1}, 50, parent)
    assert len({row for row in skipped + parent.rows + branch.rows if row[0] == "a"}) == 40
    assert branch.epochs == 60 / 65


@pytest.mark.parametrize("change", [{"validation": 0.1}, {"seq_len": 5}], ids=str)
def test_rows_stay_seen_when_the_branch_numbers_them_otherwise(change, train):
    parent = train("a", 5, validation=0.2, shuffle=False)
    branch = train("a", 3, parent, **{"validation": 0.2, "shuffle": False} | change)
    assert not set(parent.rows) & set(branch.rows)


def test_a_file_that_was_edited_is_a_new_source_and_the_branch_says_so(train, files, write):
    parent = train("a", 30)
    write([{"prompt": f"a{n}:", "completion": "y"} for n in range(50)], "a.jsonl")
    branch = train("a", 50, parent)
    assert (len(set(branch.rows)), branch.epochs) == (50, 1)
    assert "counts as a new source" in branch.course.mix.warnings(parent.course.mix)[0]


@pytest.mark.parametrize("seq_len", [4, 16])
def test_other_windows_go_on_to_the_tokens_not_yet_seen(seq_len, write, make_job):
    np.save(path := write("", "a.npy"), np.arange(256, dtype=np.uint16))
    jobs = [make_job(path, seq_len=size).changed(train={"batch_size": 1}) for size in (8, seq_len)]
    parent, branch = (load_data(data_of(job), load_tokenizer(spec_of(job))) for job in jobs)
    course = DataPosition.of(jobs[0], parent).branch(jobs[1], branch, TrainState(6, 6, 6))
    branch.order = course.mix.order
    seen = {int(token) for index in parent.indices(0, 6) for token in parent.train[index][0].tokens}
    unseen = [index for index, (row,) in enumerate(branch.train) if seen.isdisjoint(row.tokens.tolist())]
    assert sorted(branch.indices(6, 6 + len(unseen))) == unseen
    assert (6 - course.start.elsewhere) / branch.epoch == 6 / 32


def lengths(run, parent=None):
    """In these runs a row is known by its length, and a step has one."""
    totals = {row["step"]: row["tokens"] for each in (parent, run) if each for row in each.metrics()}
    return [after - before for before, after in pairwise([0, *(totals[n] for n in range(1, run.status()["step"] + 1))])]


def test_a_killed_branch_onto_another_mix_ends_as_an_undisturbed_one_with_each_row_seen_once(run_job, tmp_path, write):
    a, b, c = (write([{"prompt": "p", "completion": "x" * n} for n in range(at, at + 6)]) for at in (1, 11, 21))
    train = {"duration": "5steps", "batch_size": 1}
    job = small_job(tiny_model(tmp_path / "model"), a, data={"train": [a, b]}, train=train)
    parent = run_job(job, dir=tmp_path / "parent")
    changes = [f"data.train={[c, a]}", "train.duration=1epoch"]
    calm = run_job(job, *changes, dir=tmp_path / "calm", parent=parent.path)
    killed = run_job(job, *changes, *kills(tmp_path / "run", [8], every=4), parent=parent.path)
    assert resumed_from(killed) == [5, 8]
    assert_same_bits(killed, calm)
    assert sorted(n for n in lengths(calm, parent) if not 12 < n < 20) == [*range(3, 9), *range(23, 29)]
    assert (list(calm.metrics())[-1]["epoch"], calm.status()["steps"]) == (1, calm.status()["step"])


def test_a_duration_in_tokens_counts_only_what_is_trained_on(write, tmp_path):
    rows = write([{"prompt": "p", "completion": "x" * n} for n in (98, 8, 8, 8)])
    data, train = {"shuffle": False, "skip_steps": 1}, {"duration": "25tokens", "batch_size": 1}
    job = small_job(tiny_model(tmp_path / "model"), rows, data=data, train=train)
    assert (plan_of(job).facts["steps"], plan_of(job).warnings) == (3, [])
