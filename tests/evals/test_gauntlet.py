import json

import pytest
from support.evals import planned, scored, write_rows
from support.jobs import check_evals

from outlast.errors import InputError
from outlast.workers.prepare import prepare


def tied_task(folder, label, right, wrong):
    """Equal choices tie and the first wins, so the accuracy is known whatever the model."""
    write_rows(
        folder / f"{label}.jsonl", [{"query": "q", "choices": ["a", "a"], "gold": g} for g in [0] * right + [1] * wrong]
    )
    return {"label": label, "dataset_uri": f"eval/data/{label}.jsonl", "icl_task_type": "multiple_choice"}


def category(name, **baselines):
    benchmarks = [{"name": label, "num_fewshot": 0, "random_baseline": value} for label, value in baselines.items()]
    return {"name": name, "benchmarks": benchmarks}


def tasks_file(folder, **gauntlet):
    tasks = [tied_task(folder, "big", 6, 2), tied_task(folder, "small", 0, 2)]
    tasks.append({"label": "gone", "dataset_uri": "gone.jsonl", "icl_task_type": "schema"})
    categories = [category("both", big=0.5, small=0.25), category("one", big=0.5), category("partial", big=0, gone=0)]
    averages = {"core": ["both", "one"], "all": ["both", "partial"]}
    tree = {"icl_tasks": tasks, "eval_gauntlet": {"categories": categories, "averages": averages} | gauntlet}
    (folder / "tasks.yaml").write_text(json.dumps(tree, indent=1))
    return str(folder / "tasks.yaml")


@pytest.mark.parametrize(("weighting", "big", "small"), [("EQUAL", 1, 1), ("SAMPLE_SZ", 8, 2), ("LOG_SAMPLE_SZ", 3, 1)])
def test_categories_weigh_their_rescaled_benchmarks(tmp_path, model, weighting, big, small):
    result = scored(model, type="gauntlet", tasks=tasks_file(tmp_path, weighting=weighting))
    both = (big * 0.5 + small * -1 / 3) / (big + small)
    expected = {"big/0-shot/accuracy": 0.75, "small/0-shot/accuracy": 0, "both": both, "one": 0.5}
    assert result.metrics == pytest.approx(expected | {"core": (both + 0.5) / 2})
    rescaled, accuracy = result.estimate("one"), result.estimate("big/0-shot/accuracy")
    assert rescaled.rows == 8 and rescaled.high - rescaled.low == pytest.approx(2 * (accuracy.high - accuracy.low))
    assert result.spread["core"]["rows"] == 10


def test_the_best_of_a_category_is_its_highest_whatever_its_name(tmp_path, model):
    evals = {"it": {"type": "gauntlet", "tasks": tasks_file(tmp_path)}}
    assert prepare(planned(model, evals=evals, best={"metric": "it/core"}).job).job["best"]["mode"] == "max"


def test_what_has_no_score_says_why(tmp_path, model):
    assert scored(model, type="icl", tasks=tasks_file(tmp_path)).notes == [
        "Not scored, because their data is absent: gone (gone.jsonl).",
        "partial has no score: it lacks gone (0-shot).",
        "all has no score: it lacks partial.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema"', '"schemas"', "icl_task_type"),
        ('"label": "gone"', '"lable": "gone"', "lable is an unknown key"),
        ('"label": "small"', '"label": "big"', "a label of its own"),
        ('"random_baseline": 0.25', '"random_baseline": 1', "less than 1"),
        ('"all": [', '"all": ["none",', "must list some of the categories"),
    ],
)
def test_a_mistake_in_the_files_is_refused_with_its_line(tmp_path, model, old, new, message):
    path = tmp_path / "tasks.yaml"
    tasks_file(tmp_path)
    text = path.read_text()
    path.write_text(text.replace(old, new))
    line = text[: text.index(old)].count("\n") + 1
    with pytest.raises(InputError, match=rf"tasks\.yaml:{line}: .*{message}"):
        check_evals(planned(model, evals={"it": {"type": "gauntlet", "tasks": str(path)}}))


def test_no_data_at_all_is_refused(tmp_path, model):
    with pytest.raises(InputError, match="data_root"):
        scored(model, type="gauntlet", tasks=tasks_file(tmp_path), data_root=str(tmp_path / "elsewhere"))


def test_llm_foundrys_files_load_as_they_are(model, real_data):
    result = scored(
        model,
        type="gauntlet",
        tasks=str(real_data / "configs/foundry_tasks_v0.3.yaml"),
        gauntlet=str(real_data / "configs/foundry_eval_gauntlet_v0.3.yaml"),
        data_root=str(real_data / "eval"),
        limit=3,
    )
    assert set(result.metrics) == {"copa/0-shot/accuracy", "piqa/0-shot/accuracy", "winograd/3-shot/accuracy"}
    assert result.notes[0].count(".jsonl") == 29 and "hellaswag (hellaswag.jsonl)" in result.notes[0]
    assert sum("has no score" in note for note in result.notes) == 6
