"""Talking to the API server through `kubectl`, which brings every cloud's way of signing in."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass

from outlast.errors import InputError
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.storage.records import Json

_REFUSAL = (
    r"\((Forbidden|BadRequest|NotFound|Invalid)\)| is invalid|validating data"
    r"|Unauthorized|logged in|context .* (not found|not exist)"
)
_DEBUG_LINE = r"[EW]\d{4} "


class KubernetesRefusedError(SchedulerError):
    """The API server understood a request and refused it, so asking again is unlikely to help."""

    exit_status = InputError.exit_status


@dataclass(frozen=True)
class Kubectl:
    """Runs `kubectl` in one context and namespace. None means kubectl's own default."""

    context: str | None
    namespace: str | None

    def create(self, manifest: Json, *options: str) -> None:
        """Create an object unless it exists. This never uses `apply`, which would copy a Secret into an annotation."""
        try:
            self._call("create", "--filename=-", *options, stdin=json.dumps(manifest))
        except SchedulerError as error:
            if "(AlreadyExists)" not in str(error):
                raise

    def get(self, kinds: str, selector: str) -> list[Json]:
        """Return the objects of these kinds that match `selector`, which is a whole option such as `--selector=a=b`."""
        return list(json.loads(self._call("get", kinds, "--output=json", selector))["items"])

    def delete_jobs(self, selector: str) -> None:
        """Begin to delete the matching Jobs and all that they own, without waiting for their pods to end."""
        self._call("delete", "jobs", "--wait=false", "--ignore-not-found", selector)

    def _call(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl and return its output. Raise KubernetesRefusedError or SchedulerError if it fails."""
        if not shutil.which("kubectl"):
            raise InputError("compute.launcher is kubernetes, and there is no kubectl here. Install it.")
        argv = ["kubectl"]
        if self.context:
            argv.append(f"--context={self.context}")
        if self.namespace:
            argv.append(f"--namespace={self.namespace}")
        try:
            # The timeout is not --request-timeout, with which kubectl in a pod no longer finds its own cluster.
            result = subprocess.run(
                [*argv, *arguments], input=stdin, capture_output=True, text=True, start_new_session=True, timeout=120
            )
        except subprocess.TimeoutExpired:
            raise SchedulerError("Kubernetes does not answer") from None
        if not result.returncode:
            return result.stdout
        complaint = " ".join(line for line in result.stderr.splitlines() if not re.match(_DEBUG_LINE, line))
        error_class = KubernetesRefusedError if re.search(_REFUSAL, complaint) else SchedulerError
        raise error_class(f"kubectl: {complaint.rstrip('.')}")
