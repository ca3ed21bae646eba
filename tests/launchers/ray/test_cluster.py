import json
import signal
import sys

import pytest
from support.ray import GPU, ray_cluster, start_node
from support.runs import OUTLAST, wait_for

pytestmark = pytest.mark.cluster
_LOOK = """
import json, ray
ray.init(logging_level="error")
groups = [group["state"] for group in ray.util.placement_group_table().values()]
actors = [(actor["Name"], actor["State"]) for actor in ray._private.state.actors().values()]
print(json.dumps([groups, actors]))
"""


@pytest.fixture(scope="module")
def cluster(require, tmp_path_factory):
    require()
    with ray_cluster(tmp_path_factory.mktemp("ray"), {"head": 2, "worker": 2}) as network:
        yield network


@pytest.fixture
def start(cluster, work):
    if not cluster.hosts[1].processes():  # An earlier test has crashed it.
        start_node(cluster.hosts[1], cpus=2)

    commands = []

    def start(*overrides):
        arguments = work.arguments("compute.launcher=ray", *overrides)
        commands.append(cluster.head.start(*OUTLAST, *arguments, cwd=work.folder, **work.environment))
        return commands[-1]

    yield start
    for command in commands:  # Or a failed test keeps the cluster's CPUs from the next.
        command.kill()


def actors_once_nothing_is_left(cluster):
    def ours():
        processes = [process for host in cluster.hosts for process in host.processes()]
        return [p for p in processes if "outlast." in " ".join(p.as_dict(["cmdline"])["cmdline"] or ())]

    def released():
        groups, actors = json.loads(cluster.head.run(sys.executable, "-P", "-c", _LOOK).splitlines()[-1])
        return set(groups) == {"REMOVED"} and {state for _, state in actors} == {"DEAD"} and actors

    wait_for(lambda: not ours())
    # Ray notices a dead driver in its own time.
    return [name for name, _ in wait_for(released)]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["compute.ranks=5"], "5 ranks of 1 CPU, and there is room for 4: the Ray cluster's 2 nodes have 2 CPUs"),
        (["compute.address=head:9"], "The Ray cluster at head:9 cannot be used"),
    ],
)
def test_what_the_cluster_cannot_give_is_refused(start, work, overrides, cause):
    if "address" in overrides[0]:
        work.set_constants("outlast.launchers.ray.launcher", _CONNECT_SECONDS=3)
    assert cause in work.ended(start(*overrides), 2)
    assert not work.path.exists()


def test_a_node_that_does_not_see_the_run_folder_is_named(cluster, start, work):
    work.path = cluster.unshared / "run"
    assert "worker does not see the run folder" in work.ended(start("compute.nodes=2"), 2)
    actors_once_nothing_is_left(cluster)


def test_a_run_outlasts_a_kill_a_stop_and_a_node_that_is_replaced(cluster, start, work):
    settings = ["compute.nodes=2", "name=mine", "evals.total.compute.cpus=1"]
    command = start(*settings)
    work.kill_a_rank(attempt=1)
    work.stepping(attempt=2)
    work.assert_secret_is_in_no_command_line()
    command.send_signal(signal.SIGTERM)
    work.ended(command, 75)

    command = start(*settings)
    assert work.stepping(attempt=3)["attempts"][-1]["resumes"] > 0
    cluster.hosts[1].crash()
    wait_for(lambda: "has lost a node" in command.output.read_text())
    start_node(cluster.hosts[1], cpus=2)
    assert work.stepping(attempt=4)["attempts"][-1]["ranks"] == 2
    work.switch("finish")
    work.ended(command, 0)
    work.assert_completed()
    assert work.outcomes() == ["failed", "stopped", "lost", "completed"]
    assert f"mine-total-step{work.status()['step']}.1" in actors_once_nothing_is_left(cluster)


@pytest.mark.long
def test_a_killed_supervisor_leaves_nothing_and_a_cut_link_leaves_fewer_ranks(cluster, start, work):
    settings = ["compute.ranks=4", "compute.min_ranks=2", "checkpoint.every=5steps"]
    work.shorten_the_lease()
    command = start(*settings)
    work.stepping(attempt=1)
    command.kill()
    actors_once_nothing_is_left(cluster)

    command = start(*settings)
    work.stepping(attempt=2)
    worker = cluster.hosts[1]
    worker.run("ip", "link", "set", "eth0", "down")
    try:
        work.stepping(attempt=3)
    finally:
        worker.crash()
        worker.run("ip", "link", "set", "eth0", "up")
    work.switch("finish")
    work.ended(command, 0)
    work.assert_completed()
    assert [(a["outcome"], a["ranks"]) for a in work.status()["attempts"]] == [
        ("lost", 4),
        ("lost", 4),
        ("completed", 2),
    ]
    # Two ranks share an actor of two CPUs, on a node whose GPU Ray does not hand out.
    assert {line for line in work.logs() if line.startswith("threads ")} == {f"threads 1, GPUs {GPU}"}
    actors_once_nothing_is_left(cluster)
