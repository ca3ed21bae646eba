"""OpenAI's fine-tuning jobs, as JSON, become jobs that end in a scored model."""

import json

import pytest
from support.evals import write_rows
from support.models import tiny_model

import outlast
from outlast.errors import InputError

REQUEST = {"model": "gpt-4o-mini-2024-07-18", "training_file": "file-abc123"}
FILLED_IN = {"model": "org/open", "train_path": "train.jsonl"}
EQUALITY = {
    "type": "string_check",
    "name": "right",
    "operation": "eq",
    "input": "{{sample.output_text}}",
    "reference": "{{ item.solution }}",
}


def method(kind, grader=None, **hyperparameters):
    settings = {"hyperparameters": hyperparameters} | ({"grader": grader} if grader else {})
    return {"method": {"type": kind, kind: settings}}


@pytest.fixture
def imported(tmp_path):
    def imported(body, **values):
        (tmp_path / "request.json").write_text(json.dumps(REQUEST | body, indent="\t"))
        return outlast.import_job(tmp_path / "request.json", set=values)

    return imported


def test_a_request_carries_over_and_lists_what_does_not(imported):
    wandb = {"project": "support", "entity": "acme", "tags": ["nightly"]}
    body = method("supervised", n_epochs=2, batch_size=4, learning_rate_multiplier=1.8) | {
        "suffix": "tickets",
        "seed": 42,
        "validation_file": "file-def456",
        "integrations": [{"type": "wandb", "wandb": wandb}],
        "metadata": {"team": "support \U0001f600"},
    }
    found = imported(body, **FILLED_IN, validation_path="held.jsonl", match="label")
    assert found.job == {
        "name": "tickets",
        "seed": 42,
        "model": {"pretrained": "org/open", "lora": {"rank": 8}},
        "data": {"train": "train.jsonl", "validation": "held.jsonl"},
        "train": {"objective": "next_token", "duration": "2epochs", "batch_size": 4, "lr_multiplier": 1.8},
        "evals": {"answers": {"type": "generate", "match": "label"}},
        "exports": {"model": {"format": "hf"}},
        "trackers": {"wandb": {"project": "support", "entity": "acme"}},
    }
    left_over = found.text.partition("Not carried over")[2].splitlines()[1:]
    assert [line.split()[1] for line in left_over] == ["integrations.0.wandb.tags:", "metadata.team:"]
    assert not found.warnings


def test_a_hosted_model_and_uploaded_files_are_left_for_the_user_to_fill_in(imported):
    found = imported({"validation_file": "file-def456"})
    assert found.job["model"]["pretrained"] == "{{model}}"
    assert found.job["data"] == {"train": "{{train_path}}", "validation": "{{validation_path}}"}
    for name in ("gpt-4o-mini-2024-07-18 runs only at OpenAI", "file-abc123 is the id", "file-def456 is the id"):
        assert name in found.text and any(name in warning for warning in found.warnings)
    assert imported({"model": "ft:gpt-4.1:acme::x1"}).job["model"]["pretrained"] == "{{model}}"
    with pytest.raises(InputError, match="runs only at OpenAI"):
        imported({}, model="gpt-4o")


def test_an_open_model_and_a_path_are_kept(imported):
    found = imported({"model": "openai/gpt-oss-20b", "training_file": "file-1.jsonl"})
    assert (found.job["model"]["pretrained"], found.job["data"]["train"]) == ("openai/gpt-oss-20b", "file-1.jsonl")
    assert not found.warnings


def test_a_job_object_of_the_real_client_leaves_nothing_over(imported):
    types = pytest.importorskip("openai.types.fine_tuning")
    numbers = {"n_epochs": 3, "batch_size": 1, "learning_rate_multiplier": 2.0}
    outcome = {"id": "ftjob-1", "object": "fine_tuning.job", "organization_id": "org-1", "status": "succeeded"}
    outcome |= {"created_at": 1, "result_files": ["file-r"], "seed": 7, "user_provided_suffix": "mine"}
    job = types.FineTuningJob(**REQUEST, **outcome, **method("supervised", **numbers), hyperparameters=numbers)
    found = imported(job.model_dump(mode="json"), **FILLED_IN)
    assert found.job["train"] == {"objective": "next_token", "duration": "3epochs", "batch_size": 1, "lr_multiplier": 2}
    assert (found.job["name"], found.job["seed"]) == ("mine", 7)
    assert "Not carried over" not in found.text


