"""What runs in a pod, as `python -m outlast.supervisor kubernetes ROLE ...`.

`run RUN JOB` is each pod of the run's Job, of which the first has the supervisor. `worker RUN ...` is an eval's Job.
"""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from outlast.errors import InputError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import Site, Supervision
from outlast.launchers.kubernetes import manifests
from outlast.launchers.kubernetes.kubectl import Kubectl, RefusedError, container_state, end_of, obstacles
from outlast.launchers.kubernetes.manifests import ROLE, SUBMISSION
from outlast.launchers.kubernetes.scheduler import Kubernetes
from outlast.launchers.multinode.mailbox import Leader
from outlast.launchers.scheduler.allocation import EvalJob, run_worker
from outlast.launchers.scheduler.containers import ContainerLauncher, take_part
from outlast.launchers.scheduler.handover import Outcome
from outlast.launchers.scheduler.submit import SchedulerError
from outlast.runs.journal import messages
from outlast.storage.records import Json


def main(arguments: Sequence[str], supervision: Supervision) -> int:
    role, url, *rest = arguments
    if role == "worker":
        return 128 - status if (status := run_worker(url, *rest)) < 0 else status
    name, index = rest[0], int(os.environ["JOB_COMPLETION_INDEX"])
    return Outcome.of(partial(take_part, Kubernetes, url, name, index, supervision, partial(_Launcher, name))).printed()


def _kubectl() -> Kubectl:
    return Kubectl(None, os.environ["OUTLAST_NAMESPACE"])


class _Launcher(ContainerLauncher):
    def __init__(self, name: str, leader: Leader, nodes: int, successor: Callable[[], Json | None], site: Site) -> None:
        super().__init__(leader, nodes, successor, site)
        self._name = name
        if site.job.eval_compute:
            with suppress(SchedulerError), _as_the_pod():
                _kubectl().delete_jobs(f"--selector={SUBMISSION}={name},{ROLE}=eval")

    def eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob:
        name, site = manifests.job_name(label, uuid.uuid4().hex[:10]), self._site
        variables = Kubernetes(site.job, site.store).variables

        def manifest() -> Json:
            if not (ours := _kubectl().get("jobs", f"--selector={SUBMISSION}={self._name},{ROLE}=run")):
                raise SchedulerError("the run's own Job has been deleted")
            return manifests.eval_job(site.job.compute, compute, name, ours[0], [site.store.url, path, role], variables)

        return _Eval(site, name, manifest)


@contextmanager
def _as_the_pod() -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        fix = "Give the pods a service account that may create Jobs, or take compute from the evals."
        raise InputError(f"An eval with its own compute is a Job that a pod makes. {error}. {fix}") from None


class _Eval(EvalJob):
    def __init__(self, site: Site, name: str, manifest: Callable[[], Json]) -> None:
        self._manifest, self._is_created = manifest, False
        super().__init__(site, name)

    def look(self, has_failed: bool) -> int | None:
        with _as_the_pod():
            if not self._is_created:
                _kubectl().create(self._manifest())
                self._is_created = True
            jobs = _kubectl().get("jobs", f"--field-selector=metadata.name={self.name}")
            pods = _kubectl().get("pods", f"--selector=job-name={self.name}")
        for pod in pods:
            for text, is_hopeless in obstacles(pod):
                raise (InputError if is_hopeless else SchedulerError)(
                    f"A pod of the eval's Job {self.name} cannot start. {text}"
                )
            self.number = int(bool(container_state(pod).keys() & {"running", "terminated"}))
            if ended := container_state(pod).get("terminated"):
                self.ran_out_of_memory, status = ended.get("reason") == "OOMKilled", int(ended["exitCode"])
                return 128 - status if status > 128 else status
        return messages.LOST if not jobs or end_of(jobs[0]) else None

    def remove(self, has_ended: bool) -> None:
        _kubectl().delete_jobs(f"--field-selector=metadata.name={self.name}")
