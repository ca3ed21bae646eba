"""Runs as releases stored them. Never edit a fixture: a change that breaks one breaks users' runs."""

import shutil
from pathlib import Path

import pytest

import outlast
from outlast.runs.store import open_store
from outlast.runs.verify import verify


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "copy", symlinks=True))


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
    fresh = run_job(stored / "model.yaml", dir=tmp_path / "fresh")
    losses = [[row["loss"] for row in each.metrics()] for each in (run, fresh)]
    assert len(losses[0]) == 40 and losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_newer_format_is_refused(stored):
    entry = stored / "own-loop/journal/00000001.json"
    entry.write_text(entry.read_text().replace('"format":1', '"format":2', 1))
    with pytest.raises(outlast.InputError, match=r"has format 2.*Upgrade outlast"):
        outlast.open(stored / "own-loop")
