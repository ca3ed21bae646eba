"""Kubernetes, as `outlast run` deals with it: one Indexed Job, which owns a headless Service and a Secret."""

import json
import logging
import signal
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property

from outlast.errors import InputError
from outlast.job.settings.job import Job
from outlast.launchers.interface import RunRequest
from outlast.launchers.kubernetes import manifests
from outlast.launchers.kubernetes.kubectl import Kubectl, KubernetesRefusedError
from outlast.launchers.kubernetes.manifests import JOB_LABEL, ROLE_LABEL, RUN_LABEL
from outlast.launchers.kubernetes.memory_kills import MemoryKillReporter
from outlast.launchers.kubernetes.status import (
    ending_condition,
    has_started,
    may_be_running,
    obstacles,
    terminations_by_index,
)
from outlast.launchers.scheduler.containers import CREDENTIALS_ADVICE, ContainerScheduler
from outlast.launchers.scheduler.interface import LiveJob, SchedulerError
from outlast.launchers.scheduler.queued import record_queued, stopped_entry
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json

log = logging.getLogger("outlast")
_MAX_CRASHES_IN_A_ROW = 3
_EXIT_CODES_THAT_ARE_NO_CRASH = (0, messages.STOPPED, 128 + signal.SIGKILL, 128 + signal.SIGTERM)


