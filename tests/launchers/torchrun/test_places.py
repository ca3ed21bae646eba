import pytest

from outlast.errors import InputError
from outlast.launchers.torchrun.places import (
    PlatformProcess,
    assign_ranks,
    check_ranks,
    environment_for_children,
    is_first_process,
    read_place,
)

NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
TWO_BY_TWO = [[(0, 4, 0, 2, 0), (1, 4, 1, 2, 0)], [(2, 4, 0, 2, 1), (3, 4, 1, 2, 1)]]


def old_pytorch_job(pod):
    return {"RANK": str(pod), "WORLD_SIZE": "2"}


def train_job(pod, each="auto"):
    return {"PET_NODE_RANK": str(pod), "PET_NNODES": "2", "PET_NPROC_PER_NODE": each}


def pytorch_job(pod, each="auto"):
    return train_job(pod, each) | {"RANK": str(pod), "WORLD_SIZE": str(2 * int(each) if each.isdigit() else 2)}


def placed(environments, hosts, gpus, ranks="auto"):
    processes = [PlatformProcess(read_place(each), host, gpus) for each, host in zip(environments, hosts, strict=True)]
    assert [is_first_process(each) for each in environments] == [process.place.index == 0 for process in processes]
    for process in processes:
        assert process.place.count == len(processes)
        check_ranks(process.place, ranks)
    variables = assign_ranks(processes, ranks)
    assert all(str(rank) == own["RANK"] for each in variables for rank, own in each.items())
    return [[tuple(int(own[name]) for name in NAMES) for own in each.values()] for each in variables]


@pytest.mark.parametrize("kind", [old_pytorch_job, pytorch_job, train_job])
def test_a_pod_runs_a_rank_for_each_gpu_or_as_many_as_the_job_says(kind):
    pods = [kind(0), kind(1)]
    assert placed(pods, "ab", gpus=2) == TWO_BY_TWO
    assert placed(pods, "ab", gpus=8, ranks=4) == TWO_BY_TWO
    assert placed(pods, "ab", gpus=0) == placed(pods, "ab", gpus=8, ranks=2) == [[(0, 2, 0, 1, 0)], [(1, 2, 0, 1, 1)]]


@pytest.mark.parametrize("kind", [pytorch_job, train_job])
def test_kubeflows_number_of_processes_is_heeded_also_by_pods_that_share_a_host_name(kind):
    assert placed([kind(0, "2"), kind(1, "2")], "aa", gpus=8) == TWO_BY_TWO


def test_pods_may_differ_in_their_gpus():
    processes = [PlatformProcess(read_place(train_job(pod)), "ab"[pod], gpus) for pod, gpus in enumerate((1, 3))]
    assert [list(each) for each in assign_ranks(processes, "auto")] == [[0], [1, 2, 3]]


def test_torchrun_in_kubeflows_pods_starts_one_rank_a_process():
    def started(rank):
        own = {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": rank // 2}
        return pytorch_job(rank // 2) | {name: str(value) for name, value in own.items()}

    assert placed([started(rank) for rank in range(4)], "aabb", gpus=2) == [[own] for pod in TWO_BY_TWO for own in pod]
    with pytest.raises(InputError, match="ranks is 8, and the platform's WORLD_SIZE is 4"):
        check_ranks(read_place(started(0)), 8)


def test_processes_that_share_a_machine_run_one_rank_each():
    started = [{"RANK": str(rank), "WORLD_SIZE": "4"} for rank in range(4)]
    assert placed(started, "aabb", gpus=2) == [[own] for pod in TWO_BY_TWO for own in pod]


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "needs RANK .* found neither"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "found RANK=2, WORLD_SIZE=2"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "first"}, "LOCAL_RANK=first"),
        ({"PET_NODE_RANK": "0", "PET_NNODES": "1:4"}, "PET_NNODES=1:4.*torchrun"),
    ],
)
def test_numbers_that_name_no_place_are_refused(environment, cause):
    with pytest.raises(InputError, match=cause):
        read_place(environment)


def test_our_processes_get_rank_0s_address_and_none_of_the_platforms_numbers():
    environment = pytorch_job(0) | {"PET_MASTER_ADDR": "job-node-0-0.job", "HOME": "/home"}
    assert environment_for_children(environment) == {"OUTLAST_HOST": "job-node-0-0.job", "HOME": "/home"}
    assert environment_for_children(environment | {"OUTLAST_HOST": "mine"})["OUTLAST_HOST"] == "mine"
