"""The Kubernetes objects that stand for a run and its evals. These functions contact nothing."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from outlast.job.settings.compute import Kubernetes
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.scheduler import sizes
from outlast.storage.records import Json

RUN_LABEL = "outlast/run"
"""Holds the run's id."""
JOB_LABEL = "outlast/job"
"""Holds the name of the run's Job, also on the objects that belong to that Job."""
ROLE_LABEL = "outlast/role"
"""Holds `run` or `eval`."""
CONTAINER_NAME = "outlast"
_GRACE_SECONDS = 300
_MAX_RESTARTS = 100
_KEPT_AFTER_END_SECONDS = 600
# By default, a pod waits five minutes for a node that has gone silent.
_DEAD_NODE_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
    for state in ("not-ready", "unreachable")
]
_GPU = "nvidia.com/gpu"
_GPU_NODE_TOLERATION = {"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}
# For the model's download and the cache. This still fits a node whose whole disk has 20 GB.
_DISK_WITH_GPUS = "10Gi"
_USER_ID = 1000
# No image need know that user. Libraries want a home for their caches, and torch's compiler wants the user's name.
_VARIABLES_OF_USER = {"HOME": "/tmp", "USER": "outlast"}
_VARIABLES_FROM_POD_FIELDS = {"OUTLAST_HOST": "status.podIP", "OUTLAST_NAMESPACE": "metadata.namespace"}


def selector(job_name: str, role: Literal["run", "eval"]) -> str:
    """Return kubectl's option that selects a run's Job and its pods, or the Jobs and pods of that Job's evals."""
    return f"--selector={JOB_LABEL}={job_name},{ROLE_LABEL}={role}"


def job_name(label: str, unique_suffix: str) -> str:
    """Return a Job's name, made from any text. It is also valid as a Service's name and, with an index, as a host's."""
    words = re.sub("[^a-z0-9]+", "-", label.lower())[:32].strip("-")
    if not words[:1].isalpha():
        words = f"run-{words}".rstrip("-")
    return f"{words}-{unique_suffix}"


def run_job(compute: Kubernetes, name: str, run_id: str, run_url: str, variables: Mapping[str, str]) -> Json:
    """Return the Indexed Job of a run, with one pod for each node. It succeeds when pod 0, the supervisor's, does."""
    labels = {RUN_LABEL: run_id, JOB_LABEL: name, ROLE_LABEL: "run"}
    container = _container(
        compute,
        image=compute.image,
        arguments=["run", run_url, name],
        variables=variables,
        secret_name=name,
        cpus=sizes.cores(compute, compute.gpus_per_node or 0),
        gpus=compute.gpus_per_node or 0,
    )
    job = _job(compute, name, labels, container, run_url)
    job["spec"] |= {
        "completionMode": "Indexed",
        "completions": compute.nodes,
        "parallelism": compute.nodes,
        # Counted over the whole Job, each restart would wait twice as long as the last, whichever pod it was.
        "backoffLimitPerIndex": _MAX_RESTARTS,
        "maxFailedIndexes": 0,
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
    }
    job["spec"]["template"]["spec"]["subdomain"] = name
    return job


def eval_job(
    compute: Kubernetes,
    eval_compute: EvalCompute,
    name: str,
    owner: Json,
    worker_arguments: Sequence[str],
    variables: Mapping[str, str],
) -> Json:
    """Return the Job of one try of an eval. `owner` is the run's Job, whose Secret it uses and with which it goes."""
    labels = owner["metadata"]["labels"] | {ROLE_LABEL: "eval"}
    container = _container(
        compute,
        image=eval_compute.image or compute.image,
        arguments=["worker", *worker_arguments],
        variables=variables,
        secret_name=labels[JOB_LABEL],
        cpus=eval_compute.cpus,
        gpus=eval_compute.gpus,
    )
    job = _job(compute, name, labels, container, run_url=worker_arguments[0])
    job["metadata"]["ownerReferences"] = [_reference_to(owner)]
    job["spec"]["backoffLimit"] = 0
    return job


def service_and_secret(job: Json, secrets: Mapping[str, str]) -> list[Json]:
    """Return the headless Service and the Secret that a run's Job owns, in the order in which to create them.

    The Secret comes last. No container starts before it exists, so creating it is what releases the Job.
    """
    name = job["metadata"]["name"]
    job_labels = job["metadata"]["labels"]
    metadata = {
        "name": name,
        "labels": {RUN_LABEL: job_labels[RUN_LABEL], JOB_LABEL: job_labels[JOB_LABEL]},
        "ownerReferences": [_reference_to(job)],
    }
    service = {"clusterIP": "None", "selector": {JOB_LABEL: name, ROLE_LABEL: "run"}, "publishNotReadyAddresses": True}
    data = {key: base64.b64encode(value.encode(errors="surrogateescape")).decode() for key, value in secrets.items()}
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "data": data},
    ]


