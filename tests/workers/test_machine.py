"""GPUs that are there and cannot be used."""

import os

import pytest
import torch
from support.models import tiny_model
from support.runs import outlast, write_job
from support.training import small_job, write_rows

from outlast.errors import InputError
from outlast.job.settings.job import Compute
from outlast.workers import machine, prepare

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a build of torch without CUDA")
CPU = torch.device("cpu")


@pytest.fixture
def listed(monkeypatch, tmp_path):
    """Puts an nvidia-smi on the path."""

    def listed(text):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return write_job(tmp_path, small_job(tiny_model(tmp_path / "model"), write_rows(tmp_path / "rows.jsonl", 4)))

    return listed


@pytest.mark.slow
def test_a_job_that_asks_for_gpus_fails_with_the_cause_and_another_is_warned(listed, tmp_path):
    job = listed("GPU 0: NVIDIA H100 (UUID: GPU-1)")
    asked = outlast("run", job, "compute.gpus_per_node=1", cwd=tmp_path)
    assert asked.returncode == 2 and "is a build without CUDA" in asked.stderr
    assert outlast("run", job, "train.duration=1steps", cwd=tmp_path).returncode == 0
    assert "has GPUs, but its CPU is used: torch" in outlast("status", "job", cwd=tmp_path).stdout


def test_an_old_driver_is_named(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).\nPlease update.")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert machine.check_gpu(CPU, Compute(), is_asked_for=False) is None
    with pytest.raises(InputError, match=r"No GPU can be used on .*too old \(found version 11040\)\. Mend"):
        machine.check_gpu(CPU, Compute(), is_asked_for=True)


@pytest.mark.parametrize(
    ("settings", "asks"),
    [
        ({"gpus_per_node": 8}, True),
        ({"sbatch": ["--gres=gpu:h100:8"]}, True),
        ({"sbatch": ["--gpus-per-task=1"]}, True),
        ({"sbatch": ["--partition", "gpu"], "partition": "gpu"}, False),
    ],
)
def test_a_login_node_only_warns(settings, asks):
    assert len(prepare.gpu_warnings(Compute(launcher="slurm", **settings))) == asks
