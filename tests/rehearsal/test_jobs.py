"""Whole runs on fake GPUs: steps, saves, a second attempt that loads, evals and an export."""

import re
from pathlib import Path

import pytest
from rehearsal.reports import all_said, all_told, told
from support.models import tiny_model
from support.training import write_rows

pytestmark = pytest.mark.slow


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
        "drift": False,
        "exports": {},
    }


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
        assert "memory-efficient attention" in facts["gpu_kernels"]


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


@pytest.fixture
def rewarded(job):
    reward = {"function": f"{Path(__file__).with_name('user.py')}:alternating"}
    job["train"] |= {"rewards": [reward], "generations": 2, "max_new_tokens": 2}
    job["evals"] = {"val": {"type": "generate", "baseline": False, "max_new_tokens": 2, "samples": 2, "top_k": 5}}
    return job


@pytest.mark.parametrize(
    "scene",
    [(*TWO, "train.top_p=0.9"), (T4, LORA, "model.quantize=nf4", "train.beta=0.1", "exports.model.format=adapter")],
    ids=["all weights with top_p", "nf4 on a T4"],
)
def test_rollouts_are_sampled_on_the_gpu_and_learned_from(scene, rewarded, run_job):
    run = run_job(rewarded, *scene, "train.deterministic=true")
    assert run.state == "completed", all_said(run)
    rank = told(run, "attempt 1")
    assert rank["generated"] == [8 // run.status()["facts"]["ranks"]] * 2 and rank["calls"]["searchsorted"]
    assert ("sort" in rank["calls"], "gemm_4bit" in rank["calls"]) == (LORA not in scene, LORA in scene)
    assert [row["learning_steps"] for row in run.metrics()] == [1, 2]
    assert told(run, "eval val")["calls"]["searchsorted"]


def test_sampling_on_the_host_fails_the_rehearsal(rewarded, run_job):
    status = run_job(rewarded, "compute.env.REHEARSAL_PLANT=host sampling").status()
    assert status["state"] == "failed" and "waits for the GPU" in status["message"]


@pytest.mark.parametrize("kernels", ["auto", "plain"])
def test_generation_fits_by_its_bytes_and_a_batch_that_does_not_is_halved(kernels, job, run_job, tmp_path):
    """A sequence's KV cache takes 26 MB, so 128 of them do not fit. Only a padded batch can be told to try."""
    heads = {"num_attention_heads": 64, "num_key_value_heads": 64, "head_dim": 128, "hidden_size": 64}
    job["model"]["pretrained"] = str(tiny_model(tmp_path / "wide", num_hidden_layers=1, **heads))
    answers = {"type": "generate", "prompts": [f"{n:03}" + "x" * 397 for n in range(128)], "max_new_tokens": 1}
    scoring_only = {"model": job["model"], "data": {"chat_template": "none"}, "exports": {}, "compute": job["compute"]}
    scoring_only["evals"] = {"sized": answers, "fixed": answers | {"batch_size": 128}}
    run = run_job(scoring_only, "compute.env.REHEARSAL_GB=4", f"train.kernels={kernels}")
    assert [each["state"] for each in run.status()["evals"]] == ["completed"] * 2, all_said(run)
    sized, fixed = told(run, "eval sized"), told(run, "eval fixed")
    assert not sized["refusals"] and 4e9 / 9 < sized["peak"] < 4e9 / 3
    if kernels == "plain":
        assert sum(sized["generated"]) == 128 and fixed["refusals"] and fixed["generated"][:2] == [128, 64]
    else:
        assert not fixed["refusals"] and 1 < max(fixed["generated"]) < 128


@pytest.mark.parametrize(
    "export", ["{format: int4}", pytest.param("{format: gguf, quantization: q4_0}", marks=pytest.mark.long)]
)
def test_an_export_is_calibrated_on_the_gpu_and_scored(export, job, run_job):
    run = run_job(job, LORA, "model.lora.targets=[q_proj]", f"exports.small={export}")
    assert run.state == "completed" and run.status()["exports"][0]["metrics"], all_said(run)
    assert any("linalg_cholesky_ex" in process["calls"] for process in all_told(run))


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
