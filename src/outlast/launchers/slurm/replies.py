"""Parsing what Slurm's programs print, in releases from 22.05 on. These functions are pure.

Sites add banners and warnings of their own, and other users' job names are any text, so only whole matches are read.
"""

import math
import re
from dataclasses import dataclass

_FIELDS = ("jobid", "state", "reason", "restartcnt", "preempttime", "exit_code", "batchhost", "name")
# A suffix with no width keeps squeue from cutting a field at 20 characters.
LISTING_FORMAT = ",".join(f"{name}:|" for name in _FIELDS)
_ROW = re.compile(r"^(\d+)\|(\w+)\|(.*?)\|(\d+)\|([^|\n]*)\|(-?\d+|\d+:\d+)\|([^|\n]*)\|(.*)\|$", re.MULTILINE)
_ENDED_STATES = "COMPLETED FAILED CANCELLED TIMEOUT PREEMPTED NODE_FAIL OUT_OF_MEMORY BOOT_FAIL DEADLINE SPECIAL_EXIT"
# squeue shows a passing flag, such as SIGNALING, in place of the state under it.
_RUNNING_STATES = "RUNNING SIGNALING RESIZING SUSPENDED STOPPED"
_WAITING_STATES = "PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD POWER_UP_NODE"
# Slurm's error number for output that cannot be opened is 4021, which it shows as signal 53.
_NO_OUTPUT_STATUS = -53


@dataclass(frozen=True)
class SlurmJob:
    """One row of squeue's listing."""

    id: str
    state: str
    reason: str
    """Why the job waits, or why it ended."""
    restarts: int
    """How many times the job has been requeued."""
    is_preempted: bool
    status: int
    """The batch script's exit status, negative for a signal."""
    host: str
    """The node that runs the batch script."""
    name: str

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING_STATES.split()

    @property
    def is_running(self) -> bool:
        """Whether the job has its nodes. This is False again once Slurm has begun to end the job."""
        return self.state in _RUNNING_STATES.split()

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES.split()

    @property
    def is_held_after_requeue(self) -> bool:
        """Whether the job is in the two minutes for which Slurm keeps a requeued job from starting."""
        return self.restarts > 0 and (self.state, self.reason) == ("PENDING", "BeginTime")

    @property
    def could_not_open_its_output(self) -> bool:
        return (self.state, self.status) == ("FAILED", _NO_OUTPUT_STATUS)


def jobs(listing: str) -> list[SlurmJob]:
    """Return the jobs in the output of `squeue --Format=LISTING_FORMAT`, passing over every other line."""
    return [
        SlurmJob(
            id=job_id,
            state=state,
            reason=reason,
            restarts=int(restarts),
            is_preempted=preempt_time[:1].isdigit(),  # A job that was not preempted has `N/A` in place of a date.
            status=_exit_status(exit_code),
            host=host,
            name=name,
        )
        for job_id, state, reason, restarts, preempt_time, exit_code, host, name in _ROW.findall(listing)
    ]


def _exit_status(exit_code: str) -> int:
    """Return squeue's exit code as an exit status, negative for a signal.

    squeue prints `status:signal`, or in release 22.05 the single number that wait(2) gives.
    """
    if ":" in exit_code:
        status, signal_number = map(int, exit_code.split(":"))
    else:
        status = (int(exit_code) >> 8) & 0xFF
        signal_number = int(exit_code) & 0x7F
    return -signal_number if signal_number else status


def submitted_id(answer: str) -> str | None:
    """Return the job's id in the output of `sbatch --parsable`, which adds the cluster's name if there are several."""
    ids = re.findall(r"^(\d+)(?:;\S+)?$", answer, re.MULTILINE)
    return ids[-1] if ids else None


def chosen_partition(answer: str) -> str | None:
    """Return the partition that the output of `sbatch --test-only` names, if it names one."""
    match = re.search(r"Job \d+ to start at .* in partition (\S+)", answer)
    return match[1] if match else None


def time_limit_seconds(answer: str) -> float:
    """Return the limit that `sinfo --format=%l` prints as `[days-][hours:]minutes:seconds`, or infinity for a word."""
    match = re.search(r"^(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", answer, re.MULTILINE)
    if not match:
        return math.inf
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return days * 86400 + hours * 3600 + minutes * 60 + seconds
