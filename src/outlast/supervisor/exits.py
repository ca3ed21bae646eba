"""From how processes exited and what they said, to how an attempt or a try ended. Pure."""

import math
import signal
from dataclasses import replace

from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport

_NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_OWN = (Cause.INPUT, Cause.FATAL, Cause.DAMAGED, Cause.OUT_OF_MEMORY, Cause.ERROR)
_MAY_BE_AN_ECHO = (Cause.HUNG, Cause.BUDGET, Cause.REWIND, Cause.SIGNAL, Cause.PEER)
# The first of these that any rank shows explains the rest: its peers then fail because it has left.
_PRECEDENCE = (Cause.UNSEEN, Cause.OVER_BUDGET, _OWN, Cause.KILLED, Cause.LOST, *_MAY_BE_AN_ECHO, Cause.COMPLETED)
SETTLE_SECONDS = 1.5

LEFT_EARLY = ExitReport(Cause.ERROR, "exited with status 0 before its work was done")
ABANDONED = ExitReport(Cause.LOST, messages.ABANDONED)
# NCCL's watchdog aborts every rank that outlives a peer.
_ABORTED = ExitReport(Cause.ERROR, f"died of signal {signal.SIGABRT} ({signal.strsignal(signal.SIGABRT)})")
_BY_STATUS = {
    -signal.SIGABRT: _ABORTED,
    0: LEFT_EARLY,
    **dict.fromkeys((messages.STOPPED, *(-number for number in _NOTICES)), ExitReport(Cause.SIGNAL)),
    -signal.SIGKILL: ExitReport(Cause.KILLED, "killed (SIGKILL)"),
    messages.LOST: ExitReport(Cause.LOST, "its machine or its supervisor went away"),
    messages.HUNG: ExitReport(Cause.HUNG, "stalled for longer than its limit; its stack is in the log"),
    messages.OVER_BUDGET: ExitReport(Cause.OVER_BUDGET, "did not end inside the budget, and was killed"),
    messages.NO_RUN_FOLDER: ExitReport(
        Cause.UNSEEN, "cannot see the run folder. Use a shared file system or an s3:// URL"
    ),
}


def of_status(status: int, oom_killed: bool = False) -> ExitReport:
    """For a process that left no word."""
    if status == -signal.SIGKILL and oom_killed:
        return ExitReport(Cause.OUT_OF_MEMORY, "killed for lack of memory")
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    died = f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return ExitReport(Cause.ERROR, died)


def of_attempt(ranks: int, ended: dict[int, ExitReport], since_first_seconds: float) -> ExitReport | None:
    """None while it is too early to say. `since_first_seconds` counts from the first rank that did not complete."""

    def order(rank: int) -> tuple[float, float]:
        cause = ended[rank].cause
        # Of equal causes the earliest, and else the first that was seen to end. But a rank that names a missing one
        # knows more than its watchdog.
        time = ended[rank].time or (math.inf if cause is Cause.HUNG else 0)
        if ended[rank] is _ABORTED:
            return _PRECEDENCE.index(Cause.PEER) - 0.5, time
        return _PRECEDENCE.index(_OWN if cause in _OWN else cause), time

    if not ended:
        return None
    first = ended[rank := min(ended, key=order)]
    is_early = (first.cause in _MAY_BE_AN_ECHO or first is _ABORTED) and since_first_seconds < SETTLE_SECONDS
    return None if len(ended) < ranks and (first.cause is Cause.COMPLETED or is_early) else replace(first, rank=rank)
