"""`outlast diff RUN_A RUN_B`, on runs with other splits, files, prompts and tokenizers."""

import json
import shutil

import pytest
from support.commands import Notes
from support.tickets import labelling_job, tickets, write_tickets

import outlast
from outlast.job.loader import read_job
from outlast.stats.paired import paired_means
from outlast.storage.store import open_store
from outlast.supervisor.start import start

OLD_ROWS = tickets(60)
NEW_ROWS = tickets(30, seed=1) + OLD_ROWS[::-1]
OTHER_HEADER = ("message", "team")


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    """`weak` and `good` have one file. `other` has more rows, and its own columns, system prompt and tokenizer."""
    folder = tmp_path_factory.mktemp("diff")
    old = write_tickets(folder / "old.csv", OLD_ROWS)
    other = labelling_job(write_tickets(folder / "new.csv", NEW_ROWS, OTHER_HEADER), 6, OTHER_HEADER, system="Sort.")
    other["model"]["tokenizer"] = {"vocab_size": 290}
    jobs = {"weak": labelling_job(old, 1), "good": labelling_job(old, 80) | {"exports": {"model": {}}}, "other": other}
    for name, job in jobs.items():
        start(read_job(job | {"name": name}), open_store(folder / "runs" / name), spawner, False, None)
    return folder


def held_out(run):
    return {row["input"] for row in outlast.open(run).predictions("answers")}


def test_runs_that_hold_out_the_same_rows_are_compared_from_their_stored_predictions(command):
    found = json.loads(command("diff", "weak", "good", "--json"))
    assert command.printed.err == "" and (found["a"], found["b"]) == ("weak, step 1", "good, step 80")
    right = [[row["correct"] for row in outlast.open(run).predictions("answers")] for run in ("weak", "good")]
    expected = paired_means(*right)
    accuracy = found["metrics"]["answers/accuracy"]
    assert accuracy == {key: getattr(expected, key) for key in accuracy if key != "better"} | {"better": "b"}
    loss = found["metrics"]["val/loss"]
    assert loss["low"] < loss["difference"] < loss["high"] < 0 and loss["wins"] > loss["losses"]
    assert loss["b"] == pytest.approx(outlast.open("good").status()["checkpoints"][-1]["metrics"]["val/loss"])
    assert found["verdict"].startswith("B is better: on 18 rows, B's answers/accuracy")
    assert command("diff", "good", "weak").splitlines()[-1].startswith("A is better")


def test_a_model_and_its_export_cannot_be_told_apart(command):
    found = outlast.diff("good@80", "good@model", eval="answers")
    assert found.verdict.startswith("18 rows cannot tell") and found.metrics["answers/accuracy"]["difference"] == 0
    assert found.metrics == outlast.diff("good", 80, "model", eval="answers").metrics


@pytest.mark.parametrize("first", ["good", "good@model"])
def test_each_model_is_scored_on_the_others_held_out_rows_that_it_never_trained_on(command, first):
    old_texts = {text for text, _ in OLD_ROWS}
    in_both = held_out("good") & held_out("other")
    only_new = held_out("other") - old_texts
    assert in_both and only_new and held_out("good") - in_both and held_out("other") & old_texts - in_both
    display = Notes()
    found = outlast.diff(first, "other", display=display)
    pairs = found.evals[0].all_pairs
    assert sorted(pair.a["input"] for pair in pairs) == sorted(in_both | only_new)
    assert all(pair.a["input"] == pair.b["input"] and pair.a["answer"] == pair.b["answer"] for pair in pairs)
    assert all(NEW_ROWS[pair.b["line"] - 2][0] == pair.b["input"] for pair in pairs)
    good = outlast.open("good")
    assert [pair.a["output"] for pair in pairs] == [good.chat(pair.a["input"], max_new_tokens=7) for pair in pairs]
    trained_on = len(held_out("good") | held_out("other")) - len(pairs)
    assert f"answers: leaving out {trained_on} rows that a run has trained on." in display.notes
    # A loss for each token does not compare between tokenizers.
    assert [name for name in found.metrics if name.startswith("val/")] == ["val/loss_per_row"]


def test_a_corrected_answer_counts_once_and_an_evals_own_rows_are_checked_too(command, run_job, tmp_path):
    corrected = min(held_out("good"))
    rows = [(text, "cat" if text == corrected else label) for text, label in OLD_ROWS]
    job = labelling_job(write_tickets(tmp_path / "fresh.csv", tickets(20, seed=2)), 1, validation=0)
    job["evals"] = {"labels": job["evals"]["answers"] | {"data": write_tickets(tmp_path / "fixed.csv", rows)}}
    display = Notes()
    found = outlast.diff("good", run_job(job), display=display)
    pairs = found.evals[0].all_pairs
    assert sorted(pair.a["input"] for pair in pairs) == sorted(held_out("good"))
    assert [(pair.a["answer"], pair.b["answer"]) for pair in pairs if pair.a["input"] == corrected] == [("cat", "cat")]
    assert found.metrics["val/loss"]["rows"] == 18  # The second run has no such eval, and borrows the first's.


def test_the_verdict_is_by_the_test_rows_even_if_only_one_run_has_any(command, run_job, project, tmp_path):
    job = labelling_job(project / "old.csv", 1, test=write_tickets(tmp_path / "exam.csv", tickets(12, seed=3)))
    found = outlast.diff(run_job(job), "good", display=Notes())
    assert found.verdict.startswith("B is better: on 12 rows, B's test_answers/accuracy")


def test_runs_that_share_no_unseen_row_are_refused(command, run_job, project, tmp_path):
    job = labelling_job(project / "old.csv", 1, validation=0) | {"evals": {}}
    message = command("diff", "good", run_job(job).path, status=2)
    assert "answers: no row is left that neither run trained on" in message
    assert "no run here" in command("diff", "good", "absent", status=2)
    assert "two of its steps" in command("diff", "good", 80, status=2)
    assert "no export named tiny" in command("diff", "weak", "good@tiny", status=2)


def test_a_model_that_cannot_be_loaded_is_compared_on_the_rows_that_both_have(command, project, tmp_path):
    freed = shutil.copytree(project / "runs/good", tmp_path / "good")
    outlast.gc(freed, yes=True)
    assert outlast.diff(freed, "weak").a == "good, model"
    display = Notes()
    found = outlast.diff(f"{freed}@80", "other", eval="answers", display=display)
    assert found.metrics["answers/accuracy"]["rows"] == len(held_out("good") & held_out("other"))
    assert any("could not be scored on the other run's rows" in note for note in display.notes)