class KubernetesScheduler(ContainerScheduler):
    """Submits a run as a Job through kubectl. A job's id is the Job's name."""

    noun = "Kubernetes job"

    @property
    def shared_folders(self) -> list[str]:
        return list(self.job.compute.volumes)

    @property
    def _kubectl(self) -> Kubectl:
        return Kubectl(self.job.compute.context, self.job.compute.namespace)

    @cached_property
    def _memory_kills(self) -> MemoryKillReporter:
        return MemoryKillReporter(self.store)

    def preview(self) -> str:
        self._warn_of_any_card()
        objects = self._example_objects()
        if namespace := self.job.compute.namespace:
            for example in objects:
                example["metadata"] = example["metadata"] | {"namespace": namespace}
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=2)

    def _warn_of_any_card(self) -> None:
        """Warn if the job names a kind of GPU, and nothing in it makes Kubernetes choose that kind."""
        compute = self.job.compute
        spec = compute.pod.get("spec")
        chooses_nodes = isinstance(spec, dict) and spec.keys() & {"nodeSelector", "affinity"}
        if compute.gpu and not chooses_nodes:
            log.warning("compute.gpu is for Modal. On Kubernetes, choose the card with compute.pod.spec.nodeSelector.")

    def _example_objects(self) -> list[Json]:
        """Return every kind of object that the run would create, with made-up ids and no secret's value."""
        compute = self.job.compute
        run_url = self.store.url
        run_name = manifests.job_name(self.job.name, "example")
        job = manifests.run_job(compute, run_name, "example", run_url, self.plain_variables)
        owner = job | {"metadata": job["metadata"] | {"uid": str(uuid.UUID(int=0))}}
        secrets = dict.fromkeys([*self.job.secrets, *self.secret_variables], "")
        objects = [job, *manifests.service_and_secret(owner, secrets)]
        for eval_name, eval_compute in self.job.eval_compute.items():
            name = manifests.job_name(f"{self.job.name}-{eval_name}", "example")
            objects.append(manifests.eval_job(compute, eval_compute, name, owner, [run_url], self.plain_variables))
        return objects

    @contextmanager
    def preflight(self) -> Iterator[Job]:
        """Also have the API server check the run's objects, and the user's right to create them, storing nothing."""
        self._warn_of_any_card()
        with super().preflight() as job:
            examples = {"apiVersion": "v1", "kind": "List", "items": self._example_objects()}
            try:
                self._kubectl.create(examples, "--dry-run=server")
            except KubernetesRefusedError as error:
                refusal = InputError(f"Kubernetes refuses what compute asks for. {error}.", "compute")
                raise job.located(refusal) from None
            yield job

    def submit(self, journal: Journal, request: RunRequest) -> str:
        handover = self.upload_files(request)
        name = manifests.job_name(self.job.name, uuid.uuid4().hex[:10])
        self.store.write_json(self.request_path(name), handover)
        try:
            run_id = journal.state.run_id
            self._kubectl.create(
                manifests.run_job(self.job.compute, name, run_id, self.store.url, self.plain_variables)
            )
            record_queued(journal, handover.job, self.handle(name))
            self.release(name)
        except BaseException:
            with suppress(SchedulerError):
                self.cancel(name)
            raise
        return name

    def release(self, job_id: str) -> None:
        """Create the Job's Service and Secret, unless they exist. Its containers cannot start without the Secret."""
        for job in self._kubectl.get("jobs", manifests.selector(job_id, "run")):
            for manifest in manifests.service_and_secret(job, self.secret_variables):
                self._kubectl.create(manifest)

    def live_jobs(self, run_id: str) -> list[LiveJob]:
        jobs = self._kubectl.get("jobs", f"--selector={RUN_LABEL}={run_id},{ROLE_LABEL}=run")
        described = [self.describe(job["metadata"]["name"]) for job in jobs if not ending_condition(job)]
        return [job for job in described if job]

    def describe(self, job_id: str) -> LiveJob | None:
        objects = self._kubectl.get("jobs,pods", manifests.selector(job_id, "run"))
        job = next((item for item in objects if item["kind"] == "Job"), None)
        pods = [item for item in objects if item["kind"] == "Pod"]
        if not job or ending_condition(job):
            # The pods of a Job that has been deleted may still be saving.
            return LiveJob(job_id) if any(map(may_be_running, pods)) else None

        all_obstacles = [obstacle for pod in pods for obstacle in obstacles(pod)]
        is_waiting = not any(map(has_started, pods))
        waiting_reason = ""
        if all_obstacles:
            waiting_reason = all_obstacles[0].description
        elif is_waiting:
            waiting_reason = self._reason_from_queue_or_events(job, pods)
        failure: RunEnded | None
        if permanent := [obstacle for obstacle in all_obstacles if obstacle.is_permanent]:
            message = f"A pod of {self.noun} {job_id} cannot start. {permanent[0].description}"
            failure = RunEnded("failed", message, InputError.exit_status)
        else:
            failure = self._crash_loop(job_id, pods)
        # Any Job that has not started may lack its Secret, and releasing it twice does no harm.
        return LiveJob(job_id, is_waiting, is_held=is_waiting, waiting_reason=waiting_reason, failure=failure)

    def _reason_from_queue_or_events(self, job: Json, pods: list[Json]) -> str:
        """Return why a Job has not started, if its pods do not say: a quota or a policy shows only in events."""
        if job["spec"].get("suspend"):
            return f"it has not been admitted by queue {self.job.compute.queue}"
        subject = pods[0] if pods else job
        uid = subject["metadata"]["uid"]
        warnings = self._kubectl.get("events", f"--field-selector=involvedObject.uid={uid},type=Warning")
        return f"{warnings[-1]['reason']}: {warnings[-1]['message']}" if warnings else ""

    def _crash_loop(self, job_id: str, pods: list[Json]) -> RunEnded | None:
        """Return the entry that ends the run if the pod of some index keeps crashing, or else None.

        Left alone, Kubernetes would start a pod that cannot work a hundred times. A kill for lack of memory is first
        reported to the supervisor, which may have a smaller plan to try.
        """
        if self._memory_kills.report(pods) >= _MAX_CRASHES_IN_A_ROW:
            return stopped_entry(f"{self.noun} {job_id} keeps running out of memory. Raise compute.memory")
        for terminations in terminations_by_index(pods).values():
            last = terminations[-1]
            last_output = last.get("message", "").strip()[-1000:]
            message = f"A pod of {self.noun} {job_id} exited with status {last['exitCode']}: {last_output}"
            last_two_codes = [termination["exitCode"] for termination in terminations[-2:]]
            if last_two_codes == [messages.NO_RUN_FOLDER] * 2:
                advice = "" if self.store.is_local else CREDENTIALS_ADVICE
                return RunEnded("failed", f"{message} {advice}".strip(), InputError.exit_status)
            if len(terminations) < _MAX_CRASHES_IN_A_ROW:
                continue
            recent = terminations[-_MAX_CRASHES_IN_A_ROW:]
            if all(termination["exitCode"] not in _EXIT_CODES_THAT_ARE_NO_CRASH for termination in recent):
                return RunEnded("failed", message, 1)
        return None

    def explain_end(self, journal: Journal, job_id: str) -> RunEnded:
        jobs = self._kubectl.get("jobs", manifests.selector(job_id, "run"))
        condition = ending_condition(jobs[0]) if jobs else None
        if not condition:
            return stopped_entry(f"{self.noun} {job_id} was deleted")
        reason = condition.get("message", condition["type"])
        return stopped_entry(f"{self.noun} {job_id} ended before the run did: {reason}")

    def cancel(self, job_id: str) -> None:
        self._kubectl.delete_jobs(f"--selector={JOB_LABEL}={job_id}")

    def clean_up(self, run_id: str, job_id: str) -> None:
        self.cancel(job_id)
