"""Whose turn it is. A slot holds one rank."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from outlast.text import counted


def in_turn(unfinished: Sequence[Any]) -> Iterator[Any]:
    """The waiting runs among `unfinished` (oldest first), in the order in which they would start.

    Next is the user who holds the fewest slots, and of those the one whose last start is longest ago.
    """
    held: Counter[int] = Counter()
    waiting: dict[int, deque[Any]] = defaultdict(deque)
    for run in unfinished:
        if run.state == "queued":
            waiting[run.user_id].append(run)
        else:
            held[run.user_id] += run.ranks
    by_last_start = sorted(waiting, key=lambda user: waiting[user][0].last_start)
    ticket = count()
    line = sorted((held[user], next(ticket), user) for user in by_last_start)
    while line:
        slots, _, user = heapq.heappop(line)
        yield (run := waiting[user].popleft())
        if waiting[user]:
            heapq.heappush(line, (slots + run.ranks, next(ticket), user))


def to_start(unfinished: Sequence[Any], slots: int) -> Iterator[tuple[Any, list[int]]]:
    """Runs to start now, each with its slots. Nothing overtakes a run that needs more than are free, or it could
    wait for ever. One that needs more than there are, since a restart with fewer, waits aside."""
    taken = {slot for run in unfinished for slot in run.slots}
    free = [slot for slot in range(slots) if slot not in taken][: max(slots - len(taken), 0)]
    for run in in_turn([run for run in unfinished if run.ranks <= slots or run.slots]):
        if run.ranks > len(free):
            return
        yield run, free[: run.ranks]
        free = free[run.ranks :]


def waits(unfinished: Sequence[Any], slots: int) -> dict[str, tuple[int, str]]:
    """For each waiting run, its place in the queue and why it has not started."""
    free = max(slots - sum(len(run.slots) for run in unfinished), 0)
    room = f"{counted(free, 'slot') if free else 'no slot'} {'are' if free > 1 else 'is'} free"
    found: dict[str, tuple[int, str]] = {}
    for place, run in enumerate(in_turn([run for run in unfinished if run.ranks <= slots or run.slots]), 1):
        ahead = f"{counted(place - 1, 'run')} {'is' if place == 2 else 'are'} ahead of it"
        found[run.id] = (
            place,
            f"{ahead if place > 1 else 'It is next, and needs ' + counted(run.ranks, 'slot')}; {room}.",
        )
    aside = (run for run in unfinished if run.state == "queued" and run.id not in found)
    for place, run in enumerate(aside, len(found) + 1):
        found[run.id] = place, f"It needs {run.ranks} slots, and the server now has only {slots}."
    return found
