"""Runs as 0.1.0 and 0.2.0 stored them. Never edit a fixture: a change that breaks one breaks users' runs."""

import json
import shutil
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.evals import write_rows
from support.families import save_tiny
from support.jobs import data_of, spec_of
from support.service import Server
from support.training import plan_of

import outlast
from outlast.api.models import export_writer
from outlast.api.models.export_writer import export_model
from outlast.api.models.run_models import model_at
from outlast.data.sampling.batches import Batch
from outlast.data.sampling.training_data import load_data
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.job.recorded import as_continued
from outlast.job.settings.evals import Export
from outlast.job.settings.job import Job
from outlast.migration.models import with_recorded_model
from outlast.migration.recorded_values import migrated, with_recorded_values
from outlast.models.chat.tokenizer import load_tokenizer
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.state import RunState
from outlast.runs.maintenance.gc import plan_collection
from outlast.runs.maintenance.verify import verify
from outlast.server.queue import accounts
from outlast.storage.store import open_store
from outlast.training.planning.plan import plan_training
from outlast.workers.model_set_up import prepare_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "release-0.2.0/released.json").read_text())
"""The lines that each run held out, and for some the losses that 0.2.0 gave when it was left to finish."""


@pytest.fixture
def stored(tmp_path):
    ignored = shutil.ignore_patterns("lab")
    return shutil.copytree(FIXTURES / "release-0.2.0", tmp_path / "copy", symlinks=True, ignore=ignored)


@pytest.fixture
def in_place():
    """The inputs where the runs recorded them, for commands that take no job file."""
    link = Path(f"/tmp/outlast-0.2.0-{uuid.uuid4().hex}")
    link.symlink_to(FIXTURES / "release-0.2.0")
    link.replace("/tmp/outlast-0.2.0")


@pytest.fixture
def finish(stored, run_job):
    def finish(name):
        run = outlast.open(stored / name)
        before = run.status()
        assert verify(open_store(run.path)) == [] and before["state"] == "stopped"
        status = run_job(stored / f"{name}.yaml", dir=run.path).status()
        assert (status["state"], status["attempts"][-1]["resumes"]) == ("completed", before["step"]), status["message"]
        assert verify(open_store(run.path)) == [] and [each["name"] for each in status["exports"]] == ["model"]
        return run

    return finish


def lines(examples):
    return [sorted(number for _, number in part.rows()) for part in examples.parts]


def data_of_run(run):
    return plan_training(Job.model_validate(run.settings)).data


@pytest.mark.parametrize("name", ["lora", "dpo", "rewards"])
def test_a_run_whose_rows_are_the_same_ends_as_its_release_would_have(name, finish):
    run = finish(name)
    assert [row["tokens"] for row in run.metrics()] == RELEASED[name]["tokens"]
    assert [row["loss"] for row in run.metrics()] == pytest.approx(RELEASED[name]["losses"], abs=1e-3)
    assert lines(data_of_run(run).validation) == RELEASED[name]["held-out lines"]
    assert not any("earlier release" in warning for warning in run.status()["warnings"])


def test_a_run_with_cut_answers_and_repeated_rows_goes_on_under_todays_rules_and_says_so(finish, stored):
    run = finish("chats")
    rows, scores = (warning for warning in run.status()["warnings"] if "earlier release" in warning)
    assert "its rows differ" in rows and "its held-out rows differ" in scores
    data = data_of_run(run)
    (scored,), (trained,), (withheld,) = lines(data.validation), lines(data.train), RELEASED["chats"]["held-out lines"]
    assert set(scored) < set(withheld) and not set(withheld) & set(trained)
    file = [None, *(stored / "chats.jsonl").read_text().splitlines()]
    assert not {file[line] for line in scored} & {file[line] for line in trained}
    assert all(row.tokens[-1] == 256 for (row,) in data.train)
    # The best checkpoint is chosen among scores of the same rows.
    evals = [each for each in run.status()["evals"] if each["state"] == "completed"]
    assert {len(run.predictions("val", each["step"])) for each in evals} == {len(scored)}
    assert min(each["step"] for each in evals if each["step"]) <= 6


