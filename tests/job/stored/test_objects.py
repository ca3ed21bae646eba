"""Where a job's dict may hold rows and functions."""

import numpy as np
import pandas as pd
import pytest

from outlast import InputError
from outlast.job.loader import read_job
from outlast.job.stored.files import stored_files_in
from outlast.job.stored.frames import store_rows

ROWS = [{"prompt": "a", "completion": "b"}]
FRAME = pd.DataFrame(ROWS)


def job_with(**sections):
    return read_job({"model": {"pretrained": "a/b"}, "data": {"train": ROWS}} | sections)


def stored_keys(job):
    return set(stored_files_in(job.model_dump(mode="json")))


@pytest.mark.parametrize("rows", [ROWS, FRAME], ids=["dicts", "frame"])
def test_every_setting_that_takes_a_file_of_rows_takes_rows(rows):
    job = job_with(
        data={"train": rows, "validation": rows},
        evals={
            "one": {"type": "loss", "data": rows},
            "named": {"type": "loss", "data": {"news": rows}},
            "several": {"type": "generate", "data": ["a.jsonl", rows]},
            "task": {"type": "icl", "dataset_uri": rows, "icl_task_type": "language_modeling"},
        },
        exports={"small": {"format": "int4", "calibration": rows}},
    )
    assert stored_keys(job) == {
        "data.train.0.path",
        "data.validation.0",
        "evals.one.data.0",
        "evals.named.data.news",
        "evals.several.data.1",
        "evals.task.dataset_uri",
        "exports.small.calibration",
    }


@pytest.mark.parametrize(
    ("train", "are_stored"),
    [
        ([{"path": "a.jsonl", "weight": 1}, {"path": FRAME, "weight": 3}], [False, True]),
        ([{"path": ROWS, "columns": {"text": "prompt"}}], [True]),
        ({"path": FRAME}, [True]),
        ([FRAME, "a.jsonl", ROWS], [True, False, True]),
        ([{"path": "a.jsonl"}, {"path": "b.jsonl"}], [False, False]),
        ([{"path": "a.py", "text": "pass"}, {"path": "b.py", "text": "pass"}], [True]),
    ],
)
def test_a_list_of_dicts_is_a_mix_only_if_each_has_just_a_sources_keys(train, are_stored):
    assert [source.path.startswith("stored://") for source in job_with(data={"train": train}).data.train] == are_stored


def test_a_misspelt_key_of_a_source_is_not_taken_for_a_column():
    with pytest.raises(InputError, match=r"Did you mean data\.train\.0\.weight"):
        job_with(data={"train": [{"path": "a.jsonl", "wieght": 2}]})


def test_rows_do_not_count_towards_the_size_of_the_settings_and_the_dict_is_left_alone():
    data = {"train": [{"text": "a" * 1_000_000}] * 9}
    assert job_with(data=data).data.train[0].path == store_rows(data["train"], "rows")
    assert len(data["train"]) == 9


def test_a_series_gives_prompts():
    assert job_with(evals={"e": {"type": "generate", "prompts": FRAME["prompt"]}}).evals["e"].prompts == ["a"]


def test_every_setting_that_names_a_function_takes_one():
    def short(prediction, row):
        return len(prediction) < 9

    rewards = [short, {"function": short, "name": "b"}, {"match": short, "name": "c"}, lambda prediction, row: 1]
    evals = {
        "val": {"type": "generate", "match": short, "rewards": short},
        "own": {"type": "python", "function": short},
    }
    job = job_with(train={"rewards": rewards}, evals=evals)
    assert [reward.label for reward in job.train.rewards] == ["short", "b", "c", "function"]
    assert {"evals.val.match.function", "evals.val.rewards.0.function", "evals.own.function"} < stored_keys(job)
    assert stored_keys(read_job({"entrypoint": short})) == {"entrypoint"}


def test_an_unnamed_job_is_named_after_what_makes_it_a_run():
    name = job_with().name
    assert job_with(data={"train": FRAME}, checkpoint={"every": "1steps"}, exports={}).name == name
    edited = [job_with(seed=1), job_with(train={"lr": 0.1}), job_with(data={"train": ROWS * 2})]
    assert len({name, *(job.name for job in edited)}) == 4
    assert job_with(name="mine").name == "mine"
    assert job_with(data={"train": "a.jsonl"}).name == "run"


def test_rows_in_place_of_a_job_are_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"outlast\.init\(rows\)"):
        read_job(FRAME)


def test_settings_may_be_numpy_values_and_any_other_object_is_refused_by_its_key():
    labels = pd.Series(["b", "c", "b"], dtype="category").unique()
    job = job_with(data={"train": ROWS, "spellings": labels}, train={"batch_size": np.int64(4)})
    assert (job.data.spellings, job.train.batch_size) == (["b", "c"], 4)
    with pytest.raises(InputError, match=r"^job: data\.spellings is of type set, and settings hold only"):
        job_with(data={"train": ROWS, "spellings": {"b"}})


def test_overrides_may_be_one_text_or_a_dict_of_values_frames_and_functions():
    job = {"model": {"pretrained": "a/b"}, "data": {"train": ROWS}}
    assert read_job(job, {"train.lr": 1e-4}) == read_job(job, "train.lr=1e-4") == read_job(job, ["train.lr=1e-4"])
    changed = read_job(job, {"data.system": "[a", "data.validation": FRAME, "train.rewards": [lambda text, row: 1]})
    assert changed.data.system == "[a"
    assert {"data.validation.0", "train.rewards.0.function"} < stored_keys(changed)


def test_an_ignored_column_may_hold_bytes():
    job = job_with(data={"train": FRAME.assign(raw=b"x"), "ignore": "raw"})
    assert job.data.train[0].path == store_rows(FRAME.assign(raw=None), "rows")
    with pytest.raises(InputError, match="the column 'raw' holds a value of type bytes"):
        job_with(data={"train": FRAME.assign(raw=b"x"), "ignore": "other"})


def test_two_lambdas_as_rewards_are_refused_once_with_the_way_to_name_one():
    with pytest.raises(InputError, match=r'^job: train\.rewards: two rewards [^\n]*"name": "short"}\.$'):
        job_with(train={"rewards": [lambda text, row: 1, lambda text, row: 2]})
