"""Deciding whose turn it is. These are pure functions of everybody's unfinished runs, listed oldest first."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from outlast.server.queue.database import RunRow
from outlast.text import counted


class QueuePosition(NamedTuple):
    """Where a waiting run stands."""

    position: int
    """The run's place among everybody's waiting runs; 1 is next."""
    reason: str
    """A sentence that says why the run has not started."""


def in_start_order(unfinished: Sequence[RunRow]) -> Iterator[RunRow]:
    """Yield the waiting runs in the order in which they would start.

    The next run is the oldest one of the user who holds the fewest slots, counting the runs yielded so far. Among such
    users, the one whose last start is longest ago goes first.
    """
    slots_held: Counter[int] = Counter()
    waiting_by_user: dict[int, deque[RunRow]] = defaultdict(deque)
    for run in unfinished:
        if run.state == "queued":
            waiting_by_user[run.user_id].append(run)
        else:
            slots_held[run.user_id] += run.ranks
    users_by_last_start = sorted(waiting_by_user, key=lambda user_id: waiting_by_user[user_id][0].last_start)
    tie_breaker = count()
    heap = sorted((slots_held[user_id], next(tie_breaker), user_id) for user_id in users_by_last_start)
    while heap:
        slots, _, user_id = heapq.heappop(heap)
        run = waiting_by_user[user_id].popleft()
        yield run
        if waiting_by_user[user_id]:
            heapq.heappush(heap, (slots + run.ranks, next(tie_breaker), user_id))


def runs_to_start(unfinished: Sequence[RunRow], total_slots: int) -> Iterator[tuple[RunRow, list[int]]]:
    """Yield each run that can start now, with the numbers of the slots that it gets.

    Nothing overtakes a run that needs more slots than are free, or that run could wait for ever.
    """
    taken = {slot for run in unfinished for slot in run.slots}
    # After a restart with fewer slots, a run can hold a slot whose number no longer exists. It still counts.
    free_count = max(total_slots - len(taken), 0)
    free = [slot for slot in range(total_slots) if slot not in taken][:free_count]
    for run in in_start_order(_without_oversized(unfinished, total_slots)):
        if run.ranks > len(free):
            return
        yield run, free[: run.ranks]
        free = free[run.ranks :]


def queue_positions(unfinished: Sequence[RunRow], total_slots: int) -> dict[str, QueuePosition]:
    """Return each waiting run's place in the queue and the reason why it waits, by the run's id."""
    free_count = max(total_slots - sum(len(run.slots) for run in unfinished), 0)
    positions: dict[str, QueuePosition] = {}
    for position, run in enumerate(in_start_order(_without_oversized(unfinished, total_slots)), start=1):
        positions[run.id] = QueuePosition(position, _reason_for_waiting(position, run.ranks, free_count))
    oversized = [run for run in unfinished if run.state == "queued" and run.id not in positions]
    for position, run in enumerate(oversized, start=len(positions) + 1):
        reason = f"It needs {run.ranks} slots, and the server now has only {total_slots}."
        positions[run.id] = QueuePosition(position, reason)
    return positions


def _without_oversized(unfinished: Sequence[RunRow], total_slots: int) -> list[RunRow]:
    """Leave out the waiting runs that need more slots than exist, so that they block nobody.

    There can be such runs after the server has been restarted with fewer slots.
    """
    return [run for run in unfinished if run.ranks <= total_slots or run.slots]


def _reason_for_waiting(position: int, ranks: int, free_count: int) -> str:
    if position == 1:
        ahead = f"It is next, and needs {counted(ranks, 'slot')}"
    elif position == 2:
        ahead = "1 run is ahead of it"
    else:
        ahead = f"{counted(position - 1, 'run')} are ahead of it"
    if free_count == 0:
        return f"{ahead}; no slot is free."
    if free_count == 1:
        return f"{ahead}; 1 slot is free."
    return f"{ahead}; {counted(free_count, 'slot')} are free."
