"""Telling a run's supervisor that a container was killed for lack of memory.

Since Kubernetes 1.28 the kernel kills all of a container's processes at once, so none is left to report the cause. Only
the pod's status has it. Whoever can read that writes the report that a rank would have written.
"""

from datetime import datetime
from typing import NamedTuple

from outlast.launchers.kubernetes.status import terminations_by_index
from outlast.launchers.ranks import divide_ranks
from outlast.runs import layout
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.journal import Journal
from outlast.runs.journal.messages import ExitReport
from outlast.runs.journal.state import RunState
from outlast.storage.records import Json
from outlast.storage.store import Store

# Kubernetes rounds its times down to a second, and the supervisor's clock may be another node's.
_CLOCK_TOLERANCE_SECONDS = 2


class MemoryKill(NamedTuple):
    """A container that was killed for lack of memory: the index of its pod, and the Unix times of its life."""

    pod_index: int
    started: float
    finished: float


def memory_kills(pods: list[Json]) -> list[MemoryKill]:
    """Return the kills for lack of memory that these pods of a run's Job have met."""
    kills = []
    for index, terminations in terminations_by_index(pods).items():
        for termination in terminations:
            if termination.get("reason") == "OOMKilled" and termination.get("startedAt"):
                started = datetime.fromisoformat(termination["startedAt"]).timestamp()
                finished = datetime.fromisoformat(termination["finishedAt"]).timestamp()
                kills.append(MemoryKill(index, started, finished))
    return kills


def report_memory_kills(store: Store, state: RunState, kills: list[MemoryKill]) -> None:
    """Leave an exit report for the first rank of each container that was killed during the run's open attempt."""
    attempt = state.attempt
    if not attempt:
        return
    rank_counts = divide_ranks(attempt.ranks, state.job["compute"]["nodes"])
    for kill in kills:
        if kill.started <= attempt.started <= kill.finished + _CLOCK_TOLERANCE_SECONDS:
            rank = sum(rank_counts[: kill.pod_index])
            path = layout.exit_report(layout.attempt(attempt.number), f"rank-{rank}")
            if not store.exists(path):
                store.write_json(path, ExitReport(Cause.OUT_OF_MEMORY, "its container was killed for lack of memory"))


def fruitless_kills(state: RunState, kills: list[MemoryKill]) -> int:
    """Return how many times one pod has been killed since the run last saved, or last changed its plan to need less."""
    moments = [state.attempts[change["attempt"] - 1].started for change in state.changes if change["attempt"]]
    since = max([state.last_commit or 0, *moments])
    indexes = [kill.pod_index for kill in kills if kill.finished > since]
    return max(map(indexes.count, indexes), default=0)


class MemoryKillReporter:
    """Reports the kills of a run's pods each time that it is shown them. It reads the run only once there is a kill."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._journal: Journal | None = None

    def report(self, pods: list[Json]) -> int:
        """Report the pods' kills to the run's supervisor, and return the number of `fruitless_kills`."""
        kills = memory_kills(pods)
        if not kills:
            return 0
        self._journal = self._journal or Journal.open(self._store)
        self._journal.refresh()
        report_memory_kills(self._store, self._journal.state, kills)
        return fruitless_kills(self._journal.state, kills)
