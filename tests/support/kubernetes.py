"""A real API server, scheduler and controller manager, three stand-in nodes and an S3 server, with no route out."""

import json
import re
import sys
from pathlib import Path

from support.namespaces import Network
from support.runs import wait_for
from support.s3 import KEYS, weed_command

PROJECT = Path(__file__).parents[2]
PROGRAMS = PROJECT / ".tools/kubernetes/bin"
SERVER, ADMIN, MEMBER = "https://10.77.0.1:6443", "the-administrators-token", "the-members-token"
BUCKET = {"AWS_ENDPOINT_URL": "http://10.77.0.1:8333", "AWS_EC2_METADATA_DISABLED": "true", **KEYS}


def write_kubeconfig(path, token, namespace):
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "lab"}
    config["clusters"] = [{"name": "lab", "cluster": {"server": SERVER, "insecure-skip-tls-verify": True}}]
    config["users"] = [{"name": "me", "user": {"token": token}}]
    config["contexts"] = [{"name": "lab", "context": {"cluster": "lab", "user": "me", "namespace": namespace}}]
    path.write_text(json.dumps(config))
    return str(path)


class Cluster:
    """The member has only the rights that the guide lists, in the namespace `team`."""

    def __init__(self, folder, image):
        """`image` is the environment that every container begins with."""
        self.folder, path = folder, f"{Path(sys.executable).parent}:{PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"
        self.network = Network(folder, ["head", "node-1", "node-2", "node-3"], {"PATH": path, "HOME": str(folder)})
        self.head, self.nodes = self.network.head, {host.name: host for host in self.network.hosts[1:]}
        self._admin = write_kubeconfig(folder / "admin", ADMIN, "team")
        self.member = BUCKET | {"KUBECONFIG": write_kubeconfig(folder / "member", MEMBER, "elsewhere")}
        in_tmp = [str(PROJECT)] * PROJECT.is_relative_to("/tmp")
        image = image | {"PATH": path, "HOME": "/tmp", "IN_THE_IMAGE": json.dumps(in_tmp)}
        (folder / "image.json").write_text(json.dumps(image))

    def start(self):
        folder, head = self.folder, self.head
        (folder / "s3").mkdir()
        head.start(*weed_command(folder / "s3", head.address, {"s3.port": 8333}), cwd=folder / "s3")
        head.start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        head.run("openssl", "genrsa", "-out", key := folder / "accounts.key", "2048")
        (folder / "tokens").write_text(f"{ADMIN},admin,1,system:masters\n{MEMBER},ada,2\n")
        head.start(
            *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={folder}/certificates"),
            *(f"--advertise-address={head.address}", f"--bind-address={head.address}", "--authorization-mode=RBAC"),
            *(f"--token-auth-file={folder}/tokens", "--service-cluster-ip-range=10.96.0.0/24"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--service-account-issuer=https://cluster.test",
        )
        wait_for(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok")
        common = (f"--kubeconfig={self._admin}", "--leader-elect=false", "--secure-port=0")
        head.start("kube-scheduler", *common)
        timing = ("--node-monitor-period=1s", "--node-monitor-grace-period=10s")
        head.start("kube-controller-manager", *common, *timing, f"--service-account-private-key-file={key}")
        for name in self.nodes:
            self.start_node(name)
        code = "from outlast.storage.store import open_store; open_store('s3://runs', 60).write('ready', b'makes it')"
        assert head.start(sys.executable, "-c", code, **BUCKET).wait() == 0
        self.kubectl("create", "namespace", "team")
        self.enforce("restricted")
        [rights] = re.findall(
            r"```yaml\n(apiVersion: rbac.*?)```", (PROJECT / "docs/reference/containers.md").read_text(), re.S
        )
        (folder / "rights.yaml").write_text(rights)
        self.kubectl("create", f"--filename={folder}/rights.yaml")
        self.kubectl("create", "rolebinding", "ada", "--role=outlast", "--user=ada")
        self.kubectl("create", "serviceaccount", "outlast")
        self.kubectl("create", "rolebinding", "pods", "--role=outlast", "--serviceaccount=team:outlast")
        wait_for(lambda: len(self.objects("serviceaccounts")) == 2)
        wait_for(lambda: [node["spec"].get("taints") for node in self.objects("nodes")] == [None] * 3)

    def enforce(self, level):
        """Admit only pods that meet this Pod Security Standard."""
        self.kubectl("label", "--overwrite", "namespace", "team", f"pod-security.kubernetes.io/enforce={level}")

    def start_node(self, name):
        host = self.nodes[name]
        host.start(
            sys.executable, "-m", "support.kubelet", name, host.address, self.folder, PYTHONPATH=str(PROJECT / "tests")
        )

    def kubectl(self, *arguments, check=True):
        return self.head.run("kubectl", f"--kubeconfig={self._admin}", *arguments, check=check)

    def objects(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def running_pods(self):
        """By index."""
        pods = (pod for pod in self.objects("pods") if pod["status"]["phase"] == "Running")
        return {
            int(index): pod
            for pod in pods
            if (index := pod["metadata"]["labels"].get("batch.kubernetes.io/job-completion-index"))
            and "deletionTimestamp" not in pod["metadata"]
        }

    def close(self):
        self.network.close()
