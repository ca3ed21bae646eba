import json

import pytest
import torch
from support.models import tiny_model
from support.training import plan_of, small_job, write_rows

from outlast.devices.hardware import choose_precision, peak_flops
from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.training.planning.plan import plan_training


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", 100)


def test_a_model_and_a_file_are_enough_and_the_plan_of_a_plan_is_the_same(model, rows):
    plan = plan_of({"model": {"pretrained": str(model)}, "data": {"train": rows}})
    train = plan.job.train
    assert (train.objective, str(train.duration), train.batch_size) == ("next_token", "3epochs", 4)
    assert (plan.job.data.seq_len, list(plan.job.evals)) == (2048, ["val"])
    assert plan.facts["steps"] == -(-3 * len(plan.data.train) // 4)
    stored = Job.model_validate(json.loads(plan.job.model_dump_json()))
    again = plan_training(stored)
    assert (again.job.model_dump(), again.content, again.facts) == (plan.job.model_dump(), plan.content, plan.facts)


def test_the_default_rate_follows_the_objective_and_what_is_trained(model, rows, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", 10, pairs=True)
    plans = [plan_of(small_job(model, data, model={"lora": lora})) for data in (rows, pairs) for lora in (None, {})]
    assert [plan.job.train.objective for plan in plans] == ["next_token", "next_token", "dpo", "dpo"]
    full, lora, dpo_full, dpo_lora = (plan.job.train.lr for plan in plans)
    assert dpo_full < full < lora and dpo_full < dpo_lora < lora


def test_a_duration_in_time_has_no_steps_yet(model, rows):
    assert "steps" not in plan_of(small_job(model, rows, train={"duration": "5min"})).facts


def test_a_job_that_only_evaluates_has_a_plan(model):
    plan = plan_of({"model": {"pretrained": str(model)}})
    assert (plan.data, list(plan.content)) == (None, ["model.pretrained"])


def test_one_row_trains_without_validation_unless_best_needs_it(model, tmp_path):
    job = {"model": {"pretrained": str(model)}, "data": {"train": write_rows(tmp_path / "one.jsonl", 1)}}
    plan = plan_of(job)
    assert (plan.job.evals, plan.job.train.batch_size) == ({}, 1)
    assert any("No row is held out" in warning for warning in plan.warnings)
    again = plan_training(Job.model_validate(json.loads(plan.job.model_dump_json())))
    assert (again.job.model_dump(), again.content) == (plan.job.model_dump(), plan.content)
    with pytest.raises(InputError, match="no row is held out") as refusal:
        plan_of(job | {"best": {"metric": "val/loss"}})
    assert refusal.value.key == "best.metric"


def test_dpo_without_pairs_is_refused(model, rows):
    with pytest.raises(InputError, match="chosen"):
        plan_of(small_job(model, rows, train={"objective": "dpo"}))


def test_a_teacher_with_another_tokenizer_is_refused(model, rows, tmp_path):
    teacher = tiny_model(tmp_path / "teacher")
    tokenizer = json.loads((teacher / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="another tokenizer: 2 of") as refusal:
        plan_of(small_job(model, rows, train={"teacher": str(teacher)}))
    assert refusal.value.key == "train.teacher"


def test_rows_past_learned_positions_are_refused_and_past_rotary_ones_warned_of(rows, tmp_path):
    rotary, learned = (tiny_model(tmp_path / kind, kind, max_position_embeddings=32) for kind in ("llama", "gpt2"))
    assert any("32 positions" in line for line in plan_of(small_job(rotary, rows, data={"seq_len": 64})).warnings)
    with pytest.raises(InputError, match="32 or less"):
        plan_of(small_job(learned, rows, data={"seq_len": 64}))


def test_settings_that_do_nothing_are_warned_of(model, rows):
    plan = plan_of(small_job(model, rows, train={"beta": 0.5, "momentum": 0.9, "warmup": "1000steps"}))
    assert {line.split()[0] for line in plan.warnings} >= {"train.beta", "train.momentum", "train.warmup"}


def test_auto_is_fp32_without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert [choose_precision(setting, "cpu") for setting in ("auto", "bf16", "fp32")] == ["fp32", "bf16", "fp32"]


@pytest.mark.parametrize(("precision", "warns"), [("bf16", True), ("auto", False)])
def test_asking_for_bf16_where_it_is_emulated_gets_a_warning(precision, warns, monkeypatch, tmp_path):
    job = small_job(
        tiny_model(tmp_path / "model"),
        write_rows(tmp_path / "rows.jsonl", 4),
        train={"precision": precision, "kernels": "plain"},
    )
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert any("emulates" in warning for warning in plan_of(job).warnings) == warns


def test_a_recent_peak_is_reused():
    assert peak_flops("cpu", "fp32") == peak_flops("cpu", "fp32") > 0
