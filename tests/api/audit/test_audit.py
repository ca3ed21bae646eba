"""`outlast audit`, on files with planted errors."""

import json

import numpy as np
import pytest
from support.evals import write_rows
from support.tickets import TOPICS, labelling_job, tickets, write_tickets

import outlast
from outlast.api.audit import label_noise
from outlast.runs.views.audits import read_audit


def with_next_label(row):
    labels = list(TOPICS)
    return row[0], labels[(labels.index(row[1]) + 1) % len(labels)]


def test_planted_labels_come_first_whether_they_were_trained_on_or_held_out(command, run_job, tmp_path):
    rows = tickets(90)
    checks = tickets(20, seed=1)
    right = {rows[7][0]: rows[7][1], rows[50][0]: rows[50][1], checks[3][0]: checks[3][1]}
    rows[7], rows[50], checks[3] = map(with_next_label, (rows[7], rows[50], checks[3]))
    rows += [(rows[50][0].upper(), right[rows[50][0]]), (rows[2][0], rows[2][1].title())]
    validation = write_tickets(tmp_path / "checks.csv", checks)
    run = run_job(labelling_job(write_tickets(tmp_path / "rows.csv", rows), 60, validation=validation) | {"evals": {}})
    entries = run.read_state().entries

    found = json.loads(command("audit", run.path, "--json"))
    assert (found["rows"], found["likely"], len(found["suspects"])) == (112, 3, 20)
    first = found["suspects"][:3]
    places = {(row["file"].rpartition("/")[2], row["line"], row["held_out"]) for row in first}
    assert places == {("rows.csv", 9, False), ("rows.csv", 52, False), ("checks.csv", 5, True)}
    assert all(row["suggested"] == right[row["input"]] != row["answer"] for row in first)
    assert [row["prediction"] for row in first] == [run.chat(row["input"]) for row in first]
    (conflict,) = found["conflicts"]
    assert [(row["line"], row["answer"]) for row in conflict["rows"]] == [(52, rows[50][1]), (92, rows[90][1])]
    assert read_audit(run.store) == found and run.read_state().entries == entries

    shown = command("audit", run.path)
    assert "rows.csv:9  (suspicion" in shown and "rows.csv:92" in shown
    assert shown.endswith("3 of 112 rows likely have a wrong answer, and 1 prompt has different answers.\n")

    rows[7] = rows[7][0], right[rows[7][0]]
    write_tickets(tmp_path / "rows.csv", rows)
    assert outlast.audit(run, limit=5).likely == 2
    outlast.rm(run, yes=True)
    assert not (tmp_path / "run").exists()


def test_a_text_answer_that_belongs_to_another_prompt_comes_first(run_job, tmp_path):
    pairs = [(a, b) for a in "abcdefghij" for b in "klmnopqrst"]
    rows = [{"prompt": a + b, "completion": a * 3 + b * 3} for a, b in pairs]
    rows[31]["completion"] = rows[88]["completion"]
    job = labelling_job(tmp_path / "rows.jsonl", 80, ("prompt", "completion"), validation=0) | {"evals": {}}
    write_rows(tmp_path / "rows.jsonl", rows)
    first = outlast.audit(run_job(job))[0]
    assert (first["line"], first["likely"], first["suggested"]) == (32, True, None)


def test_a_run_without_answers_is_refused(run_job, tmp_path):
    (tmp_path / "text.txt").write_text("abc " * 100)
    job = labelling_job(tmp_path / "text.txt", 1) | {"evals": {}}
    job["data"] = {"train": tmp_path / "text.txt", "seq_len": 16, "validation": 0}
    with pytest.raises(outlast.InputError, match="needs rows with prompts and answers"):
        outlast.audit(run_job(job))


@pytest.mark.parametrize("block_rows", [1000, 40])
def test_a_rows_own_label_has_no_say_in_its_prediction(block_rows, monkeypatch):
    monkeypatch.setattr(label_noise, "_MAX_BLOCK_ROWS", block_rows)
    random = np.random.default_rng(0)
    labels = random.integers(3, size=120)
    texts = [f"unique{number}" for number in range(120)]
    noise = random.normal(size=(120, 64))
    of_noise = label_noise.left_out_log_probs(texts, noise, labels)
    assert np.mean(of_noise.argmax(axis=1) == labels) < 0.5
    assert label_noise.chance_wrong(of_noise[np.arange(120), labels], 3).max() < 0.5
    of_signal = label_noise.left_out_log_probs([""] * 120, noise + 2 * random.normal(size=(3, 64))[labels], labels)
    assert (of_signal.argmax(axis=1) == labels).all()
