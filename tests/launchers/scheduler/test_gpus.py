"""The GPUs that a scheduler's job was given."""

import threading
from types import SimpleNamespace

import pytest
from support import toy

from outlast import InputError
from outlast.job.loader import read_job
from outlast.launchers.interface import LaunchContext
from outlast.launchers.multinode.nodes import Agent, Node
from outlast.launchers.scheduler.launcher import ScheduledLauncher
from outlast.system import gpus


@pytest.fixture
def ranks_on(tmp_path, monkeypatch):
    """Returns the ranks for a container without nvidia-smi that has the device files of so many GPUs."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(gpus, "DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(gpus, "listing", gpus.listing.__wrapped__)

    def reserve(count, **compute):
        for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{number + 3}" for number in range(count))):
            (tmp_path / name).touch()
        job, wake, node = read_job(toy.job(compute=compute)), threading.Event(), Node()
        node.receive(Agent(None, job, None, wake).exchange({}))
        leader = SimpleNamespace(nodes=lambda: {0: node})
        return ScheduledLauncher(leader, 1, lambda: None, LaunchContext(None, "run", job, None, wake)).reserve_ranks()

    return reserve


def test_without_nvidia_smi_each_gpu_still_gets_a_rank(ranks_on):
    assert ranks_on(8, launcher="kubernetes", image="any", gpus_per_node=8) == 8


@pytest.mark.parametrize(
    ("count", "compute"),
    [
        (0, {"launcher": "kubernetes", "image": "any", "gpus_per_node": 8}),
        (4, {"launcher": "slurm", "gpus_per_node": 8, "ranks": 2}),
        (7, {"launcher": "modal", "gpu": "H100", "ranks": 8}),
    ],
)
def test_fewer_gpus_than_were_asked_for_is_an_error(count, compute, ranks_on):
    with pytest.raises(InputError, match=f"asks for 8 GPUs on each machine, and .* sees {count}"):
        ranks_on(count, **compute)


def test_sbatchs_own_arguments_override_the_number(ranks_on):
    assert ranks_on(2, launcher="slurm", gpus_per_node=8, sbatch=["--gpus-per-node=2"]) == 2
