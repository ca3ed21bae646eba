"""The launcher inside a Slurm job: ranks on its nodes, and evals with their own `compute` as further jobs."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.interface import Site
from outlast.launchers.multinode.mailbox import Leader
from outlast.launchers.scheduler import handover
from outlast.launchers.scheduler.allocation import EvalJob, ScheduledLauncher
from outlast.launchers.scheduler.submit import SchedulerError
from outlast.launchers.slurm import commands as slurm
from outlast.runs.journal import messages
from outlast.storage.records import Json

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


class SlurmLauncher(ScheduledLauncher):
    def __init__(
        self,
        leader: Leader,
        nodes: int,
        agents: Agents | None,
        eval_options: dict[str, list[str]],
        successor: Callable[[], Json | None],
        site: Site,
    ) -> None:
        super().__init__(leader, nodes, successor, site)
        self._agents, self._eval_options = agents, eval_options
        with suppress(SchedulerError):
            for stray in slurm.live_jobs(site.run_id, of_evals=True):
                slurm.call("scancel", stray.id)

    def reserve_ranks(self) -> int:
        return 0 if self._agents and not self._agents.are_running() else super().reserve_ranks()

    def eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob:
        _, name, number = path.split("/")
        command = handover.command("slurm", "worker", self._site.store.url, path, role)
        if compute.image:
            command[0] = "python3"
        return _Eval(self._site, slurm.job_name(label, self._site.run_id, number), self._eval_options[name], command)


class _Eval(EvalJob):
    def __init__(self, site: Site, name: str, options: list[str], command: list[str]) -> None:
        self._options, self._command = options, command
        self._id: str | None = None
        super().__init__(site, name)

    def look(self, has_failed: bool) -> int | None:
        # An sbatch that timed out may still have submitted the job.
        if not self._id and has_failed:
            found = slurm.live_jobs(self.site.run_id, of_evals=True)
            self._id = next((job.id for job in found if job.name == self.name), None)
        self._id = self._id or slurm.submit(self.site.store, self.name, self._options, self._command)
        if not (job := slurm.describe(self._id)):
            return messages.LOST
        # Slurm takes that state from the counter of the job's own cgroup.
        self.number, self.ran_out_of_memory = 0 if job.is_waiting else int(job.id), job.state == "OUT_OF_MEMORY"
        if not job.has_ended:
            return None
        if job.could_not_open_its_output and self.site.store.is_local:
            return messages.NO_RUN_FOLDER
        known = {"COMPLETED": 0, "FAILED": job.status or 1, "TIMEOUT": messages.HUNG, "OUT_OF_MEMORY": -signal.SIGKILL}
        return known.get(job.state, messages.LOST)

    def remove(self, has_ended: bool) -> None:
        if self._id and not has_ended:
            slurm.call("scancel", self._id)