def test_auto_is_our_default_and_the_method_comes_before_the_older_section(imported):
    automatic = imported(method("dpo", n_epochs="auto", batch_size="auto", beta="auto"))
    assert automatic.job["train"] == {"objective": "dpo"} and "Not carried over" not in automatic.text
    assert imported({"hyperparameters": {"n_epochs": 4}}).job["train"]["duration"] == "4epochs"
    both = imported(method("dpo", n_epochs=2, beta=0.3) | {"hyperparameters": {"n_epochs": 4}})
    assert both.job["train"] == {"objective": "dpo", "duration": "2epochs", "beta": 0.3}
    assert "hyperparameters.n_epochs: 4  (the method's own" in both.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (method("kto"), r"request.json:\d+: method.type must be one of"),
        ({"method": {"type": "supervised", "dpo": {"hyperparameters": {"beta": 1}}}}, "method.type is supervised"),
        (method("supervised", n_epochs=0), "n_epochs must be above 0"),
        (method("supervised", batch_size="large"), "batch_size must be a whole number"),
        ({"training_file": None}, "training_file is empty"),
        (method("reinforcement"), "grader has no equal here"),
        (method("reinforcement", {"type": "python", "source": "def grade(): ..."}), "its type is 'python'"),
        (method("reinforcement", EQUALITY | {"operation": "like"}), "grader has no equal here"),
        (method("reinforcement", EQUALITY | {"input": "{{sample.output_json.a}}"}), "grader has no equal here"),
    ],
)
def test_what_has_no_equal_is_refused(imported, body, message):
    with pytest.raises(InputError, match=message):
        imported(body)


@pytest.fixture
def finished(imported, run_job, tmp_path):
    def finished(body, rows, *overrides, **values):
        model = tiny_model(tmp_path / "base", hidden_size=32, max_position_embeddings=8192)
        found = imported(body, model=model, train_path=write_rows(tmp_path / "train.jsonl", rows), **values)
        (tmp_path / "job.yaml").write_text(found.text)
        status = run_job(tmp_path / "job.yaml", "drift=false", *overrides).status()
        assert status["state"] == "completed", status["message"]
        (export,) = status["exports"]
        return status["settings"]["train"], export["metrics"]

    return finished


def first_rows(path, count):
    return [json.loads(line) for line in path.read_text().splitlines()[:count]]


def test_a_supervised_job_ends_in_a_scored_export_at_a_multiple_of_the_default_rate(finished, real_data):
    rows = first_rows(real_data / "finetune/openai_messages_gsm8k.jsonl", 10)
    body = method("supervised", n_epochs=1, batch_size=4, learning_rate_multiplier=0.5)
    train, metrics = finished(body, rows, "evals.answers.max_new_tokens=4", match="last_number")
    assert train["lr"] == pytest.approx(0.5 * 3e-4 * (2048 / 32) ** 0.5)
    assert {"val/loss", "answers/accuracy"} <= metrics.keys()


@pytest.mark.parametrize(
    ("kind", "file", "metric"),
    [
        ("dpo", "preference_openai_dpo_orca_200", "val/reward_accuracy"),
        ("supervised", "openai_tool_calls_stock", "val/loss"),
    ],
)
def test_preferences_and_tool_calls_end_in_a_scored_export(finished, real_data, kind, file, metric):
    rows = first_rows(real_data / f"finetune/{file}.jsonl", 6)
    _, metrics = finished(method(kind, n_epochs=1), rows, "evals.answers.max_new_tokens=4")
    assert {metric, "answers/finished"} <= metrics.keys()


def test_a_grader_of_equality_becomes_a_reward_on_its_column(finished):
    rows = [{"messages": [{"role": "user", "content": f"Say {n}"}], "solution": "a"} for n in range(12)]
    body = method("reinforcement", EQUALITY, n_epochs=1, eval_interval=1, reasoning_effort="default")
    # A model of random weights needs this many tries to write the one right byte.
    train, metrics = finished(body, rows, "train.max_new_tokens=1", "train.generations=128")
    assert train["objective"] == "grpo" and "val/reward/exact" in metrics
