import shutil
import signal
from dataclasses import replace

import psutil
import pytest
from support import toy
from support.runs import is_gone, status_when, wait_for

from outlast import InputError
from outlast import open as open_run
from outlast.launchers import local
from outlast.launchers.local import LocalLauncher
from outlast.runs import lease
from outlast.runs.journal.entries import Claimed
from outlast.runs.journal.journal import Journal
from outlast.storage.store import open_store
from outlast.system.threads import in_background


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_live_run_is_refused_by_name_unless_it_is_taken_over(supervisor, run_job, tmp_path, assert_undisturbed):
    old = supervisor(toy.job(100, pause=0.5))
    pids = status_when(tmp_path / "run", lambda status: status["checkpoints"])["attempts"][0]["pids"]
    rival = supervisor(toy.job(100))
    assert rival.wait(60) == 2 and f"held by process {old.pid}" in rival.output.read_text()
    assert_undisturbed(run_job(toy.job(100, every="1h"), take_over=True))
    assert old.wait(60) == 1 and "taken the run over" in old.output.read_text()
    assert all(map(is_gone, pids))


def test_a_takeover_succeeds_though_the_old_supervisor_writes_just_before_the_claim(
    supervisor, run_job, tmp_path, monkeypatch, assert_undisturbed
):
    old = supervisor(toy.job(100, pause=0.5, every="1steps"))
    status_when(tmp_path / "run", lambda status: status["checkpoints"])

    def after_another_entry(site):
        watched = Journal.open(open_store(tmp_path / "run"))
        wait_for(watched.refresh)
        monkeypatch.setattr(local, "LocalLauncher", LocalLauncher)
        return LocalLauncher(site)

    monkeypatch.setattr(local, "LocalLauncher", after_another_entry)
    assert_undisturbed(run_job(toy.job(100, every="1h"), take_over=True))
    assert old.wait(60) == 1


@pytest.mark.parametrize(("op", "path"), [("create", "journal/00000008"), ("delete", "checkpoints/")])
def test_a_paused_supervisor_that_wakes_after_a_takeover_changes_nothing(
    op, path, supervisor, storage, run_job, tmp_path, assert_undisturbed
):
    storage.set({"who": "supervisor", "op": op, "path": path, "nth": 1, "action": "pause"})
    job = toy.job(100, every="20steps", checkpoint={"keep_last": 1})
    old = supervisor(job)
    wait_for(lambda: psutil.Process(old.pid).status() == psutil.STATUS_STOPPED)
    run = run_job(job, take_over=True)
    before = files(tmp_path / "run")
    old.send_signal(signal.SIGCONT)
    assert old.wait(60) == 1
    assert files(tmp_path / "run") == before
    assert_undisturbed(run)


def test_a_holder_elsewhere_keeps_the_run_while_it_renews_its_lease(failed_at_step_8, run_job, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3)
    shutil.copytree(failed_at_step_8, tmp_path / "run")
    journal = Journal.open(store := open_store(tmp_path / "run"))
    state = journal.state
    claim = Claimed(state.run_id, state.holder, state.job, state.content, state.keys, {})
    journal.append(replace(claim, holder=state.holder | {"host": "far-away"}))
    refusal = in_background(lambda: run_job(toy.job()))
    wait_for(lambda: lease.renew(store, state.claim) or refusal.done())
    with pytest.raises(InputError, match="on far-away"):
        refusal.result()
    assert open_run(store.url).state == "running"
    assert run_job(toy.job()).state == "completed"


def test_changed_settings_are_refused_by_name_and_others_may_change(finished, run_job, tmp_path):
    events = list(open_run(shutil.copytree(finished, tmp_path / "run")).events())
    with pytest.raises(InputError, match=r"command line: params\.steps was 12, and is now 13"):
        run_job(toy.job(), "params.steps=13")
    assert list(run_job(toy.job()).events()) == events
    assert [c.step for c in run_job(toy.job(), "checkpoint.keep_last=1", "budget.time=1h").checkpoints()] == [12]


def test_a_branch_starts_from_a_milestone_and_outlives_its_parent(run_job, tmp_path, undisturbed):
    parent = run_job(toy.job(checkpoint={"keep_last": 1, "keep_every": "4steps"}), dir=tmp_path / "parent")
    assert [checkpoint.step for checkpoint in parent.checkpoints()] == [4, 8, 12]
    with pytest.raises(InputError, match=r"no checkpoint at step 6\. Kept: 4, 8, 12"):
        run_job(toy.job(), parent=f"{parent.path}@6")
    branch = run_job(toy.job(), "checkpoint.keep_last=9", parent=f"{parent.path}@4")
    assert branch.status()["parent"] == {"run": parent.path, "run_id": parent.status()["run_id"], "step": 4}
    (tmp_path / "parent").rename(tmp_path / "gone")
    assert (branch.checkpoint(4).load()["step"], next(branch.metrics())["step"]) == (4, 5)
    assert toy.weights(branch) == undisturbed(12)[0]
