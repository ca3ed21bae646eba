"""The launcher inside a Slurm job: ranks on its nodes, and evals with their own `compute` as further jobs."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from outlast.errors import InputError, OutlastError
from outlast.job.eval_settings import EvalCompute
from outlast.launchers import handover
from outlast.launchers.background import in_background
from outlast.launchers.gpus import gpu_count
from outlast.launchers.interface import Group, Launcher, Site
from outlast.launchers.mailbox import Leader
from outlast.launchers.nodes import NodeGroup, place_ranks, spread
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.commands import SlurmError
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs import Json, messages

log = logging.getLogger("outlast")
_MOST_AGENT_STARTS = 4


class Agents:
    """The job step that runs an agent on every node but ours."""

    def __init__(self, url: str, nodes: int) -> None:
        # srun does not inherit the job's number of cores.
        cores = [f"--cpus-per-task={count}" for count in [os.environ.get("SLURM_CPUS_PER_TASK")] if count]
        options = [f"--exclude={os.environ['SLURMD_NODENAME']}", "--kill-on-bad-exit", *cores]
        self._start = partial(slurm.start_step, nodes - 1, *options, *handover.command("slurm", "node", url))
        self._step, self._starts = self._start(), 1

    def are_running(self) -> bool:
        """If not, they are started again. They print only why they cannot work."""
        if self._step.poll() is None:
            return True
        if problem := self._step.communicate()[0].decode(errors="replace").strip():
            raise InputError(problem)
        if self._starts == _MOST_AGENT_STARTS:
            raise OutlastError(f"srun cannot keep our process on the other nodes (status {self._step.returncode}).")
        time.sleep(1)  # If the job is ending, its signal comes meanwhile.
        self._step, self._starts = self._start(), self._starts + 1
        return False


class SlurmLauncher(Launcher):
    def __init__(
        self,
        leader: Leader,
        nodes: int,
        agents: Agents | None,
        eval_options: dict[str, list[str]],
        successor: Callable[[], Json | None],
        site: Site,
    ) -> None:
        self._leader, self._count, self._agents, self._site = leader, nodes, agents, site
        self._eval_options, self._successor = eval_options, successor
        self._evals: list[EvalJob] = []
        ranks = site.job.compute.ranks
        self.has_spare_device = ranks != "auto" and gpu_count(site.job.compute) > spread(ranks, nodes)[0]
        with suppress(SlurmError):
            for stray in slurm.live_jobs(site.run_id, of_evals=True):
                slurm.call("scancel", stray.id)

    def reserve_ranks(self) -> int:
        if self._agents and not self._agents.are_running():
            return 0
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
        if not compute:
            return NodeGroup(self._site, path, role, {self._leader.home: {0: {}}})
        _, name, number = path.split("/")
        command = handover.command("slurm", "worker", self._site.store.url, path, role)
        if compute.image:
            command[0] = "python3"
        job = EvalJob(self._site, slurm.job_name(label, self._site.run_id, number), self._eval_options[name], command)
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


class EvalJob(Group):
    """A worker in a job of its own. A thread does all the talking to Slurm, which may be slow or away."""

    def __init__(self, site: Site, name: str, options: list[str], command: list[str]) -> None:
        self._site, self._name, self._options, self._command = site, name, options, command
        self._id: str | None = None
        self._job: SlurmJob | None = None
        self._exits: dict[int, int] = {}
        self._killed = threading.Event()
        self.thread = in_background(self._follow)

    @property
    def pids(self) -> list[int]:
        """The job's id stands in, once it has left the queue."""
        return [int(self._job.id)] if self._job and not self._job.is_waiting else []

    def poll(self) -> dict[int, int]:
        if self.thread.done():
            self.thread.result()
        return self._exits

    def oom_killed(self) -> bool:
        """Slurm takes this state from the counter of the job's own cgroup."""
        return bool(self._job and self._job.state == "OUT_OF_MEMORY")

    def signal(self, number: int) -> None:
        """Only ranks are signalled."""

    def kill(self) -> None:
        self._killed.set()

    def _follow(self) -> None:
        began, said, pause = time.monotonic(), "", 0.0
        while not self._exits and not self._killed.wait(pause):
            try:
                self._look(may_be_submitted=bool(said))
            except SlurmError as error:
                if said != (said := str(error)):
                    log.warning("%s: %s. Trying again.", self._name, said)
            pause = min(1 + (time.monotonic() - began) / 20, 15)
        if self._id and not self._exits:
            with suppress(SlurmError):
                slurm.call("scancel", self._id)
        self._exits = self._exits or {0: -signal.SIGKILL}
        self._site.wake.set()

    def _look(self, may_be_submitted: bool) -> None:
        # An sbatch that timed out may still have submitted the job.
        if not self._id and may_be_submitted:
            found = slurm.live_jobs(self._site.run_id, of_evals=True)
            self._id = next((job.id for job in found if job.name == self._name), None)
        self._id = self._id or slurm.submit(self._site.store, self._name, self._options, self._command)
        job = self._job = slurm.describe(self._id)
        if not job or job.has_ended:
            self._exits = {0: self._status(job) if job else messages.LOST}

    def _status(self, job: SlurmJob) -> int:
        if job.could_not_open_its_output and self._site.store.is_local:
            return messages.NO_RUN_FOLDER
        known = {"COMPLETED": 0, "FAILED": job.status or 1, "TIMEOUT": messages.HUNG, "OUT_OF_MEMORY": -signal.SIGKILL}
        return known.get(job.state, messages.LOST)
