"""Real models' configs on a fake cluster: what a rank holds and sends, and what `check --gpu` expects of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.configs import CONFIGS
from support.template import python_path_with

pytestmark = pytest.mark.slow


@pytest.fixture
def step(tmp_path):
    def step(model, nodes, *overrides, passes=1):
        (tmp_path / "text.txt").write_text("a few words " * 20000)
        job = {
            "model": {"architecture": CONFIGS[model]},
            "data": {"train": "text.txt", "seq_len": 2048, "validation": 0},
            "train": {"batch_size": 8 * nodes * passes, "micro_batch_tokens": 2048},
            "compute": {"launcher": "slurm", "nodes": nodes, "gpus_per_node": 8},
        }
        (tmp_path / "job.json").write_text(json.dumps(job))
        command = [sys.executable, "-m", "rehearsal.one_rank", tmp_path / "job.json", *overrides]
        path = {"PYTHONPATH": python_path_with(Path(__file__).parents[1]), "REHEARSAL_COUNT": "8"}
        done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        print(done.stdout)
        found = json.loads(done.stdout.splitlines()[-2])
        assert found["machine"]["fits"] and found["machine"]["expected_memory"] == pytest.approx(
            found["peak"], rel=0.15
        )
        sent = {kind: round(size / found["parameters"], 1) for kind, size in found["traffic"].items()}
        return found["machine"], found["peak"], {kind: size for kind, size in sent.items() if size}

    return step


def test_8b_on_8_ranks_takes_24_gb_gathers_in_bf16_and_sums_in_fp32(step):
    machine, peak, bytes_a_weight = step(
        "Llama-3.1-8B", 1, "train.activation_checkpointing=true", "train.optimizer=adamw"
    )
    assert machine["parallelism"] == "fsdp" and peak <= 24e9
    assert bytes_a_weight == {"allgather bfloat16": 3.7, "reduce_scatter float32": 4}


@pytest.mark.long
def test_70b_fits_32_gpus_of_80_gb(step):
    machine, peak, _ = step("Llama-3.1-70B", 4)
    assert machine["parallelism"] == "fsdp" and peak < 0.9 * 80e9


@pytest.mark.long
def test_two_nodes_replicate_and_sum_once_a_step(step):
    few_layers = "model.architecture.num_hidden_layers=16"
    machine, _, bytes_a_weight = step("Llama-3.1-8B", 2, few_layers, passes=2)
    assert (machine["parallelism"], machine["shard_ranks"], machine["reduces_once"]) == ("hsdp", 8, True)
    assert (bytes_a_weight["reduce_scatter float32"], bytes_a_weight["allreduce float32"]) == (4, 0.5)
