"""The API server through `kubectl`, which brings every cloud's sign-in; and what its objects say."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from outlast.errors import InputError
from outlast.launchers.kubernetes.manifests import CONTAINER
from outlast.launchers.scheduler.submit import SchedulerError
from outlast.storage.records import Json

_REFUSALS = (
    r"\((Forbidden|BadRequest|NotFound|Invalid)\)| is invalid|validating data"
    r"|Unauthorized|logged in|context .* (not found|not exist)"
)
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_BAD_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_PULL_PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Kubectl:
    context: str | None
    namespace: str | None

    def create(self, manifest: Json, *options: str) -> None:
        """Unless it exists. Never `apply`, which would copy a Secret into an annotation."""
        try:
            self._call("create", "--filename=-", *options, text=json.dumps(manifest))
        except SchedulerError as error:
            if "(AlreadyExists)" not in str(error):
                raise

    def get(self, kinds: str, selector: str) -> list[Json]:
        return list(json.loads(self._call("get", kinds, "--output=json", selector))["items"])

    def delete_jobs(self, selector: str) -> None:
        self._call("delete", "jobs", "--wait=false", "--ignore-not-found", selector)

    def _call(self, *arguments: str, text: str = "") -> str:
        if not shutil.which("kubectl"):
            raise InputError("compute.launcher is kubernetes, and there is no kubectl here. Install it.")
        argv = ["kubectl", *(f"--{name}={value}" for name, value in vars(self).items() if value), *arguments]
        try:
            # Not --request-timeout, with which kubectl in a pod no longer finds its own cluster.
            done = subprocess.run(argv, input=text, capture_output=True, text=True, start_new_session=True, timeout=120)
        except subprocess.TimeoutExpired:
            raise SchedulerError("Kubernetes does not answer") from None
        if done.returncode:
            said = " ".join(line for line in done.stderr.splitlines() if not re.match(r"[EW]\d{4} ", line))
            raise (RefusedError if re.search(_REFUSALS, said) else SchedulerError)(f"kubectl: {said.rstrip('.')}")
        return done.stdout


class RefusedError(SchedulerError):
    """Asking again is unlikely to help."""

    exit_status = InputError.exit_status


def end_of(job: Json) -> Json | None:
    """The condition that ends it. A pod on a dead node keeps it from ever being `Complete` or `Failed`."""
    ends = ("SuccessCriteriaMet", "FailureTarget", "Complete", "Failed")
    return next(
        (it for it in job["status"].get("conditions", ()) if it["type"] in ends and it["status"] == "True"), None
    )


def container_state(pod: Json) -> Json:
    return next((it["state"] for it in pod["status"].get("containerStatuses", ()) if it["name"] == CONTAINER), {})


def may_run(pod: Json) -> bool:
    """Past its grace period it is dead, whatever its node last said."""
    deadline = pod["metadata"].get("deletionTimestamp")
    return pod["status"]["phase"] in ("Pending", "Running") and not (deadline and _age_seconds(deadline) > 0)


def obstacles(pod: Json) -> Iterator[tuple[str, bool]]:
    """Why it has not started, and whether it never will."""
    if pod["status"]["phase"] != "Pending" or pod["metadata"].get("deletionTimestamp"):
        return
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            yield f"{condition.get('reason')}: {condition.get('message', '')}", False
    for container in (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())):
        if (waiting := container["state"].get("waiting")) and (reason := waiting.get("reason")) not in _ORDINARY_WAITS:
            age = _age_seconds(pod["status"].get("startTime") or pod["metadata"]["creationTimestamp"])
            is_hopeless = reason in _BAD_IMAGE[2:] or (reason in _BAD_IMAGE and age > _PULL_PATIENCE_SECONDS)
            yield f"{reason}: {waiting.get('message', '')}", is_hopeless


def _age_seconds(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
