"""Labels, JSON and the user's own function, on answers that are given in place of a model's."""

import pytest
from sklearn.metrics import f1_score, precision_score
from support.evals import planned, write_rows
from support.jobs import check_evals, score_checkpoint

from outlast.errors import InputError, OutlastError
from outlast.models.generation import Output


@pytest.fixture
def judged(model, tmp_path, monkeypatch):
    def judged(match, answers, replies, **sections):
        outputs = [Output(it, True, it, [], 0) for it in replies]
        monkeypatch.setattr("outlast.evals.generate.generate", lambda *_, **__: outputs)
        path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "completion": it, "n": 2} for it in answers])
        plan = planned(model, evals={"it": {"type": "generate", "data": path, "match": match}}, **sections)
        check_evals(plan)
        return score_checkpoint(plan.job, "it", None)

    return judged


def test_labels_have_scikit_learns_scores(judged, tmp_path):
    answers = ["bug", "bug", "bug", "billing", "billing", "other", "other"]
    replies = ["bug", " Bug.", "billing", "billing", "It is billing", "spam", "bug"]
    taught = write_rows(tmp_path / "train.jsonl", [{"prompt": "q", "completion": "spam"}])
    scored = judged("label", answers, replies, data={"train": taught, "validation": 0})
    said, classes = ["bug", "bug", "billing", "billing", "-", "spam", "bug"], ["billing", "bug", "other"]
    assert scored.metrics["macro_f1"] == pytest.approx(f1_score(answers, said, labels=classes, average="macro"))
    precisions = precision_score(answers, said, labels=classes, average=None, zero_division=0)
    assert [scored.metrics[f"precision/{it}"] for it in classes] == pytest.approx(precisions)
    assert [scored.metrics[it] for it in ("accuracy", "no_label", "recall/bug")] == [3 / 7, 1 / 7, 2 / 3]
    assert scored.spread["no_label"]["lower_is_better"] and 0 < scored.spread["macro_f1"]["stderr"] < 0.5


def test_json_is_compared_by_value(judged):
    answers = ['{"a": 1, "b": [true]}'] * 6
    replies = [
        '{"b":[true],"a":1.0}',
        '{"a": 1, "b": [1]}',
        '{"a": 1, "b": [true], "c": 0}',
        "[]",
        '{"a": NaN}',
        '{"a": 1',
    ]
    metrics = judged("json", answers, replies).metrics
    assert metrics == {"valid": 4 / 6, "accuracy": 1 / 6, "accuracy/a": 3 / 6, "accuracy/b": 2 / 6, "finished": 1}
    with pytest.raises(InputError, match=r"rows\.jsonl:2: the answer is not JSON"):
        judged("json", ["1", "{'a': 1}"], [])


def test_a_function_gets_each_answer_with_its_row(judged, tmp_path):
    (code := tmp_path / "judges.py").write_text(
        "def same(prediction, row): return prediction == row['completion']\n"
        "def both(prediction, row): return {'length': len(prediction) * row['n'], 'errors': 0}\n"
        "def text(prediction, row): return prediction\n"
        "def fails(prediction, row): return row['none']\n"
    )

    def by(name, **sections):
        return judged({"function": f"{code}:{name}"}, ["a", "b"], ["a", "ccc"], **sections)

    assert by("same", best={"metric": "it/score"}).metrics == {"score": 0.5, "finished": 1}
    scored = by("both")
    assert scored.metrics["length"] == 4 and scored.spread["errors"]["lower_is_better"]
    for name, message in (
        ("text", "must give a number"),
        ("fails", r"fails on .*rows\.jsonl:1: KeyError"),
        ("no", "no f"),
    ):
        with pytest.raises(OutlastError, match=message):
            by(name)
