import json

import pytest
import torch
from support.evals import answered, lively_model, planned, scored, uneven_rows, write_rows
from support.jobs import check_evals, score_checkpoint
from support.samplers import ScriptedSampler
from support.templates import tokenizer_with
from transformers import AutoModelForCausalLM

from outlast.errors import InputError
from outlast.evals.generate import _average_samples
from outlast.grading import matches
from outlast.grading.results import EvalResult
from outlast.models.chat.tokenizer import DEFAULT_TEMPLATE
from outlast.training.validation import evaluator_of


def test_answers_are_greedy_through_the_template_at_any_batch_size(tmp_path):
    model = lively_model(tmp_path / "model", chat_template="{% for m in messages %}<{{ m.content }}>{% endfor %}")
    stock, tokenizer, rows = AutoModelForCausalLM.from_pretrained(model), planned(model).tokenizer, []
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "repetition_penalty": 9.0}))
    for number in range(7):
        prompt, new = "ab" * (number + 1), []
        tokens = tokenizer.encode(f"<{prompt}>")
        while len(new) < 12 and (token := int(stock(torch.tensor([tokens + new])).logits[0, -1].argmax())) != 256:
            new.append(token)
        rows.append({"prompt": prompt, "completion": tokenizer.decode(new) + ("" if number < 5 else "wrong")})
    path = write_rows(tmp_path / "rows.jsonl", rows)
    for batch_size in (1, 3, 7):
        result = scored(model, type="generate", data=path, max_new_tokens=12, batch_size=batch_size)
        assert [row["correct"] for row in result.rows] == [True] * 5 + [False] * 2
        assert result.metrics["accuracy"] == 5 / 7


def test_prompts_without_answers_are_stored_and_not_scored(tmp_path, model):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hello"}])
    from_file = scored(model, type="generate", data=path, max_new_tokens=5)
    listed = scored(model, type="generate", prompts=["Hello"], max_new_tokens=5)
    assert listed.metrics == from_file.metrics and listed.rows == [from_file.rows[0] | {"file": None, "line": None}]
    assert (from_file.rows[0]["file"], from_file.rows[0]["line"]) == (path, 1)
    assert set(from_file.metrics) == {"finished"} and from_file.rows[0]["prediction"]


def test_the_validation_rows_are_the_default(tmp_path, model):
    data = {"train": uneven_rows(tmp_path / "rows.jsonl", 10), "validation": 0.3}
    plan = planned(model, data=data, evals={"it": {"type": "generate", "max_new_tokens": 2}})
    assert score_checkpoint(plan.job, "it", None).spread["accuracy"]["rows"] == 3


def test_a_limit_on_sorted_validation_rows_keeps_every_label(tmp_path, model):
    rows = [{"prompt": f"{label}{number}", "completion": label} for label in "abc" for number in range(4)]
    data = {"train": uneven_rows(tmp_path / "rows.jsonl"), "validation": write_rows(tmp_path / "held.jsonl", rows)}
    plan = planned(model, data=data, evals={"it": {"type": "generate", "max_new_tokens": 1, "limit": 3}})
    assert [row["answer"] for row in score_checkpoint(plan.job, "it", None).rows] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"match": "last_number", "limit": 2}, r"rows\.jsonl:2: the answer holds no number"),
        ({"match": "exact"}, r"rows\.jsonl:3: the row has no answer"),
        ({"match": "number"}, "Write exact, last_number"),
        ({"match": {"regex": "("}}, "not a regular expression"),
        ({"match": {"regex": r"(\d*)"}, "limit": 2}, r"rows\.jsonl:2: the pattern picks an empty text"),
    ],
)
def test_what_could_not_be_scored_is_refused(tmp_path, model, settings, message):
    rows = [{"prompt": "a", "completion": "1"}, {"prompt": "b", "completion": "one"}, {"prompt": "c"}]
    spec = {"type": "generate", "data": write_rows(tmp_path / "rows.jsonl", rows), **settings}
    with pytest.raises(InputError, match=message):
        check_evals(planned(model, evals={"it": spec}))


def test_a_prompt_is_never_cut_to_make_room_for_its_answer(tmp_path):
    model = lively_model(tmp_path / "model", max_position_embeddings=32, chat_template="{{ messages[0].content }}")
    long, short = "abcdefg" * 4, "ab"
    both = scored(model, type="generate", prompts=[short, long, short], max_new_tokens=12)
    alone = [scored(model, type="generate", prompts=[text], max_new_tokens=n) for text, n in ((short, 12), (long, 4))]
    assert [row["prediction"] for row in both.rows] == [alone[n].rows[0]["prediction"] for n in (0, 1, 0)]
    assert "1 of 3 prompts leave less than max_new_tokens" in both.notes[0]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": short}, {"prompt": long + "abcd"}])
    with pytest.raises(InputError, match=r"rows\.jsonl:2: the prompt has 32 tokens"):
        scored(model, type="generate", data=path)


