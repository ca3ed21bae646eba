"""`predict` for a job with `match: label`: always a label, with the confidence that its eval gave."""

import json
import re
import shutil

import pandas
import pytest
from support.commands import Notes
from support.evals import planned, write_rows
from support.jobs import score_checkpoint
from support.models import tiny_model
from support.runs import write_job

import outlast
from outlast.api.display.findings import finding_lines
from outlast.api.display.terminal import LineDisplay
from outlast.api.models.kept_model import unload_model
from outlast.api.predictions.unfinished_file import UnfinishedFile
from outlast.job.loader import read_job
from outlast.runs.views.listing import Listing
from outlast.runs.views.verdict import label_lines, verdicts
from outlast.storage.store import open_store
from outlast.supervisor.start import start

LABELS = {"aaa": "=up", "zzz": "Down"}
LABEL_EVAL = {"type": "generate", "match": "label", "max_new_tokens": 6}


def rows_of(numbers):
    return [{"prompt": f"{number} {word}", "completion": label} for number in numbers for word, label in LABELS.items()]


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("classifier")
    parts = {"train": range(10, 40), "validation": range(40, 46), "test": range(46, 56)}
    job = {
        "model": {"pretrained": tiny_model(folder / "base")},
        "data": {part: write_rows(folder / f"{part}.jsonl", rows_of(numbers)) for part, numbers in parts.items()},
        "train": {"duration": "150steps", "batch_size": 4, "lr": 0.005, "precision": "fp32"},
        "checkpoint": {"every": "75steps", "keep_last": 2},
        "evals": {"val": LABEL_EVAL},
        "exports": {"file": {"format": "gguf"}},
        "drift": False,
    }
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    return folder


@pytest.mark.parametrize("model", [{}, {"export": "file"}, {"step": 0}])
def test_predict_gives_the_labels_and_confidences_that_were_scored(project, model):
    run = outlast.open(project / "run")
    scored = run.predictions("test", **model)
    display = Notes()
    answered = run.predict(project / "test.jsonl", display=display, **model)
    assert [row["prediction"] for row in answered] == [row["prediction"] for row in scored]
    assert [row["confidence"] for row in answered] == pytest.approx([row["confidence"] for row in scored], abs=2e-3)
    if "step" in model:
        assert {row["prediction"] for row in answered} <= set(LABELS.values())
        assert display.notes == ["20 rows had an answer that is no label, and got the likeliest label in its place."]
    else:
        assert all(row["prediction"] == row["completion"] for row in answered) and not display.notes


def test_a_model_that_no_eval_has_scored_is_calibrated_when_it_is_used(project):
    run = outlast.open(project / "run")
    of_start = run.predict(project / "test.jsonl", step=0, display=Notes())
    of_folder = run.predict(project / "test.jsonl", model=project / "base", display=Notes())
    assert [row["confidence"] for row in of_folder] == pytest.approx([row["confidence"] for row in of_start], abs=2e-3)
    assert 75 not in [result["step"] for result in run.status()["evals"]]
    display = Notes()
    (row,) = run.predict(["47 zzz"], step=75, display=display)
    assert row["prediction"] == "Down" and 0.5 < row["confidence"] < 1 and not display.notes


def test_a_scored_model_needs_none_of_the_jobs_files(project, tmp_path):
    unload_model()
    shutil.move(project / "validation.jsonl", tmp_path)
    try:
        assert "confidence" in outlast.open(project / "run").predict(["47 aaa"])[0]
    finally:
        shutil.move(tmp_path / "validation.jsonl", project)


def test_less_sure_rows_are_left_blank(command, tmp_path):
    new = write_rows(tmp_path / "new.jsonl", [{"prompt": "47 aaa"}, {"prompt": "48 zzz"}])
    labelled = outlast.open("run").predict(new)
    surest = max(labelled, key=lambda row: row["confidence"])
    command("predict", "run", new, "--to", tmp_path / "out.jsonl", "--min-confidence", surest["confidence"])
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == [row if row is surest else row | {"prediction": None} for row in labelled]
    assert "1 row had a confidence below --min-confidence" in command.printed.err


def test_a_csv_has_a_guarded_label_and_a_plain_number_or_two_blanks(command, tmp_path):
    new = write_rows(tmp_path / "new.jsonl", [{"prompt": "47 aaa"}, {"prompt": ""}])
    command("predict", "run", new, "--to", tmp_path / "out.csv", "--skip-bad-rows")
    assert re.fullmatch(r"prompt,prediction,confidence\n47 aaa,'=up,0\.9\d*\n,,\n", (tmp_path / "out.csv").read_text())


def test_a_column_named_confidence_is_kept(project):
    frame = pandas.DataFrame({"prompt": ["47 aaa"], "confidence": ["mine"]})
    (row,) = outlast.open(project / "run").predict(frame, column="label")
    assert list(row) == ["prompt", "confidence", "label", "label_confidence"] and row["confidence"] == "mine"


@pytest.mark.parametrize("value", [90, -0.1, float("nan"), "0.9"])
def test_a_minimum_that_is_no_share_is_refused(project, value):
    with pytest.raises(outlast.InputError, match=r"min_confidence.* from 0 to 1"):
        outlast.open(project / "run").predict(["47 aaa"], min_confidence=value)


