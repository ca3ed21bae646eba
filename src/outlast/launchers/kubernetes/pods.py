"""What runs in a pod, as `python -m outlast.supervisor kubernetes ROLE ...`.

`run RUN JOB` is each pod of the run's Job, of which the first has the supervisor. `worker RUN ...` is an eval's Job.
"""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.handover import Outcome
from outlast.launchers.interface import LaunchContext, Supervision
from outlast.launchers.kubernetes import manifests
from outlast.launchers.kubernetes.kubectl import Kubectl, KubernetesRefusedError
from outlast.launchers.kubernetes.memory_kills import MemoryKillReporter
from outlast.launchers.kubernetes.scheduler import KubernetesScheduler
from outlast.launchers.kubernetes.status import container_state, ending_condition, has_started, obstacles
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.scheduler.containers import ContainerLauncher, run_container
from outlast.launchers.scheduler.in_job import run_worker
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.launchers.scheduler.launcher import EvalJob, FindSuccessor
from outlast.runs import lease
from outlast.runs.journal import messages
from outlast.storage.records import Json
from outlast.system.threads import in_background

log = logging.getLogger("outlast")
_SIGNAL_OFFSET = 128
"""A container that signal N has killed has the exit code 128 + N."""


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    """Play the role that the first argument names, and return the container's exit code."""
    role, run_url, *role_arguments = arguments
    if role == "worker":
        status = run_worker(run_url, *role_arguments)
        return _SIGNAL_OFFSET - status if status < 0 else status
    job_name = role_arguments[0]
    pod_index = int(os.environ["JOB_COMPLETION_INDEX"])
    make_launcher = partial(KubernetesLauncher, job_name)
    request_path = KubernetesScheduler.request_path(job_name)
    handle = KubernetesScheduler.handle(job_name)
    run = partial(run_container, run_url, request_path, handle, pod_index, supervision, make_launcher)
    return Outcome.capture(run).print_error()


class KubernetesLauncher(ContainerLauncher):
    """Runs ranks in the Job's pods, and evals as further Jobs. It first deletes an earlier supervisor's evals."""

    def __init__(
        self, job_name: str, leader: Leader, node_count: int, find_successor: FindSuccessor, site: LaunchContext
    ) -> None:
        super().__init__(leader, node_count, find_successor, site)
        self._job_name = job_name
        self._is_closed = threading.Event()
        self._memory_kills = MemoryKillReporter(site.store)
        # This pod's predecessor may have been killed for memory, and the supervisor is about to end its attempt.
        if self._report_memory_kills() and node_count > 1:
            in_background(self._watch_other_pods)
        if site.job.eval_compute:
            with suppress(SchedulerError), _explaining_missing_rights():
                _kubectl().delete_jobs(manifests.selector(job_name, "eval"))

    def close(self) -> None:
        self._is_closed.set()
        super().close()

    def _report_memory_kills(self) -> bool:
        """Report the Job's containers that ran out of memory. Return False if this pod cannot look at pods at all."""
        try:
            self._memory_kills.report(_kubectl().get("pods", manifests.selector(self._job_name, "run")))
        except (KubernetesRefusedError, InputError):  # The pod lacks the right, or its image lacks kubectl.
            return False
        except OutlastError as error:
            log.warning("The Job's pods could not be read: %s", error)
        return True

    def _watch_other_pods(self) -> None:
        """Keep reporting kills. The supervisor gives a silent pod a whole lease, so a report comes in time."""
        while not self._is_closed.wait(lease.LEASE_SECONDS / 3):
            self._report_memory_kills()

    def start_eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob:
        site = self._site
        name = manifests.job_name(label, uuid.uuid4().hex[:10])
        variables = KubernetesScheduler(site.job, site.store).plain_variables

        def make_manifest() -> Json:
            owners = _kubectl().get("jobs", manifests.selector(self._job_name, "run"))
            if not owners:
                raise SchedulerError("the run's own Job has been deleted")
            worker_arguments = [site.store.url, path, role]
            return manifests.eval_job(site.job.compute, compute, name, owners[0], worker_arguments, variables)

        return KubernetesEvalJob(site, name, make_manifest)


class KubernetesEvalJob(EvalJob):
    """An eval's own Job. Its manifest is made in the background thread, because that needs the API server too."""

    def __init__(self, site: LaunchContext, name: str, make_manifest: Callable[[], Json]) -> None:
        self._make_manifest = make_manifest
        self._is_created = False
        super().__init__(site, name)

    def submit_and_poll(self, after_error: bool) -> int | None:
        with _explaining_missing_rights():
            if not self._is_created:
                _kubectl().create(self._make_manifest())
                self._is_created = True
            jobs = _kubectl().get("jobs", f"--field-selector=metadata.name={self.name}")
            pods = _kubectl().get("pods", f"--selector=job-name={self.name}")
        for pod in pods:
            for obstacle in obstacles(pod):
                # A SchedulerError is logged, and the Job is polled again.
                error_class = InputError if obstacle.is_permanent else SchedulerError
                raise error_class(f"A pod of the eval's Job {self.name} cannot start. {obstacle.description}")
            self.stand_in_pid = 1 if has_started(pod) else 0
            if termination := container_state(pod).get("terminated"):
                self.ran_out_of_memory = termination.get("reason") == "OOMKilled"
                exit_code = int(termination["exitCode"])
                return _SIGNAL_OFFSET - exit_code if exit_code > _SIGNAL_OFFSET else exit_code
        if not jobs or ending_condition(jobs[0]):
            return messages.LOST
        return None

    def remove(self, has_ended: bool) -> None:
        _kubectl().delete_jobs(f"--field-selector=metadata.name={self.name}")


def _kubectl() -> Kubectl:
    """Return a kubectl that acts as this pod's service account, in this pod's namespace."""
    return Kubectl(context=None, namespace=os.environ["OUTLAST_NAMESPACE"])


@contextmanager
def _explaining_missing_rights() -> Iterator[None]:
    """Turn the API server's refusal of this pod's request into an InputError that says which right the pod needs."""
    try:
        yield
    except KubernetesRefusedError as error:
        fix = "Give the pods a service account that may create Jobs, or take compute from the evals."
        raise InputError(f"An eval with its own compute is a Job that a pod makes. {error}. {fix}") from None
