"""`outlast update`: new rows make a new run, which learns the old rows too and keeps the old held-out rows."""

import json
from dataclasses import replace
from pathlib import Path

import pandas
import pytest
from support.commands import Notes
from support.models import tiny_model
from support.training import small_job

import outlast
from outlast.api.update import updating
from outlast.api.update.new_rows import job_with_new_rows
from outlast.data.sampling import ancestry
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.storage import cache
from outlast.storage.store import open_store
from outlast.supervisor.start import start
from outlast.workers.model_set_up import prepare_model


def tickets(numbers, labels=("card", "loan")):
    return [{"prompt": f"ticket {number}:", "completion": labels[number % len(labels)]} for number in numbers]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return tmp_path_factory.mktemp("update")


@pytest.fixture(scope="module")
def finished(project, spawner):
    job = small_job(
        tiny_model(project / "model"),
        write(project / "rows.jsonl", tickets(range(40))),
        name="tickets",
        data={"validation": 0.1, "test": 0.2, "stratify": True},
        train={"duration": "2steps"},
        evals={"val": {"baseline": False}, "answers": {"type": "generate", "match": "label", "max_new_tokens": 5}},
    )
    start(read_job(job), open_store(project / "runs/tickets"), spawner)
    return outlast.open(project / "runs/tickets")


@pytest.fixture
def old(finished, project):
    """The finished run, whose file is as it was."""
    write(project / "rows.jsonl", tickets(range(40)))
    return finished


def held_out(run_or_data, name):
    if isinstance(run_or_data, outlast.Run):
        return {row["input"] for row in run_or_data.predictions({"test": "test_answers"}.get(name, "answers"))}
    return {bytes(row.tokens[: row.loss_mask.argmax()].tolist()).decode() for (row,) in getattr(run_or_data, name)}


def planned(old, *paths, overrides=()):
    """The plan of an update's run, and the notes on it."""
    notes = []
    job = job_with_new_rows(old, read_job(old.settings, overrides), list(paths), notes.append)
    return prepare_model(read_job(job.model_dump(mode="json")), None, None)[1], " ".join(notes)


def assert_keeps_every_old_row_in_its_part(old, data):
    for name in ("validation", "test"):
        assert held_out(old, name) <= held_out(data, name)
    trained = {row["prompt"] for row in tickets(range(40))} - held_out(old, "validation") - held_out(old, "test")
    assert len(trained) == 28 and trained <= held_out(data, "train")


def test_the_command_makes_a_new_run_compares_it_and_leaves_the_old_one_whole(old, project, command, shared_template):
    def files():
        return {path: path.read_bytes() for path in Path(old.path).rglob("*") if path.is_file()}

    before = files()
    write(project / "rows.jsonl", tickets(range(40)) + tickets(range(40, 60), ["fraud"]))
    assert "outlast update" in command("run", "tickets", status=2)
    printed = command("update", "tickets")
    assert "Held out: 4 old and 2 new validation rows, 8 old and 4 new test rows." in command.printed.err
    new = outlast.open("tickets-v2")
    assert held_out(old, "test") < held_out(new, "test")
    assert [row["answer"] for row in new.predictions("test_answers")].count("fraud") == 4
    summary = printed.partition("completed at step 2 of 2\n\n")[2].partition("\nNext:")[0].splitlines()
    assert summary[0].startswith("Accuracy on 12 test rows: ") and len(summary) < 20
    for finding in ("TF-IDF", "shown the labels", "the best baseline", "Calibration error", "Most often mistaken"):
        assert finding in "".join(summary)
    assert "recall/fraud" not in command("status", "tickets-v2")
    assert "test_answers/recall/fraud" in command("status", "tickets-v2", "--all")
    comparison = printed.partition("Old against new")[2]
    assert next(line for line in comparison.splitlines() if line.startswith("test_answers/accuracy")).split()[1] == "12"
    assert files() == before
    entries = new.read_state().entries
    again = outlast.update(old, display=Notes())
    assert again.run.read_state().entries == entries and again.diff.metrics["test/loss"]["rows"] == 12


@pytest.mark.parametrize("way", ["new file", "whole table again", "shuffled in", "on the old model"])
def test_old_rows_keep_their_parts_however_the_new_ones_arrive(old, project, way):
    new_rows = tickets(range(40, 60), ["a much longer label"])
    all_rows = sorted(tickets(range(40)) + new_rows, key=lambda row: row["prompt"][::-1])
    if way == "shuffled in":
        plan, _ = planned(old, write(project / "rows.jsonl", all_rows))
    else:
        overrides = {"model.pretrained": str(project / "runs/tickets/model")} if way == "on the old model" else {}
        if overrides:
            tiny_model(overrides["model.pretrained"])
        path = write(project / "new.jsonl", all_rows if way == "whole table again" else new_rows)
        plan, _ = planned(old, path, overrides=overrides)
    assert_keeps_every_old_row_in_its_part(old, plan.data)
    assert (len(plan.data.train), len(plan.data.validation), len(plan.data.test)) == (42, 6, 12)
    assert plan.job.evals["test_answers"].max_new_tokens > len("a much longer label")


def test_a_smaller_share_gives_no_held_out_row_to_training(old, project):
    plan, _ = planned(old, write(project / "new.jsonl", tickets(range(40, 60))), overrides="data.test=0.01")
    assert_keeps_every_old_row_in_its_part(old, plan.data)


def test_a_run_that_stored_no_hashes_of_its_held_out_rows_keeps_them_too(old, project, monkeypatch):
    read = ancestry._read_record
    monkeypatch.setattr(ancestry, "_read_record", lambda *given: replace(read(*given), validated=read(*given).keys[:0]))
    plan, _ = planned(old, write(project / "rows.jsonl", tickets(range(100))))
    assert_keeps_every_old_row_in_its_part(old, plan.data)


def test_an_update_refuses_to_forget_old_rows_or_to_add_none(old, project):
    with pytest.raises(InputError, match="are as they were"):
        planned(old, str(project / "rows.jsonl"))
    _, notes = planned(old, write(project / "new.jsonl", tickets(range(38, 50))))
    assert "repeat the prompts of 2 rows" in notes
    write(project / "rows.jsonl", tickets(range(40, 60)))
    with pytest.raises(InputError, match="no longer have 28 of the 28 examples"):
        planned(old)


def test_a_frame_of_new_rows_is_added_as_a_source(old, monkeypatch):
    def run_job(job, **_):
        raise InputError(" ".join(source["path"] for source in job["data"]["train"]))

    monkeypatch.setattr(updating, "run_job", run_job)
    with pytest.raises(InputError, match=r"rows\.jsonl stored://"):
        outlast.update(old, pandas.DataFrame(tickets(range(40, 60))), display=Notes())


def test_the_old_model_is_never_scored_on_its_training_rows_once_its_file_has_grown(old, project, monkeypatch):
    model = tiny_model(project / "runs/tickets/model")
    write(project / "rows.jsonl", tickets(range(60)))
    job = old.settings | {"data": old.settings["data"] | {"split": None}}
    scored = outlast.evaluate(job, model=model, display=Notes()).predictions["test_answers"]
    old_rows = {row["input"] for row in scored if row["line"] <= 40}
    assert len(scored) == 12 and old_rows == held_out(old, "test")

    monkeypatch.setattr(cache, "load_json", lambda *_: None)  # as on a machine that has no copy of the run's rows
    with pytest.raises(InputError, match="held out of its training files, which have changed"):
        old.export(format="hf", to=project / "exported", display=Notes())
