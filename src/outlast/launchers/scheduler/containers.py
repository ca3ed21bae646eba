"""What Kubernetes and Modal have in common: the job's files must travel, and a container that goes is started again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from outlast.errors import InputError, OutlastError
from outlast.job.settings.job import Job
from outlast.launchers.credentials import secret_variables
from outlast.launchers.handover import Handover, Outcome, wait_for_previous_supervisor
from outlast.launchers.interface import LaunchContext, Launcher, RunRequest, Supervision
from outlast.launchers.multinode.follower import follow_leader
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.scheduler.in_job import mask_stderr, read_or_exit
from outlast.launchers.scheduler.interface import Scheduler
from outlast.launchers.scheduler.launcher import FindSuccessor, ScheduledLauncher
from outlast.launchers.scheduler.queued import end_queued_run, is_stop_requested_while_queued, stop_queued_run
from outlast.runs import layout, lease
from outlast.runs.bundle.transfer import InputBundle, fetch_inputs
from outlast.runs.journal import messages
from outlast.runs.journal.entries import RunEnded
from outlast.runs.journal.journal import Journal
from outlast.storage.records import Json
from outlast.text import counted, size_text

_BUCKET_ADDRESS_VARIABLES = """AWS_ENDPOINT AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3 AWS_REGION AWS_DEFAULT_REGION
    AWS_EC2_METADATA_DISABLED AZURE_STORAGE_ENDPOINT AZURE_STORAGE_ACCOUNT_NAME"""
CREDENTIALS_ADVICE = "Name the bucket's credentials in compute.secrets, unless the containers have their own."

MakeLauncher = Callable[[Leader, int, FindSuccessor, LaunchContext], Launcher]
"""The constructor of a `ContainerLauncher`."""


@dataclass(frozen=True, kw_only=True)
class ContainerHandover(Handover):
    """What a job's containers are handed. In `job`, the paths are those that the containers use."""

    given: Json
    """The job with its user's own paths, to compare with the job of a command that is repeated."""
    call: str | None = None
    """Under Modal, the id of the function call."""


class ContainerScheduler(Scheduler):
    """A scheduler whose jobs do not see the user's disk. The job's files are copied into the run folder for them.

    A subclass's `submit` calls `upload_files`, and each of its containers calls `run_container`.
    """

    @property
    def shared_folders(self) -> list[str]:
        """The folders that the containers see at the same paths as this machine does."""
        return []

    @cached_property
    def luggage(self) -> InputBundle:
        """The job's local files, and the job with their paths changed to where the containers will have them."""
        with self.job.locating_errors():
            fix = "Give --dir a bucket's URL, such as s3://bucket/run."
            self._require_visible_to_containers(self.store.url, "The run folder", fix)
            return InputBundle.of(self.job, self.store.url, self.shared_folders)

    @property
    def plain_variables(self) -> dict[str, str]:
        """The containers' environment without its secrets: the bucket's address, and `compute.env`."""
        names = set(_BUCKET_ADDRESS_VARIABLES.split()) - set(self.job.secrets)
        return {name: os.environ[name] for name in sorted(names) if name in os.environ} | self.job.compute.env

    @property
    def secret_variables(self) -> dict[str, str]:
        """The values, in this process, of the variables that the job names as secrets, and the user's hub token."""
        return secret_variables(self.job, self.job.secrets)

    def describe_copied_files(self) -> str:
        files = self.luggage.files
        size = size_text(sum(file.stat().st_size for file in set(files.values())))
        return f"{counted(len(files), 'file')} ({size}) would go to {self.store.location(layout.INPUTS)}."

    @contextmanager
    def preflight(self) -> Iterator[Job]:
        """Yield the job with its files linked to where the containers will have them. Errors use the user's paths."""
        self.luggage.link()
        try:
            yield self.luggage.job
        except OutlastError as error:
            error.args = (self.luggage.with_original_paths(str(error)),)
            raise

    def upload_files(self, request: RunRequest) -> ContainerHandover:
        """Copy the job's files into the run folder, and return what the containers are to be handed."""
        if request.parent:
            parent_url = request.parent.rpartition("@")[0]
            self._require_visible_to_containers(parent_url, "The parent run", "Copy it to a bucket first.")
        self.luggage.send(self.store)
        return ContainerHandover.from_request(request, given=self.job.model_dump(mode="json"))

    def _require_visible_to_containers(self, url: str, what: str, fix: str) -> None:
        """Raise InputError unless `url` is in a bucket, or in a folder that the containers share with this machine."""
        if "://" not in url and not any(Path(url).is_relative_to(folder) for folder in self.shared_folders):
            raise InputError(f"{what}, {url}, is on this machine, and a {self.noun} cannot see it. {fix}")


