"""A task's processes on this machine, with their output kept in the run folder. Every launcher ends up here."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from outlast.errors import StorageError
from outlast.runs import layout
from outlast.runs.entries import Json
from outlast.runs.secrets import masker
from outlast.runs.streams import StreamWriter
from outlast.supervisor.launchers.interface import Site
from outlast.supervisor.launchers.spawning import Child

_LONGEST_LINE = 1 << 16
_MOST_UNWRITTEN_LINES = 100_000


class Children:
    def __init__(self, site: Site, path: str, role: str, variables: dict[int, dict[str, str]]) -> None:
        """Start a process for each rank in `variables` (a worker is rank 0), with those added to its environment."""
        self._oom_kills = _oom_kills()
        self._children: dict[int, Child] = {}
        self._logs: list[_Log] = []
        base = site.spawner.environment_for(site.job, site.run_id)
        mask = masker(base, site.job.secrets)
        for rank, added in variables.items():
            reading, writing = os.pipe()
            self._children[rank] = site.spawner.spawn(
                [site.store.url, path, role], base | added, writing, site.wake.set
            )
            os.close(writing)
            stream = StreamWriter(
                site.store, layout.log(path, f"rank-{rank}" if role == "rank" else role), durable=False
            )
            self._logs.append(_Log(reading, stream, mask))

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children.values()]

    def poll(self) -> dict[int, int]:
        return {rank: child.status for rank, child in self._children.items() if child.status is not None}

    def silent_seconds(self) -> float:
        return 0

    def oom_killed(self) -> bool:
        return _oom_kills() > self._oom_kills

    def signal(self, number: int) -> None:
        for child in self._children.values():
            child.signal(number)

    def kill(self) -> None:
        for child in self._children.values():
            child.kill()

    def is_logged(self, wait_seconds: float = 0) -> bool:
        """Whether all that they printed has been stored."""
        return all(log.stored.wait(wait_seconds) for log in self._logs)


def rank_variables(first_rank: int, local_ranks: int, world_size: int, node_rank: int) -> dict[int, dict[str, str]]:
    shared = {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": local_ranks, "NODE_RANK": node_rank}
    ranks = {first_rank + local: {"RANK": first_rank + local, "LOCAL_RANK": local} for local in range(local_ranks)}
    return {rank: {name: str(value) for name, value in (own | shared).items()} for rank, own in ranks.items()}


class _Log:
    """One thread empties the pipe and another stores the lines, so slow storage never blocks a `print`."""

    def __init__(self, descriptor: int, stream: StreamWriter, mask: Callable[[str], str]) -> None:
        self._lines: deque[Json] = deque(maxlen=_MOST_UNWRITTEN_LINES)
        self._more, self._closed, self.stored = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._read, args=(descriptor, mask), daemon=True).start()
        threading.Thread(target=self._store, args=(stream,), daemon=True).start()

    def _read(self, descriptor: int, mask: Callable[[str], str]) -> None:
        with os.fdopen(descriptor, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                if line.strip():
                    self._lines.append({"time": time.time(), "text": mask(line.rstrip())})
                    self._more.set()
        self._closed.set()
        self._more.set()

    def _store(self, stream: StreamWriter) -> None:
        while self._lines or not self._closed.is_set():
            self._more.wait()
            self._closed.wait(0.5)
            self._more.clear()
            with suppress(StorageError):
                stream.write([self._lines.popleft() for _ in range(len(self._lines))])
        self.stored.set()


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory: in our control group if that is counted, else in all."""
    counters = [Path("/proc/vmstat")]
    with suppress(OSError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
        counters.insert(0, Path(f"/sys/fs/cgroup{group}/memory.events"))
    for counter in counters:
        with suppress(OSError, KeyError):
            return int(dict(line.split() for line in counter.read_text().splitlines())["oom_kill"])
    return 0
