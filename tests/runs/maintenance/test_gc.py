"""What `gc` and `rm` may delete, and the folder under an export's name."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
from support.gated import gated_job
from support.models import tiny_model
from support.training import small_job, write_rows

from outlast import InputError
from outlast.job.loader import read_job
from outlast.runs.journal.entries import Queued, TryEnded, TryStarted
from outlast.runs.journal.journal import Journal
from outlast.runs.maintenance import export_links
from outlast.runs.maintenance.dependents import leave_notes
from outlast.runs.maintenance.export_links import link_exports, path_to_show
from outlast.runs.maintenance.gc import plan_collection, plan_removal
from outlast.runs.maintenance.verify import verify
from outlast.runs.views.reader import open_reader
from outlast.runs.views.status import published_exports
from outlast.storage.hashed_files import put_bytes
from outlast.storage.store import open_store
from outlast.supervisor.housekeeping import clean_run
from outlast.supervisor.start import start


@pytest.fixture(scope="module")
def trained(tmp_path_factory, spawner):
    """A run with checkpoints 1 and 2, an eval, and an hf export named `model`."""
    folder = tmp_path_factory.mktemp("trained")
    rows = write_rows(folder / "rows.jsonl", 8)
    job = small_job(
        tiny_model(folder / "base"),
        rows,
        train={"duration": "2steps"},
        checkpoint={"every": "1steps"},
        evals={"held": {"type": "loss", "data": str(rows), "baseline": False}},
        exports={"model": {}},
    )
    assert start(read_job(job), open_store(folder / "run"), spawner) == 0
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    """A copy of that run, with its hard links."""
    copy = shutil.copytree(trained, tmp_path / "runs/a")
    shutil.rmtree(copy / "exports/model")
    link_exports(open_store(copy), journal(copy).state)
    return copy


def journal(run):
    return Journal.open(open_store(run))


def own_copy(run):
    return run / published_exports(journal(run).state)["model"].path / "model"


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def steps_after_gc(opened, everything=False):
    plan_collection(opened, [], everything).carry_out()
    return [checkpoint.step for checkpoint in opened.state.stored]


def flip_a_byte(file):
    with file.open("r+b") as content:
        content.seek(-1, os.SEEK_END)
        last = content.read(1)[0]
        content.seek(-1, os.SEEK_END)
        content.write(bytes([last ^ 1]))


def publish_again(run, weights):
    """As a supervisor does, but for the named folder."""
    opened = journal(run)
    started = TryStarted(opened.state.tries + 1, opened.state.work("export", "model", 2))
    opened.append(started)
    names = ("model.safetensors", "README.md")
    files = {name: put_bytes(opened.store, f"{started.path}/model/{name}", weights) for name in names}
    opened.append(TryEnded(started.number, "completed", final=True, files=files))
    return opened.state


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"format": "hf"}, []),
        ({"format": "hf", "dtype": "fp32"}, []),
        ({"format": "adapter"}, []),
        ({"format": "hf", "dtype": "fp16"}, [2]),
        ({"format": "gguf", "quantization": "f16"}, [2]),
        *(({"format": name}, [2]) for name in ("gguf", "int8", "int4", "fp8", "w4a8")),
    ],
)
def test_gc_keeps_the_last_checkpoint_unless_its_export_is_unquantized(run, settings, kept):
    opened = journal(run)
    opened.state.job["exports"]["model"] = settings
    assert steps_after_gc(opened) == kept


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    "mishap",
    [
        shutil.rmtree,
        lambda folder: folder.rename(folder.with_name("elsewhere")),
        lambda folder: (folder / "config.json").unlink(),
        lambda folder: flip_a_byte(folder / "model.safetensors"),
    ],
)
def test_gc_keeps_the_last_checkpoint_if_its_export_is_not_really_there(run, mishap, is_named):
    mishap(run / "exports/model" if is_named else own_copy(run))
    assert steps_after_gc(journal(run)) == [2]
    assert "the only full weights of step 2 are gone" in plan_collection(journal(run), [], True).what
    assert steps_after_gc(journal(run), everything=True) == []


def test_gc_keeps_the_checkpoint_before_a_last_one_that_lacks_files(run):
    shutil.rmtree(run / "exports")
    (run / "attempts/1/checkpoints/00000002/model-0.safetensors").unlink()
    assert steps_after_gc(journal(run)) == [1, 2]


def test_gc_leaves_a_file_of_the_users_in_a_checkpoint(run):
    (run / "attempts/1/checkpoints/00000001/merged-1.safetensors").write_text("mine")
    assert steps_after_gc(journal(run)) == []
    assert contents(run / "attempts/1/checkpoints") == {"00000001/merged-1.safetensors": b"mine"}
    assert plan_collection(journal(run), [], True).report()["bytes"] == 0


def test_rm_leaves_nothing_of_a_run_that_holds_nothing_else(run):
    size = open_store(run).total_size()
    plan = plan_removal(journal(run), [])
    assert plan.report() == {"bytes": size, "what": "2 checkpoints, 1 export, its scores and its logs", "kept": []}
    plan.carry_out()
    assert not run.exists()


def test_rm_leaves_the_users_files_in_every_folder_of_the_run(run):
    size = open_store(run).total_size()
    folders = [run, *(path for path in run.rglob("*") if path.is_dir())]
    names = ("notes.json", "7/answers.jsonl", "tuned-1.safetensors")
    mine = {(folder / name).relative_to(run).as_posix(): b"mine" for folder in folders for name in names}
    mine |= {f"exports/backup/{name}": data for name, data in contents(run / "exports/model").items()}
    for name, data in mine.items():
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_bytes(data)
    plan = plan_removal(journal(run), [])
    assert plan.report()["bytes"] == size and "exports/backup" in plan.inventory.foreign_names()
    plan.carry_out()
    assert contents(run) == mine


def test_rm_leaves_an_exports_files_that_the_user_changed_and_follows_no_link(run, tmp_path):
    (run / "exports/model/README.md").unlink()
    (run / "exports/model/README.md").write_text("mine")
    flip_a_byte(run / "exports/model/model.safetensors")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/progress.json").write_text("mine")
    (run / "attempts/9").symlink_to(tmp_path / "outside")
    plan = plan_removal(journal(run), [])
    assert "exports/model/README.md, which the run did not write" in plan.report()["kept"]
    plan.carry_out()
    assert contents(run / "exports/model").keys() == {"README.md", "model.safetensors"}
    assert (run / "attempts/9/progress.json").read_text() == "mine"


@pytest.mark.parametrize("stored", ["format-1/built-in", "format-1/own-loop", "release-0.1.0/mixed"])
def test_rm_leaves_nothing_of_a_stored_run(tmp_path, stored):
    copy = shutil.copytree(Path(__file__).parents[2] / "fixtures" / stored, tmp_path / "run", symlinks=True)
    plan_removal(journal(copy), []).carry_out()
    assert not copy.exists()


def test_rm_knows_of_runs_elsewhere_that_need_it_until_they_are_gone(run, tmp_path, run_job, monkeypatch):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(own_copy(run))}))
    (tmp_path / "link").symlink_to(run)
    reader = run_job({"model": {"pretrained": tmp_path / "link"}, "exports": {"it": {}}}, dir=tmp_path / "far/away")
    monkeypatch.setenv("OUTLAST_CACHE", str(tmp_path / "another cache"))
    with pytest.raises(InputError, match=f"{reader.path} reads it as model.pretrained"):
        plan_removal(journal(run), [])
    plan_removal(journal(shutil.copytree(run, tmp_path / "copy")), []).carry_out()

    claim = journal(reader.path).state
    for number, job in enumerate(
        [
            {"train": {"teacher": str(run / "exports/model")}},
            {"model": {"pretrained": str(adapter)}},
            {"data": {"train": str(run / "evals/held/1/rows/held.jsonl")}},
        ]
    ):
        shutil.rmtree(tmp_path / "far")
        plan_removal(journal(run), [])
        other = open_store(tmp_path / f"far/{number}")
        leave_notes(other.url, job, None)
        Journal(other).append(Queued(claim.run_id, job, {}))
        with pytest.raises(InputError, match=f"{other.url} reads it as"):
            plan_removal(journal(run), [])

    other.write("journal/00000001.json", b"{")
    with pytest.raises(InputError, match="cannot be read, so nothing was deleted"):
        plan_removal(journal(run), [])
    shutil.rmtree(tmp_path / "far")
    plan_removal(journal(run), []).carry_out()
    assert not run.exists()


def test_gc_and_rm_wait_for_a_branch_elsewhere_to_copy_its_checkpoint(tmp_path, run_job):
    job = gated_job(tmp_path, 20, evals={})
    parent = run_job(job, dir=tmp_path / "runs/parent").path
    branch = run_job(gated_job(tmp_path, 21, evals={}), dir=tmp_path / "far/away", parent=f"{parent}@20").path
    plan_removal(journal(parent), [])
    for entry in sorted(Path(branch, "journal").iterdir())[1:]:
        entry.unlink()
    with pytest.raises(InputError, match="is a branch of it"):
        plan_removal(journal(parent), [])
    with pytest.raises(InputError, match="is a branch of it"):
        plan_collection(journal(parent), [], True)


def test_an_exports_named_folder_is_a_model_that_can_be_moved_away(trained, run, tmp_path):
    named = trained / "exports/model"
    assert not any(path.is_symlink() for path in (named, *named.iterdir()))
    assert contents(named) == contents(own_copy(trained))
    assert (named / "model.safetensors").samefile(own_copy(trained) / "model.safetensors")
    assert path_to_show(str(run), "model", str(own_copy(run))) == str(run / "exports/model")

    (run / "exports/model").rename(tmp_path / "kept")
    assert verify(open_store(run)) == []
    assert path_to_show(str(run), "model", str(own_copy(run))) == str(own_copy(run))
    plan_removal(journal(run), []).carry_out()
    assert contents(tmp_path / "kept") == contents(named)


def test_a_file_that_an_exports_named_folder_has_lost_comes_back_and_an_edited_one_stays(run):
    named = run / "exports/model"
    before = contents(named)
    (named / "tokenizer_config.json").unlink()
    (named / "config.json").unlink()
    (named / "config.json").write_bytes(b"mine")
    link_exports(open_store(run), Journal.open(open_store(run)).state)
    assert (named / "config.json").read_bytes() == b"mine" and contents(named).keys() == before.keys()


def test_a_download_over_a_moved_export_leaves_the_runs_copy_as_it_was(run, tmp_path):
    first = own_copy(run)
    before = contents(first)
    (run / "exports/model").rename(tmp_path / "kept")
    publish_again(run, b"new")
    open_reader(run).download("model", tmp_path / "kept")
    assert (tmp_path / "kept/model.safetensors").read_bytes() == b"new" and contents(first) == before


def test_a_symbolic_link_under_an_exports_name_is_never_shown_and_becomes_a_folder(run):
    named = run / "exports/model"
    shutil.rmtree(named)
    named.symlink_to(own_copy(run).relative_to(named.parent))
    assert verify(open_store(run)) == []
    assert path_to_show(str(run), "model", str(own_copy(run))) == str(own_copy(run))
    link_exports(open_store(run), journal(run).state)
    assert not named.is_symlink() and contents(named) == contents(own_copy(run))


def test_an_edited_file_in_the_named_folder_is_reported_and_stays(run):
    (run / "exports/model/README.md").unlink()
    (run / "exports/model/README.md").write_text("mine")
    link_exports(open_store(run), journal(run).state)
    assert (run / "exports/model/README.md").read_text() == "mine"
    [problem] = verify(open_store(run))
    assert "exports/model/README.md is missing, or differs" in problem


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_publishing_that_is_killed_shows_no_mixture_and_can_be_repeated(run, monkeypatch, renames):
    old, state, done = contents(run / "exports/model"), publish_again(run, b"new"), []
    rename = Path.rename

    def dying(path, target):
        if len(done) < renames:
            done.append(rename(path, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        link_exports(open_store(run), state)
    assert contents(run / "exports/model") == [old, {}, contents(own_copy(run))][renames]
    link_exports(open_store(run), state)
    assert contents(run / "exports/model") == contents(own_copy(run)) and verify(open_store(run)) == []


def test_a_replaced_supervisor_never_leaves_its_older_export_under_the_name(run, monkeypatch):
    store, stale = open_store(run), publish_again(run, b"older")
    stage = export_links._link_missing

    def paused(*arguments):
        stage(*arguments)
        monkeypatch.setattr(export_links, "_link_missing", stage)
        link_exports(store, publish_again(run, b"newer"))

    monkeypatch.setattr(export_links, "_link_missing", paused)
    for _ in range(2):
        link_exports(store, stale)
        assert (run / "exports/model/model.safetensors").read_bytes() == b"newer"


def test_a_retired_checkpoint_loses_only_the_runs_files_however_often_it_is_cleaned(run):
    (folder,) = run.glob("attempts/*/checkpoints/00000001")
    mine = {"notes.txt": b"mine", "tuned-0.safetensors": b"named like a rank's file"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    state = journal(run).state
    state.checkpoints = state.checkpoints[1:]
    for _ in range(2):
        clean_run(open_store(run), state)
    assert contents(folder) == mine | {"manifest.json": ANY}


def test_editing_an_exports_config_in_place_leaves_the_runs_copy_as_it_was(run):
    before = contents(own_copy(run))
    with (run / "exports/model/config.json").open("a") as config:
        config.write("\n")
    assert contents(own_copy(run)) == before


def test_large_weights_of_the_same_size_in_a_bucket_are_not_taken_for_the_runs(tmp_path):
    store = open_store(tmp_path)
    store.is_local = False
    stored = put_bytes(store, "model.safetensors", bytes(33 << 20))
    assert export_links.is_as_written(store, "model.safetensors", stored)
    flip_a_byte(tmp_path / "model.safetensors")
    assert not export_links.is_as_written(store, "model.safetensors", stored)