def test_a_run_stops_learning_disliked_answers_and_holds_out_none_that_it_trained_on(finish):
    run = finish("thumbs")
    assert "its rows differ" in run.status()["warnings"][0]
    data = data_of_run(run)
    (withheld,) = RELEASED["thumbs"]["held-out lines"]
    liked = [line for line in range(1, 31) if (line - 1) % 3]
    assert lines(data.validation) == [[line for line in withheld if line in liked]]
    assert lines(data.train) == [[line for line in liked if line not in withheld]]
    assert [row["epoch"] for row in run.metrics()][5:][:: len(list(run.metrics())) - 6] == [0.5, 1]


def test_columns_that_a_release_passed_over_are_still_passed_over(stored):
    state = outlast.open(stored / "thumbs").read_state()
    rows = [json.loads(line) for line in (stored / "thumbs.jsonl").read_text().splitlines()]
    write_rows(stored / "thumbs.jsonl", [row | {"image": "a.png", "weight": 2} for row in rows])
    ignoring = read_job(stored / "thumbs.yaml", ["data.ignore=[image, weight]"])
    state.content["data.train"] = plan_training(ignoring).content["data.train"]
    with pytest.raises(InputError, match=r"data\.ignore"):
        plan_training(read_job(stored / "thumbs.yaml"))

    plan = plan_training(with_recorded_values(as_continued(read_job(stored / "thumbs.yaml"), state.job), state))
    assert sorted(plan.job.data.ignore) == ["image", "weight"]
    found = migrated(state, plan)
    assert found.job["data"]["ignore"] == plan.job.data.ignore and "still passed over" in found.warnings[-1]
    assert as_continued(read_job(stored / "thumbs.yaml"), plan.job.model_dump()).data.ignore == plan.job.data.ignore


def test_a_branch_goes_on_without_its_parent(finish, stored):
    shutil.rmtree(stored / "finished")
    run = finish("branch")
    for scored, withheld in zip(lines(data_of_run(run).validation), RELEASED["branch"]["held-out lines"], strict=True):
        assert set(scored) <= set(withheld)
    assert run.status()["step"] == 24


def test_a_finished_run_opens_whole_and_exports_with_scores_on_its_own_rows(
    stored, in_place, tmp_path, spawner, monkeypatch
):
    never_closed = SimpleNamespace(spawn=spawner.spawn, environment_for=spawner.environment_for, close=lambda: None)
    monkeypatch.setattr(export_writer, "Spawner", lambda job: never_closed)
    run = outlast.open(stored / "finished")
    assert verify(open_store(run.path)) == [] and len(list(run.metrics())) == 12
    assert len(run.predictions("say", export="model")) == len(run.predictions("val")) == 6
    with model_at(run, None) as model:
        assert lines(plan_training(model.job).data.validation) == RELEASED["finished"]["held-out lines"]
        known = run.read_state().scores(12)
        scores, reference = export_model(model, run.path, Export(dtype="fp32"), tmp_path / "out", known, True, print)
    assert scores["val"]["metrics"] == pytest.approx(known["val"]["metrics"], rel=1e-4)
    assert scores["say"]["metrics"] == reference["say"]["metrics"] and (tmp_path / "out/model.safetensors").exists()


def test_a_released_run_is_compared_and_audited_though_its_rows_have_no_keys(stored, in_place, run_job):
    new = run_job(stored / "finished.yaml", "data.validation=0.5", "train.duration=1steps", "exports={}")
    held_out = set(RELEASED["finished"]["held-out lines"][0])
    in_both = held_out & {row["line"] for row in new.predictions("say")}
    (compared,) = outlast.diff(stored / "finished", new, eval="say").evals
    assert in_both and {pair.a["line"] for pair in compared.all_pairs} == in_both
    assert {row["line"] for row in outlast.audit(stored / "finished", limit=1000) if row["held_out"]} == held_out


def test_a_finished_runs_export_is_written_again_unless_its_checkpoints_were_freed(stored, run_job):
    freed = shutil.copytree(stored / "finished", stored / "freed", symlinks=True)
    plan_collection(Journal.open(open_store(freed)), [], True).carry_out()
    for folder, is_new in ((freed, False), (stored / "finished", True)):
        (before,) = outlast.open(folder).status()["exports"]
        status = run_job(stored / "finished.yaml", dir=folder).status()
        assert status["state"] == "completed" and (status["exports"][0]["path"] != before["path"]) == is_new
        assert Path(before["path"], "model.safetensors").exists()


def test_an_export_that_was_rounded_to_the_nearest_does_not_stand_in_for_its_checkpoint(stored):
    journal = Journal.open(open_store(stored / "finished"))
    assert "small update" not in str(plan_collection(journal, [], False).report())
    journal.state.facts["precision"] = "bf16"
    assert "small update" in str(plan_collection(journal, [], False).report())


