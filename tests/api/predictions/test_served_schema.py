"""A run whose eval has a schema, from `predict`, `chat` and its export's card, once the schema's file is gone."""

import csv
import json

import pytest
from support.evals import lively_model, write_rows
from support.runs import write_job

import outlast
from outlast.api.predictions.unfinished_file import UnfinishedFile
from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.storage.store import open_store
from outlast.supervisor.start import start

SCHEMA = {
    "type": "object",
    "properties": {"size": {"const": "S"}, "count": {"const": 2}},
    "required": ["size", "count"],
    "additionalProperties": False,
}
ANSWER = {"size": "S", "count": 2}
ROWS = [{"prompt": f"Order {n}"} for n in range(3)]


@pytest.fixture(scope="module")
def project(tmp_path_factory, spawner):
    folder = tmp_path_factory.mktemp("schema")
    write_rows(folder / "train.jsonl", [{"prompt": f"Order {n}", "completion": json.dumps(ANSWER)} for n in range(12)])
    write_rows(folder / "new.jsonl", ROWS)
    (folder / "order.json").write_text(json.dumps(SCHEMA))
    job = {
        "model": {"pretrained": lively_model(folder / "base")},
        "data": {"train": "train.jsonl", "validation": 0.25},
        "train": {"duration": "2steps", "batch_size": 2, "precision": "fp32"},
        "evals": {"val": {"type": "generate", "schema": "order.json"}},
        "drift": False,
        "exports": {"model": {}},
    }
    start(read_job(write_job(folder, job)), open_store(folder / "run"), spawner, False, None)
    (folder / "order.json").unlink()
    return folder


@pytest.fixture
def run(project):
    return outlast.open(project / "run")


def test_what_was_scored_is_served(run):
    scored = run.predictions("val")
    served = run.predict([{"prompt": row["input"]} for row in scored])
    assert [row["prediction"] for row in served] == [row["prediction"] for row in scored]
    assert [(list(json.loads(row["prediction"]).items()), row["finished"]) for row in served] == [
        (list(ANSWER.items()), True)
    ] * 3
    assert json.loads(run.chat("Order 1", export="model")) == ANSWER


def test_the_schema_can_be_replaced_or_turned_off(run):
    assert json.loads(run.predict(ROWS, schema={"const": "yes"})[0]["prediction"]) == "yes"
    (free,) = run.predict(ROWS[:1], schema="none", max_new_tokens=4)
    assert list(free) == ["prompt", "prediction"] and "{" not in free["prediction"]
    assert run.chat("Order 0", schema="none", max_new_tokens=4) == free["prediction"]
    with pytest.raises(InputError, match="no JSON schema"):
        run.predict(ROWS, schema=ANSWER)


def test_a_cut_answer_is_marked_in_its_row(run):
    (row,) = run.predict([{"prompt": "Order 1", "finished": "mine"}], max_new_tokens=4)
    assert (row["finished"], row["prediction_finished"]) == ("mine", False)


def test_the_command_takes_a_schema_file(command, tmp_path):
    (tmp_path / "yes.json").write_text('{"const": "yes"}')
    command("predict", "run", "new.jsonl", "--to", tmp_path / "out.csv", "--schema", tmp_path / "yes.json")
    with (tmp_path / "out.csv").open() as file:
        assert [(row["prediction"].strip(), row["finished"]) for row in csv.DictReader(file)] == [('"yes"', "True")] * 3


def test_a_file_is_not_continued_under_another_schema(run, project, tmp_path, monkeypatch):
    def interrupt(_):
        raise RuntimeError("killed")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(UnfinishedFile, "finish", interrupt)
        run.predict(project / "new.jsonl", to=tmp_path / "out.jsonl")
    with pytest.raises(InputError):
        run.predict(project / "new.jsonl", to=tmp_path / "out.jsonl", schema={"const": "yes"})
    assert run.predict(project / "new.jsonl", to=tmp_path / "out.jsonl").rows == 3


def test_the_card_says_that_its_scores_need_the_schema(project):
    card = (project / "run/exports/model/README.md").read_text()
    assert "The answers of val were held to a JSON schema." in card
    assert json.dumps(SCHEMA, indent=2) in card and '- vllm: Add `"response_format"' in card
