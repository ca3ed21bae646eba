"""Runs as releases stored them. Never edit a fixture: a change that breaks one breaks users' runs."""

import json
import shutil
from pathlib import Path

import pytest

import outlast
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy", symlinks=True))


def test_a_stored_run_of_an_own_loop_opens_and_continues(stored, run_job):
    run = outlast.open(stored / "own-loop")
    assert verify(open_store(run.path)) == []
    assert [attempt["cause"] for attempt in run.status()["attempts"]] == ["killed", "fatal"]
    assert [row["total"] for row in run.metrics()] == [1, 3, 6, 10] and "step 4" in [x["text"] for x in run.logs()]
    state = run.checkpoint(4).load()
    assert (state["model"]["total"].tolist(), state["mine"], state["note"]) == ([10, 10], [[0]], (1, "a"))
    status = run_job(stored / "job.yaml", dir=run.path).status()
    assert [row["total"] for row in run.metrics()] == [1, 3, 6, 10, 15, 21, 28, 36]
    assert [result["metrics"]["total"] for result in status["evals"]] == [6, 20, 42, 72]
    assert (status["state"], status["best"]["step"], status["attempts"][2]["resumes"]) == ("completed", 2, 4)


def test_a_stored_run_of_the_built_in_loop_opens_and_continues(stored, run_job, tmp_path):
    run = outlast.open(stored / "built-in")
    before = run.status()
    assert verify(open_store(run.path)) == [] and before["state"] == "out_of_budget"
    assert len(run.predictions("val", export="model")) == 2
    run_job(stored / "model.yaml", dir=run.path)
    assert run.status()["attempts"][-1]["resumes"] == before["step"] < 40
    fresh = run_job(stored / "model.yaml", "train.optimizer=adamw", dir=tmp_path / "fresh")
    losses = [[row["loss"] for row in each.metrics()] for each in (run, fresh)]
    assert len(losses[0]) == 40 and losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_stored_run_keeps_its_rows_and_its_defaults(run_job, tmp_path):
    """It has two weighted sources, a validation share, and a `best` on an accuracy, which then defaulted to `min`.

    mixed.json holds what that release made of the same job when it was left to finish.
    """
    stored = shutil.copytree(FIXTURES / "release-0.1.0", tmp_path / "copy", ignore=shutil.ignore_patterns("lab"))
    run, released = outlast.open(stored / "mixed"), json.loads((stored / "mixed.json").read_text())
    before = run.status()
    assert verify(open_store(run.path)) == [] and (before["state"], before["step"]) == ("stopped", 8)
    assert [(e["name"], e["step"]) for e in before["evals"] if e["state"] == "pending"] == [("pick", 8), ("val", 8)]

    status = run_job(stored / "mixed.yaml", dir=run.path).status()
    assert (status["state"], [attempt["resumes"] for attempt in status["attempts"]]) == ("completed", [0, 8])
    assert [row["tokens"] for row in run.metrics()] == released["tokens"]
    assert [row["loss"] for row in run.metrics()] == pytest.approx(released["losses"], abs=1e-3)
    held_out = [[row["input"] for row in rows] for rows in (run.predictions("val"), released["validation rows"])]
    assert held_out[0] == held_out[1]
    scores = {f"{result['name']}@{result['step']}": result["metrics"] for result in status["evals"]}
    assert scores == {name: pytest.approx(metrics, rel=1e-3) for name, metrics in released["scores"].items()}
    # Every later step is more accurate than step 4.
    assert run.settings["best"]["mode"] == "min"
    assert status["best"]["step"] == status["exports"][0]["step"] == released["best step"] == 4
    assert verify(open_store(run.path)) == []


def test_a_newer_format_is_refused(stored):
    entry = stored / "own-loop/journal/00000001.json"
    entry.write_text(entry.read_text().replace('"format":1', '"format":2', 1))
    with pytest.raises(outlast.InputError, match=r"has format 2.*Upgrade outlast"):
        outlast.open(stored / "own-loop")