def _reference_to(job: Json) -> Json:
    return {"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}


def _container(
    compute: Kubernetes,
    image: str | None,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    secret_name: str,
    cpus: int,
    gpus: int,
) -> Json:
    """Return our container, which runs `python3 -m outlast.supervisor kubernetes ARGUMENTS`."""
    requests = {"cpu": str(cpus), "memory": str(sizes.memory_bytes(compute, gpus))}
    # Kueue admits no pod that asks for a resource for which its queue has no quota.
    if gpus and not compute.queue:
        requests["ephemeral-storage"] = _DISK_WITH_GPUS
    variables = {**_VARIABLES_OF_USER, **variables}
    limits = {}
    if compute.memory:
        limits["memory"] = str(compute.memory_bytes)
    if gpus:
        limits[_GPU] = str(gpus)
    else:
        # An image may ask for all of its node's GPUs, and get them without having reserved any.
        variables = {"NVIDIA_VISIBLE_DEVICES": "void", **variables}
    env: list[Json] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}
        for name, field in _VARIABLES_FROM_POD_FIELDS.items()
    ]
    env += [{"name": name, "value": _escape_dollars(value)} for name, value in variables.items()]
    volume_names = _volume_names(compute)
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    mounts += [{"name": volume_names[claim], "mountPath": path} for path, claim in compute.volumes.items()]
    return {
        "name": CONTAINER_NAME,
        "image": image,
        "command": ["python3", "-P", "-m", "outlast.supervisor", "kubernetes", *map(_escape_dollars, arguments)],
        "env": env,
        "envFrom": [{"secretRef": {"name": secret_name}}],
        "resources": {"requests": requests, "limits": limits},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _job(compute: Kubernetes, name: str, labels: Json, container: Json, run_url: str) -> Json:
    """Return a Job whose pods run `container`, with the user's `compute.pod` merged in, for Kueue if a queue is set."""
    volumes: list[Json] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]  # NCCL needs more than the usual 64 MB.
    for claim, volume_name in _volume_names(compute).items():
        volumes.append({"name": volume_name, "persistentVolumeClaim": {"claimName": claim}})
    gpu_tolerations = [_GPU_NODE_TOLERATION] if _GPU in container["resources"]["limits"] else []
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "shareProcessNamespace": True,  # Process 1 is then not ours, and reaps orphans.
        "tolerations": [*_DEAD_NODE_TOLERATIONS, *gpu_tolerations],
        "securityContext": _security_context(run_url),
        "containers": [container],
        "volumes": volumes,
    }
    if compute.image_secret:
        pod["imagePullSecrets"] = [{"name": compute.image_secret}]
    spec = {
        "template": merge_patch({"metadata": {"labels": labels}, "spec": pod}, compute.pod),
        "ttlSecondsAfterFinished": _KEPT_AFTER_END_SECONDS,
        # A pod on a dead node never finishes terminating. If it does live on, the journal fences it.
        "podReplacementPolicy": "TerminatingOrFailed",
    }
    job_labels = dict(labels)
    if compute.queue:
        job_labels["kueue.x-k8s.io/queue-name"] = compute.queue
        spec["suspend"] = True
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": job_labels}, "spec": spec}


def _security_context(run_url: str) -> Json:
    """Return a pod's security context, which meets the `restricted` Pod Security Standard unless it must be root's.

    A run folder on a shared volume is written by the user's own command too, so its pods run as that user.
    """
    is_in_bucket = "://" in run_url
    user = _USER_ID if is_in_bucket else os.getuid()
    group = _USER_ID if is_in_bucket else os.getgid()
    return {
        "runAsUser": user,
        "runAsGroup": group,
        "runAsNonRoot": user != 0,
        "seccompProfile": {"type": "RuntimeDefault"},
    }


def _volume_names(compute: Kubernetes) -> dict[str, str]:
    """Return a name for the pod's volume of each claim in `compute.volumes`. A claim mounted twice is one volume."""
    claims = dict.fromkeys(compute.volumes.values())
    return {claim: f"volume-{number}" for number, claim in enumerate(claims)}


def _escape_dollars(text: str) -> str:
    """Return text that Kubernetes passes on unchanged. It would expand `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")


def merge_patch(base: Any, patch: Any) -> Any:
    """Return the JSON value `base` with `patch` laid over it.

    Two dicts are merged key by key, and None removes a key. Two lists of dicts are merged item by item, where items
    have the same `name` or `key`, and the other items are appended. Any other value of the patch replaces the base.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: merge_patch(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if not (_is_list_of_dicts(base) and _is_list_of_dicts(patch)):
        return patch
    items = list(base)
    for patch_item in patch:
        index = _index_of_same_item(base, patch_item)
        if index is None:
            items.append(patch_item)
        else:
            items[index] = merge_patch(items[index], patch_item)
    return items


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _index_of_same_item(items: list[Json], wanted: Json) -> int | None:
    """Return the index of the first item that has the same `name` or `key` as `wanted`, or None."""
    for index, item in enumerate(items):
        if any(wanted.get(field) and wanted[field] == item.get(field) for field in ("name", "key")):
            return index
    return None
