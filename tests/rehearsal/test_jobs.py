"""Whole runs on fake GPUs: steps, saves, a second attempt that loads, evals and an export."""

import json
import re
from contextlib import closing

import pytest
from support.models import tiny_model
from support.template import shared_spawner
from support.training import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spawner(token_cache):
    with closing(shared_spawner(first="rehearsal.stage")) as rehearsing:
        yield rehearsing


@pytest.fixture
def job(tmp_path):
    return {
        "model": {"pretrained": str(tiny_model(tmp_path / "model", num_hidden_layers=1))},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", 12), "validation": 0.2, "chat_template": "none"},
        "train": {"duration": "2steps", "batch_size": 4, "micro_batch_tokens": 200},
        "checkpoint": {"every": "1steps"},
        "evals": {"val": {"type": "loss", "baseline": False}},
        # The fake GPU is only its own thread's.
        "compute": {"max_failures": 0, "env": {"HF_DEACTIVATE_ASYNC_LOAD": "1"}},
        "exports": {},
    }


def told(run, source):
    """What the first process of that name said of its GPU as it ended."""
    lines = (line["text"] for line in run.logs() if line["source"].startswith(source))
    return next(json.loads(found[1]) for line in lines if (found := re.search(r"REHEARSAL (\{.*\})", line)))


def all_said(run):
    return "\n".join(line["text"] for line in run.logs()) + run.status()["message"]


TWO = ("compute.ranks=2", "compute.env.REHEARSAL_COUNT=2")
T4, LORA, PLAIN = "compute.env.REHEARSAL_GPU=T4", "model.lora.rank=2", "train.kernels=plain"
AGAIN = "train.activation_checkpointing=true"
# Every objective, path, precision and parallelism meets most of the others.
SCENES = {
    "next_token packed bf16 ddp": (*TWO, "exports.model.format=hf"),
    "next_token packed fp16 fsdp": (*TWO, T4, AGAIN, "compute.parallelism=fsdp"),
    "next_token plain fp32 ddp": (PLAIN, "train.precision=fp32", "train.optimizer=sgd", "train.momentum=0.9"),
    "dpo packed bf16 hsdp": (
        *("compute.ranks=4", "compute.env.REHEARSAL_COUNT=4", "compute.parallelism=hsdp", "compute.shard_ranks=2"),
        LORA,
    ),
    "dpo plain fp16 ddp": (PLAIN, T4, LORA, "model.lora.dora=true", "exports.adapter.format=adapter"),
    "distill packed bf16 fsdp": (*TWO, "compute.parallelism=fsdp"),
    "distill packed fp32 ddp": ("train.precision=fp32", AGAIN),
    "distill plain bf16 ddp": (PLAIN,),
    "next_token packed bf16 ddp experts": (LORA,),
}


@pytest.mark.parametrize("scene", SCENES)
def test_a_run_steps_saves_loads_and_is_scored(scene, job, run_job, tmp_path):
    objective, kernels, precision, parallelism, *experts = scene.split()
    if experts:
        sizes = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        job["model"]["pretrained"] = str(tiny_model(tmp_path / "mixture", "qwen3_moe", **sizes))
    if objective == "dpo":
        job["data"]["train"] = write_rows(tmp_path / "pairs.jsonl", 12, pairs=True)
    if objective == "distill":
        job["train"]["teacher"] = job["model"]["pretrained"]
    first = run_job(job, *SCENES[scene])
    assert first.state == "completed", all_said(first)
    second = run_job(job, *SCENES[scene], "exports={}", dir=tmp_path / "second", parent=f"{first.path}@1")
    for run in (first, second):
        status = run.status()
        assert (status["state"], status["step"]) == ("completed", 2), all_said(run)
        assert [each["state"] for each in status["evals"]] == ["completed"] * len(status["evals"]) != []
        facts = status["facts"]
        assert (facts["kernels"], facts["precision"], facts["parallelism"]) == (kernels, precision, parallelism)
        assert facts["processor"].startswith("Fake") and status["settings"]["train"]["objective"] == objective
    has_flash = kernels == "packed" and precision == "bf16"
    rank, evaluated = told(first, "attempt 1"), told(first, "eval val")
    assert (rank["calls"].get("_flash_attention_backward", 0) > 2) == has_flash == ("flash" in facts["gpu_kernels"])
    assert evaluated["calls"]["mm"]
    assert ("_grouped_mm" in rank["calls"]) == bool(experts)
    if kernels == "packed" and precision == "fp16":
        assert any("without flash attention" in each and "Ampere" in each for each in status["warnings"])


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        ("cpu tensor", "two different devices|at least two devices"),
        ("item", "waits for the GPU inside a step: it reads a value"),
        ("blocking copy", "waits for the GPU inside a step: a copy"),
        ("dtype", "float32, torch.float16"),
    ],
)
def test_a_planted_fault_fails_the_rehearsal(plant, message, job, run_job):
    status = run_job(job, f"compute.env.REHEARSAL_PLANT={plant}").status()
    assert status["state"] == "failed" and re.search(message, status["message"])


def test_an_eval_beside_a_rank_is_held_to_the_memory_that_the_rank_leaves(job, run_job):
    run = run_job(job, "evals.val.baseline=true", "exports.model.format=hf", "compute.env.REHEARSAL_GB=4")
    # The first try is the baseline's, which starts while the rank does.
    assert 0 < told(run, "eval val")["fraction"] < 1 - run.status()["facts"]["expected_memory"] / 4e9
    assert told(run, "export")["fraction"] == 1


def test_a_model_that_no_gpu_holds_is_sharded_and_then_scored_over_both(job, run_job, tmp_path):
    """The process itself is expected to take 0.63 GB."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    job["model"] = {"architecture": {"model_type": "llama", "num_attention_heads": 4, **sizes}}
    job["exports"], job["train"]["optimizer"] = {"model": {"format": "hf"}}, "adamw"
    run = run_job(job, *TWO, "compute.env.REHEARSAL_GB=1.05", "compute.env.REHEARSAL_FREE_GB=0.025")
    status = run.status()
    assert (status["state"], status["facts"]["parallelism"]) == ("completed", "fsdp"), all_said(run)
    assert told(run, "eval val")["devices"] == [0, 1] and status["exports"][0]["metrics"]
