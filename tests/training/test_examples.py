"""The jobs under examples/, with a tiny model put in by overrides."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.killing import assert_same_bits, kills, resumed_from
from support.models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", hidden_size=64, intermediate_size=128)


def validation(run, metric="loss"):
    status = run.status()
    assert (status["state"], status["failed_exports"]) == ("completed", []), (status["message"], run.logs()[-30:])
    assert status["exports"]
    return [result["metrics"][metric] for result in status["evals"] if result["name"] == "val"]


def test_pretraining(run_job):
    losses = validation(run_job(EXAMPLES / "pretrain/job.yaml", "train.duration=40steps", "evals.val.every=100%"))
    assert losses[-1] < 0.5 * math.log(257)


def test_the_demos_job(run_job, model):
    losses = validation(
        run_job(
            EXAMPLES / "demo/job.yaml", f"model.pretrained={model}", "train.duration=6steps", "evals.val.every=100%"
        )
    )
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_the_demo_shows_an_answer_before_and_another_after(model, shared_template, tmp_path):
    command = [sys.executable, EXAMPLES / "demo/demo.py", f"model.pretrained={model}", "train.duration=1epochs"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout
    before, after = output.partition("Before:")[2].partition("Ask it more")[0].split("After:")
    assert before.strip() != after.strip()


def test_fine_tuning_and_then_dpo_from_its_run_folder(run_job, model, tmp_path):
    tuned = run_job(
        EXAMPLES / "preferences/finetune.yaml",
        f"model.pretrained={model}",
        "evals.val.every=100%",
        dir=tmp_path / "finetune",
    )
    assert validation(tuned)[-1] < validation(tuned)[0]
    run = run_job(EXAMPLES / "preferences/dpo.yaml", f"model.pretrained={tuned.path}", "evals.val.every=100%")
    assert validation(run)[0] == pytest.approx(math.log(2))
    assert validation(run, "reward_margin")[-1] > 0 and validation(run, "reward_accuracy")[-1] > 0.8


def test_distillation(run_job, model):
    overrides = [f"train.teacher={model}", f"model.tokenizer={model}", "train.duration=8steps", "evals.val.every=50%"]
    run = run_job(EXAMPLES / "distill/job.yaml", *overrides)
    assert validation(run)[-1] < validation(run)[0]
    assert all(row["loss"] == pytest.approx((row["kl"] + row["cross_entropy"]) / 2) for row in run.metrics())


@pytest.mark.parametrize("dora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_qlora_trains_every_adapter_and_its_exports_repeat_its_score(run_job, model, dora):
    job = [EXAMPLES / "qlora/job.yaml", f"model.pretrained={model}", f"model.lora.dora={dora}", "train.duration=4steps"]
    run = run_job(*job, "evals.val.every=100%")
    losses = validation(run)
    assert losses[-1] < losses[0]
    for export in run.status()["exports"]:
        assert export["metrics"]["val/loss"] == pytest.approx(losses[-1], rel=1e-3), export["name"]
    squares = run.checkpoint().load(keys=["optimizer"])["optimizer"]["exp_avg_sq"]
    assert len(squares) == 14 * (3 if dora else 2) and all(map(torch.any, squares.values()))


@pytest.mark.slow
def test_qlora_with_dora_continues_bit_for_bit(run_job, model, tmp_path):
    overrides = ["model.lora.dora=true", "train.duration=4steps", "data.validation=0", "exports={}"]
    job = [EXAMPLES / "qlora/job.yaml", f"model.pretrained={model}", *overrides]
    killed = run_job(*job, *kills(tmp_path / "run", [2], every=2))
    assert resumed_from(killed) == [0, 2]
    assert_same_bits(killed, run_job(*job, dir=tmp_path / "calm"))


def test_trainer_continues_bit_for_bit_within_an_epoch_and_at_its_end_with_no_pickle(run_job, tmp_path):
    job = [EXAMPLES / "loops/trainer.yaml", "params.steps=17"]
    killed = run_job(*job, *kills(tmp_path / "run", [5, 10], every=5))
    assert resumed_from(killed) == [0, 5, 10]
    assert_same_bits(killed, run_job(*job, dir=tmp_path / "calm"))
    losses = [row["loss"] for row in killed.metrics()]
    assert len(losses) == 17 and losses[-1] < losses[0]
    files = [path for path in Path(killed.checkpoint().path).rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
