"""The launcher inside a Slurm job: ranks on its nodes, and evals with their own `compute` as further jobs."""

import os
import signal
import time
from contextlib import suppress
from functools import partial

from outlast.errors import InputError, OutlastError
from outlast.job.settings.evals import EvalCompute
from outlast.launchers import handover
from outlast.launchers.interface import LaunchContext
from outlast.launchers.multinode.leader import Leader
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.launchers.scheduler.launcher import EvalJob, FindSuccessor, ScheduledLauncher
from outlast.launchers.slurm import commands as slurm
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs.journal import messages

_MAX_AGENT_STARTS = 4


class AgentStep:
    """The job step that runs an agent on every node but the supervisor's."""

    def __init__(self, run_url: str, node_count: int) -> None:
        options = [f"--exclude={os.environ['SLURMD_NODENAME']}", "--kill-on-bad-exit"]
        # srun does not inherit the job's number of cores.
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
            options.append(f"--cpus-per-task={cores}")
        command = handover.command("slurm", "node", run_url)
        self._start_step = partial(slurm.start_step, node_count - 1, *options, *command)
        self._step = self._start_step()
        self._start_count = 1

    def ensure_running(self) -> bool:
        """Return True if the agents are running. If they have ended, start them again and return False.

        An agent prints something only if it cannot work, so any output is raised as an InputError.
        """
        if self._step.poll() is None:
            return True
        output, _ = self._step.communicate()
        if problem := output.decode(errors="replace").strip():
            raise InputError(problem)
        if self._start_count == _MAX_AGENT_STARTS:
            raise OutlastError(f"srun cannot keep our process on the other nodes (status {self._step.returncode}).")
        time.sleep(1)  # If the agents ended because the job is ending, our own signal comes meanwhile.
        self._step = self._start_step()
        self._start_count += 1
        return False


class SlurmLauncher(ScheduledLauncher):
    """Runs ranks on the job's nodes, and submits evals with sbatch. It first cancels an earlier supervisor's evals."""

    def __init__(
        self,
        leader: Leader,
        node_count: int,
        agents: AgentStep | None,
        options_by_eval: dict[str, list[str]],
        find_successor: FindSuccessor,
        site: LaunchContext,
    ) -> None:
        super().__init__(leader, node_count, find_successor, site)
        self._agents = agents
        self._options_by_eval = options_by_eval
        with suppress(SchedulerError):
            for stray_job in slurm.live_eval_jobs(site.run_id):
                slurm.call("scancel", stray_job.id)

    def reserve_ranks(self) -> int:
        if self._agents and not self._agents.ensure_running():
            return 0
        return super().reserve_ranks()

    def start_eval_job(self, path: str, role: str, label: str, compute: EvalCompute) -> EvalJob:
        _, eval_name, try_name = path.split("/")
        command = handover.command("slurm", "worker", self._site.store.url, path, role)
        if compute.image:
            command[0] = "python3"  # The image has its own Python, and not ours.
        job_name = slurm.job_name(label, self._site.run_id, try_name)
        return SlurmEvalJob(self._site, job_name, self._options_by_eval[eval_name], command)


class SlurmEvalJob(EvalJob):
    """An eval's own Slurm job, which runs `command` under sbatch's `options`."""

    def __init__(self, site: LaunchContext, name: str, options: list[str], command: list[str]) -> None:
        self._options = options
        self._command = command
        self._job_id: str | None = None
        super().__init__(site, name)

    def submit_and_poll(self, after_error: bool) -> int | None:
        if not self._job_id and after_error:
            # An sbatch that timed out may still have submitted the job.
            live_jobs = slurm.live_eval_jobs(self.site.run_id)
            self._job_id = next((job.id for job in live_jobs if job.name == self.name), None)
        if not self._job_id:
            self._job_id = slurm.submit(self.site.store, self.name, self._options, self._command)
        job = slurm.describe(self._job_id)
        if not job:
            return messages.LOST
        self.stand_in_pid = 0 if job.is_waiting else int(job.id)
        # Slurm takes this state from the counter of the job's own cgroup, so it can be trusted.
        self.ran_out_of_memory = job.state == "OUT_OF_MEMORY"
        return self._exit_status(job) if job.has_ended else None

    def remove(self, has_ended: bool) -> None:
        if self._job_id and not has_ended:
            slurm.call("scancel", self._job_id)

    def _exit_status(self, job: SlurmJob) -> int:
        """Return the exit status that stands for the way in which Slurm says that a job has ended."""
        if job.could_not_open_its_output and self.site.store.is_local:
            return messages.NO_RUN_FOLDER
        status_by_state = {
            "COMPLETED": 0,
            "FAILED": job.status or 1,
            "TIMEOUT": messages.HUNG,
            "OUT_OF_MEMORY": -signal.SIGKILL,
        }
        return status_by_state.get(job.state, messages.LOST)
