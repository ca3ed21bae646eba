"""Pure functions that work out how an attempt or a try ended from its processes' exit statuses and reports."""

import math
import signal
from dataclasses import replace

from outlast.runs.journal import messages
from outlast.runs.journal.entries import Cause
from outlast.runs.journal.messages import ExitReport

SETTLE_SECONDS = 1.5
"""How long to wait for other ranks' reports after one whose cause may only be an effect of another rank's end."""

_OWN_FAULTS = (Cause.INPUT, Cause.FATAL, Cause.DAMAGED, Cause.FALLBACK, Cause.OUT_OF_MEMORY, Cause.ERROR)
_POSSIBLE_EFFECTS = (Cause.HUNG, Cause.BUDGET, Cause.REWIND, Cause.SIGNAL, Cause.PEER)
# The first of these that any rank shows explains the rest, because its peers fail once it has left. All of a rank's
# own faults share one place.
_PRECEDENCE = (
    Cause.UNSEEN,
    Cause.OVER_BUDGET,
    _OWN_FAULTS,
    Cause.KILLED,
    Cause.LOST,
    *_POSSIBLE_EFFECTS,
    Cause.COMPLETED,
)

LEFT_EARLY = ExitReport(Cause.ERROR, "exited with status 0 before its work was done")
ABANDONED = ExitReport(Cause.LOST, messages.ABANDONED)
# NCCL's watchdog aborts every rank that outlives a peer.
_ABORTED = ExitReport(Cause.ERROR, f"died of signal {signal.SIGABRT} ({signal.strsignal(signal.SIGABRT)})")
_STOPPED = ExitReport(Cause.SIGNAL)
_BY_STATUS = {
    0: LEFT_EARLY,
    -signal.SIGABRT: _ABORTED,
    -signal.SIGTERM: _STOPPED,
    -signal.SIGINT: _STOPPED,
    -signal.SIGUSR1: _STOPPED,
    -signal.SIGKILL: ExitReport(Cause.KILLED, "killed (SIGKILL)"),
    messages.STOPPED: _STOPPED,
    messages.LOST: ExitReport(Cause.LOST, "its machine or its supervisor went away"),
    messages.HUNG: ExitReport(Cause.HUNG, "stalled for longer than its limit; its stack is in the log"),
    messages.OVER_BUDGET: ExitReport(Cause.OVER_BUDGET, "did not end inside the budget, and was killed"),
    messages.NO_RUN_FOLDER: ExitReport(
        Cause.UNSEEN, "cannot see the run folder. Use a shared file system or an s3:// URL"
    ),
}


def report_from_status(status: int, oom_killed: bool = False) -> ExitReport:
    """Return the report for a process that wrote none, from its exit status, which is negative for a signal."""
    if status == -signal.SIGKILL and oom_killed:
        return ExitReport(Cause.OUT_OF_MEMORY, "killed for lack of memory")
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    if status < 0:
        return ExitReport(Cause.ERROR, f"died of signal {-status} ({signal.strsignal(-status)})")
    return ExitReport(Cause.ERROR, f"exited with status {status}")


def attempt_report(ranks: int, ended: dict[int, ExitReport], since_first_seconds: float) -> ExitReport | None:
    """Return the report of the rank that best explains an attempt's end, or None while it is too early to say.

    `ended` has the reports so far by rank, in the order in which they were seen. `since_first_seconds` is the time
    since the first rank ended without completing.
    """
    if not ended:
        return None
    rank = min(ended, key=lambda rank: _explanatory_order(ended[rank]))
    report = ended[rank]
    if len(ended) < ranks:
        may_be_an_effect = report.cause in _POSSIBLE_EFFECTS or report is _ABORTED
        if report.cause is Cause.COMPLETED or (may_be_an_effect and since_first_seconds < SETTLE_SECONDS):
            return None
    return replace(report, rank=rank)


def _explanatory_order(report: ExitReport) -> tuple[float, float]:
    """Return a key by which the report most likely to be the root cause sorts first: by cause, and then by time."""
    # A report without a time was made from an exit status. Of hangs, that is a rank's watchdog, which knows less than
    # a rank that names the missing peer.
    time = report.time or (math.inf if report.cause is Cause.HUNG else 0)
    if report is _ABORTED:
        return _PRECEDENCE.index(Cause.PEER) - 0.5, time
    return _PRECEDENCE.index(_OWN_FAULTS if report.cause in _OWN_FAULTS else report.cause), time
