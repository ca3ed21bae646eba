"""`outlast ls`, `rm` and `gc`."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import Notes
from support.gated import gated_job, release
from support.runs import outlast as run_command
from support.runs import status_when, untimed_metrics, write_job
from support.service import small_job

import outlast
from outlast import InputError
from outlast.runs.journal.entries import Claimed, Warned
from outlast.runs.journal.journal import Journal, read_entry
from outlast.runs.maintenance.gc import plan_collection, plan_removal
from outlast.runs.maintenance.verify import verify
from outlast.storage.store import open_store
from outlast.supervisor.branching import branch_point


def test_gc_keeps_exports_scores_and_curves_and_ls_shows_what_it_freed(tmp_path, run_job, command):
    job = small_job(tmp_path, evals={"val": {"every": "1steps"}}, best={"metric": "val/loss", "mode": "max"})
    run = run_job(job, dir=tmp_path / "runs/sweep/a")
    before, rows, answers = run.status(), untimed_metrics(run), run.predictions("val")

    def listed():
        [row] = json.loads(command("ls", "--json"))
        assert outlast.ls() == [row]
        return row

    size, stored = listed()["size"], sum(each["size"] for each in before["checkpoints"])
    stats = [file.stat() for file in Path(run.path).rglob("*") if file.is_file()]
    assert size == sum({stat.st_ino: stat.st_size for stat in stats}.values())
    for answer, status in (("", 2), ("no\n", 1)):
        command("gc", run.path, typed=answer, status=status)
        shown = command.printed.out
        assert "2 checkpoints, after which the run cannot go on" in shown
        assert "Kept: checkpoint 4: no export holds its weights" in shown, "the export is of the best step"
    display = Notes()
    planned = outlast.gc(run, display=display)
    assert not planned.deleted and f"{planned.run}: {planned.what}: " in shown and f"Kept: {planned.kept[0]}." in shown
    assert not outlast.rm(run, display=display).deleted and not outlast.rm("sweep/a", ask=lambda _: False).deleted
    assert display.notes == ["Nothing was deleted. To delete, pass yes=True."] * 2
    assert run.status() == before
    assert "the only full weights of step 4 are gone" in command("gc", run.path, "--all", typed="y\n")
    assert size - listed()["size"] >= stored and not list(Path(run.path).glob("attempts/*/checkpoints/*"))
    after = run.status()
    assert [key for key in before if before[key] != after[key]] == ["updated", "checkpoints", "freed"]
    assert (untimed_metrics(run), run.predictions("val"), verify(open_store(run.path))) == (rows, answers, [])
    assert command("ls").splitlines()[1].split()[:4] == ["sweep/a", "completed", "4/4", "val/loss"]
    assert "nothing to free" in command("gc", run.path)

    assert run_job(job, dir=run.path).status() == after, "the command is still safe to repeat"
    for refused in (
        lambda: run_job(job | {"exports": {"more": {}}}, dir=run.path),
        run.checkpoint,
        lambda: branch_point(run.path),
    ):
        with pytest.raises(InputError, match="freed"):
            refused()

    user = run_job({"model": {"pretrained": run.path}, "exports": {"it": {}}}, dir=tmp_path / "runs/user")
    assert f"{user.path} reads it as model.pretrained" in command("rm", "sweep/a", "--yes", status=2)
    (Path(user.path) / "notes.txt").write_text("mine")
    assert "Kept: notes.txt" in command("rm", "user", "--yes")
    assert outlast.rm(run, yes=True).deleted
    assert [file.name for file in (tmp_path / "runs").rglob("*") if file.is_file()] == ["notes.txt"]
    assert not Path(run.path).exists()


def test_on_a_bucket_gc_spares_milestones_and_the_only_weights_and_rm_spares_a_neighbour(
    tmp_path, run_job, s3, command
):
    job = gated_job(tmp_path, 70, evals={}, checkpoint={"every": "10steps", "keep_every": "40steps"})
    run, _ = run_job(job, dir=f"{s3}/a"), run_job(gated_job(tmp_path, 1, evals={}), dir=f"{s3}/a2")
    assert "checkpoint 70: no export holds its weights" in command("gc", run.path, "--yes")
    assert [each.step for each in run.checkpoints()] == [40, 70] and run.checkpoint().load() == {"step": 70}
    outlast.gc(run, yes=True, all=True)
    assert not run.checkpoints() and not open_store(run.path).total_size("attempts/1/checkpoints")
    assert "Freed" in command("rm", run.path, "--yes") and not open_store(run.path).total_size()
    assert [(row["id"], row["state"], row["size"] > 0) for row in json.loads(command("ls", s3, "--json"))] == [
        ("a2", "completed", True)
    ]


def test_nothing_goes_from_a_live_run_or_from_under_a_branch(tmp_path, start_job, run_job, command):
    job, folder = gated_job(tmp_path, 40, holds=[(1, 30)], evals={}), tmp_path / "runs/parent"
    running = start_job(job, dir=folder)
    status_when(folder, lambda status: status["checkpoints"])
    for name in ("rm", "gc"):
        assert "is running" in command(name, folder, "--yes", status=2)
    release(tmp_path, 1, 30)
    parent = running.result()

    # As a supervisor leaves it that is killed between its claim and its copy.
    claim = read_entry(open_store(folder), 1)[0]
    assert isinstance(claim, Claimed)
    holder = claim.holder | {"born": 0}
    branch = tmp_path / "runs/branch"
    Journal(open_store(branch)).append(replace(claim, holder=holder, parent=branch_point(f"{folder}@20")))
    for name in ("rm", "gc"):
        assert f"{branch} is a branch of it" in command(name, folder, "--yes", status=2)
    assert [each.step for each in parent.checkpoints()] == [20, 40]
    assert run_job(job, dir=branch).status()["step"] == 40
    assert "Freed" in command("rm", folder, "--yes") and not verify(open_store(branch))


def test_a_run_that_moves_on_is_left_alone_and_a_killed_removal_can_be_repeated(tmp_path, monkeypatch, shared_template):
    # In a process of its own, since a run whose supervisor is alive counts as running once its journal goes on.
    run_command("run", write_job(tmp_path, gated_job(tmp_path, 40, evals={})), "--dir", tmp_path / "run")
    store = open_store(tmp_path / "run")
    for plan in (plan_removal(Journal.open(store), []), plan_collection(Journal.open(store), [], True)):
        Journal.open(store).append(Warned("rival", "somebody else wrote this"))
        with pytest.raises(InputError, match="nothing was deleted"):
            plan.carry_out()
    assert not verify(store)

    delete, deleted = store.delete, []

    def dying(path):
        existed = store.exists(path)
        deleted.extend([path] * existed)
        delete(path)
        if existed and len(deleted) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(store, "delete", dying)
    while store.names("journal"):
        with suppress(KeyboardInterrupt):
            plan_removal(Journal.open(store), []).carry_out()
    assert len(deleted) > 10
    assert not store.total_size()
