"""A `generate` eval with a schema: reading the schema, scoring under it, and holding the job's rows to it."""

import json

import jsonschema
import pytest
from support.evals import answered, planned, scored, write_rows

from outlast.errors import InputError
from outlast.exports.decoding import scored_schema
from outlast.job.identity import work_key
from outlast.job.loader import read_job, validate_job
from outlast.job.resolved import ModelJob
from outlast.server.admission.job_checks import check_settings, run_id_of
from outlast.training.validation import evaluator_of

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "é"]}, "count": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["size", "count"],
    "additionalProperties": False,
}
REORDERED = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}


def rows(count=20, **answers):
    return [
        {"prompt": f"Order {n}", "completion": answers.get(f"row{n}", json.dumps({"size": "S", "count": n}))}
        for n in range(1, count + 1)
    ]


def job_with(**settings):
    return {"model": {"pretrained": "any"}, "evals": {"it": {"type": "generate", "prompts": ["Hi"], **settings}}}


def checked(model, data=None, **settings):
    sections = {"data": data} if data else {}
    plan = planned(model, evals={"it": {"type": "generate", "schema": SCHEMA, **settings}}, **sections)
    return evaluator_of(plan.job, tokenizer=plan.tokenizer).check(None, {})


@pytest.mark.parametrize(
    "content",
    [
        SCHEMA,
        {"name": "order", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}},
    ],
)
def test_a_file_beside_the_job_is_read_into_the_job(tmp_path, content):
    (tmp_path / "order.json").write_text(json.dumps(content, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "job.json").write_text(json.dumps(job_with(schema="order.json")))
    recorded = read_job(tmp_path / "job.json").model_dump(mode="json")
    assert json.dumps(recorded["evals"]["it"]["schema"]) == json.dumps(SCHEMA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "order.json: No such file"),
        ('{\n"type": object}', r"order.json:2: Expecting value"),
        ('{"size": "S"}', "no JSON schema"),
        ("[]", "a schema is a mapping"),
        ('{"type": "object", "type": "array"}', "'type' twice"),
    ],
)
def test_a_file_that_is_no_schema_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "order.json").write_text(text)
    with pytest.raises(InputError, match=f"evals.it.schema: .*{message}"):
        read_job(job_with(schema=str(tmp_path / "order.json")))


def test_labels_take_no_schema():
    with pytest.raises(InputError, match="match: label takes no schema"):
        read_job(job_with(schema=SCHEMA, match="label"))


def test_a_server_takes_a_schema_but_opens_no_path(tmp_path):
    check_settings(validate_job(job_with(schema=SCHEMA), {}))
    assert run_id_of(1, job_with(schema=SCHEMA), {}) != run_id_of(1, job_with(schema=REORDERED), {})
    (tmp_path / "order.json").write_text(json.dumps(SCHEMA))
    with pytest.raises(InputError, match="a schema is a mapping"):
        validate_job(job_with(schema=str(tmp_path / "order.json")), {})


def test_the_schema_and_its_order_are_in_the_key_of_an_eval(model):
    keys = set()
    for schema in (None, SCHEMA, REORDERED):
        plan = planned(model, evals=job_with(schema=schema)["evals"])
        digest = evaluator_of(plan.job, tokenizer=plan.tokenizer).prepare("it").digest
        keys.add(work_key("eval", "it", plan.job.evals["it"], digest))
    assert len(keys) == 3


def test_the_eval_that_chooses_the_checkpoint_gives_the_served_schema():
    free = {"type": "generate", "data": "a.jsonl", "match": "exact"}
    job = {"model": {"pretrained": "any"}, "data": {"train": "b.jsonl"}}
    job["evals"] = {"free": free, "held": free | {"schema": SCHEMA}}
    assert scored_schema(ModelJob.of(read_job(job))) is None
    assert scored_schema(ModelJob.of(read_job(job, "best.metric=held/accuracy"))) == SCHEMA


