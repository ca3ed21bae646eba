"""Calling Slurm's own programs, and the options that a job's settings stand for."""

import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from tenacity import Retrying, retry_if_result, stop_after_attempt

from outlast.errors import InputError
from outlast.job.settings.compute import Slurm
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.scheduler.interface import SchedulerError
from outlast.launchers.slurm import replies
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs import layout
from outlast.storage.store import Store
from outlast.system.gpus import VISIBLE_GPUS_VARIABLE

# The command comes as the script's arguments, so no shell ever reads a name or a path.
_BATCH_SCRIPT = '#!/bin/sh\nexec "$@"\n'
_VARIABLES_FOR_CLIENTS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_TIME_WARNING_SECONDS = 300
_EVAL_STARTUP_SECONDS = 600


def call(*argv: str, script: str = "") -> str:
    """Run one of Slurm's programs, with `script` as its input, and return its answer. A failure is a SchedulerError."""
    if not shutil.which(argv[0]):
        raise InputError(f"compute.launcher is slurm, and there is no {argv[0]} here. Run this on a login node.")
    # When Slurm ends or requeues the job that we are in, its signal also reaches the program under way. That program is
    # run again, unless it is sbatch, which may have submitted its job already.
    with_retries = Retrying(
        retry=retry_if_result(lambda result: result.returncode == -signal.SIGTERM),
        stop=stop_after_attempt(1 if argv[0] == "sbatch" else 3),
        retry_error_callback=lambda last_try: last_try.outcome.result(),  # type: ignore[union-attr]
    )
    result = with_retries(_run_program, argv, script)
    if result.returncode:
        raise SchedulerError(" ".join(result.stderr.split()) or f"{argv[0]} exited with status {result.returncode}")
    return result.stderr if "--test-only" in argv else result.stdout


def _run_program(argv: Sequence[str], script: str) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's programs without the environment variables that would change what it does or prints.

    Those describe the job that we are in, or the user's favourite listing, and must not shape other jobs and listings.
    """
    hidden_prefixes: tuple[str, ...] = ("SLURM_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_")
    if "SLURM_JOB_ID" in os.environ:
        hidden_prefixes += (VISIBLE_GPUS_VARIABLE,)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _VARIABLES_FOR_CLIENTS or not name.startswith(hidden_prefixes)
    }
    return subprocess.run(
        argv, input=script, env=environment, capture_output=True, text=True, errors="replace", start_new_session=True
    )


def sbatch_command(store: Store, name: str, options: Sequence[str], command: Sequence[str]) -> list[str]:
    """Return the sbatch command line that submits `command`. It reads its batch script from standard input."""
    log = log_file(store, job_id="%j")
    escaped_folder = str(log.parent).replace("%", "%%")
    return [
        "sbatch",
        *options,
        "--parsable",
        "--export=ALL",
        "--open-mode=append",
        f"--output={escaped_folder}/{log.name}",
        f"--job-name={name}",
        "/dev/stdin",
        *command,
    ]


def submit(store: Store, name: str, options: Sequence[str], command: Sequence[str]) -> str:
    """Submit a job that runs `command`, and return its id."""
    log_file(store, job_id="").parent.mkdir(parents=True, exist_ok=True)
    answer = call(*sbatch_command(store, name, options, command), script=_BATCH_SCRIPT)
    job_id = replies.submitted_id(answer)
    if not job_id:
        raise SchedulerError(f"sbatch named no job: {' '.join(answer.split())}")
    return job_id


def start_early(job: SlurmJob) -> None:
    """End the two minutes for which Slurm holds a requeued job back."""
    # A node dates its revoking of the last allocation to the second, and fails a launch that is not dated later.
    time.sleep(1.1)
    call("scontrol", "update", f"JobId={job.id}", "StartTime=now")


def start_step(node_count: int, *arguments: str) -> subprocess.Popen[bytes]:
    """Inside a job, start one process on each of `node_count` nodes. Their standard input closes when we exit."""
    sizes = [f"--nodes={node_count}", f"--ntasks={node_count}", "--ntasks-per-node=1"]
    argv = ["srun", "--export=ALL", "--mpi=none", *sizes, *arguments]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def log_file(store: Store, job_id: str) -> Path:
    """Return the file for a job's output: in the run folder, or in the working folder if the run is in a bucket."""
    folder = Path(store.location(layout.SLURM) if store.is_local else ".")
    return folder.absolute() / f"slurm-{job_id}.out"


def job_name(label: str, run_id: str, *suffixes: str) -> str:
    """Return the name `LABEL.RUN_ID`, by which a run's jobs are found again. An eval's job has a further suffix."""
    safe_label = re.sub(r"[^\w-]+", "_", label)
    return ".".join((safe_label, run_id, *suffixes))


