"""Kubernetes, as `outlast run` deals with it: one Indexed Job, which owns a headless Service and a Secret."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import Request
from outlast.launchers.kubernetes import manifests
from outlast.launchers.kubernetes.kubectl import Kubectl, RefusedError, container_state, end_of, may_run, obstacles
from outlast.launchers.kubernetes.manifests import ROLE, RUN, SUBMISSION
from outlast.launchers.scheduler.containers import UNSEEN, ContainerScheduler
from outlast.launchers.scheduler.submit import SchedulerError, Submitted, record, stopped
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json

_MOST_CRASHES = 3
_NOT_CRASHES = (0, messages.STOPPED, 128 + 9, 128 + 15)


class Kubernetes(ContainerScheduler):
    noun = "Kubernetes job"

    @property
    def shared(self) -> list[str]:
        return list(self.job.compute.volumes)

    @property
    def _kubectl(self) -> Kubectl:
        return Kubectl(self.job.compute.context, self.job.compute.namespace)

    def preview(self) -> str:
        objects = self._examples()
        for each in objects:
            each["metadata"] = {key: value for key, value in each["metadata"].items() if key != "uid"}
            each["metadata"] |= {"namespace": namespace} if (namespace := self.job.compute.namespace) else {}
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2)

    def _examples(self) -> list[Json]:
        """All that the run would create, with no secret's value."""
        name, url = manifests.job_name(self.job.name, "example"), self.store.url
        job = manifests.run_job(self.job.compute, name, "example", url, self.variables)
        owner = job | {"metadata": job["metadata"] | {"uid": str(uuid.UUID(int=0))}}
        objects = [job, *manifests.belongings(owner, dict.fromkeys(self.job.secrets, ""))]
        for eval, own in self.job.eval_compute.items():
            name = manifests.job_name(f"{self.job.name}-{eval}", "example")
            objects.append(manifests.eval_job(self.job.compute, own, name, owner, [url], self.variables))
        return objects

    @contextmanager
    def checked(self) -> Iterator[Job]:
        with super().checked() as job:
            try:
                self._kubectl.create(
                    {"apiVersion": "v1", "kind": "List", "items": self._examples()}, "--dry-run=server"
                )
            except RefusedError as error:
                raise job.located(
                    InputError(f"Kubernetes refuses what compute asks for. {error}.", "compute")
                ) from None
            yield job

    def enqueue(self, journal: Journal, request: Request) -> str:
        handed, name = self.hand_over(request), manifests.job_name(self.job.name, uuid.uuid4().hex[:10])
        self.store.write_json(self.request_path(name), handed)
        try:
            self._kubectl.create(
                manifests.run_job(self.job.compute, name, journal.state.run_id, self.store.url, self.variables)
            )
            record(journal, handed.job, self.handle(name))
            self.release(name)
        except BaseException:
            with suppress(SchedulerError):
                self.cancel(name)
            raise
        return name

    def release(self, job_id: str) -> None:
        for job in self._kubectl.get("jobs", f"--selector={SUBMISSION}={job_id},{ROLE}=run"):
            for each in manifests.belongings(job, self.secrets):
                self._kubectl.create(each)

    def live(self, run_id: str) -> list[Submitted]:
        jobs = self._kubectl.get("jobs", f"--selector={RUN}={run_id},{ROLE}=run")
        return [found for job in jobs if not end_of(job) and (found := self.look(job["metadata"]["name"]))]

    def look(self, job_id: str) -> Submitted | None:
        objects = self._kubectl.get("jobs,pods", f"--selector={SUBMISSION}={job_id},{ROLE}=run")
        job = next((each for each in objects if each["kind"] == "Job"), None)
        pods = [each for each in objects if each["kind"] == "Pod"]
        if not job or end_of(job):
            # One that has been deleted may still be saving.
            return (
                Submitted(job_id) if any(may_run(pod) and "running" in container_state(pod) for pod in pods) else None
            )
        found = [obstacle for pod in pods for obstacle in obstacles(pod)]
        is_waiting = not any(container_state(pod).keys() & {"running", "terminated"} for pod in pods)
        problem = found[0][0] if found else self._before_pods(job, pods) if is_waiting else ""
        hopeless = [f"A pod of {self.noun} {job_id} cannot start. {text}" for text, is_so in found if is_so]
        failure = RunEnded("failed", hopeless[0], 2) if hopeless else self._crashes(job_id, pods)
        return Submitted(job_id, is_waiting, is_waiting, problem, failure)

    def _before_pods(self, job: Json, pods: list[Json]) -> str:
        """A quota, a policy or a volume says what it holds against a pod only in events."""
        if job["spec"].get("suspend"):
            return f"it has not been admitted by queue {self.job.compute.queue}"
        events = self._kubectl.get(
            "events", f"--field-selector=involvedObject.uid={(pods or [job])[0]['metadata']['uid']},type=Warning"
        )
        return next((f"{event['reason']}: {event['message']}" for event in reversed(events)), "")

    def _crashes(self, job_id: str, pods: list[Json]) -> RunEnded | None:
        """Kubernetes would start a pod that cannot work a hundred times."""
        by_index: dict[str, list[Json]] = {}
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            if ended := container_state(pod).get("terminated"):
                index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
                by_index.setdefault(index, []).append(ended)
        for ends in by_index.values():
            last, recent = ends[-1], ends[-_MOST_CRASHES:]
            words = last.get("message", "").strip()[-1000:]
            said = f"A pod of {self.noun} {job_id} exited with status {last['exitCode']}: {words}"
            if len(ends) > 1 and all(each["exitCode"] == messages.NO_RUN_FOLDER for each in ends[-2:]):
                return RunEnded(
                    "failed", f"{said} {UNSEEN * (not self.store.is_local)}".strip(), InputError.exit_status
                )
            if len(recent) == _MOST_CRASHES and all(each.get("reason") == "OOMKilled" for each in recent):
                return stopped(f"{self.noun} {job_id} keeps running out of memory. Raise compute.memory")
            if len(recent) == _MOST_CRASHES and not any(each["exitCode"] in _NOT_CRASHES for each in recent):
                return RunEnded("failed", said, 1)
        return None

    def ending(self, journal: Journal, job_id: str) -> RunEnded:
        jobs = self._kubectl.get("jobs", f"--selector={SUBMISSION}={job_id},{ROLE}=run")
        if not (condition := jobs and end_of(jobs[0])):
            return stopped(f"{self.noun} {job_id} was deleted")
        return stopped(f"{self.noun} {job_id} ended before the run did: {condition.get('message', condition['type'])}")

    def cancel(self, job_id: str) -> None:
        self._kubectl.delete_jobs(f"--selector={SUBMISSION}={job_id}")

    def clear(self, run_id: str, job_id: str) -> None:
        self.cancel(job_id)
