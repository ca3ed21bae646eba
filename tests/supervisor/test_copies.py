"""Run folders as copying tools and power cuts leave them."""

import json
import shutil
from pathlib import Path

import pytest
from psutil import Process
from support import toy
from support.runs import kill_together, status_when

from outlast import open as open_run
from outlast.errors import DamagedError
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store

EVALS = {"own": toy.python_eval("own_step", every="6steps")}


@pytest.fixture(scope="module")
def restarted(stored_run):
    return stored_run(toy.job(evals=EVALS), {"do": "raise", "step": 5, "settled": True})


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut_journal(folder, kind, **fields):
    """Remove the first such entry, and all after it."""
    events = open_run(folder).events()
    first = next(e["number"] for e in events if e["kind"] == kind and fields.items() <= e["fields"].items())
    for path in (folder / "journal").iterdir():
        if int(path.stem) >= first:
            path.unlink()


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("CheckpointCommitted", {"step": 9, "attempt": 2}),
        ("AttemptStarted", {"number": 2}),
        ("TryStarted", {"number": 2}),
    ],
)
def test_a_copy_without_the_journals_last_entries_is_left_as_it_is(kind, fields, restarted, run_job, tmp_path):
    shutil.copytree(restarted, tmp_path / "run")
    cut_journal(tmp_path / "run", kind, **fields)
    before = files_in(tmp_path / "run")
    with pytest.raises(DamagedError, match="is missing: the journal ends before the entry that led to"):
        run_job(toy.job(evals=EVALS))
    assert files_in(tmp_path / "run") == before
    assert "the journal ends before" in verify(open_store(tmp_path / "run"))[0]


def test_a_checkpoint_whose_commit_is_lost_can_be_branched_from(run_job, mischief, undisturbed, tmp_path):
    mischief({"do": "raise", "step": 11, "settled": True})
    run_job(toy.job(compute={"max_failures": 0}))
    mischief()
    cut_journal(tmp_path / "run", "CheckpointCommitted", step=6)
    with pytest.raises(DamagedError, match=r"led to attempts/1/checkpoints/00000006.* does not list: 6, 9\. .*--from"):
        run_job(toy.job())
    branch = run_job(toy.job(), dir=tmp_path / "branch", parent=f"{tmp_path / 'run'}@9")
    assert toy.weights(branch) == undisturbed(12)[0]


def test_entries_that_led_to_no_file_are_made_again(finished, run_job, assert_undisturbed, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    cut_journal(tmp_path / "run", "AttemptEnded")
    assert_undisturbed(run_job(toy.job(), take_over=True))


@pytest.mark.parametrize("keep_last", [1, 2])
def test_a_copy_whose_journal_is_newer_than_its_checkpoints_loses_none(keep_last, run_job, mischief, tmp_path):
    mischief({"do": "raise", "step": 7, "settled": True}, {"do": "raise", "step": 14, "attempts": [2], "settled": True})
    job = toy.job(20, compute={"max_failures": 0})
    run_job(job)
    shutil.copytree(tmp_path / "run/attempts/1", tmp_path / "early")
    run_job(job)
    shutil.rmtree(tmp_path / "run/attempts/2/checkpoints")
    shutil.copytree(tmp_path / "early", tmp_path / "run/attempts/1", dirs_exist_ok=True)
    status = run_job(job, f"checkpoint.keep_last={keep_last}").status()
    assert status["state"] == "failed" and "does not list: 3, 6." in status["message"]
    assert files_in(tmp_path / "run/attempts/1/checkpoints") == files_in(tmp_path / "early/checkpoints")


def test_a_lower_keep_last_does_not_retire_the_only_checkpoint_that_was_copied(
    failed_at_step_8, run_job, assert_undisturbed, tmp_path
):
    shutil.copytree(failed_at_step_8, tmp_path / "run")
    next((tmp_path / "run/attempts/1/checkpoints/00000006").glob("model*")).write_bytes(b"")
    run = run_job(toy.job(checkpoint={"keep_last": 1}))
    assert run.status()["attempts"][-1]["resumes"] == 3
    assert_undisturbed(run)


@pytest.mark.parametrize("left", ["nothing", "an old progress", "no metrics either"])
def test_a_power_cut_does_not_give_the_budget_back(left, supervisor, run_job, tmp_path):
    job = toy.job(10_000, pause=0.02, every="20steps")
    process, progress = supervisor(job), tmp_path / "run/attempts/1/progress.json"
    status_when(tmp_path / "run", lambda status: status["used_seconds"])
    old = progress.read_bytes()
    saved = json.loads(old)["step"] + 40
    later = status_when(tmp_path / "run", lambda s: s["checkpoints"][-1:] and s["checkpoints"][-1]["step"] > saved)
    kill_together([Process(pid) for pid in (process.pid, *later["attempts"][0]["pids"])])
    process.wait()
    progress.write_bytes(old if left == "an old progress" else b"")
    if left == "no metrics either":
        shutil.rmtree(tmp_path / "run/attempts/1/metrics")
    status = run_job(job, f"budget.time={0.02 * (saved - 2):.2f}s").status()
    assert (status["state"], len(status["attempts"])) == ("out_of_budget", 1)
    assert status["used_seconds"] >= 0.02 * (saved - 1)


def flip_a_digit(path):
    path.write_bytes(path.read_bytes().replace(b'"tokens":14', b'"tokens":15'))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_digit, "has the wrong hash"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is cut short"),
        (
            lambda path: path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:5])),
            "lacks the rows up to step 12",
        ),
        (Path.unlink, "lacks the rows up to step 12. That can leave a gap in the curves"),
    ],
)
def test_verify_covers_the_metrics(damage, words, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "copy")
    assert verify(open_store(tmp_path / "copy")) == []
    damage(tmp_path / "copy/attempts/1/metrics/000001.jsonl")
    (problem,) = verify(open_store(tmp_path / "copy"))
    assert "attempts/1/metrics" in problem and words in problem
