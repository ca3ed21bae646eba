"""The schema that `init` infers from answers that are JSON objects."""

import json

import pytest
from support.evals import write_rows
from support.models import tiny_model

import outlast
from outlast.job.loader import read_job


@pytest.fixture
def starter_job(tmp_path):
    model = tiny_model(tmp_path / "tiny", "llama", hidden_size=64, num_hidden_layers=1)

    def write(answer_of):
        rows = [{"prompt": f"Order {n}.", "completion": answer_of(n)} for n in range(60)]
        outlast.init(write_rows(tmp_path / "rows.jsonl", rows), model=model, to=tmp_path / "job.yaml")
        return tmp_path / "job.yaml"

    return write


def test_the_schema_has_the_keys_of_the_answers_in_their_order(starter_job):
    def answer_of(n):
        gift = {"gift": True} if n == 50 else {}
        return json.dumps({"size": "S" if n % 2 else None, **gift, "items": [{"z": n / 2, "a": n}], "note": None})

    job = starter_job(answer_of)
    item = {
        "type": "object",
        "properties": {"z": {"type": "number"}, "a": {"type": "integer"}},
        "required": ["z", "a"],
        "additionalProperties": False,
    }
    properties = {
        "size": {"type": ["null", "string"]},
        "gift": {"type": "boolean"},
        "items": {"type": "array", "items": item},
        "note": {},
    }
    expected = item | {"properties": properties, "required": ["size", "items", "note"]}
    assert "schema: job.schema.json" in job.read_text()
    assert json.dumps(read_job(job).evals["answers"].schema) == json.dumps(expected)


@pytest.mark.parametrize(
    ("answer_of", "reason"),
    [
        (lambda n: json.dumps({"b": n, "a": 1} if n == 4 else {"a": 1, "b": n}), "jsonl:5: the answer has 'b' before"),
        (lambda n: json.dumps([n]), "jsonl:1: the answer is not a bare JSON object"),
        (lambda n: json.dumps({f"a{n}": 1, f"b{n}": 2}), "over 100 different keys"),
    ],
)
def test_without_a_schema_that_suits_every_answer_the_comment_says_why(starter_job, answer_of, reason):
    job = starter_job(answer_of)
    assert read_job(job).evals["answers"].schema is None
    assert reason in job.read_text().partition("No schema: ")[2]
    assert not job.with_suffix(".schema.json").exists()
