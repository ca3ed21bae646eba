import itertools
import shutil
import time

import pytest
from support import faults, toy
from support.runs import outlast, status_when, wait_for
from support.s3 import Proxy

from outlast import InputError, OutlastError
from outlast import open as open_run
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.supervisor import watchers


def checkpoint_folders(run):
    return sorted(int(path.name) for path in run.glob("attempts/*/checkpoints/*"))


@pytest.mark.parametrize("who", [pytest.param("supervisor", marks=pytest.mark.slow), "rank"])
def test_a_kill_after_each_storage_operation_needs_no_cleaning_up(
    who, supervisor, storage, run_job, tmp_path, assert_undisturbed
):
    job = toy.job(2, every="1steps", checkpoint={"keep_last": 1}, compute={"max_failures": 0})
    for nth in itertools.count(1):
        folder = tmp_path / f"run-{nth}"
        storage.set({"who": who, "op": faults.CHANGES, "nth": nth, "action": "kill_after"})
        supervisor(job, dir=folder).wait(60) if who == "supervisor" else run_job(job, dir=folder)
        if not storage.was_hit():
            break
        storage.set()
        assert_undisturbed(run_job(job, dir=folder))
        assert checkpoint_folders(folder) == [2] and verify(open_store(folder)) == []
    assert nth > 10


def flip(position):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[position] ^= 1
        path.write_bytes(data)

    return damage


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model-0.safetensors", flip(-1)),
        ("optimizer-0.safetensors", flip(20)),
        ("optimizer-0.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-1])),
        ("_generators-0.safetensors", lambda path: path.unlink()),
        ("manifest.json", flip(40)),
    ],
    ids=["data", "header", "short", "missing", "manifest"],
)
def test_a_damaged_file_is_named_and_the_checkpoint_before_is_used(
    name, damage, failed_at_step_8, run_job, tmp_path, assert_undisturbed
):
    shutil.copytree(failed_at_step_8, tmp_path / "run")
    job = toy.job(compute={"max_failures": 0})
    damage(file := tmp_path / "run/attempts/1/checkpoints/00000006" / name)
    checked = outlast("verify", tmp_path / "run")
    assert checked.returncode == 1 and checked.stdout.startswith(str(file))
    status = (run := run_job(job)).status()
    assert status["attempts"][-1]["resumes"] == 3
    assert any(str(file) in warning for warning in status["warnings"]) and file.parent.exists()
    assert_undisturbed(run)


def test_with_no_intact_checkpoint_the_run_fails_and_deletes_nothing(run_job, mischief, tmp_path, assert_undisturbed):
    mischief({"do": "raise", "step": 5, "settled": True})
    job = toy.job(compute={"max_failures": 0})
    run_job(job)
    flip(-1)(file := tmp_path / "run/attempts/1/checkpoints/00000003/model-0.safetensors")
    status = run_job(job).status()
    assert status["state"] == "failed" and str(file) in status["message"]
    flip(-1)(file)
    assert_undisturbed(run_job(job))


def test_a_checkpoint_holds_its_own_step_though_its_writer_is_held(start_job, storage, tmp_path):
    storage.set({"who": "rank", "op": "write", "path": "00000004/model", "action": "hold"})
    future = start_job(toy.job(every="4steps", checkpoint={"keep_last": 3}))
    assert status_when(tmp_path / "run", lambda status: status["step"] == 8)["checkpoints"] == []
    storage.set()
    states = [checkpoint.load() for checkpoint in future.result(60).checkpoints()]
    assert [(state["step"], state["optimizer"]["state"][0]["step"]) for state in states] == [(4, 4), (8, 8), (12, 12)]


def test_slow_storage_holds_the_ranks_back_and_the_wait_is_reported(start_job, storage, tmp_path):
    storage.set({"who": "rank", "op": "write", "path": "model-0", "action": "slow", "seconds": 0.2})
    future, most = start_job(toy.job(pause=0.02, every="1steps", checkpoint={"keep_last": 1})), 0
    while not future.done():
        most = max(most, len(checkpoint_folders(tmp_path / "run")))
        time.sleep(0.01)
    assert 1 <= most <= 3  # the kept one, the one being written, and one being deleted
    assert future.result().status()["time"]["blocked"] > 1


