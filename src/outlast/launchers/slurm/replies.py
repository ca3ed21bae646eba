"""What Slurm's commands print, in releases from 22.05 on. Pure.

Sites add banners and warnings of their own, and other users' job names are any text, so only whole matches are read.
"""

import math
import re
from dataclasses import dataclass

_FIELDS = ("jobid", "state", "reason", "restartcnt", "preempttime", "exit_code", "batchhost", "name")
# A suffix with no width keeps squeue from cutting a field at 20 characters.
LISTING_FORMAT = ",".join(f"{name}:|" for name in _FIELDS)
_ROW = re.compile(r"^(\d+)\|(\w+)\|(.*?)\|(\d+)\|([^|\n]*)\|(-?\d+|\d+:\d+)\|([^|\n]*)\|(.*)\|$", re.MULTILINE)
_ENDED = "COMPLETED FAILED CANCELLED TIMEOUT PREEMPTED NODE_FAIL OUT_OF_MEMORY BOOT_FAIL DEADLINE SPECIAL_EXIT"
# squeue shows a passing flag, such as SIGNALING, in place of the state under it.
_RUNNING = "RUNNING SIGNALING RESIZING SUSPENDED STOPPED"
_WAITING = "PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD POWER_UP_NODE"
# Slurm's error number for output that cannot be opened is 4021, which it shows as signal 53.
_NO_OUTPUT = -53


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    reason: str
    restarts: int
    is_preempted: bool
    status: int
    """Negative for a signal."""
    host: str
    name: str

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING.split()

    @property
    def is_running(self) -> bool:
        """Not while it is being ended."""
        return self.state in _RUNNING.split()

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED.split()

    @property
    def is_held_after_requeue(self) -> bool:
        return self.restarts > 0 and (self.state, self.reason) == ("PENDING", "BeginTime")

    @property
    def could_not_open_its_output(self) -> bool:
        return (self.state, self.status) == ("FAILED", _NO_OUTPUT)


def jobs(listing: str) -> list[SlurmJob]:
    """From `squeue --Format=LISTING_FORMAT`."""
    return [
        SlurmJob(id, state, reason, int(restarts), preempted[:1].isdigit(), _status(code), host, name)
        for id, state, reason, restarts, preempted, code, host, name in _ROW.findall(listing)
    ]


def _status(exit_code: str) -> int:
    """From `status:signal`, or in 22.05 from the number that wait(2) gives."""
    if ":" in exit_code:
        status, number = map(int, exit_code.split(":"))
        return -number or status
    return -(int(exit_code) & 0x7F) or (int(exit_code) >> 8) & 0xFF


def submitted_id(answer: str) -> str | None:
    """From `sbatch --parsable`, which adds the cluster's name where there are several."""
    return next(reversed(re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE)), None)


def chosen_partition(answer: str) -> str | None:
    """From `sbatch --test-only`."""
    found = re.search(r"Job \d+ to start at .* in partition (\S+)", answer)
    return found[1] if found else None


def time_limit_seconds(answer: str) -> float:
    """From `sinfo --format=%l`: `[days-][hours:]minutes:seconds`, or a word where there is no limit."""
    if not (found := re.search(r"^(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", answer, re.MULTILINE)):
        return math.inf
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