def describe(job_id: str) -> SlurmJob | None:
    """Return a job in any state, or None once Slurm has forgotten it."""
    try:
        jobs = _list_jobs("--states=all", f"--jobs={job_id}")
    except SchedulerError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    return jobs[0] if jobs else None


def live_run_jobs(run_id: str) -> list[SlurmJob]:
    """Return the waiting and running jobs that hold a run's supervisor and ranks."""
    return [job for job in _live_jobs(run_id) if job.name.endswith(run_id)]


def live_eval_jobs(run_id: str) -> list[SlurmJob]:
    """Return the waiting and running jobs of a run's evals."""
    return [job for job in _live_jobs(run_id) if not job.name.endswith(run_id)]


def _live_jobs(run_id: str) -> list[SlurmJob]:
    """Return the waiting and running jobs whose names have the run's id after their first dot."""
    return [job for job in _list_jobs() if job.name.split(".")[1:2] == [run_id]]


def _list_jobs(*options: str) -> list[SlurmJob]:
    return replies.jobs(call("squeue", "--all", "--noheader", f"--Format={replies.LISTING_FORMAT}", *options))


def run_options(compute: Slurm) -> list[str]:
    """Return sbatch's options for the job that holds the supervisor and the ranks."""
    limit_minutes = None
    warning_seconds = _TIME_WARNING_SECONDS
    if compute.time_limit:
        limit_seconds = compute.time_limit.amount
        limit_minutes = math.ceil(limit_seconds / 60)
        warning_seconds = min(_TIME_WARNING_SECONDS, math.ceil(limit_seconds / 4))
    options = _as_options(
        nodes=compute.nodes,
        ntasks_per_node=1,
        cpus_per_task=compute.ranks_per_node * (compute.threads or 1),
        gpus_per_node=compute.gpus_per_node or None,
        partition=compute.partition,
        account=compute.account,
        qos=compute.qos,
        time=limit_minutes,
        # With `B:`, only the batch script is warned of the time limit. That is the supervisor, which passes it on.
        signal=f"B:USR1@{warning_seconds}",
    )
    return [*options, *compute.sbatch, "--requeue"]


def check_run(compute: Slurm) -> None:
    """Raise InputError if the cluster could never run a job with these settings."""
    partition, longest_seconds = _test_submission(run_options(compute), "compute")
    if compute.time_limit and compute.time_limit.amount > longest_seconds:
        longest_minutes = longest_seconds // 60
        problem = (
            f"compute.time_limit is {compute.time_limit}, and partition {partition} allows {longest_minutes:g}min."
        )
        raise InputError(f"{problem} Lower it: the run continues in the next allocation.", "compute.time_limit")


def eval_options(compute: Slurm, eval_compute: EvalCompute) -> list[str]:
    """Return sbatch's options for an eval's own job. Its `priority` is a QOS if it is a name, or else a nice value."""
    return _as_options(
        nodes=1,
        ntasks=1,
        cpus_per_task=eval_compute.cpus,
        gpus_per_node=eval_compute.gpus or None,
        partition=eval_compute.partition or compute.partition,
        account=compute.account,
        qos=eval_compute.priority if isinstance(eval_compute.priority, str) else compute.qos,
        nice=eval_compute.priority if isinstance(eval_compute.priority, int) else None,
        container_image=eval_compute.image,
    )


def checked_eval_options(compute: Slurm, name: str, eval_compute: EvalCompute, timeout_seconds: float) -> list[str]:
    """Return the options for an eval's job with a time limit that its partition allows, or raise InputError."""
    options = eval_options(compute, eval_compute)
    _, longest_seconds = _test_submission(options, f"evals.{name}.compute")
    minutes = math.ceil(min(timeout_seconds + _EVAL_STARTUP_SECONDS, longest_seconds) / 60)
    return [*options, f"--time={minutes}", "--no-requeue"]


def _as_options(**values: object) -> list[str]:
    """Turn `cpus_per_task=4` into `--cpus-per-task=4`, and leave out the values that are None."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def _test_submission(options: list[str], key: str) -> tuple[str | None, float]:
    """Ask Slurm whether it would accept a job, and return the partition that it would choose and its limit in seconds.

    A refusal is an InputError about the setting `key`. Slurm does not refuse a job that asks for more than the time
    limit, but leaves it in the queue for ever, so the caller must check that.
    """
    try:
        answer = call("sbatch", *options, "--test-only", "/dev/stdin", script=_BATCH_SCRIPT)
    except SchedulerError as error:
        raise InputError(f"Slurm refuses what {key} asks for ({' '.join(options)}): {error}.", key) from None
    partition = replies.chosen_partition(answer)
    if not partition:
        return None, math.inf
    time_limit = call("sinfo", "--noheader", f"--partition={partition}", "--format=%l")
    return partition, replies.time_limit_seconds(time_limit)
