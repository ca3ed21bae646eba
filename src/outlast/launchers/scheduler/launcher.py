"""The launcher inside any scheduler's job: ranks on its nodes, and evals with their own `compute` as more jobs."""

import logging
import signal
import threading
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress

from outlast.errors import InputError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import LaunchContext, Launcher, TaskProcesses
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.multinode.nodes import Node, NodeGroup, place_ranks
from outlast.launchers.ranks import RankVariables, divide_ranks, worker_variables
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.storage.records import Json
from outlast.system.gpus import count_gpus
from outlast.system.threads import in_background
from outlast.text import counted

log = logging.getLogger("outlast")
_LONGEST_PAUSE_SECONDS = 15

FindSuccessor = Callable[[], Json | None]
"""Answers `Launcher.successor`: it returns the handle of the job that will continue the run after a stop, or None."""


class EvalJob(TaskProcesses):
    """A worker that runs in a scheduler's job of its own.

    A thread does all the talking to the scheduler, which may be slow or away. The constructor starts that thread, so a
    subclass sets its own attributes first.
    """

    def __init__(self, site: LaunchContext, name: str) -> None:
        self.site = site
        self.name = name
        self.stand_in_pid = 0
        """`submit_and_poll` sets this to any other number once the job has started. It is shown as the process id."""
        self.ran_out_of_memory = False
        self._statuses: dict[int, int] = {}
        self._killed = threading.Event()
        self.thread = in_background(self._follow)

    @abstractmethod
    def submit_and_poll(self, after_error: bool) -> int | None:
        """Submit the job unless that has been done, and return its exit status, or None while it has not ended.

        `after_error` says that an earlier call raised SchedulerError. That call may still have submitted the job.
        """

    @abstractmethod
    def remove(self, has_ended: bool) -> None:
        """Take the job out of the scheduler. This is called once: when the job has ended, or when it is killed."""

    @property
    def pids(self) -> list[int]:
        return [self.stand_in_pid] if self.stand_in_pid else []

    def poll(self) -> dict[int, int]:
        if self.thread.done():
            self.thread.result()  # This raises any error of the thread's.
        return self._statuses

    def silent_seconds(self) -> float:
        return 0

    def oom_killed(self) -> bool:
        return self.ran_out_of_memory

    def signal(self, number: int) -> None:
        """Do nothing. The supervisor signals only ranks."""

    def kill(self) -> None:
        self._killed.set()

    def _follow(self) -> None:
        """Poll the scheduler, less and less often, until the job ends or is killed. Then remove the job."""
        began = time.monotonic()
        last_error = ""
        pause = 0.0
        status = None
        while status is None and not self._killed.wait(pause):
            try:
                status = self.submit_and_poll(after_error=bool(last_error))
            except SchedulerError as error:
                if str(error) != last_error:
                    log.warning("%s: %s. Trying again.", self.name, error)
                last_error = str(error)
            pause = min(1 + (time.monotonic() - began) / 20, _LONGEST_PAUSE_SECONDS)
        with suppress(SchedulerError):
            self.remove(has_ended=status is not None)
        self._statuses = {0: -signal.SIGKILL if status is None else status}
        self.site.wake.set()


class ScheduledLauncher(Launcher):
    """Runs ranks on all the nodes of the job that it is in, and workers on its own node.

    A subclass overrides `start_eval_job` if its scheduler can give an eval a job of its own.
    """

    def __init__(self, leader: Leader, node_count: int, find_successor: FindSuccessor, site: LaunchContext) -> None:
        self._leader = leader
        self._node_count = node_count
        self._find_successor = find_successor
        self._site = site
        self._placement: dict[Node, RankVariables] = {}
        self._eval_jobs: list[EvalJob] = []
        compute = site.job.compute
        if compute.ranks != "auto":
            ranks_on_this_node = divide_ranks(compute.ranks, node_count)[0]
            self.has_spare_device = count_gpus(compute.env) > ranks_on_this_node

    def start_eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob | None:
        """Start a job for an eval that has its own `compute`, or return None to have it run on this node."""
        return None

    def reserve_ranks(self) -> int:
        nodes = list(self._leader.nodes().values())
        if len(nodes) < self._node_count:
            return 0
        self._require_ordered_gpus(nodes)
        ranks = self._site.job.compute.ranks
        if ranks == "auto":
            rank_counts = [max(node.report.gpus, 1) for node in nodes if node.report]
        else:
            rank_counts = divide_ranks(ranks, self._node_count)
        self._placement = place_ranks(nodes, rank_counts)
        return sum(rank_counts)

    def _require_ordered_gpus(self, nodes: list[Node]) -> None:
        """Raise InputError if a node sees fewer GPUs than the job asked for. The others would be paid for and idle."""
        ordered = self._site.job.compute.gpus_ordered
        for report in (node.report for node in nodes if node.report):
            if report.gpus < ordered:
                raise InputError(
                    f"compute asks for {counted(ordered, 'GPU')} on each machine, and {report.host} sees "
                    f"{report.gpus}. Check that nvidia-smi -L works there, and that no variable hides a GPU."
                )

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        return NodeGroup(self._site, path, "rank", self._placement)

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> TaskProcesses:
        eval_job = self.start_eval_job(path, role, label, compute) if compute else None
        if not eval_job:
            return NodeGroup(self._site, path, role, {self._leader.own_node: worker_variables()})
        unfinished = [earlier for earlier in self._eval_jobs if not earlier.thread.done()]
        self._eval_jobs = [*unfinished, eval_job]
        return eval_job

    def successor(self) -> Json | None:
        return self._find_successor()

    def close(self) -> None:
        """Cancel the evals' jobs. The processes on the job's own nodes end when the `Leader` is closed."""
        for eval_job in self._eval_jobs:
            eval_job.kill()
        for eval_job in self._eval_jobs:
            with suppress(TimeoutError):
                eval_job.thread.exception(timeout=5)
