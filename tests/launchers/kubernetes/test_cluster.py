"""Jobs on a real control plane, in a restricted namespace. The user's machine is the head, whose /tmp no pod sees."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from support.hub import TOKEN
from support.kubernetes import PROGRAMS, Cluster
from support.runs import OUTLAST, kill_together, wait_for, write_job
from support.s3 import KEYS
from support.service import small_job
from support.travelling import SECRET, bits, travelling_job

pytestmark = pytest.mark.cluster
QUICK = {
    "outlast.runs.lease": {"LEASE_SECONDS": 8, "RENEW_SECONDS": 1},
    "outlast.storage.polling": {"_IN_A_BUCKET": {"receipts": 0.5, "requests": 1, "progress": 1, "followers": 1}},
    "outlast.launchers.kubernetes.status": {"_PULL_PATIENCE_SECONDS": 3},
    "outlast.launchers.scheduler.submit": {"_LONGEST_PAUSE_SECONDS": 2},
}
ON_KUBERNETES = {"launcher": "kubernetes", "image": "outlast", "namespace": "team", "context": "lab", "memory": "2Gi"}
# The bucket is only in reach from the cluster's network. A command for each look would keep a core busy.
_PRINT_STATUSES = """
import json, sys, outlast
for url in sys.stdin:
    try:
        print(json.dumps(outlast.open(url.strip()).status()), flush=True)
    except outlast.OutlastError:
        print(json.dumps({"attempts": [], "state": None}), flush=True)
