"""Nothing is trained on the test rows or chosen by them, and a stratified split has every label in every part."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.models import tiny_model
from support.training import small_job, write_rows

import outlast
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.runs.bundle.files import collect_upload

JOB = {"model": {"pretrained": "./model"}, "data": {"train": "rows.jsonl", "test": "10%"}}


def asking(numbers, label=lambda number: "x"):
    return [{"prompt": f"ticket {number}:", "completion": label(number)} for number in numbers]


def prompts(examples):
    texts = (bytes(row.tokens[: row.loss_mask.argmax()].tolist()).decode() for row, *_ in examples or ())
    return {" ".join(text.lower().split()) for text in texts}


def labels(examples):
    return Counter(bytes(row.tokens[row.loss_mask][:-1].tolist()).decode() for row, *_ in examples)


FILE = st.lists(st.tuples(st.integers(0, 60), st.sampled_from(["ticket {}:", "TICKET  {}:"])), min_size=20, max_size=60)
PART = st.one_of(st.sampled_from([0.1, 0.3]), st.lists(st.integers(0, 80), min_size=5, max_size=10))


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.lists(FILE, min_size=1, max_size=2), PART, PART, st.booleans()), min_size=1, max_size=2))
def test_no_test_prompt_is_trained_or_validated_on(write, load_after, runs):
    data, trained = None, set()
    for files, *parts, stratify in runs:
        rows = [[{"prompt": text.format(n), "completion": str(n % 3)} for n, text in file] for file in files]
        validation, test = (write(asking(part)) if isinstance(part, list) else part for part in parts)
        try:
            data = load_after(data, list(map(write, rows)), validation=validation, test=test, stratify=stratify)
        except InputError as error:
            assert error.key in ("data.validation", "data.test")
            return
        trained |= prompts(data.train)
        assert data.test and all(map(len, data.train.parts))
        assert not prompts(data.test) & (trained | prompts(data.validation))
        assert not prompts(data.validation) & trained


def test_a_test_share_leaves_the_validation_rows_as_they_were(write, load_after):
    path = write(asking(range(200)))
    before, after = load_after(None, path, validation=0.1), load_after(None, path, validation=0.1, test="20%")
    assert prompts(before.validation) == prompts(after.validation) and before.test is None
    assert (len(after.train), len(after.validation), len(after.test)) == (140, 20, 40)
    again = load_after(None, path, validation=0.1, test=0.3, split=[split.model_dump() for split in after.splits])
    assert len(again.test) == 60


def test_a_later_run_keeps_each_held_out_row_in_its_part(write, load_after):
    shares = {"validation": 0.1, "test": 0.2}
    parent = load_after(None, write(asking(range(100))), **shares)
    child = load_after(parent, write(asking(reversed(range(150)))), **shares)
    assert prompts(parent.validation) < prompts(child.validation) and prompts(parent.test) < prompts(child.test)
    assert (len(child.validation), len(child.test)) == (15, 30)
    trained_on_all = load_after(None, write(asking(range(100))), validation=0)
    with pytest.raises(InputError, match=r"data\.test: no row is left"):
        load_after(trained_on_all, write(asking(range(100))), **shares)


def test_test_files_are_scored_whole_and_the_other_parts_give_way(write, load_after):
    files = {"validation": write(asking(range(45, 55))), "test": write(asking(range(53, 60)) + asking([0]))}
    data = load_after(None, write(asking(range(50))), **files)
    assert (len(data.train), len(data.validation), len(data.test)) == (44, 8, 8) and "data.test" in data.content
    assert "leaves out 6 examples whose prompts are in data.validation or data.test" in data.warnings[0]
    with pytest.raises(InputError, match=r"data\.test has all of its rows too"):
        load_after(None, write(asking(range(50))), validation=files["test"], test=files["test"])


def test_running_text_has_test_windows_that_a_later_run_keeps(tmp_path, load_after):
    (path := tmp_path / "text.txt").write_text(" ".join(map(str, range(1000))))
    shares = {"validation": 0.1, "test": 0.2, "seq_len": 32}
    parent = load_after(None, str(path), **shares)
    windows = [[bytes(row.tokens % 256) for (row,) in part] for part in (parent.train, parent.validation, parent.test)]
    assert [len(part) for part in windows] == [86, 12, 24] and len(set().union(*windows)) == 122
    assert load_after(parent, str(path), **shares).splits == parent.splits


def test_a_stratified_split_has_every_label_in_every_part(write, load_after):
    def label(number):
        return "rare" if number < 3 else "alone" if number == 3 else "ab" if number % 4 else "ba"

    data = load_after(None, write(asking(range(104), label)), validation=0.08, test=0.16, stratify=True)
    assert labels(data.validation) == {"ab": 5, "ba": 2, "rare": 1}
    assert labels(data.test) == {"ab": 12, "ba": 4, "rare": 1}
    assert labels(data.train) == {"ab": 58, "ba": 19, "rare": 1, "alone": 1}
    assert len(load_after(None, write(asking(range(50), str)), validation=0.1, stratify=True).validation) == 5


def test_a_share_too_small_for_every_label_is_spread_over_a_sorted_files_labels(write, load_after):
    data = load_after(None, write(asking(range(320), lambda number: str(number // 4))), validation=0.1, stratify=True)
    by_quarter = Counter(int(label) // 20 for label in labels(data.validation))
    assert len(labels(data.validation)) == 32 and all(7 <= by_quarter[quarter] <= 9 for quarter in range(4))


def test_each_eval_of_the_validation_rows_is_repeated_on_the_test_rows():
    evals = {"answers": {"type": "generate", "match": "label", "every": "25%"}, "own": {"type": "loss", "data": "a"}}
    job = read_job(JOB | {"evals": evals})
    assert list(job.evals) == ["val", "answers", "own", "test", "test_answers"]
    assert (job.evals["test_answers"].match, job.evals["test_answers"].every) == ("label", None)
    assert job.validation_twin("test_answers") == "answers" and job.validation_twin("val") is None
    assert read_job(job.model_dump(mode="json")).evals == job.evals
    assert list(read_job(JOB, "data.validation=0").evals) == ["test"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"best": {"metric": "test/loss", "patience": 2}}, "nothing may be chosen by those. Use val/loss"),
        ({"exports.model.max_drop": {"metric": "test/loss", "relative": 0.1}}, "nothing may be chosen"),
        ({"evals.test": {"type": "loss", "split": "test", "every": "25%"}}, "only when training has ended"),
        ({"evals.test": {"type": "loss", "data": "other.jsonl"}}, "Rename your eval"),
        ({"evals.final": {"type": "loss", "split": "test"}, "data.test": None}, "needs data.test"),
        ({"data.test": "t.csv", "evals.mine": {"type": "loss", "data": "t.csv"}, "best.metric": "mine/loss"}, "chosen"),
        ({"data.validation": 0.9}, "nothing to train on"),
    ],
)
def test_nothing_can_be_chosen_by_the_test_rows(overrides, message):
    with pytest.raises(InputError, match=message):
        read_job(JOB, overrides)


def test_a_run_scores_its_test_rows_only_for_the_start_the_chosen_checkpoint_and_the_export(tmp_path, run_job):
    job = small_job(
        tiny_model(tmp_path / "model"),
        write_rows(tmp_path / "rows.jsonl", 40),
        data={"validation": 0.1, "test": 0.2},
        train={"duration": "4steps", "lr": 1e-2},
        evals={"val": {"every": "2steps"}},
        best={"metric": "val/loss", "mode": "max"},
        exports={"model": {}},
    )
    run = run_job(job)
    tested = [(score["step"], score["export"], score["rows"]) for score in run.scores() if score["eval"] == "test"]
    assert set(tested) == {(0, None, 8), (2, None, 8), (2, "model", 8)}
    quoted = run.status()["quoted"]
    assert (quoted["eval"], quoted["step"], quoted["split"]) == ("test", 2, "test")
    assert quoted["low"] < quoted["value"] < quoted["high"]
    lines = {name: {row["line"] for row in run.predictions(name)} for name in ("val", "test")}
    assert len(lines["val"] | lines["test"]) == 12
    entries = run.read_state().entries
    assert run_job(job).read_state().entries == entries


def test_a_test_file_travels_with_the_job_and_an_eval_needs_no_training_rows(tmp_path):
    path = write_rows(tmp_path / "test.jsonl", 3)
    job = {"model": {"pretrained": str(tiny_model(tmp_path / "model"))}, "data": {"test": path}}
    job["evals"] = {"final": {"type": "generate", "split": "test", "max_new_tokens": 2}}
    tree, files = collect_upload(read_job(job), {"trusted": False, "allowed": []})
    assert tree["data"]["test"][0].startswith("upload://") and tmp_path / "test.jsonl" in files.values()
    assert {score["rows"] for score in outlast.evaluate(job, display=outlast.Display())} == {3}