def test_a_run_that_starts_from_a_released_one_holds_out_none_of_its_training_rows(stored):
    job = {"model": {"pretrained": str(stored / "finished")}}
    data = plan_of(job | {"data": {"train": str(stored / "sums.jsonl"), "validation": 0.5}}).data
    assert lines(data.validation) == RELEASED["finished"]["held-out lines"]


def test_no_share_is_held_out_after_a_released_run_whose_rows_cannot_be_found(stored, tmp_path, monkeypatch):
    (stored / "sums.jsonl").rename(tmp_path / "mine.jsonl")
    with (tmp_path / "mine.jsonl").open("a") as file:
        file.write("\n")
    # Another test may have put the files back where the run recorded them.
    monkeypatch.setattr("outlast.migration.rows._possible_paths", lambda *_: [])
    job = read_job({"model": {"pretrained": str(stored / "finished")}, "data": {"train": str(tmp_path / "mine.jsonl")}})
    with pytest.raises(InputError, match="has no record of the rows that it trained on"):
        prepare_model(job.changed(data={"validation": 0.5}), None, None)
    assert prepare_model(job.changed(data={"validation": 0.0}), None, None)[1].data.validation is None


def test_a_servers_folder_opens_and_its_unfinished_runs_reach_their_end(tmp_path, shared_template):
    lab = shutil.copytree(FIXTURES / "release-0.2.0/lab", tmp_path / "lab", symlinks=True)
    history = {entry["name"]: entry for entry in RELEASED["lab"]["history"]}
    with closing(Server(lab, None, "--slots", "2")) as server:
        accounts.revoke(server.engine, "member")  # Only the hash of its key was kept.
        member = server.user("member", "1h")
        assert [(it["run"], it["state"]) for it in member.queue(all=True)] == [
            (it["run"], it["state"]) for it in history.values()
        ]
        assert member.account()["charged_seconds"] == RELEASED["lab"]["account"]["charged_seconds"]
        member.open(history["finished"]["run"]).download("model", tmp_path / "model")
        half, queued = (member.open(history[name]["run"]) for name in ("half", "queued"))
        half.requeue()
        queued.requeue()
        assert [run.wait(600)["state"] for run in (half, queued)] == ["completed", "completed"]
        assert half.status()["attempts"][-1]["resumes"] == RELEASED["lab"]["half step"]
    assert [verify(open_store(folder)) for folder in (lab / "runs").iterdir()] == [[], [], []]


OTHER_WEIGHTS = ("evals={}", "best=null", "exports={}", "data.train.0.weight=1", "data.train.1.weight=3")


def test_a_new_branch_of_a_run_of_the_first_release_goes_on_to_its_unseen_rows(tmp_path, run_job):
    """The parent took 16 examples of two weighted sources. Its files have moved since."""
    released = shutil.copytree(FIXTURES / "release-0.1.0", tmp_path / "old", ignore=shutil.ignore_patterns("lab"))
    run = run_job(released / "mixed.yaml", *OTHER_WEIGHTS, "train.duration=10steps", parent=str(released / "mixed"))
    job = read_job(released / "mixed.yaml").changed(data={"split": Job.model_validate(run.settings).data.split})
    data = load_data(data_of(job), load_tokenizer(spec_of(job)))
    repeats, counts = ([i for i in data.indices(16, 64) if data.train.locate(i)[0] == source] for source in (0, 1))
    (before,) = (row["tokens"] for row in outlast.open(released / "mixed").metrics() if row["step"] == 8)
    assert list(run.metrics())[-1]["tokens"] - before == Batch.of(data.train, repeats[:1] + counts[:3]).tokens
    assert run.status()["warnings"] == []


@pytest.mark.parametrize(("kind", "is_recorded"), [("llama", False), ("qwen3_moe", True)])
def test_adapters_of_the_first_release_keep_their_layers(kind, is_recorded, tmp_path):
    """It did not adapt experts, and today's default does."""
    job = read_job({"model": {"pretrained": str(save_tiny(tmp_path / "model", kind)), "lora": {}}})
    job = with_recorded_model(job, RunState(unmigrated={"model": 1, "data": 1}))
    assert bool(job.model.lora.layers) == is_recorded
    sizes = plan_training(job).sizes
    assert sizes.adapted_expert_parameters == 0 < sizes.trained_parameters
