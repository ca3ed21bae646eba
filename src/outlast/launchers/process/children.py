"""A task's processes on this machine, with their output kept in the run folder. Every launcher ends up here."""

import os
import signal

from outlast.launchers.interface import Group, Site
from outlast.launchers.process.output import Output
from outlast.launchers.process.spawner import Child
from outlast.runs import layout
from outlast.storage.polling import intervals
from outlast.storage.streams import StreamWriter
from outlast.system import oom_kills, scratch
from outlast.system.secrets import masker


class Children(Group):
    def __init__(self, site: Site, path: str, role: str, variables: dict[int, dict[str, str]]) -> None:
        """Start a process for each rank in `variables` (a worker is rank 0), with those added to its environment."""
        self._oom_kills, self._oom_killed = oom_kills.count(), False
        self._children: dict[int, Child] = {}
        self._logs: list[Output] = []
        base = site.spawner.environment_for(site.job.compute, site.run_id)
        mask = masker(base, site.job.secrets)
        for rank, added in variables.items():
            reading, writing = os.pipe()
            arguments = [site.store.url, path, role]
            self._children[rank] = site.spawner.spawn(arguments, base | added, writing, site.wake.set)
            os.close(writing)
            process = f"rank-{rank}" if role == "rank" else role
            stream = StreamWriter(site.store, layout.log(path, process), durable=False)
            self._logs.append(Output(reading, stream, mask, intervals(site.store).metrics))

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children.values()]

    def poll(self) -> dict[int, int]:
        exits = {rank: child.status for rank, child in self._children.items() if child.status is not None}
        # Our cgroup may hold strangers too. A kill is ours only if one of ours is dying when the count rises.
        before, self._oom_kills = self._oom_kills, oom_kills.count()
        if self._oom_kills > before and any(map(_is_killed, self._children.values())):
            self._oom_killed = True
        return exits

    def oom_killed(self) -> bool:
        return self._oom_killed

    def signal(self, number: int) -> None:
        for child in self._children.values():
            child.signal(number)

    def kill(self) -> None:
        for child in self._children.values():
            child.kill()
        scratch.sweep()

    def is_logged(self, wait_seconds: float = 0) -> bool:
        """Whether all that they printed has been stored."""
        return all(log.is_stored(wait_seconds) for log in self._logs)


def _is_killed(child: Child) -> bool:
    return oom_kills.is_being_killed(child.pid) if child.status is None else child.status == -signal.SIGKILL


def rank_variables(first_rank: int, local_ranks: int, world_size: int, node_rank: int) -> dict[int, dict[str, str]]:
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": local_ranks, "NODE_RANK": node_rank}
    ranks = {first_rank + local: {"RANK": first_rank + local, "LOCAL_RANK": local} for local in range(local_ranks)}
    return {rank: {name: str(value) for name, value in (own | shared).items()} for rank, own in ranks.items()}
