"""A stand-in for the kubelet of one node: `kubelet.py NODE ADDRESS FOLDER`. It runs each pod as a process.

A pod has its own host name and /tmp, and only the environment that its manifest and
`FOLDER/image.json` give it. The claim NAME is `FOLDER/claims/NAME`. Only the image `outlast` can be pulled,
and `private/outlast` with the Secret `registry`. A pod whose folder has a file `out of memory` ends OOMKilled.
"""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from support.kubernetes import ADMIN, SERVER, write_kubeconfig

NODE, ADDRESS, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
TRUSTING = ssl._create_unverified_context()
# The mounts are made while the host's /tmp is still in sight.
ENTER = """set -e; hostname "$1"; root=$2; shift 2
while [ "$1" != -- ]; do mkdir -p "$root$2"; mount --bind "$1" "$root$2"; shift 2; done; shift
mount --rbind "$root/tmp" /tmp; cd /; exec "$@" """


def api(method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": kind}
    request = Request(SERVER + path, body and json.dumps(body).encode(), headers, method=method)
    try:
        with urlopen(request, context=TRUSTING, timeout=20) as reply:
            return json.load(reply)
    except HTTPError as error:
        if error.code not in (404, 409):
            raise


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def expanded(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


class Pod:
    def __init__(self, pod):
        self.name, self.namespace, self.uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        self.path, self.folder = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}", FOLDER / "pods" / self.name
        self.process = self.deadline = self.said = None
        self.started = now()

    def tend(self, pod):
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if not self.process and not is_deleted and pod["status"]["phase"] == "Pending":
            self.start(pod)
        status = self.process.poll() if self.process else 137 if is_deleted else 0
        if self.process and status is None:
            if is_deleted and not self.deadline:
                self.deadline = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
                self.process.terminate()
            if self.deadline and time.monotonic() > self.deadline:
                self.process.kill()
        elif self.process or is_deleted:
            self.kill_what_is_left()
            code, log = 128 - status if status < 0 else status, self.folder / "log"
            ended = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": now()}
            ended["startedAt"] = self.started
            if (self.folder / "out of memory").exists():
                ended["reason"] = "OOMKilled"
            ended["message"] = log.read_text()[-2048:] if code and log.exists() else ""
            if pod["status"]["phase"] in ("Pending", "Running"):
                self.report("Failed" if code else "Succeeded", {"terminated": ended})
            if is_deleted:
                api("DELETE", self.path, {"gracePeriodSeconds": 0, "preconditions": {"uid": self.uid}})

    def start(self, pod):
        spec, [container] = pod["spec"], pod["spec"]["containers"]
        is_signed_in = {"name": "registry"} in spec.get("imagePullSecrets", ())
        if container["image"] != "outlast" and not (container["image"] == "private/outlast" and is_signed_in):
            problem = f'Back-off pulling image "{container["image"]}"'
            return self.report("Pending", {"waiting": {"reason": "ImagePullBackOff", "message": problem}})
        variables = json.loads((FOLDER / "image.json").read_text()) | {"POD_UID": self.uid}
        for source in container["envFrom"]:
            if not (secret := api("GET", f"/api/v1/namespaces/{self.namespace}/secrets/{source['secretRef']['name']}")):
                return self.report(
                    "Pending", {"waiting": {"reason": "CreateContainerConfigError", "message": "no secret"}}
                )
            variables |= {name: base64.b64decode(value).decode() for name, value in secret.get("data", {}).items()}
        fields = {"status.podIP": ADDRESS, "metadata.namespace": self.namespace}
        for kind in ("labels", "annotations"):
            fields |= {f"metadata.{kind}['{key}']": value for key, value in pod["metadata"].get(kind, {}).items()}
        for each in container["env"]:
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            variables[each["name"]] = fields[field] if field else expanded(each.get("value", ""), variables)
        (root := self.folder / "root").joinpath("tmp").mkdir(parents=True)
        account = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{spec['serviceAccountName']}/token"
        token = api("POST", account, {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}})
        write_kubeconfig(root / "tmp/kubeconfig", token["status"]["token"], "elsewhere")
        claims = {each["name"]: each.get("persistentVolumeClaim") for each in spec["volumes"]}
        mounts = [
            part
            for each in container["volumeMounts"]
            if (claim := claims.get(each["name"]))
            for part in (FOLDER / "claims" / claim["claimName"], each["mountPath"])
        ]
        mounts += [part for path in json.loads(variables.pop("IN_THE_IMAGE")) for part in (path, path)]
        command = [expanded(word, variables) for word in container["command"]]
        argv = ["unshare", "--uts", "--mount", "sh", "-c", ENTER, "sh", spec.get("hostname", self.name), root, *mounts]
        with (self.folder / "log").open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen(
                [*argv, "--", *command], env=variables | {"KUBECONFIG": "/tmp/kubeconfig"}, **options
            )
        (self.folder / "pid").write_text(str(self.process.pid))
        self.report("Running", {"running": {"startedAt": now()}})

    def kill_what_is_left(self):
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"POD_UID={self.uid}".encode() in (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)

    def report(self, phase, state):
        if self.said != (phase, list(state)):
            state = dict.fromkeys(("waiting", "running", "terminated")) | state
            container = {"name": "outlast", "state": state, "ready": phase == "Running", "restartCount": 0}
            status = {"phase": phase, "startTime": self.started, "podIP": ADDRESS}
            status["conditions"] = [{"type": "Ready", "status": str(phase == "Running")}]
            status["containerStatuses"] = [container | {"image": "outlast", "imageID": ""}]
            api("PATCH", f"{self.path}/status", {"status": status})
            self.said = (phase, [name for name in state if state[name]])


def main():
    room = {"cpu": "8", "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": "20"}
    api("POST", "/api/v1/nodes", {"metadata": {"name": NODE, "labels": {"kubernetes.io/hostname": NODE}}})
    pods, beaten = {}, 0
    while True:
        try:
            if time.monotonic() - beaten > 1:
                beaten, ready = time.monotonic(), {"type": "Ready", "status": "True", "lastHeartbeatTime": now()}
                api(
                    "PATCH",
                    f"/api/v1/nodes/{NODE}/status",
                    {"status": {"capacity": room, "allocatable": room, "conditions": [ready]}},
                )
            listed = api("GET", f"/api/v1/pods?fieldSelector=spec.nodeName={NODE}")["items"]
            for pod in listed:
                pods.setdefault(pod["metadata"]["uid"], Pod(pod)).tend(pod)
            for uid in pods.keys() - {pod["metadata"]["uid"] for pod in listed}:
                pods.pop(uid).kill_what_is_left()
        except OSError:
            traceback.print_exc()
        time.sleep(0.25)


if __name__ == "__main__":
    main()