class ContainerLauncher(ScheduledLauncher):
    """A launcher that gives up if some container has not joined within `compute.setup_timeout`.

    Nothing guarantees that a job's containers start together, and those that have started are billed while they wait.
    """

    _waiting_since: float | None = None

    def reserve_ranks(self) -> int:
        if ranks := super().reserve_ranks():
            self._waiting_since = None
            return ranks
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
        limit = self._site.job.compute.setup_timeout
        if time.monotonic() - self._waiting_since > limit.amount:
            joined = self._leader.nodes()
            missing = ", ".join(str(index) for index in range(self._node_count) if index not in joined)
            raise InputError(f"Pod {missing} of {self._node_count} has not joined in {limit} (compute.setup_timeout).")
        return 0


def run_container(
    run_url: str,
    request_path: str,
    handle: Json,
    index: int,
    supervision: Supervision,
    make_launcher: MakeLauncher,
) -> int:
    """Be container `index` of the job with this `handle`. Container 0 supervises, and the others run ranks for it.

    Return 0 once the job is no longer wanted. Any other status asks the scheduler to start the container again. When
    another container goes, this one stays for the next attempt, because a restart would have to wait in a queue.
    """
    handover = read_or_exit(run_url, request_path, ContainerHandover)
    with handover.open_request() as request:
        mask_stderr(request.job.secrets)
        container = _Container(request, Journal.open(request.store), handle)
        fetch_inputs(request.store, handover.job)
        if index == 0:
            return container.lead(supervision, make_launcher)
        return container.follow(index)


class _Container:
    """One container's part in a run, for as long as the run wants the job whose `handle` this is."""

    def __init__(self, request: RunRequest, journal: Journal, handle: Json) -> None:
        self._request = request
        self._journal = journal
        self._handle = handle
        self._started = time.monotonic()

    def lead(self, supervision: Supervision, make_launcher: MakeLauncher) -> int:
        """Supervise the run, and again each time another container's loss has stopped it. Return the exit status."""
        signals = self._request.signals
        state = self._journal.state
        while self._is_wanted():
            if signals.received_here:
                return messages.STOPPED
            signals.first = None  # The signal that stopped the last round was another container's.
            leader = Leader(self._request, self._request.job.compute.nodes)
            outcome = Outcome.capture(partial(self._supervise, supervision, make_launcher, leader))
            leader.close(outcome)
            self._journal.refresh()
            if outcome.status == messages.STOPPED or state.ended:
                continue
            if state.queued == self._handle:
                # The supervisor ended without claiming the run, and another try would do the same.
                end_queued_run(self._journal, outcome.as_run_ended())
            else:
                # The supervisor failed while it had the run, and the next container takes the run up.
                return outcome.result() if self._is_wanted() else 0
        return 0

    def follow(self, index: int) -> int:
        """Run ranks for each supervisor in turn, and return the exit status. Fail the run if no supervisor comes."""
        request = self._request
        state = self._journal.state
        limit = request.job.compute.setup_timeout
        unsupervised_since = self._started
        while self._is_wanted():
            if request.signals.received_here:
                return messages.STOPPED
            request.signals.first = None
            claim_before = state.claim
            # However this round ends, the journal says whether there is another.
            with suppress(OutlastError):
                follow_leader(request, index, request.job.compute.nodes)
            self._journal.refresh()
            if state.claim > claim_before or lease.is_supervised(request.store, state):
                unsupervised_since = time.monotonic()
            if state.queued and time.monotonic() - unsupervised_since > limit.amount:
                problem = f"Pod 0 has not started in {limit} (compute.setup_timeout)."
                end_queued_run(self._journal, RunEnded("failed", problem, InputError.exit_status))
        return 0

    def _is_wanted(self) -> bool:
        """Read the journal, and return whether the run has not ended and has not moved to another job or launcher."""
        self._journal.refresh()
        state = self._journal.state
        if state.ended:
            return False
        if state.queued:
            return state.queued == self._handle
        return bool(state.job["compute"]["launcher"] == self._request.job.compute.launcher)

    def _supervise(self, supervision: Supervision, make_launcher: MakeLauncher, leader: Leader) -> int:
        """Supervise the run once, unless it has been stopped or moved meanwhile, and return the exit status."""
        request = self._request
        state = self._journal.state
        wait_for_previous_supervisor(request, self._journal)
        if is_stop_requested_while_queued(self._journal):
            stop_queued_run(self._journal)
        elif not state.queued and request.store.read_json(layout.stop_request(state.claim)):
            # The previous supervisor died before it could heed this request, so it is passed on to the next claim.
            request.store.write_json(layout.stop_request(state.claim + 1), {"time": time.time()})
        if not self._is_wanted():
            return messages.STOPPED
        node_count = request.job.compute.nodes
        return supervision.supervise(request, partial(make_launcher, leader, node_count, self._find_successor))

    def _find_successor(self) -> Json | None:
        """Return this job's own handle if a signal is stopping the run, and not its user: the job will continue it."""
        self._journal.refresh()
        if not self._request.signals.first:
            return None
        is_users_wish = self._request.store.read_json(layout.stop_request(self._journal.state.claim))
        return None if is_users_wish else self._handle
