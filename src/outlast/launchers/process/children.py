"""One task's processes on this machine, with their output kept in the run folder."""

import os
import signal
from collections.abc import Callable

from outlast.job.settings.job import Job
from outlast.launchers.process.output import Output
from outlast.launchers.process.spawner import Child, Spawner
from outlast.launchers.ranks import RankVariables
from outlast.runs import layout
from outlast.storage.polling import intervals
from outlast.storage.store import Store
from outlast.storage.streams import StreamWriter
from outlast.system import oom_kills, scratch
from outlast.system.secrets import masker


class Children:
    """The ranks, or the one worker, that this process has started for a task. It is a `TaskProcesses`."""

    def __init__(
        self,
        spawner: Spawner,
        store: Store,
        job: Job,
        run_id: str,
        path: str,
        role: str,
        variables: RankVariables,
        on_exit: Callable[[], None],
    ) -> None:
        """Start a process for each rank in `variables`. `path` is the task's folder within the run.

        `on_exit` is called, from another thread, whenever one of the processes has exited.
        """
        self._oom_kill_count = oom_kills.count()
        self._oom_killed = False
        self._child_by_rank: dict[int, Child] = {}
        self._outputs: list[Output] = []
        environment = spawner.environment_for(job.compute, run_id)
        mask_secrets = masker(environment, job.secrets)
        for rank, rank_environment in variables.items():
            read_end, write_end = os.pipe()
            arguments = [store.url, path, role]
            self._child_by_rank[rank] = spawner.spawn(arguments, environment | rank_environment, write_end, on_exit)
            os.close(write_end)
            log_name = f"rank-{rank}" if role == "rank" else role
            log_stream = StreamWriter(store, layout.log(path, log_name), durable=False)
            self._outputs.append(Output(read_end, log_stream, mask_secrets, intervals(store).metrics))

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._child_by_rank.values()]

    def poll(self) -> dict[int, int]:
        """Return the exit status of each process that has ended, by rank, and note any kill for lack of memory."""
        statuses = {rank: child.status for rank, child in self._child_by_rank.items() if child.status is not None}
        previous_count = self._oom_kill_count
        self._oom_kill_count = oom_kills.count()
        # Our cgroup may hold strangers too. A kill is ours only if one of our processes is dying when the count rises.
        if self._oom_kill_count > previous_count and any(map(_has_had_sigkill, self._child_by_rank.values())):
            self._oom_killed = True
        return statuses

    def silent_seconds(self) -> float:
        """Return 0, because news of processes on this machine is never out of date."""
        return 0

    def oom_killed(self) -> bool:
        return self._oom_killed

    def signal(self, number: int) -> None:
        for child in self._child_by_rank.values():
            child.signal(number)

    def kill(self) -> None:
        """Kill the processes and their children, and delete the temporary folders that they have left."""
        for child in self._child_by_rank.values():
            child.kill()
        scratch.sweep()

    def are_logs_stored(self) -> bool:
        """Return whether the processes have closed their output, and all that they printed has been stored."""
        return self.wait_for_logs(seconds=0)

    def wait_for_logs(self, seconds: float) -> bool:
        """Wait until all the output has been stored, or storing stalls for `seconds`. Return whether it all was."""
        return all(output.is_stored(seconds) for output in self._outputs)


def _has_had_sigkill(child: Child) -> bool:
    """Return whether a process has died of SIGKILL, or is dying of it now."""
    if child.status is None:
        return oom_kills.is_being_killed(child.pid)
    return child.status == -signal.SIGKILL
