"""Runs on a drive that uploads late and in any order, as Colab's Google Drive does."""

import os
import random
import shutil
from contextlib import nullcontext
from dataclasses import replace

import psutil
import pytest
from support import toy
from support.models import tiny_model
from support.mounts import CloudDrive
from support.runs import kill_together, outlast, wait_for
from support.training import small_job, write_rows

from outlast import InputError
from outlast import open as open_run
from outlast.errors import StorageError
from outlast.runs import lease
from outlast.runs.journal.entries import AttemptStarted, CheckpointCommitted, CheckpointRetired, Claimed, Warned
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.export_links import link_exports, path_to_show
from outlast.runs.maintenance.gc import plan_removal
from outlast.runs.maintenance.late_uploads import UPLOAD_SECONDS, spare_steps
from outlast.runs.maintenance.verify import verify
from outlast.storage import polling
from outlast.storage.hashed_files import scratch_folder
from outlast.storage.store import open_store
from outlast.system import files
from outlast.system.threads import in_background

JOB = toy.job(evals={"own": toy.python_eval("own_step", every="6steps")}, checkpoint={"keep_last": 9})


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(files, "_DEFAULT_ACDIRMAX_SECONDS", -1)
    monkeypatch.setattr(polling, "_IN_A_BUCKET", polling._ON_DISK)


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A run folder that this process takes to be on Google Drive."""
    real = files._mount_of
    on_drive = files._Mount("fuse.drive", "rw")
    monkeypatch.setattr(files, "_mount_of", lambda path: on_drive if path == tmp_path / "run" else real(path))
    return tmp_path / "run"


@pytest.fixture(scope="module")
def completed(stored_run):
    return stored_run(JOB)


@pytest.fixture(scope="module")
def model_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = write_rows(folder / "rows.jsonl", 8)
    return small_job(
        tiny_model(folder / "base"),
        rows,
        train={"duration": "2steps", "lr": 0.01},
        evals={"held": {"type": "loss", "data": str(rows)}},
        exports={"model": {}},
    )


@pytest.fixture(scope="module")
def exported(stored_run, model_job):
    return stored_run(model_job)


def entry_of(folder, kind, **fields):
    events = open_run(folder).events()
    number = next(e["number"] for e in events if e["kind"] == kind and fields.items() <= e["fields"].items())
    return folder / f"journal/{number:08d}.json"


def assert_ends_as(run, completed):
    """Rows of metrics are the one thing that is not made again."""
    status = run.status()
    assert status["state"] == "completed", status["message"]
    assert toy.weights(run) == toy.weights(open_run(completed))
    assert status["evals"][-1]["metrics"] == {"step": 12}
    assert [problem for problem in verify(run.store) if "/metrics" not in problem] == []


def test_a_commit_without_its_files_is_trained_again(completed, drive, run_job):
    shutil.copytree(completed, drive)
    (drive / "attempts/1/checkpoints/00000012/model-0.safetensors").write_bytes(b"")
    shutil.rmtree(drive / "attempts/1/checkpoints/00000009")
    run = run_job(JOB)
    assert_ends_as(run, completed)
    assert run.status()["attempts"][-1]["resumes"] == 6
    assert any("step 9, 12 were lost, and the run went on from step 6" in text for text in run.status()["warnings"])


def test_with_no_checkpoint_uploaded_the_run_starts_again(completed, drive, run_job, assert_undisturbed):
    shutil.copytree(completed, drive, ignore=shutil.ignore_patterns("*.safetensors"))
    assert_undisturbed(run_job(JOB))


def test_what_follows_a_hole_in_the_journal_is_set_aside_and_removed_with_the_run(completed, drive, run_job):
    shutil.copytree(completed, drive)
    entry_of(drive, "CheckpointCommitted", step=9).write_bytes(b"")
    lease.leave(open_store(drive), 1)
    assert open_run(drive).status()["saved_step"] == 6
    run = run_job(JOB)
    assert_ends_as(run, completed)
    # The rank's report that it had finished is there, and must not be believed.
    assert [(each["outcome"], each["resumes"]) for each in run.status()["attempts"]] == [("lost", 0), ("completed", 6)]
    assert list(drive.glob("set-aside/*/attempts/1/checkpoints/00000012/manifest.json"))
    plan_removal(Journal.open(run.store), []).carry_out()
    assert not drive.exists()


def test_a_receipt_without_its_files_is_not_committed(supervisor, storage, drive, run_job, assert_undisturbed):
    storage.set({"who": "supervisor", "op": "write", "path": "00000003/manifest", "action": "hold"})
    process = supervisor(toy.job(pause=0.01))
    receipt = drive / "attempts/1/receipts/00000003-0.json"
    wait_for(receipt.exists)
    process.kill()
    process.wait()
    (drive / "attempts/1/checkpoints/00000003/model-0.safetensors").unlink()
    storage.set()
    run = run_job(toy.job())
    assert_undisturbed(run)
    assert not any("set aside" in text for text in run.status()["warnings"])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 40))])
def test_whichever_files_were_lost_the_same_command_ends_with_the_same_bits(seed, completed, drive, run_job):
    shutil.copytree(completed, drive)
    chance = random.Random(seed)
    for _ in range(2):
        share = chance.choice([0.03, 0.1, 0.4])
        for file in sorted(path for path in drive.rglob("*") if path.is_file()):
            if chance.random() < share:
                chance.choice([file.unlink, lambda file=file: file.write_bytes(b"")])()
        for claim in range(1, Journal.open(open_store(drive)).state.claim + 1):
            lease.leave(open_store(drive), claim)  # The process that held the run was this one.
        assert_ends_as(run_job(JOB), completed)


def test_a_run_whose_first_entry_was_lost_starts_again_and_a_users_folder_is_left(completed, drive, run_job):
    shutil.copytree(completed, drive, ignore=shutil.ignore_patterns("00000001.json"))
    (drive / "journal/diary.txt").write_text("mine")
    before = sorted(drive.rglob("*"))
    with pytest.raises(InputError, match="is not a run's folder"):
        run_job(JOB)
    assert sorted(drive.rglob("*")) == before
    (drive / "journal/diary.txt").unlink()
    assert_ends_as(run_job(JOB), completed)


def test_an_entry_from_before_a_recovery_is_not_taken_for_the_next_one(drive):
    store = open_store(drive)
    first = Journal.open(store)
    for text in ("kept", "never uploaded", "uploaded"):
        first.append(Warned(text, text))
    (drive / "journal/00000002.json").unlink()
    Journal.open(store).append(Warned("new", "new"))
    assert list(Journal.open(store).state.warnings) == ["kept", "new"]


def test_lost_exports_and_scored_rows_are_made_again_without_training(exported, model_job, drive, run_job):
    shutil.copytree(exported, drive)
    next(drive.glob("exports/_tries/*/model/model.safetensors")).unlink()
    (drive / "exports/model/tokenizer.json").write_bytes(b"")
    max(drive.glob("evals/held/*/rows/held.jsonl")).unlink()
    run = run_job(model_job)
    assert (run.state, len(run.status()["attempts"])) == ("completed", 1)
    assert verify(run.store) == [] and run.predictions("held")
    for name in ("model.safetensors", "tokenizer.json"):
        assert (drive / "exports/model" / name).read_bytes() == (exported / "exports/model" / name).read_bytes()


def test_a_named_folder_without_its_weights_is_not_offered(exported, drive, caplog):
    shutil.copytree(exported, drive)
    (drive / "exports/model/model.safetensors").unlink()
    published = str(next(drive.glob("exports/_tries/*/model")))
    assert path_to_show(str(drive), "model", published) == published
    (problem,) = verify(open_store(drive))
    assert "It lacks model.safetensors. To restore it, repeat outlast run" in problem
    assert "Waiting up to a minute" in caplog.text


def test_a_completed_run_whose_user_deleted_its_checkpoints_is_not_trained_again(exported, model_job, drive, run_job):
    shutil.copytree(exported, drive, ignore=shutil.ignore_patterns("checkpoints"))
    assert list(run_job(model_job).events()) == list(open_run(exported).events())


def test_a_live_run_on_another_machine_cannot_be_taken_over(completed, drive, run_job):
    journal = Journal.open(store := open_store(shutil.copytree(completed, drive)))
    state = journal.state
    claim = Claimed(state.run_id, state.holder, state.job, state.content, state.keys, {})
    journal.append(replace(claim, holder=state.holder | {"host": "far-away"}))
    refusal = in_background(lambda: run_job(JOB, take_over=True))
    wait_for(lambda: lease.renew(store, state.claim) or refusal.done())
    with pytest.raises(InputError, match=r"on far-away\. End it there first"):
        refusal.result()


@pytest.mark.parametrize("every", [7, 60, 250, 1000])
def test_a_checkpoint_that_has_had_time_to_be_uploaded_is_always_kept(every):
    state = RunState()
    state.apply(AttemptStarted(1, 1, 0), 0)
    for step in range(every, 5 * UPLOAD_SECONDS, every):
        state.apply(CheckpointCommitted(1, step, seconds=step), step)
        for checkpoint in state.checkpoints[:-1]:
            if checkpoint.step not in spare_steps(state):
                state.apply(CheckpointRetired(checkpoint.step), step)
        oldest = state.checkpoints[0].step
        assert len(state.checkpoints) <= 3 and step - oldest <= 2 * (UPLOAD_SECONDS + every)
        assert oldest == every or step - oldest >= UPLOAD_SECONDS


def test_a_deleted_checkpoint_takes_no_room_in_the_trash(drive, tmp_path):
    store = open_store(drive)
    store.write("checkpoint/weights", b"many bytes")
    os.link(drive / "checkpoint/weights", in_trash := tmp_path / "trash")
    store.delete("checkpoint")
    assert in_trash.read_bytes() == b"" and store.names() == []


def test_removing_a_run_with_a_torn_entry_says_what_is_wrong(completed, drive):
    shutil.copytree(completed, drive)
    entry_of(drive, "CheckpointCommitted", step=9).write_bytes(b"")
    lease.leave(open_store(drive), 1)
    with pytest.raises(InputError, match="did not reach the drive whole, so nothing was deleted"):
        plan_removal(Journal.open(open_store(drive)), [])
    (drive / "journal/00000001.json").unlink()
    with pytest.raises(InputError, match="first files did not reach the drive"):
        open_run(drive)


@pytest.mark.parametrize("fstype", ["fuse.drive", "fuse.sshfs"])
def test_the_disk_beneath_a_mount_that_has_gone_is_neither_read_nor_written(fstype, tmp_path, monkeypatch):
    mounted = [files._Mount(fstype, "rw")]
    monkeypatch.setattr(files, "_mount_of", lambda path: mounted[-1])
    store = open_store(tmp_path / "drive/run", patience_seconds=0)
    assert store.names() == []
    mounted.append(files._Mount("ext4", "rw"))
    for operation in (
        lambda: store.exists("file"),
        lambda: store.write("file", b""),
        lambda: store.create("file", b""),
        scratch_folder(store, "exports").__enter__,
    ):
        with pytest.raises(StorageError, match="mount"):
            operation()
    assert not (tmp_path / "drive").exists()

    mounted.pop()
    assert not store.exists("file")
    with pytest.raises(StorageError) if store.uploads_late else nullcontext():
        store.write("file", b"")


@pytest.mark.cluster
def test_an_export_can_be_read_before_it_has_been_uploaded(exported, tmp_path, request):
    drive = CloudDrive(tmp_path)
    request.addfinalizer(drive.disconnect)
    shutil.copytree(exported, drive.remote / "run")
    shutil.rmtree(drive.remote / "run/exports/model")
    drive.mount(upload_after="1h")
    store = open_store(drive.root / "run")
    link_exports(store, Journal.open(store).state)
    for file in (exported / "exports/model").iterdir():
        assert (drive.root / "run/exports/model" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.cluster
def test_a_dead_mount_ends_the_cell_and_the_same_process_continues(start_job, run_job, undisturbed, tmp_path, request):
    drive = CloudDrive(tmp_path)
    request.addfinalizer(drive.disconnect)
    folder = drive.root / "run"
    drive.mount()
    cell = start_job(toy.job(400, pause=0.03, every="10steps"), dir=folder)
    wait_for((folder / "attempts/1/checkpoints/00000100").exists)
    drive.kill()
    for command in (("status", folder), ("run", drive.root / "job.yaml")):
        done = outlast(*command)
        assert done.returncode and len(done.stderr.splitlines()) == 1, done.stderr
    drive.disconnect()
    with pytest.raises(StorageError, match="Mount it again"):
        cell.result(30)
    assert not list(drive.root.iterdir())
    drive.mount()
    run = run_job(toy.job(400, every="100steps"), dir=folder)
    assert run.state == "completed" and toy.weights(run) == undisturbed(400)[0]


@pytest.mark.cluster
def test_a_run_on_a_real_drive_outlasts_two_disconnects(supervisor, run_job, undisturbed, tmp_path, request):
    drive = CloudDrive(tmp_path)
    request.addfinalizer(drive.disconnect)
    folder = drive.root / "run"
    job = toy.job(400, pause=0.03, every="10steps", checkpoint={"keep_last": 1})
    drive.mount()
    process = supervisor(job, dir=folder)
    # Reading a file puts rclone's upload off, so the journal is not polled.
    wait_for((folder / "attempts/1/checkpoints/00000150").exists)
    status = open_run(folder).status()
    kill_together([psutil.Process(pid) for pid in (process.pid, *status["attempts"][-1]["pids"])])
    process.wait()
    drive.disconnect()
    drive.mount()
    assert open_run(folder).status()["saved_step"] < status["saved_step"], "nothing was lost"

    quick = toy.job(400, every="100steps", checkpoint={"keep_last": 1})
    run = run_job(quick, dir=folder)
    assert run.state == "completed" and run.status()["attempts"][1]["resumes"] > 0
    drive.disconnect()
    drive.mount()
    assert open_run(folder).state != "completed", "nothing was lost"
    for claim in (1, 2):
        lease.leave(open_store(folder), claim)  # The process that held the run was this one.
    run = run_job(quick, dir=folder)
    assert run.state == "completed" and toy.weights(run) == undisturbed(400)[0]