@pytest.mark.parametrize(
    ("settings", "is_scored_again"),
    [({}, True), ({"match": "json"}, True), ({"rewards": [{"match": "exact"}]}, True), ({"match": "none"}, False)],
)
def test_scores_of_another_version_of_the_matching_are_not_kept(
    tmp_path, model, monkeypatch, settings, is_scored_again
):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "1"}])
    plan = planned(model, evals={"it": {"type": "generate", "data": path, **settings}})
    before = check_evals(plan)
    monkeypatch.setattr(matches, "VERSION", matches.VERSION + 1)
    assert (check_evals(plan) != before) == is_scored_again


def test_only_the_answer_is_scored(tmp_path):
    model = lively_model(tmp_path / "model", chat_template=tokenizer_with("qwen3").chat_template)
    replies = ["<think>\nPerhaps 7.\n</think>\n\n9", "<think>\nIt is 9", "9"]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "<think>3</think>9"}] * 3)
    rows = answered(model, replies, data=path, match="last_number").rows
    assert [(it.get("reasoning"), it["correct"]) for it in rows] == [
        ("Perhaps 7.", True),
        ("It is 9", False),
        (None, True),
    ]


def test_several_samples_give_their_mean_and_pass_at_n(tmp_path, model):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "completion": "True"} for n in range(12)])
    (tmp_path / "half.py").write_text("def low(prediction, row): return prediction[:1] < 'a'")
    spec = {"type": "generate", "data": rows, "max_new_tokens": 2, "samples": 3, "temperature": 5}
    spec |= {"match": "exact", "rewards": [{"function": f"{tmp_path}/half.py:low", "weight": 2}]}
    first, again = (scored(model, **spec | size) for size in ({}, {"batch_size": 1}))
    assert first.rows == again.rows and [row["id"] for row in first.rows[:4]] == ["0/0", "0/1", "0/2", "1/0"]
    assert len({row["output"] for row in first.rows}) > 12
    low = [row["output"][:1] < "a" for row in first.rows]
    assert 0 < first.metrics["reward"] == pytest.approx(2 * sum(low) / 36) and first.spread["reward"]["rows"] == 12


def test_pass_at_n_counts_a_row_once_however_many_of_its_samples_are_right():
    samples = [
        EvalResult(rows=[{"id": str(row), "correct": it} for row, it in enumerate(own)])
        for own in ([1, 0, 0, 1], [1, 1, 0, 0])
    ]
    for each in samples:
        each.add_mean("accuracy", [row["correct"] for row in each.rows])
    assert _average_samples(samples, "pass@2").metrics == {"accuracy": 0.5, "pass@2": 0.75}


@pytest.mark.parametrize("reply", [{"content": "x" * 300}, {"content": "x", "reasoning_content": "y" * 299}])
def test_by_default_an_answer_has_room_to_be_as_long_as_the_rows_own(reply, tmp_path):
    model = lively_model(tmp_path / "model", chat_template=DEFAULT_TEMPLATE, max_position_embeddings=1024)
    turns = [{"role": "user", "content": "Say it."}, {"role": "assistant", **reply}]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    limits = []
    for settings in ({}, {"match": "none"}, {"max_new_tokens": 7}):
        plan = planned(model, evals={"it": {"type": "generate", "data": path, **settings}})
        sampler = ScriptedSampler(plan.tokenizer, ["x"])
        evaluator_of(plan.job).prepare("it").score_with(sampler)
        limits += [request.max_new_tokens for request in sampler.requests]
    assert limits == [375, 256, 7]


@pytest.mark.parametrize(("held_out", "is_warned"), [("01", True), ("Ac", False)])
def test_labels_that_training_never_has_are_warned_of(tmp_path, model, held_out, is_warned):
    def rows(name, labels):
        return write_rows(tmp_path / name, [{"prompt": name + label, "completion": label} for label in labels])

    data = {"train": rows("train.jsonl", "ab"), "validation": rows("held_out.jsonl", held_out)}
    plan = planned(model, data=data, evals={"it": {"type": "generate", "match": "label"}})
    warning = "Eval it: none of its labels, such as '0', '1', is a training label, such as 'a', 'b'."
    warnings = evaluator_of(plan.job).check(None, {}).warnings
    assert any(text.startswith(warning) for text in warnings) == is_warned
