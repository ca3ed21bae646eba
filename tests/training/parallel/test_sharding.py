"""HSDP, mixed precision and fp16, on real ranks."""

import json

import pytest
from safetensors.torch import load_file, save_file
from support.families import save_tiny
from support.killing import assert_same_bits, kills, resumed_from
from support.models import TINY, tiny_model
from support.training import small_job, write_rows

from outlast.job.loader import read_job
from outlast.job.recorded import as_recorded
from outlast.training.planning.execution import ExecutionPlan

HSDP = {"ranks": 4, "parallelism": "hsdp", "shard_ranks": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.fixture
def job(model, tmp_path):
    train = {"duration": "6steps", "batch_size": 8, "micro_batch_tokens": 80, "lr": 1e-3}
    return small_job(model, write_rows(tmp_path / "rows.jsonl", 24), train=train)


def column(run, name):
    assert run.state == "completed", (run.status()["message"], run.logs()[-30:])
    return [row[name] for row in run.metrics()]


@pytest.mark.slow
def test_hsdp_from_scratch_has_ddps_losses_and_continues_bit_for_bit(job, run_job, tmp_path):
    job["model"] = {"architecture": {"model_type": "qwen3", **TINY}}
    killed = run_job(job | {"compute": HSDP}, *kills(tmp_path / "run", [2], every=2))
    assert resumed_from(killed) == [0, 2] and killed.status()["facts"]["reduces_once"]
    assert_same_bits(killed, run_job(job | {"compute": HSDP}, dir=tmp_path / "calm"))
    whole = run_job(job, "compute.ranks=2", dir=tmp_path / "whole")
    assert whole.status()["facts"]["parallelism"] == "ddp"
    for name in ("loss", "grad_norm"):
        assert column(killed, name) == pytest.approx(column(whole, name), abs=1e-5)


@pytest.mark.slow
def test_a_checkpoint_moves_between_every_two_kinds(job, run_job, tmp_path):
    kinds = ["ddp", "hsdp", "fsdp", "ddp", "fsdp", "hsdp", "ddp"]
    job["train"]["duration"] = "7steps"
    for kind in kinds:
        compute = (HSDP if kind == "hsdp" else {"ranks": 2, "parallelism": kind}) | {"max_failures": 0}
        moved = run_job(job | {"compute": compute}, *kills(tmp_path / "run", [1, 2, 3, 4, 5, 6]))
    assert resumed_from(moved) == list(range(7))
    assert [each["new"] for each in moved.status()["changes"] if each["name"] == "parallelism"] == kinds[1:]
    assert column(moved, "loss") == pytest.approx(column(run_job(job, dir=tmp_path / "alone"), "loss"), abs=1e-5)


@pytest.mark.slow
def test_a_sharded_teacher_teaches_as_a_whole_one_does(job, run_job, tmp_path):
    job["train"] |= {"teacher": str(tiny_model(tmp_path / "teacher", "llama", seed=1)), "duration": "3steps"}
    sharded = run_job(job, "compute={ranks: 2, parallelism: fsdp}")
    assert column(sharded, "kl") == pytest.approx(column(run_job(job, dir=tmp_path / "whole"), "kl"), rel=1e-3)


@pytest.mark.slow
def test_dora_begins_sharded_as_it_does_whole(job, run_job, tmp_path):
    job["model"]["lora"], job["train"]["duration"] = {"dora": True}, "3steps"
    sharded = run_job(job, "compute={ranks: 2, parallelism: fsdp}")
    assert column(sharded, "loss") == pytest.approx(column(run_job(job, dir=tmp_path / "whole"), "loss"), abs=1e-5)


@pytest.mark.parametrize("compute", [{}, pytest.param(HSDP, marks=pytest.mark.slow)], ids=["ddp", "hsdp"])
def test_fp16_finds_its_loss_scale_saves_it_and_learns_as_fp32_does(job, run_job, tmp_path, compute):
    # Norms magnify the gradients of weights this small, so that they overflow at first.
    job["model"]["pretrained"] = str(tiny_model(tmp_path / "steep", initializer_range=0.002))
    job["train"] |= {"duration": "8steps", "lr": 1e-7}
    weights = load_file(file := tmp_path / "steep/model.safetensors")
    save_file(weights | {"lm_head.weight": 100 * weights["lm_head.weight"]}, file, {"format": "pt"})
    half = job | {"compute": compute, "train": job["train"] | {"precision": "fp16"}}
    killed = run_job(half, *kills(tmp_path / "run", [6], every=6))
    assert resumed_from(killed) == [0, 6]
    assert_same_bits(killed, run_job(half, dir=tmp_path / "calm"))
    scales, skipped = column(killed, "loss_scale"), column(killed, "skipped")
    assert scales[0] == 2**16 and 0 < skipped[5] < 6 and scales[6] == 2 ** (16 - skipped[5])
    assert killed.status()["facts"]["mixed_precision"] == bool(compute)
    full = run_job(job, dir=tmp_path / "full")
    assert column(killed, "loss") == pytest.approx(column(full, "loss"), rel=0.01)
    applied = [step for step, norm in enumerate(column(killed, "grad_norm")) if norm]
    norms = [[column(run, "grad_norm")[step] for step in applied] for run in (killed, full)]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


def test_a_branch_may_change_to_fp16_and_its_export_is_fp16(job, run_job, tmp_path):
    parent = run_job(job, "train.duration=1steps")
    changes = ("train.duration=3steps", "train.precision=fp16", "exports.model.format=hf")
    branch = run_job(job, *changes, dir=tmp_path / "branch", parent=parent.path)
    assert list(branch.metrics())[-1]["loss_scale"] > 1
    assert json.loads((tmp_path / "branch/exports/model/config.json").read_text())["dtype"] == "float16"


def test_a_stored_run_keeps_its_parallelism_and_gathers_as_it_did(job):
    recorded = read_job(job, ["compute.parallelism=ddp"]).model_dump(mode="json")
    assert as_recorded(read_job(job), recorded).compute.parallelism == "ddp"
    assert as_recorded(read_job(job, ["compute.parallelism=hsdp"]), recorded).compute.parallelism == "hsdp"
    old = ExecutionPlan.load(
        {"precision": "bf16", "micro_batch_tokens": 9, "activation_checkpointing": False, "kernels": "packed"}
    )
    assert not (old.mixed_precision or old.reduces_once)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", {"lora": {}, "add_tokens": ["stone"]}),
        pytest.param("qwen3_5_moe", {"lora": {}}, marks=pytest.mark.long),
        pytest.param("gemma3", {"lora": {}, "add_tokens": ["stone"]}, marks=pytest.mark.long),
        pytest.param("llama4", {"add_tokens": ["stone"]}, marks=pytest.mark.long),
        pytest.param("jamba", {"lora": {}}, marks=pytest.mark.long),
    ],
)
def test_experts_towers_and_new_tokens_are_sharded_and_resume(model_type, settings, job, run_job, tmp_path):
    job["model"] = {"pretrained": str(save_tiny(tmp_path / "start", model_type)), **settings}
    job["train"]["duration"] = "4steps"
    sharded = run_job(job | {"compute": {"ranks": 2, "parallelism": "fsdp"}}, *kills(tmp_path / "run", [2], every=2))
    whole = run_job(
        job | {"exports": {"model": {}}}, "compute.ranks=2", "compute.parallelism=ddp", dir=tmp_path / "ddp"
    )
    assert resumed_from(sharded) == [0, 2]
    assert column(sharded, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
