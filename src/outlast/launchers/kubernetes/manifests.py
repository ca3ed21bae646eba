"""The objects that a job stands for. Pure."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any

from outlast.job.settings.compute import Kubernetes
from outlast.job.settings.evals import EvalCompute
from outlast.storage.records import Json

RUN, ROLE, SUBMISSION = "outlast/run", "outlast/role", "outlast/job"
CONTAINER = "outlast"
_GRACE_SECONDS = 300
_MOST_RESTARTS = 100
_KEPT_SECONDS = 600
# By default a pod waits five minutes for a node that has gone silent.
_DEAD_NODES = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for state in ("not-ready", "unreachable")
]


def job_name(label: str, token: str) -> str:
    """It is a Service's name too, and with an index a host's."""
    words = re.sub("[^a-z0-9]+", "-", label.lower())[:32].strip("-")
    return f"{words if words[:1].isalpha() else f'run-{words}'.rstrip('-')}-{token}"


def run_job(compute: Kubernetes, name: str, run_id: str, url: str, variables: Mapping[str, str]) -> Json:
    cpus = compute.ranks_per_node * (compute.threads or 1)
    labels = {RUN: run_id, SUBMISSION: name, ROLE: "run"}
    job = _job(compute, name, labels, ["run", url, name], variables, cpus, compute.gpus_per_node or 0, None)
    job["spec"] |= {
        "completionMode": "Indexed",
        "completions": compute.nodes,
        "parallelism": compute.nodes,
        # Counted over the whole Job, each restart would wait twice as long as the last, whichever pod it was.
        "backoffLimitPerIndex": _MOST_RESTARTS,
        "maxFailedIndexes": 0,
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
    }
    job["spec"]["template"]["spec"]["subdomain"] = name
    return job


def eval_job(
    compute: Kubernetes, own: EvalCompute, name: str, run: Json, command: Sequence[str], variables: Mapping[str, str]
) -> Json:
    """`run` is the run's own Job."""
    labels = run["metadata"]["labels"] | {ROLE: "eval"}
    job = _job(compute, name, labels, ["worker", *command], variables, own.cpus, own.gpus, own.image)
    job["metadata"] |= _owned_by(run)
    job["spec"]["backoffLimit"] = 0
    return job


def belongings(job: Json, secrets: Mapping[str, str]) -> list[Json]:
    """The Secret comes last: no container starts before it exists."""
    name, labels = job["metadata"]["name"], job["metadata"]["labels"]
    metadata = {"name": name, "labels": {key: labels[key] for key in (RUN, SUBMISSION)}} | _owned_by(job)
    spec = {"clusterIP": "None", "selector": {SUBMISSION: name, ROLE: "run"}, "publishNotReadyAddresses": True}
    data = {key: base64.b64encode(value.encode(errors="surrogateescape")).decode() for key, value in secrets.items()}
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec},
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "data": data},
    ]


def _owned_by(job: Json) -> Json:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}
    return {"ownerReferences": [owner]}


def _job(
    compute: Kubernetes,
    name: str,
    labels: Json,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    cpus: int,
    gpus: int,
    image: str | None,
) -> Json:
    limits = {"memory": str(compute.memory_bytes)} if compute.memory else {}
    limits |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
    # An image may ask for all of its node's GPUs, and get them without having reserved any.
    variables = ({} if gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}) | dict(variables)
    own = {"OUTLAST_HOST": "status.podIP", "OUTLAST_NAMESPACE": "metadata.namespace"}
    claims = {claim: f"volume-{number}" for number, claim in enumerate(dict.fromkeys(compute.volumes.values()))}
    container = {
        "name": CONTAINER,
        "image": image or compute.image,
        "command": ["python3", "-P", "-m", "outlast.supervisor", "kubernetes", *map(_literal, arguments)],
        "env": [
            *({"name": key, "valueFrom": {"fieldRef": {"fieldPath": field}}} for key, field in own.items()),
            *({"name": key, "value": _literal(value)} for key, value in variables.items()),
        ],
        "envFrom": [{"secretRef": {"name": labels[SUBMISSION]}}],
        "resources": {"requests": {"cpu": str(cpus)}, "limits": limits},
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            *({"name": claims[claim], "mountPath": path} for path, claim in compute.volumes.items()),
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "shareProcessNamespace": True,  # so that process 1 is not ours, and reaps orphans
        "tolerations": _DEAD_NODES,
        "containers": [container],
        "volumes": [
            {"name": "shm", "emptyDir": {"medium": "Memory"}},  # NCCL needs more than the usual 64 MB
            *({"name": volume, "persistentVolumeClaim": {"claimName": claim}} for claim, volume in claims.items()),
        ],
    }
    queue = {"kueue.x-k8s.io/queue-name": compute.queue} if compute.queue else {}
    template = patched({"metadata": {"labels": labels}, "spec": pod}, compute.pod)
    # A pod on a dead node never finishes terminating. If it does live on, the journal fences it.
    spec = {
        "template": template,
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "podReplacementPolicy": "TerminatingOrFailed",
    }
    metadata = {"name": name, "labels": labels | queue}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": spec | ({"suspend": True} if queue else {}),
    }


def _literal(text: str) -> str:
    """Kubernetes reads `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def patched(base: Any, patch: Any) -> Any:
    """Mappings merge, and null removes. So do lists of mappings, by each item's `name` or `key`."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: patched(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if not (isinstance(base, list) and isinstance(patch, list) and all(isinstance(it, dict) for it in base + patch)):
        return patch
    items = list(base)
    for item in patch:
        same = (
            n for n, ours in enumerate(base) if any(item.get(by) and item[by] == ours.get(by) for by in ("name", "key"))
        )
        if (number := next(same, None)) is None:
            items.append(item)
        else:
            items[number] = patched(items[number], item)
    return items