def test_an_interrupted_file_is_continued_only_with_the_same_minimum(project, tmp_path, monkeypatch):
    run = outlast.open(project / "run")
    new = write_rows(tmp_path / "new.jsonl", rows_of(range(10, 60)))
    append = UnfinishedFile.append

    def append_and_stop(*arguments):
        append(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(UnfinishedFile, "append", append_and_stop)
        run.predict(new, to=tmp_path / "out.jsonl", min_confidence=0.5)
    with pytest.raises(outlast.InputError, match="another model, file or settings"):
        run.predict(new, to=tmp_path / "out.jsonl", min_confidence=0.6)
    run.predict(new, to=tmp_path / "out.jsonl", min_confidence=0.5, display=Notes())
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert written == run.predict(new, min_confidence=0.5)


def test_the_verdict_is_on_the_test_rows_and_admits_that_tfidf_does_as_well(project):
    (verdict,) = verdicts(outlast.open(project / "run"))
    assert verdict.sentence.startswith(
        "20 test rows cannot tell the model (1.000) from the best baseline, TF-IDF (1.000)"
    )
    assert len(verdict.baselines) == 3


def test_a_status_carries_its_verdict_to_where_the_rows_cannot_be_read(command):
    command("status", "run", "--json")
    status = json.loads(command.printed.out)
    (verdict,) = status["verdicts"]
    assert (verdict["eval"], verdict["outcome"], verdict["baselines"][0]["name"]) == ("test", "unclear", "tfidf")
    from_server = finding_lines(status | {"run": "r7", "path": "elsewhere"})
    assert from_server[-1] == verdict["sentence"] and from_server == finding_lines(status)[:5]


def test_a_classifiers_run_ends_by_offering_predict_and_audit(project, capsys):
    LineDisplay().run_ended(outlast.open(project / "run").status())
    offered = capsys.readouterr().out.partition("Next:")[2]
    assert [line.split()[1] for line in offered.strip().splitlines()] == ["status", "predict", "audit", "export"]


def test_a_row_that_repeats_a_prompt_names_the_first(project, tmp_path):
    evals = {"own": LABEL_EVAL | {"data": write_rows(tmp_path / "twice.jsonl", rows_of([1, 2, 1]))}}
    result = score_checkpoint(planned(str(project / "base"), evals=evals).job, "own", None)
    assert [row.get("repeats") for row in result.rows] == [None, None, None, None, "0", "1"]


@pytest.mark.parametrize("samples", [1, 2])
def test_repeated_rows_do_not_narrow_a_scores_interval(project, tmp_path, samples):
    def scored(copies):
        data = write_rows(tmp_path / f"{copies}.jsonl", rows_of(range(46, 52)) * copies)
        own = LABEL_EVAL | {"data": data, "samples": samples, "temperature": 0}
        return score_checkpoint(planned(str(project / "base"), evals={"own": own}).job, "own", None)

    once, thrice = scored(1), scored(3)
    assert (once.spread["accuracy"]["rows"], thrice.spread["accuracy"]["rows"]) == (12, 36)
    for metric, spread in once.spread.items():
        bounds = (thrice.spread[metric]["low"], thrice.spread[metric]["high"])
        assert bounds == pytest.approx((spread["low"], spread["high"]), abs=1e-3), metric


def test_the_threshold_that_the_summary_suggests_is_the_validation_rows(project):
    run = outlast.open(project / "run")
    of_validation = sorted((row["confidence"] for row in run.predictions("val")), reverse=True)
    (line,) = [line for line in finding_lines(run.status()) if line.startswith("The surest")]
    threshold = float(re.search(r"from ([\d.]+) \(chosen on the validation rows\)", line)[1])
    assert threshold == pytest.approx(of_validation[8], abs=2e-3)  # The ninth of 12 is the first to keep 70%.
    kept = [row for row in run.predictions("test") if row["confidence"] >= threshold]
    assert line.startswith(f"The surest {len(kept) / 20:.0%} ")


def test_a_training_label_that_no_scored_row_has_is_named(project, tmp_path):
    evals = {"own": LABEL_EVAL | {"data": write_rows(tmp_path / "one.jsonl", rows_of([1, 2])[::2])}}
    plan = planned(str(project / "base"), data={"train": str(project / "train.jsonl"), "validation": 0}, evals=evals)
    lines = label_lines(score_checkpoint(plan.job, "own", None).details)
    assert lines[-1] == "The score says nothing of 1 label with no row here: Down"
    assert "unscored_labels" not in outlast.open(project / "run").details("test")


def test_the_list_of_runs_shows_a_classifiers_quoted_accuracy(project):
    (row,) = Listing().rows([("run", str(project / "run"))])
    assert (row["score_metric"], row["score"], row["score_step"]) == ("test/accuracy", 1, 150)


def test_a_job_that_also_learns_other_answers_is_not_held_to_its_labels(project, run_job, tmp_path):
    chats = [{"prompt": f"Say {number}", "completion": f"Here is {number}"} for number in range(8)]
    job = {
        "model": {"pretrained": str(project / "base")},
        "data": {"train": write_rows(tmp_path / "mixed.jsonl", rows_of(range(4)) + chats), "validation": 0},
        "train": {"duration": "1steps", "lr": 0.001, "precision": "fp32"},
        "evals": {"labels": LABEL_EVAL | {"data": str(project / "test.jsonl"), "baseline": False}},
        "exports": {},
        "drift": False,
    }
    run = run_job(job)
    (row,) = run.predict(["Say 9"], max_new_tokens=2, display=Notes())
    assert list(row) == ["prompt", "prediction"] and row["prediction"] not in LABELS.values()
    with pytest.raises(outlast.InputError, match="needs a classifier"):
        run.predict(["Say 9"], min_confidence=0.5)
