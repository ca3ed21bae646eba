"""On fake GPUs: which kernels ranks and workers allow, and what a run does when torch refuses an operation."""

import json
from collections import defaultdict
from contextlib import closing

import pytest
from support.models import tiny_model
from support.template import shared_spawner
from support.training import write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spawner(token_cache):
    with closing(shared_spawner(first="rehearsal.watching")) as rehearsing:
        yield rehearsing


@pytest.fixture
def job(tmp_path):
    return {
        "model": {"pretrained": str(tiny_model(tmp_path / "model", num_hidden_layers=1))},
        "data": {"train": write_rows(tmp_path / "rows.jsonl", 12), "validation": 0.2, "chat_template": "none"},
        "train": {"duration": "2steps", "batch_size": 4, "lr": 0.001},
        "evals": {"val": {"type": "loss", "baseline": False, "every": "2steps"}},
        "compute": {"max_failures": 0, "env": {"HF_DEACTIVATE_ASYNC_LOAD": "1"}},
        "drift": False,
        "exports": {},
    }


def modes(run):
    """The modes that models ran under, for each source of the run's log."""
    found = defaultdict(set)
    for line in run.logs():
        if line["text"].startswith("MODES "):
            found[line["source"]].update(json.loads(line["text"].removeprefix("MODES ")))
    return found


def test_one_ranks_refusal_relaxes_all_ranks_and_no_eval(job, run_job):
    two_ranks = ("compute.ranks=2", "compute.env.REHEARSAL_COUNT=2")
    run = run_job(job, *two_ranks, "compute.env.REHEARSAL_UNREPEATABLE=1", "exports.model.format=hf")
    status, found = run.status(), modes(run)
    assert [attempt["cause"] for attempt in status["attempts"]] == ["fallback", "completed"], status["message"]
    assert found["attempt 1 rank 1"] == found["eval val"] == found["export"] == {"strict"}
    assert found["attempt 2 rank 0"] == found["attempt 2 rank 1"] == {"relaxed"}
    assert status["facts"]["fallbacks"] == {"training": ["determinism"]}
    assert any("for histc" in warning and "bits may differ" in warning for warning in status["warnings"])


def test_a_workers_refusal_relaxes_only_its_own_eval_or_export(job, run_job):
    run = run_job(job, "compute.env.REHEARSAL_UNREPEATABLE=worker", "exports.model.format=hf")
    status, found = run.status(), modes(run)
    assert status["state"] == "completed" and status["exports"][0]["metrics"], status["message"]
    assert found["attempt 1 rank 0"] == {"strict"} and found["eval val"] == found["export"] == {"strict", "relaxed"}
    assert status["facts"]["fallbacks"] == {"eval/val": ["determinism"], "export/model": ["determinism"]}


def test_a_job_that_insists_fails_and_one_that_opts_out_still_avoids_cudnn(job, run_job, tmp_path):
    planted = "compute.env.REHEARSAL_UNREPEATABLE=0"
    insisting = run_job(job, planted, "train.deterministic=true")
    assert insisting.exit_status == 2 and "no deterministic kernel for histc" in insisting.status()["message"]
    found = modes(run_job(job, planted, "train.deterministic=false", dir=tmp_path / "free"))
    assert found["attempt 1 rank 0"] == found["eval val"] == {"off"}


def test_a_mixture_of_experts_needs_no_refused_operation(job, run_job, tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    job["model"]["pretrained"] = str(tiny_model(tmp_path / "mixture", "qwen3_moe", **sizes))
    run = run_job(job, "train.deterministic=true", "model.lora.rank=2")
    assert run.state == "completed", run.status()["message"]


def test_a_rank_with_no_room_for_a_worker_lends_its_memory_to_an_eval_under_the_same_kernels(job, run_job):
    """A worker's process alone is expected to take 0.63 GB."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
    job["model"] = {"architecture": {"model_type": "llama", "num_attention_heads": 4, **sizes}}
    job["evals"]["val"]["every"] = "1steps"
    run = run_job(job, "train.optimizer=adamw", "compute.env.REHEARSAL_GB=0.5", "compute.env.REHEARSAL_CROWDED=1")
    status = run.status()
    assert (status["state"], len(status["attempts"])) == ("completed", 1), status["message"]
    assert "eval val of step 1 started on rank 0" in [event["text"] for event in run.events()]
    assert "fallbacks" not in status["facts"] and modes(run)["attempt 1 rank 0"] == {"strict"}
    # The weights, gradients and two running averages take 16 bytes a parameter.
    (left_on_gpu,) = (int(line["text"].split()[1]) for line in run.logs() if line["text"].startswith("HELD "))
    assert left_on_gpu < status["facts"]["parameters"]
