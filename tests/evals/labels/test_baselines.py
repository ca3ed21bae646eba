"""What a classifier has to beat: the commonest label, TF-IDF, and the starting model when it is shown the labels."""

import csv

import pytest
from support.evals import lively_model, planned, write_rows
from support.jobs import score_checkpoint

from outlast.evals import generate
from outlast.evals.labels import baselines, shown_labels
from outlast.evals.labels.baselines import LabelledText
from outlast.training.validation import evaluator_of

LABEL_EVAL = {"type": "generate", "match": "label", "max_new_tokens": 2}
TOPICS = {"pets": "dog cat", "food": "rice bean", "cars": "tyre brake"}


def topical_rows(path, counts):
    rows = [
        {"prompt": f"{TOPICS[label]} {path.stem} {n}", "completion": label}
        for label in counts
        for n in range(counts[label])
    ]
    return write_rows(path, rows)


def test_the_baselines_learn_from_the_training_rows_and_from_no_others(tmp_path, model):
    data = {"train": topical_rows(tmp_path / "train.jsonl", {"pets": 9, "food": 20}), "validation": 0.2}
    data["test"] = topical_rows(tmp_path / "test.jsonl", {"pets": 2, "food": 2, "cars": 30})
    plan = planned(model, data=data, evals={"it": LABEL_EVAL})
    prepared = evaluator_of(plan.job).prepare("it")
    held_out = {question for _, question, *_ in prepared.snapshot()["rows"]}
    trained = {text for text, *_ in prepared.snapshot()["job_rows"]["training"]["rows"]}
    assert len(held_out) + len(trained) == 29 and held_out and held_out.isdisjoint(trained)

    result = score_checkpoint(plan.job, "test_it", None)
    assert {row["baselines"]["commonest"] for row in result.rows} == {"food"}
    assert [row["baselines"]["tfidf"] == row["answer"] for row in result.rows] == [True] * 4 + [False] * 30
    assert result.details["classifier"]["calibration"]["rows"] == len(held_out)
    assert result.metrics["no_label"] == 1 and {row["prediction"] for row in result.rows} <= set(TOPICS)


def test_the_starting_model_is_shown_each_label_with_a_training_row(tmp_path, model, monkeypatch):
    contexts = []
    walk_trie = shown_labels.walk_trie
    monkeypatch.setattr(shown_labels, "walk_trie", lambda *given: contexts.extend(given[2]) or walk_trie(*given))
    data = {"train": topical_rows(tmp_path / "train.jsonl", dict.fromkeys(TOPICS, 2)), "system": "Be brief."}
    data["validation"] = topical_rows(tmp_path / "held.jsonl", dict.fromkeys(TOPICS, 1))
    result = score_checkpoint(planned(model, data=data, evals={"it": LABEL_EVAL}).job, "it", None)
    for row, context in zip(result.rows, contexts, strict=True):
        text = bytes(token for token in context if token < 256).decode()
        assert "Be brief." in text and "nothing else: cars, food, pets." in text
        assert all(f"{topic} train" in text for topic in TOPICS.values())
        assert text.count("held") == 1 and row["input"] in text and row["baselines"]["shown_labels"] in TOPICS


def test_labels_that_do_not_fit_in_the_context_are_said_not_to_have_been_shown(tmp_path):
    model = lively_model(tmp_path / "model", max_position_embeddings=90)
    rows = topical_rows(tmp_path / "a.jsonl", dict.fromkeys(TOPICS, 1))
    result = score_checkpoint(planned(model, evals={"it": LABEL_EVAL | {"data": rows}}).job, "it", None)
    assert result.notes == ["The starting model could not be shown the labels: their list is too long."]


def test_sampled_answers_are_judged_as_they_are_and_get_the_baselines(tmp_path, model):
    data = {"train": topical_rows(tmp_path / "train.jsonl", {"pets": 2, "food": 3})}
    data["validation"] = topical_rows(tmp_path / "held.jsonl", {"pets": 1, "food": 1})
    result = score_checkpoint(planned(model, data=data, evals={"it": LABEL_EVAL | {"samples": 2}}).job, "it", None)
    assert [(row["prediction"], row["baselines"]["tfidf"]) for row in result.rows] == [(None, "pets")] * 2 + [
        (None, "food")
    ] * 2
    assert "calibration_error" not in result.metrics


def test_tfidf_is_the_usual_one_whatever_instruction_stands_around_the_texts(real_data):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    def read(name, step):
        with (real_data / f"classify/banking77_{name}.csv").open() as file:
            return [row for row in csv.DictReader(file) if row["category"].startswith("cash_")][::step]

    train = read("train", 8)
    texts = [row["text"] for row in read("test", 1)]
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    usual = make_pipeline(make_union(words, characters), LogisticRegression(C=10))
    usual.fit([row["text"] for row in train], [row["category"] for row in train])
    form = "Read this question of a customer about their cash withdrawal: {} Now name its intent.".format
    rows = [LabelledText(form(row["text"]), "", row["category"]) for row in train]
    assert baselines.tfidf_predictions(rows, list(map(form, texts))) == list(usual.predict(texts))


@pytest.mark.parametrize(("texts", "labels"), [("ab", "xy"), ("aa", "xx"), ("  ", "xx")])
def test_tfidf_copes_with_texts_without_words_and_with_one_label(texts, labels):
    rows = [LabelledText(text, "", label) for text, label in zip(texts, labels, strict=True)]
    assert baselines.tfidf_predictions(rows, list(texts)) == list(labels)


def test_a_huge_file_is_sampled_from_end_to_end(tmp_path, model, monkeypatch):
    monkeypatch.setattr(baselines, "_MAX_ROWS", 12)
    monkeypatch.setattr(baselines, "_MAX_LOGISTIC_WEIGHTS", 1)
    data = {"train": topical_rows(tmp_path / "sorted.jsonl", dict.fromkeys(TOPICS, 20))}
    data["validation"] = topical_rows(tmp_path / "held.jsonl", dict.fromkeys(TOPICS, 1))
    result = score_checkpoint(planned(model, data=data, evals={"it": LABEL_EVAL}).job, "it", None)
    assert [row["baselines"]["tfidf"] for row in result.rows] == list(TOPICS)
    assert result.notes == ["TF-IDF was fitted on 12 of 60 training rows."]


def test_a_label_that_comes_only_late_in_a_huge_file_is_known(tmp_path, model, monkeypatch):
    monkeypatch.setattr(generate, "_ROWS_SEARCHED_FOR_LABELS", 3)
    monkeypatch.setattr(baselines, "_MAX_ROWS", 2)
    data = {"train": topical_rows(tmp_path / "late.jsonl", {"pets": 30, "cars": 1})}
    data["validation"] = topical_rows(tmp_path / "held.jsonl", {"pets": 1})
    stored = score_checkpoint(planned(model, data=data, evals={"it": LABEL_EVAL}).job, "it", None).details["classifier"]
    assert [label for label, _ in stored["tokens"]["spellings"]] == ["cars", "pets"] and stored["is_whole_task"]


def test_more_answers_than_labels_can_be_are_not_forced_into_those_that_were_scored(tmp_path, model):
    rows = [{"prompt": str(number), "completion": f"code {number}"} for number in range(1001)]
    data = {"train": write_rows(tmp_path / "codes.jsonl", rows), "validation": 0.003}
    result = score_checkpoint(planned(model, data=data, evals={"it": LABEL_EVAL}).job, "it", None)
    assert not result.details["classifier"]["is_whole_task"]