def test_a_random_model_gives_json_that_fits_or_is_reported_as_cut(tmp_path, model):
    path = write_rows(tmp_path / "rows.jsonl", rows(4))
    result = scored(model, type="generate", data=path, schema=SCHEMA)
    assert result.metrics["valid"] == result.metrics["finished"] == 1 and not result.notes
    for row in result.rows:
        jsonschema.validate(json.loads(row["prediction"]), SCHEMA)
    cut = scored(model, type="generate", data=path, schema=SCHEMA, max_new_tokens=5, samples=2)
    assert cut.metrics["valid"] == cut.metrics["finished"] == 0
    assert [note[:34] for note in cut.notes] == ["8 of 8 answers ran out of tokens, "]


def test_the_default_match_compares_values(tmp_path, model):
    path = write_rows(tmp_path / "rows.jsonl", rows(2))
    result = answered(model, ['{"size":"S","count":1}', '{"size":"S","count":7}'], data=path, schema=SCHEMA)
    assert (result.metrics["accuracy"], result.metrics["accuracy/size"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, r"at \$.type"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "null"}, "type": "object"}, "cannot be held"),
        ({"$ref": "other.json"}, "cannot be held"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, schema, message):
    with pytest.raises(InputError, match=f"evals.it.schema: .*{message}"):
        checked(model, prompts=["Hi"], schema=schema)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ('{"size": "S", "count": "2"}', r"at \$.count, '2' is not of type 'integer'"),
        ('{"size": "S"}', "'count' is a required property"),
        ("Two small ones.", "is not JSON"),
        ('{"count": 2, "size": "S"}', "'count' before 'size'"),
        ('```json\n{"size": "S", "count": 2}\n```', "code fence"),
        ('<think>Two.</think>{"size": "S", "count": 2}', "begins with reasoning"),
        (json.dumps({"size": "é", "count": 2}), "ensure_ascii=False"),
        ('{"size": "S", "count": 2e0}', "from 'e0}' on"),
    ],
)
def test_an_answer_that_the_model_could_not_give_is_an_error(tmp_path, model, answer, cause):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    data = {"train": write_rows(tmp_path / "train.jsonl", rows(row7=answer)), "chat_template": str(template)}
    with pytest.raises(InputError, match=f"train.jsonl:7: .*{cause}.* 1 of 20 answers"):
        checked(model, data | {"validation": 0.2}, match="none")


def test_answers_may_be_spaced_and_escaped_in_the_usual_ways(tmp_path, model):
    value = {"size": "é 😀 <|endoftext|> <|im_end|>", "count": 1}
    spellings = {"row1": json.dumps(value, indent=2) + "\n", "row2": json.dumps(value, ensure_ascii=False)}
    data = {"train": write_rows(tmp_path / "train.jsonl", rows(**spellings)), "validation": 0.2}
    free_text = SCHEMA | {"properties": SCHEMA["properties"] | {"size": {"type": "string"}}}
    assert checked(model, data, schema=free_text).warnings == []


def test_an_eval_with_its_own_rows_leaves_other_tasks_alone(tmp_path, model):
    prose = write_rows(tmp_path / "prose.jsonl", [{"prompt": f"Say {n}", "completion": "Hello."} for n in range(9)])
    own = write_rows(tmp_path / "own.jsonl", rows(2))
    orders = write_rows(tmp_path / "orders.jsonl", rows())
    assert checked(model, {"train": [prose, orders]}, prompts=["Hi"], max_new_tokens=9).warnings == []
    write_rows(tmp_path / "orders.jsonl", rows(row3='{"count": 2, "size": "S"}'))
    plan = planned(
        model, data={"train": [prose, orders]}, evals={"it": {"type": "generate", "schema": SCHEMA, "data": own}}
    )
    (warning,) = evaluator_of(plan.job, tokenizer=plan.tokenizer).check(None, {}).warnings
    assert "orders.jsonl:3: the answer has 'count' before 'size'" in warning
    with pytest.raises(InputError, match=r"prose.jsonl:1: .* 9 of 9 answers"):
        checked(model, {"train": [prose, orders], "validation": 0.2}, match="none")
    with pytest.raises(InputError, match=r"orders.jsonl:3: "):
        evaluator_of(planned(model, evals={"it": {"type": "generate", "schema": SCHEMA, "data": orders}}).job).check(
            None, {}
        )
