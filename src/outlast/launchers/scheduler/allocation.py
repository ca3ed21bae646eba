"""What the processes in any scheduler's job have in common: ranks on its nodes, and evals as further jobs."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from outlast.errors import OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.job.settings.job import Job
from outlast.launchers.interface import Group, Launcher, Site
from outlast.launchers.multinode.mailbox import Leader
from outlast.launchers.multinode.nodes import NodeGroup, place_ranks, spread, unseen
from outlast.launchers.process.children import Children
from outlast.launchers.process.spawner import Spawner
from outlast.launchers.scheduler.submit import SchedulerError
from outlast.runs import layout
from outlast.runs.bundle.transfer import fetch_inputs
from outlast.runs.journal import messages
from outlast.storage.records import Json
from outlast.storage.store import M, open_store, open_to_read
from outlast.system.gpus import gpu_count
from outlast.system.secrets import masker
from outlast.system.threads import in_background

log = logging.getLogger("outlast")
_LOOKS_FOR_A_FILE = 20


class EvalJob(Group):
    """A worker in a job of its own. A thread does all the talking to the scheduler, which may be slow or away."""

    def __init__(self, site: Site, name: str) -> None:
        self.site, self.name = site, name
        self.number = 0
        """It stands in for a process's id, once the job has left the queue."""
        self.ran_out_of_memory = False
        self._exits: dict[int, int] = {}
        self._killed = threading.Event()
        self.thread = in_background(self._follow)

    def look(self, has_failed: bool) -> int | None:
        """Submit it, unless an earlier look has; one that `has_failed` may have.

        Returns its exit status, once it has one.
        """
        raise NotImplementedError

    def remove(self, has_ended: bool) -> None:
        raise NotImplementedError

    @property
    def pids(self) -> list[int]:
        return [self.number] * bool(self.number)

    def poll(self) -> dict[int, int]:
        if self.thread.done():
            self.thread.result()
        return self._exits

    def oom_killed(self) -> bool:
        return self.ran_out_of_memory

    def signal(self, number: int) -> None:
        """Only ranks are signalled."""

    def kill(self) -> None:
        self._killed.set()

    def _follow(self) -> None:
        began, said, pause, status = time.monotonic(), "", 0.0, None
        while status is None and not self._killed.wait(pause):
            try:
                status = self.look(has_failed=bool(said))
            except SchedulerError as error:
                if said != (said := str(error)):
                    log.warning("%s: %s. Trying again.", self.name, said)
            pause = min(1 + (time.monotonic() - began) / 20, 15)
        with suppress(SchedulerError):
            self.remove(has_ended=status is not None)
        self._exits = {0: -signal.SIGKILL if status is None else status}
        self.site.wake.set()


class ScheduledLauncher(Launcher):
    def __init__(self, leader: Leader, nodes: int, successor: Callable[[], Json | None], site: Site) -> None:
        self._leader, self._count, self._successor, self._site = leader, nodes, successor, site
        self._evals: list[EvalJob] = []
        compute = site.job.compute
        self.has_spare_device = compute.ranks != "auto" and gpu_count(compute) > spread(compute.ranks, nodes)[0]

    def eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob | None:
        """None runs it on this node."""
        return None

    def reserve_ranks(self) -> int:
        self._nodes = list(self._leader.nodes().values())
        if len(self._nodes) < self._count:
            return 0
        ranks = self._site.job.compute.ranks
        per_gpu = [max(node.report.gpus, 1) for node in self._nodes if node.report]
        self._counts = per_gpu if ranks == "auto" else spread(ranks, self._count)
        return sum(self._counts)

    def start_ranks(self, path: str, count: int) -> NodeGroup:
        return NodeGroup(self._site, path, "rank", place_ranks(self._nodes, self._counts))

    def start_worker(self, path: str, role: str, *, label: str, compute: EvalCompute | None) -> Group:
        if not (job := compute and self.eval_job(path, role, label, compute)):
            return NodeGroup(self._site, path, role, {self._leader.home: {0: {}}})
        self._evals = [*(earlier for earlier in self._evals if not earlier.thread.done()), job]
        return job

    def successor(self) -> Json | None:
        return self._successor()

    def close(self) -> None:
        for job in self._evals:
            job.kill()
        for job in self._evals:
            with suppress(TimeoutError):
                job.thread.exception(timeout=5)


def run_worker(url: str, path: str, role: str) -> int:
    """The whole of an eval's own job. Returns its exit status, negative for a signal."""
    task, wake = read_handed(url, f"{path}/{layout.TASK}", messages.Task), threading.Event()
    job, store = Job.model_validate(task.job), open_store(url)
    fetch_inputs(store, task.job)
    with closing(Spawner(job)) as spawner:
        children = Children(Site(store, task.run_id, job, spawner, wake), path, role, {0: {}})
        wake.wait()
        children.is_logged(wait_seconds=5)
    return children.poll()[0]


def read_handed(url: str, path: str, kind: type[M]) -> M:
    """A file that was written for this job, on another machine."""
    try:
        store = open_to_read(url)
        for _ in range(_LOOKS_FOR_A_FILE):
            if store.appears(path) and (found := store.read_message(path, kind)):
                return found
            time.sleep(0.5)
    except OutlastError as error:
        print(error)
    print(unseen(os.environ.get("SLURMD_NODENAME") or socket.gethostname(), url), flush=True)
    sys.exit(messages.NO_RUN_FOLDER)


def mask_output(secrets: list[str]) -> None:
    """A scheduler keeps standard error, and set-up imports the user's code, which may print anything."""
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    mask = masker(os.environ, secrets)

    def copy() -> None:
        for line in os.fdopen(reading, errors="replace"):
            os.write(1, mask(line).encode())

    in_background(copy)