def test_a_checkpoint_that_lacks_a_ranks_files_is_never_offered(start_job, storage, monkeypatch, assert_undisturbed):
    monkeypatch.setattr(watchers, "LATE_SAVE_SECONDS", -17)
    storage.set({"who": "rank-1", "op": "write", "path": "attempts/1/checkpoints/00000006", "action": "hold"})
    evals = {"own": toy.python_eval("own_step", every="3steps")}
    run = start_job(toy.job(evals=evals, compute={"ranks": 2, "hang_timeout": "2s"})).result(120)
    first, second = run.status()["attempts"]
    assert "files of rank 1 never arrived" in first["message"] and second["resumes"] == 3
    commits = [
        (e["fields"]["attempt"], e["fields"]["step"]) for e in run.events() if e["kind"] == "CheckpointCommitted"
    ]
    assert commits == [(1, 3), (2, 6), (2, 9), (2, 12)]
    assert_undisturbed(run)


def test_a_full_disk_never_costs_the_only_checkpoint(run_job, storage, monkeypatch, assert_undisturbed):
    monkeypatch.setenv("OUTLAST_STORAGE_PATIENCE", "0.2")
    storage.set({"who": "rank", "op": "write", "path": "00000006/optimizer", "action": "full"})
    job = toy.job(checkpoint={"keep_last": 1}, compute={"max_failures": 1})
    run = run_job(job)
    assert run.state == "failed" and "No space left on device" in run.status()["message"]
    assert [checkpoint.load()["step"] for checkpoint in run.checkpoints()] == [3]
    storage.set()
    assert_undisturbed(run_job(job))


@pytest.mark.parametrize("name", ["thesis.tex", "journal/monday.txt"])
def test_a_folder_with_somebody_elses_files_is_refused(name, run_job, tmp_path):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(InputError, match=file.name):
        run_job(toy.job())
    assert [path for path in (tmp_path / "run").rglob("*") if path.is_file()] == [file]


@pytest.mark.parametrize("damage", [flip(-20), lambda path: path.unlink()], ids=["flipped", "missing"])
def test_a_bad_journal_entry_stops_every_write(damage, finished, run_job, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    damage(tmp_path / "run/journal/00000005.json")
    before = sorted((tmp_path / "run").rglob("*"))
    with pytest.raises(OutlastError, match=r"00000005\.json"):
        run_job(toy.job(), "checkpoint.keep_last=1")
    assert sorted((tmp_path / "run").rglob("*")) == before
    assert "00000005.json" in verify(open_store(tmp_path / "run"))[0]


def test_a_run_survives_a_kill_and_an_outage_on_s3(s3, s3_port, supervisor, mischief, assert_undisturbed):
    outage(2, s3, s3_port, supervisor, mischief, assert_undisturbed)


@pytest.mark.long
def test_training_goes_on_through_a_minutes_outage_of_s3(s3, s3_port, supervisor, mischief, assert_undisturbed):
    outage(61, s3, s3_port, supervisor, mischief, assert_undisturbed)


def outage(seconds, url, port, supervisor, mischief, assert_undisturbed):
    mischief({"do": "SIGKILL", "step": 45, "settled": True})
    proxy = Proxy(port)
    evals = {"own": toy.python_eval("own_step")}
    job = toy.job(100, pause=0.1, every="40steps", evals=evals, compute={"hang_timeout": "10s"})
    process = supervisor(job, dir=url, AWS_ENDPOINT_URL=proxy.url)
    status_when(url, lambda status: len(status["attempts"]) == 2 and status["step"] > 40)
    proxy.down.set()
    began = time.time()
    time.sleep(seconds)
    ended = time.time()
    proxy.down.clear()
    assert process.wait(120) == 0, process.output.read_text()
    proxy.close()
    run = open_run(url)
    assert any(began < row["time"] < ended for row in run.metrics())
    assert [attempt["outcome"] for attempt in run.status()["attempts"]] == ["failed", "completed"]
    assert run.status()["evals"][0]["metrics"] == {"step": 100}
    assert_undisturbed(run)
    for command in ("status", "metrics", "logs", "events", "verify", "stop"):
        assert outlast(command, url).returncode == 0
    assert wait_for(lambda: open_store(url).names("attempts/1/checkpoints") == [])
