"""Reading the state of Jobs and pods from the objects that the API server returns."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from outlast.launchers.kubernetes.manifests import CONTAINER_NAME
from outlast.storage.records import Json

# A pod on a dead node keeps its Job from ever being `Complete` or `Failed`, so the two earlier conditions count too.
_ENDING_CONDITIONS = ("SuccessCriteriaMet", "FailureTarget", "Complete", "Failed")
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_IMAGE_NOT_PULLED_YET = ("ErrImagePull", "ImagePullBackOff")
_IMAGE_NEVER_PULLED = ("InvalidImageName", "ErrImageNeverPull")
_PULL_PATIENCE_SECONDS = 180


class Obstacle(NamedTuple):
    """Something that keeps a pod from starting."""

    description: str
    is_permanent: bool


def ending_condition(job: Json) -> Json | None:
    """Return the condition that says a Job has succeeded or failed, or None while it has done neither."""
    for condition in job["status"].get("conditions", ()):
        if condition["type"] in _ENDING_CONDITIONS and condition["status"] == "True":
            return condition
    return None


def container_state(pod: Json) -> Json:
    """Return our container's state in a pod: a dict with the key `waiting`, `running` or `terminated`, or empty."""
    for container in pod["status"].get("containerStatuses", ()):
        if container["name"] == CONTAINER_NAME:
            return container["state"]
    return {}


def terminations_by_index(pods: list[Json]) -> dict[int, list[Json]]:
    """Return how our container ended in each pod that has ended, oldest first, grouped by the pod's index."""
    terminations: dict[int, list[Json]] = {}
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        if termination := container_state(pod).get("terminated"):
            index = int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
            terminations.setdefault(index, []).append(termination)
    return terminations


def has_started(pod: Json) -> bool:
    """Return whether our container in a pod is running, or has run."""
    state = container_state(pod)
    return "running" in state or "terminated" in state


def may_be_running(pod: Json) -> bool:
    """Return whether our container may be running. Once a deleted pod's grace period is over, it cannot be."""
    kill_time = pod["metadata"].get("deletionTimestamp")
    if kill_time and _seconds_since(kill_time) > 0:
        return False
    return pod["status"]["phase"] in ("Pending", "Running") and "running" in container_state(pod)


def obstacles(pod: Json) -> Iterator[Obstacle]:
    """Yield each reason why a pending pod has not started, other than the usual wait for its container to be made."""
    status = pod["status"]
    if status["phase"] != "Pending" or pod["metadata"].get("deletionTimestamp"):
        return
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            yield Obstacle(f"{condition.get('reason')}: {condition.get('message', '')}", is_permanent=False)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting")
        if not waiting or waiting.get("reason") in _ORDINARY_WAITS:
            continue
        reason = waiting.get("reason")
        pod_age = _seconds_since(status.get("startTime") or pod["metadata"]["creationTimestamp"])
        has_tried_long_enough = reason in _IMAGE_NOT_PULLED_YET and pod_age > _PULL_PATIENCE_SECONDS
        is_permanent = reason in _IMAGE_NEVER_PULLED or has_tried_long_enough
        description = f"{reason}: {waiting.get('message', '')}"
        if reason in _IMAGE_NOT_PULLED_YET and not pod["spec"].get("imagePullSecrets"):
            description += ". For a private image, name its registry's Secret in compute.image_secret"
        yield Obstacle(description, is_permanent)


def _seconds_since(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
