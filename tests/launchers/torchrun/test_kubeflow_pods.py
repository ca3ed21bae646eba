"""Kubeflow's pods, as hosts of a network of their own."""

from contextlib import closing

import pytest
from support.namespaces import Network
from support.runs import OUTLAST

pytestmark = pytest.mark.cluster


@pytest.fixture
def pods(require, tmp_path):
    """Each has a second interface, which comes first by name and by address and leads nowhere."""
    require()
    with closing(Network(tmp_path, ["job-master-0", "job-worker-0"], {})) as network:
        for host in network.hosts:
            host.run("ip", "link", "add", "docker0", "type", "bridge")
            host.run("ip", "address", "add", "10.1.0.1/24", "dev", "docker0")
            host.run("ip", "link", "set", "docker0", "up")
        yield network.hosts


def test_each_pod_runs_its_ranks_and_they_meet_on_the_interface_between_the_pods(pods, work):
    with (work.folder / "loop.py").open("a") as loop:
        loop.write("if 'RANK' in os.environ:\n    print('gloo', os.getenv('RANK'), os.getenv('GLOO_SOCKET_IFNAME'))\n")
    started = []
    for number, pod in enumerate(pods):
        given = {"RANK": str(number), "WORLD_SIZE": "4", "MASTER_ADDR": pods[0].name, "PET_NODE_RANK": str(number)}
        given |= {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2"} | ({"GLOO_SOCKET_IFNAME": "eth0,"} if number else {})
        started.append(pod.start(*OUTLAST, *work.arguments("compute.launcher=platform"), **given, **work.environment))
    work.stepping(attempt=1)
    work.switch("finish")
    assert "completed" in work.ended(started[0], 0)
    assert work.ended(started[1], 0) == ""
    work.assert_completed()
    assert sorted(line.partition(" with ")[0] for line in work.logs() if line.startswith("rank ")) == [
        "rank 0/4 local 0/2 node 0 on job-master-0",
        "rank 1/4 local 1/2 node 0 on job-master-0",
        "rank 2/4 local 0/2 node 1 on job-worker-0",
        "rank 3/4 local 1/2 node 1 on job-worker-0",
    ]
    chosen = sorted(line for line in work.logs() if line.startswith("gloo "))
    assert chosen == ["gloo 0 eth0", "gloo 1 eth0", "gloo 2 eth0,", "gloo 3 eth0,"], "the user's own choice stands"
