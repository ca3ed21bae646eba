"""The one sentence on whether a model beats its baselines."""

from support.evals import write_rows
from support.models import tiny_model
from support.training import small_job

from outlast.runs.views.verdict import label_lines, verdict_of, verdicts


def labelled(right, count=100, **right_by_baseline):
    """Rows of which the model gets the first `right` right, and each baseline its own number."""
    return [
        {
            "id": str(index),
            "answer": "a",
            "correct": index < right,
            "finished": False,
            "baselines": {name: "a" if index < number else "b" for name, number in right_by_baseline.items()},
        }
        for index in range(count)
    ]


def answered(right, finished=100):
    return [{"id": str(index), "correct": index < right, "finished": index < finished} for index in range(100)]


def test_a_classifier_is_held_to_its_best_baseline_row_by_row():
    start = labelled(10, tfidf=85, commonest=20, shown_labels=50)
    verdict = verdict_of("labels", labelled(93, tfidf=85, commonest=20), start, "test row")
    assert [(baseline.name, baseline.score.value) for baseline in verdict.baselines] == [
        ("tfidf", 0.85),
        ("shown_labels", 0.5),
        ("commonest", 0.2),
    ]
    # The two scores' own intervals overlap, so only the pairing tells them apart.
    assert verdict.score.low < verdict.baselines[0].score.high
    assert (verdict.outcome, verdict.difference.wins, verdict.difference.losses) == ("better", 8, 0)
    assert verdict.sentence.startswith(
        "On 100 test rows, the model (0.930) beats the best baseline, TF-IDF (0.850): the difference is +0.080 (+0.0"
    )


def test_a_small_lead_is_not_called_a_win_and_a_loss_is_called_one():
    close = verdict_of("labels", labelled(87, tfidf=85, commonest=20), None)
    assert close.outcome == "unclear"
    assert close.sentence.startswith("100 rows cannot tell the model (0.870) from the best baseline, TF-IDF (0.850)")
    worse = verdict_of("labels", labelled(60, tfidf=85, commonest=20), None)
    assert worse.outcome == "worse" and "loses to the best baseline" in worse.sentence


def test_a_starting_model_that_is_a_classifier_already_is_the_one_to_beat():
    verdict = verdict_of("labels", labelled(93, tfidf=85), labelled(92, tfidf=85, shown_labels=70))
    assert [baseline.name for baseline in verdict.baselines] == ["start", "tfidf"]
    assert verdict.outcome == "unclear"


def test_a_win_over_answers_that_were_cut_off_is_called_unfair():
    for finished in (0, 40):
        verdict = verdict_of("val", answered(99), answered(finished, finished))
        assert verdict.outcome == "unfair"
        assert f"cut off on {100 - finished} of 100 rows: raise the eval's max_new_tokens." in verdict.sentence
    also_on_the_others = verdict_of("val", answered(99), answered(30, finished=90))
    assert also_on_the_others.outcome == "better" and "cut off on 10 of 100 rows" in also_on_the_others.sentence
    assert "cut off" not in verdict_of("val", answered(99), answered(30)).sentence


def test_samples_of_one_question_count_as_one_row():
    def sampled(reward):
        return [
            {"id": f"{row}/{sample}", "reward": reward, "finished": True} for row in range(3) for sample in range(8)
        ]

    verdict = verdict_of("val", sampled(1.0), sampled(0.0))
    assert (verdict.metric, verdict.difference.rows, verdict.outcome) == ("reward", 3, "unclear")


def test_one_lucky_prompt_that_twenty_rows_repeat_is_no_win():
    rows = labelled(100, tfidf=80)
    assert verdict_of("labels", rows, None).outcome == "better"
    for row in rows[81:]:
        row["repeats"] = "80"
    verdict = verdict_of("labels", rows, None, "test row")
    assert (verdict.outcome, verdict.difference.wins, verdict.score.rows) == ("unclear", 1, 100)
    assert verdict.sentence.startswith("81 distinct test rows cannot tell the model (1.000) from TF-IDF (0.988)")
    # Wilson's bound for 100**2 / (80 + 20**2) independent rows, where 100 would give 0.963.
    assert round(verdict.score.low, 3) == 0.844


def test_there_is_no_verdict_without_a_score_or_something_to_beat():
    assert verdict_of("val", answered(50), None) is None
    unscored = [{"id": "0", "finished": True}]
    assert verdict_of("val", unscored, unscored) is None


def test_a_thousand_labels_get_two_lines():
    confusions = [{"answer": "right", "prediction": "right", "rows": 9}]
    confusions += [{"answer": f"a\n{n}", "prediction": "b" * 500, "rows": 2} for n in range(1000)]
    coverage = [
        {"coverage": share, "min_confidence": 1 - share, "accuracy": 0.9, "low": 0.8, "high": 0.95}
        for share in (0.65, 0.7, 1.0)
    ]
    surest, mistaken = label_lines({"confusions": confusions, "coverage": coverage})
    assert surest == "The surest 70% of predictions, with a confidence from 0.3, have accuracy 0.900 (0.800 to 0.950)."
    assert mistaken.startswith("Most often mistaken: a\\n0 as bbb") and len(mistaken) < 260
    assert label_lines({}) == []


def test_an_eval_of_trained_prompts_is_neither_quoted_nor_judged(run_job, tmp_path):
    def write(name, numbers):
        rows = [{"prompt": f"ticket {number}:", "completion": "x"} for number in numbers]
        return write_rows(tmp_path / f"{name}.jsonl", rows)

    evals = {
        name: {"type": "generate", "data": write(name, numbers), "match": "exact", "max_new_tokens": 2}
        for name, numbers in (("leaky", range(6, 10)), ("clean", range(8, 12)))
    }
    sections = {"train": {"duration": "1steps"}, "evals": evals, "exports": {"model": {}}}
    run = run_job(small_job(tiny_model(tmp_path / "base"), write("train", range(8)), **sections))
    assert run.status()["quoted"]["eval"] == "clean"
    assert [verdict.eval for verdict in verdicts(run)] == ["clean"]
    assert "This export's clean/accuracy" in (tmp_path / "run/exports/model/README.md").read_text()