"""


@pytest.fixture(scope="module")
def cluster(require, tmp_path_factory):
    require("openssl", str(PROGRAMS / "kube-apiserver"))
    constants = json.dumps(json.loads(os.environ["OUTLAST_TEST_CONSTANTS"]) | QUICK)
    image = {"PYTHONPATH": os.environ["PYTHONPATH"], "OUTLAST_TEST_CONSTANTS": constants}
    with closing(Cluster(tmp_path_factory.mktemp("cluster"), image)) as started:
        started.member |= image | {"PASSPHRASE": SECRET}
        started.start()
        command = started.head.argv(sys.executable, "-P", "-c", _PRINT_STATUSES)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=started.network.environment | started.member, **pipes) as statuses:
            started.statuses = statuses
            yield started


class User:
    def __init__(self, cluster, job, url=None):
        self.cluster, self.job, self.url = cluster, job, url or f"s3://runs/{uuid.uuid4().hex}"
        self.gate = f"s3://runs/gate-{uuid.uuid4().hex}"

    def start(self, *arguments):
        return self.cluster.head.start(*arguments, cwd=self.job.parent, **self.cluster.member)

    def run(self, *overrides):
        return self.start(*OUTLAST, "run", self.job, "--dir", self.url, f"compute.env.GATE={self.gate}", *overrides)

    def ended(self, process, status=0):
        wait_for(lambda: process.poll() is not None, seconds=240)
        output = process.output.read_text()
        assert process.returncode == status and "\nTraceback" not in f"\n{output}", output + self.pod_logs()
        return output

    def command(self, *arguments):
        return self.ended(self.start(*OUTLAST, *arguments))

    def status(self):
        time.sleep(0.2)
        print(self.url, file=self.cluster.statuses.stdin, flush=True)
        return json.loads(self.cluster.statuses.stdout.readline())

    def stepping(self, after=0):
        """The number of the first attempt after that one to have taken steps."""

        def found():
            status = self.status()
            assert status["state"] not in ("failed", "completed"), status["message"]
            last = status["attempts"][after:][-1:]
            return (
                last
                and last[0]["outcome"] == "running"
                and (last[0]["step"] or 0) > last[0]["resumes"]
                and last[0]["number"]
            )

        return wait_for(found, seconds=200)

    def open_the_gate(self):
        code = "import sys; from outlast.storage.store import open_store; open_store(sys.argv[1]).write('open', b'')"
        self.ended(self.start(sys.executable, "-c", code, self.gate))

    def bits(self):
        return bits(self.command("metrics", self.url, "--json"), self.status())

    def pod_logs(self):
        return "".join(f"\n{log}:\n{log.read_text()}" for log in self.cluster.folder.glob("pods/*/log"))

    def assert_nothing_is_left(self):
        wait_for(lambda: not self.cluster.objects("jobs,pods,services,secrets"))
        wait_for(lambda: all(len(node.processes()) == 1 for node in self.cluster.nodes.values()))


@pytest.fixture(autouse=True)
def cleared(cluster):
    yield
    cluster.kubectl("delete", "jobs", "--all")
    cluster.enforce("restricted")
    for name, node in cluster.nodes.items():
        if not node.processes():
            cluster.start_node(name)


def test_two_pods_end_as_two_local_ranks_do_whatever_is_taken_away(cluster, tmp_path):
    soon = [{"key": "node.kubernetes.io/unreachable", "tolerationSeconds": 1}]
    pod = {"spec": {"serviceAccountName": "outlast", "tolerations": soon}}
    user = User(cluster, travelling_job(tmp_path / "it's $(here)", nodes=2, pod=pod, **ON_KUBERNETES))
    own = ["evals.norm.compute.cpus=1"]
    command = user.run(*own)
    here = User(cluster, user.job, str(tmp_path / "local"))
    local = here.start(*OUTLAST, "run", here.job, "--dir", here.url, "compute.launcher=local", "compute.nodes=1")
    attempt = user.stepping()
    [job] = cluster.objects("jobs")
    visible = json.dumps(cluster.objects("jobs,pods,services,events")) + json.dumps(
        cluster.objects("secrets")[0]["metadata"]
    )

    command.kill()
    command = user.run(*own)
    evicted = cluster.running_pods()[1]["metadata"]["name"]
    (body := tmp_path / "eviction.json").write_text(
        json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": evicted}})
    )
    cluster.kubectl("create", f"--raw=/api/v1/namespaces/team/pods/{evicted}/eviction", f"--filename={body}")
    attempt = user.stepping(after=attempt)
    first, second = user.status()["attempts"][:2]
    assert first["outcome"] == "preempted" and second["resumes"] == first["step"], "an eviction loses no step"

    os.kill(
        int((cluster.folder / "pods" / cluster.running_pods()[0]["metadata"]["name"] / "pid").read_text()),
        signal.SIGKILL,
    )
    attempt = user.stepping(after=attempt)

    lost = cluster.running_pods()[1]["spec"]["nodeName"]
    cluster.nodes[lost].crash()
    user.stepping(after=attempt)
    assert [each["metadata"]["uid"] for each in cluster.objects("jobs")] == [job["metadata"]["uid"]]
    user.open_the_gate()
    assert f"Following Kubernetes job {job['metadata']['name']}" in user.ended(command)
    cluster.start_node(lost)
    user.assert_nothing_is_left()

    logs = user.command("logs", user.url)
    assert "with $(PASSPHRASE) $$ and ***" in logs and "scored on my-job-v2-norm-step1200-" in logs
    for secret in (SECRET, KEYS["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in visible + logs + user.pod_logs() + json.dumps(user.status())
    assert "completed" in user.ended(user.run(*own)) and not cluster.objects("jobs"), "nothing is rented for nothing"

    here.ended(local)
    assert user.bits() == here.bits()


def test_a_stop_or_a_deleted_job_saves_and_leaves_no_pod(cluster, tmp_path):
    user = User(cluster, travelling_job(tmp_path / "work", nodes=2, **ON_KUBERNETES))
    command = user.run()
    attempt = user.stepping()
    command.kill()
    assert "under other settings" in user.ended(user.run("checkpoint.keep_last=5"), 2)
    assert "is stopped at step" in user.command("stop", user.url)
    # With nobody following it, the Job completes by itself.
    wait_for(lambda: cluster.objects("jobs")[0]["status"].get("completionTime"))
    assert [pod["status"]["phase"] for pod in cluster.objects("pods")] in (["Succeeded"], ["Succeeded"] * 2)
    cluster.kubectl("delete", "jobs", "--all")  # as its time to live would

    command = user.run()
    user.stepping(after=attempt)
    cluster.kubectl("delete", "jobs", "--all")
    assert "was deleted" in user.ended(command, 75)
    status = user.status()
    assert status["state"] == "stopped" and [each["lost_steps"] for each in status["attempts"]] == [0, 0]
    user.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("nodes", "account"),
    [
        (1, "default"),
        pytest.param(1, "outlast", marks=pytest.mark.long),
        pytest.param(2, "outlast", marks=pytest.mark.long),
    ],
)
def test_a_container_that_is_killed_for_memory_is_known_to_have_been(nodes, account, cluster, tmp_path, monkeypatch):
    """With no right to look at pods, the command that follows the run must tell. With it, the pods need no command."""
    monkeypatch.setitem(cluster.member, "HF_TOKEN", TOKEN)
    private = {"image": "private/outlast", "image_secret": "registry", "pod": {"spec": {"serviceAccountName": account}}}
    user = User(cluster, travelling_job(tmp_path / "work", nodes=nodes, ranks=nodes, **ON_KUBERNETES | private))
    command = user.run()
    attempt = user.stepping()
    if account == "outlast":
        command.kill()
    folder = cluster.folder / "pods" / cluster.running_pods()[nodes - 1]["metadata"]["name"]
    (folder / "out of memory").touch()
    first = psutil.Process(int((folder / "pid").read_text()))
    kill_together([first, *first.children(recursive=True)])
    user.stepping(after=attempt)
    killed = user.status()["attempts"][attempt - 1]
    assert killed["cause"] == "out_of_memory" and f"rank {nodes - 1}: its container was killed" in killed["message"]
    logs = wait_for(lambda: "memory: True token: ***" in (text := user.command("logs", user.url)) and text)
    assert TOKEN not in logs + user.pod_logs() + json.dumps(cluster.objects("jobs,pods,services,events"))
    command.kill()


def test_the_namespace_admits_only_restricted_pods_that_ask_for_cores_and_memory(cluster, tmp_path):
    user = User(cluster, travelling_job(tmp_path / "work", **ON_KUBERNETES | {"memory": None, "threads": None}))
    printed = user.command("run", user.job, "--dir", user.url, "--dry-run", "evals.norm.compute.gpus=1")
    job, _, _, scoring = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]["items"]

    def is_admitted(spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tried"}, "spec": spec}
        return bool(cluster.kubectl("create", "--dry-run=server", "-f", write_job(tmp_path, pod), check=False))

    cluster.kubectl("create", "quota", "asked", "--hard=requests.cpu=64,requests.memory=1Ti")
    try:
        wait_for(lambda: cluster.objects("resourcequotas")[0]["status"].get("used"))
        for spec in (each["spec"]["template"]["spec"] for each in (job, scoring)):
            assert is_admitted(spec)
            assert not is_admitted(spec | {"securityContext": {}})
            assert not is_admitted(spec | {"containers": [spec["containers"][0] | {"resources": {}}]})
    finally:
        cluster.kubectl("delete", "quota", "asked")


@pytest.mark.long
def test_what_keeps_a_job_from_starting_is_reported_in_the_platforms_words(cluster, tmp_path):
    user = User(cluster, travelling_job(tmp_path / "work", **ON_KUBERNETES))
    for overrides, message in (
        (["compute.namespace=default"], "cannot create resource"),
        (["compute.pod={spec: {nodeSelektor: {a: b}}}"], 'unknown field "nodeSelektor"'),
        (["entrypoint=loop.py:mian"], f"{tmp_path}/work/loop.py has no function named mian"),
    ):
        assert message in user.ended(user.run(*overrides), 2)
    assert user.status()["state"] is None and not cluster.objects("jobs")

    command = user.run("compute.gpus_per_node=2")
    wait_for(lambda: "Insufficient nvidia.com/gpu" in user.status().get("waiting", ""))
    command.send_signal(signal.SIGINT)
    assert "Unschedulable" in user.ended(command, 75)

    command = user.run("compute.queue=research")
    wait_for(lambda: "not been admitted by queue research" in command.output.read_text())
    command.kill()
    assert "is stopped" in user.command("stop", user.url) and not cluster.objects("jobs")

    assert 'Back-off pulling image "absent"' in user.ended(user.run("compute.image=absent"), 2)
    assert "credentials in compute.secrets" in user.ended(user.run("compute.secrets=[PASSPHRASE]"), 2)
    user.assert_nothing_is_left()


@pytest.mark.long
def test_a_teams_server_trains_a_model_on_a_shared_volume(cluster, tmp_path):
    cluster.enforce("baseline")  # The tests run as root, and so do pods that share their folder.
    (claim := cluster.folder / "claims/team-disk").mkdir(parents=True)
    (shared := tmp_path / "shared").symlink_to(claim)
    volume = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    items = [
        {
            "kind": "PersistentVolume",
            "spec": volume | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/unused"}},
        },
        {"kind": "PersistentVolumeClaim", "spec": volume | {"resources": {"requests": {"storage": "1Gi"}}}},
    ]
    items = [each | {"apiVersion": "v1", "metadata": {"name": "team-disk"}} for each in items]
    cluster.kubectl(
        "create", f"--filename={write_job(tmp_path, {'apiVersion': 'v1', 'kind': 'List', 'items': items}, 'disk.json')}"
    )
    user = User(cluster, write_job(tmp_path, small_job(tmp_path)))
    settings = [f"compute.{key}={value}" for key, value in ON_KUBERNETES.items()]
    settings.append(f"compute.volumes={json.dumps({str(claim): 'team-disk'})}")
    key = json.loads(user.command("user", "add", "ada", "--budget", "1h", "--dir", shared / "lab", "--json"))["key"]
    server = user.start(*OUTLAST, "serve", "--dir", shared / "lab", "--slots", 2, *settings)
    cluster.member |= {"OUTLAST_URL": "http://127.0.0.1:8000", "OUTLAST_KEY": key}
    user.url = json.loads(user.command("submit", user.job, "--json"))["run"]
    log = user.command("logs", "-f", user.url)
    status = json.loads(user.command("status", user.url, "--json"))
    assert "completed" in log, status["message"]
    user.command("download", user.url, "--to", tmp_path / "model")
    assert Path(tmp_path / "model/model.safetensors").exists() and status["supervisor_host"].startswith("job-")
    server.kill()
    user.assert_nothing_is_left()
