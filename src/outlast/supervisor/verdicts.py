"""From how processes exited and what they said, to how an attempt or a try ended. Pure."""

import signal
from dataclasses import dataclass

from outlast.runs import tasks
from outlast.runs.entries import Json

_NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# The first of these that any rank shows explains the rest: its peers then fail because it has left.
_PRECEDENCE = ("unseen", "over_budget", "own", "killed", "lost", "hung", "budget", "signal", "peer", "completed")
_OWN = ("input", "fatal", "damaged", "out_of_memory", "error")
_MAY_BE_AN_ECHO = ("peer", "hung", "budget", "signal")
SETTLE_SECONDS = 1.5


@dataclass(frozen=True)
class Verdict:
    cause: str
    message: str = ""
    ending: Json | None = None


LEFT_EARLY = Verdict("error", "exited with status 0 before its work was done")


def of_process(status: int | None, ending: Json | None, oom_killed: bool = False) -> Verdict:
    if ending:
        return Verdict(ending["cause"], ending.get("message", ""), ending)
    assert status is not None
    if status == tasks.LOST:
        return Verdict("lost", "its machine or its supervisor went away")
    if -status in _NOTICES or status == tasks.STOPPED:
        return Verdict("signal")
    if status == -signal.SIGKILL:
        return (
            Verdict("out_of_memory", "killed for lack of memory")
            if oom_killed
            else Verdict("killed", "killed (SIGKILL)")
        )
    known = {
        0: LEFT_EARLY,
        tasks.HUNG: Verdict("hung", "stalled for longer than its limit; its stack is in the log"),
        tasks.OVER_BUDGET: Verdict("over_budget", "did not end inside the budget, and was killed"),
        tasks.NO_RUN_FOLDER: Verdict("unseen", "cannot see the run folder. Use a shared file system or an s3:// URL"),
    }
    died = f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    return known.get(status, Verdict("error", died))


def of_attempt(ranks: int, ended: dict[int, Verdict], since_first_seconds: float) -> Verdict | None:
    """None while it is too early to say. `since_first_seconds` counts from the first rank that did not complete."""

    def order(rank: int) -> tuple[int, float]:
        verdict = ended[rank]
        # Of equal causes the earliest; but a rank that names a missing one knows more than its watchdog.
        time = verdict.ending["time"] if verdict.ending else float("inf") if verdict.cause == "hung" else 0
        return _PRECEDENCE.index("own" if verdict.cause in _OWN else verdict.cause), time

    if not ended:
        return None
    rank = min(ended, key=order)
    first = ended[rank]
    if len(ended) < ranks and (
        first.cause == "completed" or (first.cause in _MAY_BE_AN_ECHO and since_first_seconds < SETTLE_SECONDS)
    ):
        return None
    return Verdict(first.cause, f"rank {rank}: {first.message}" if first.message else "", first.ending)
