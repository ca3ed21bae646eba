"""Each way to match, on answers that are given in place of a model's."""

import json

import pytest
from sklearn.metrics import f1_score, precision_score
from support.evals import answered, lively_model, write_rows

from outlast.errors import InputError, OutlastError
from outlast.grading.matches import judge_one
from outlast.grading.matches.base import Reference
from outlast.job.settings.matches import Pattern


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return lively_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def judged(model, tmp_path):
    def judged(match, answers, replies, **sections):
        rows = [{"prompt": f"q{number}", "completion": answer, "n": 2} for number, answer in enumerate(answers)]
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return answered(model, replies, sections, data=path, match=match)

    return judged


def is_right(way, prediction, answer):
    return judge_one(way, prediction, Reference("rows.jsonl:1", answer), "match")["correct"]


def test_numbers_are_compared_by_value_and_an_expression_gets_no_credit(judged):
    answers = ["5/8", "5/8", "−5", "10", "2", "So 3 * 400 = <<3*400=1200>>1200.\n#### 1,200"]
    replies = ["0.625", "1/8", "5", "2^{10}", r"3\sqrt{2}", r"\boxed{1{,}200}\text{ m}^2"]
    rows = judged("last_number", answers, replies).rows
    assert [row["correct"] for row in rows] == [True, False, False, False, False, True]
    assert [row["prediction"] for row in rows] == ["0.625", "0.125", "5", None, None, "1200"]
    with pytest.raises(InputError, match=r"(?s)rows\.jsonl:2: the answer ends in an expression.*match: math"):
        judged("last_number", ["1", "It is $2^{10}$."], [])
    assert judged("math", ["2^{10}"] * 2, ["1024", "10"]).metrics == {"accuracy": 0.5, "timed_out": 0, "finished": 1}


def test_a_list_is_refused_as_the_reply_of_last_number():
    for answer in ("1,-2", "3,5,7", "12, 10", r"1,\frac{1}{2}", r"2 \text{ or } 3", "x=1, y=2"):
        with pytest.raises(InputError, match=r"(?s)rows\.jsonl:1: the answer is a list.*match: math"):
            is_right("last_number", "2", answer)
    assert is_right("last_number", "1200", "1,200") and is_right("last_number", "2.5", "2 and 1/2")


def test_every_worked_reply_of_gsm8k_is_read_as_its_final_number(real_data):
    for line in (real_data / "finetune/gsm8k_train_2000.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        number = answer.rpartition("#### ")[2].replace(",", "")
        assert is_right("last_number", number, answer) and is_right("math", number, answer), answer


def test_a_pattern_gives_its_group_or_its_whole_match():
    assert is_right(Pattern(regex=r"Answer: (\w)"), "Answer: B, not C", "B")
    assert is_right(Pattern(regex="yes|no"), "so yes, or no", "yes")
    assert not is_right(Pattern(regex="yes|no"), "maybe", "maybe")


def test_a_label_is_itself_however_it_is_dressed_and_never_another(judged):
    labels = ["A", "A*", "A+", "A-", "A'", "C", "C++", "C#", ".NET", "NET", "*", "**", "***", "card lost", "<|keep|>"]
    dresses = ["{}", " {}.", '"{}".', '"{}."', "“{}”", "`{}`", "**{}**", '**"{}"**.', "'{}'"]
    pairs = [(label, dress.format(label.upper())) for label in labels for dress in dresses]
    # Stars around stars are more stars.
    pairs = [(label, said) for label, said in pairs if label.strip("*") or not said.startswith("**" + label + "**")]
    rows = judged("label", *zip(*pairs, strict=True)).rows
    assert [(row["answer"], row["prediction"]) for row in rows] == [(label, label) for label, _ in pairs]
    for label, said in pairs:
        assert [other for other in labels if is_right("label", said, other)] == [label]
    assert is_right("label", "Card  Lost", "card lost") and not is_right("label", "", "*")


@pytest.mark.parametrize(
    "fenced",
    [
        "```json\n{}\n```",
        "```\n{}\n```\n",
        "```JSON\r\n{}\r\n```",
        "```{}```",
        "~~~json\n{}\n~~~",
        "Here:\n```json\n{}\n```\nDone.",
    ],
)
def test_json_may_stand_in_a_code_fence(fenced):
    for value in ('{"a": "```"}', "[1]", "true"):
        assert is_right("json", fenced.format(value), value) and is_right("json", value, fenced.format(value))
        assert not is_right("json", fenced.format('{"a": 2}'), value)
        assert not is_right("json", f"{fenced.format(value)}\n{fenced.format(0)}", value), "two answers are none"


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
        "def thinks(prediction, row, reasoning=None): return len(reasoning)\n"
        "def text(prediction, row): return prediction\n"
        "def fails(prediction, row): return row['none']\n"
    )

    def by(name, **sections):
        return judged({"function": f"{code}:{name}"}, ["a", "b"], ["a", "ccc"], **sections)

    assert by("same", best={"metric": "it/score"}).metrics == {"score": 0.5, "finished": 1}
    thought = judged({"function": f"{code}:thinks"}, ["a", "b"], ["<think>abc</think>a", "b"])
    assert [row["scores"]["score"] for row in thought.rows] == [3, 0]
    scored = by("both")
    assert scored.metrics["length"] == 4 and scored.spread["errors"]["lower_is_better"]
    for name, message in (
        ("text", "must give a number"),
        ("fails", r"fails on .*rows\.jsonl:1: KeyError"),
        ("no", "no f"),
    ):
        with pytest.raises(OutlastError, match=message):
            by(name)
