import pytest
import torch

from outlast.errors import InputError
from outlast.job.loader import read_job
from outlast.launchers.ray.placement import Capacity, actor_variables, demand_of
from outlast.workers.machine import take_device

HEAD, FOUR, EIGHT = Capacity(cpus=4, gpus=0), Capacity(cpus=16, gpus=4), Capacity(cpus=32, gpus=8)


def job(eval_compute=None, **compute):
    evals = {"mine": {"type": "python", "function": "loop:score", "compute": eval_compute}}
    return read_job({"entrypoint": "loop:main", "compute": {"launcher": "ray"} | compute, "evals": evals})


def demand_for(job, machines):
    return demand_of(job.compute, job.eval_compute, machines)


@pytest.mark.parametrize(
    ("settings", "machines", "counts"),
    [
        ({}, [HEAD, HEAD], [1]),
        ({"nodes": 2}, [HEAD, HEAD], [1, 1]),
        ({}, [HEAD, FOUR, EIGHT], [8, 4]),
        ({"eval_compute": {"gpus": 1}}, [HEAD, FOUR], [3]),
        ({"ranks": 6}, [HEAD, FOUR, FOUR], [4, 2]),
        ({"ranks": 5, "nodes": 2}, [EIGHT, EIGHT, EIGHT], [3, 2]),
        ({"nodes": 2, "gpus_per_node": 4}, [HEAD, FOUR, EIGHT], [4, 4]),
        ({"ranks": 3, "gpus_per_node": 0, "threads": 2}, [HEAD, HEAD], [2, 1]),
        ({"ranks": 8, "min_ranks": 4}, [HEAD, FOUR], [4]),
    ],
)
def test_ranks_are_laid_over_a_ray_cluster(settings, machines, counts):
    assert demand_for(job(**settings), machines).rank_counts(machines) == counts


def test_a_lost_node_leaves_fewer_ranks_and_any_replacement_restores_them():
    demand = demand_for(job(ranks=8, nodes=2, min_ranks=2), [EIGHT, FOUR])
    assert demand.rank_counts([EIGHT]) == [4]
    assert demand.rank_counts([EIGHT, Capacity(8, 2), Capacity(8, 2)]) == [4, 2, 2]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ranks": 5}, "5 ranks of 1 CPU and a GPU, and there is room for 4"),
        ({"gpus_per_node": 8}, "with 8 GPUs a node, and there is room for 0"),
        ({"nodes": 2, "ranks": 2}, "on 2 nodes, and there is room for 1"),
        ({"ranks": 4, "eval_compute": {"gpus": 1}}, "evals.mine.compute asks for 1 CPUs and 1 GPUs beside the ranks"),
        ({"nodes": 3, "ranks": 2}, "2 ranks cannot fill compute.nodes"),
        ({"ranks": 2, "min_ranks": 3}, "min_ranks is more than the 2 ranks"),
        ({"launcher": "slurm", "ranks": 5, "gpus_per_node": 4}, "5 ranks need a GPU each, and compute asks for 4"),
        ({"address": "local"}, "must name a cluster that is running"),
    ],
)
def test_more_than_there_is_is_refused_with_the_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        demand_for(job(**settings), [HEAD, FOUR])


@pytest.mark.parametrize(
    ("settings", "reserved", "machines", "device"),
    [
        ({}, 1, [FOUR], "cuda:0"),
        ({}, 0, [FOUR], "cpu"),
        ({}, 0, [HEAD], "cuda:0"),
        ({"gpus_per_node": 0}, 0, [HEAD], "cpu"),
        ({"gpus_per_node": 0, "env": {"CUDA_VISIBLE_DEVICES": "3"}}, 0, [FOUR], "cuda:0"),
    ],
)
def test_an_actor_that_sees_a_gpu_leaves_it_alone_if_it_is_not_ours(monkeypatch, settings, reserved, machines, device):
    for name, answer in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    for name, value in actor_variables(job(**settings).compute, 1, reserved, machines).items():
        monkeypatch.setenv(name, value)
    assert str(take_device(0)) == device
