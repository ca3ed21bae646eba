"""Slurm's own commands, and the arguments that a job's settings stand for."""

import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from outlast.errors import InputError
from outlast.job.settings.compute import Slurm
from outlast.job.settings.evals import EvalCompute
from outlast.launchers.scheduler.submit import SchedulerError
from outlast.launchers.slurm import replies
from outlast.launchers.slurm.replies import SlurmJob
from outlast.runs import layout
from outlast.storage.store import Store

FOLDER = layout.SLURM
# The command comes as the script's arguments, so no shell ever reads a name or a path.
_SCRIPT = '#!/bin/sh\nexec "$@"\n'
_FOR_CLIENTS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_WARNING_SECONDS = 300
_EVAL_START_SECONDS = 600


def call(*argv: str, script: str = "") -> str:
    if not shutil.which(argv[0]):
        raise InputError(f"compute.launcher is slurm, and there is no {argv[0]} here. Run this on a login node.")
    # What describes the job that we are in, or the user's favourite listing, must not shape other jobs and listings.
    hidden: tuple[str, ...] = ("SLURM_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_")
    hidden += ("CUDA_VISIBLE_DEVICES",) * ("SLURM_JOB_ID" in os.environ)
    environment = {k: v for k, v in os.environ.items() if k in _FOR_CLIENTS or not k.startswith(hidden)}
    options = {"capture_output": True, "text": True, "errors": "replace", "start_new_session": True}
    # When Slurm ends or requeues the job that we are in, its signal also reaches the command under way.
    for _ in range(1 if argv[0] == "sbatch" else 3):
        done = subprocess.run(argv, input=script, env=environment, **options)  # type: ignore[call-overload]
        if done.returncode != -signal.SIGTERM:
            break
    if done.returncode:
        raise SchedulerError(" ".join(done.stderr.split()) or f"{argv[0]} exited with status {done.returncode}")
    return str(done.stderr if "--test-only" in argv else done.stdout)


def sbatch(store: Store, name: str, options: Sequence[str], command: Sequence[str]) -> list[str]:
    log = log_file(store, "%j")
    output = f"{str(log.parent).replace('%', '%%')}/{log.name}"
    ours = ["--parsable", "--export=ALL", "--open-mode=append", f"--output={output}", f"--job-name={name}"]
    return ["sbatch", *options, *ours, "/dev/stdin", *command]


def submit(store: Store, name: str, options: Sequence[str], command: Sequence[str]) -> str:
    """Returns the job's id."""
    log_file(store, "").parent.mkdir(parents=True, exist_ok=True)
    answer = call(*sbatch(store, name, options, command), script=_SCRIPT)
    if not (job_id := replies.submitted_id(answer)):
        raise SchedulerError(f"sbatch named no job: {' '.join(answer.split())}")
    return job_id


def start_early(job: SlurmJob) -> None:
    """End the two minutes for which Slurm holds a requeued job back."""
    # A node dates its revoking of the last allocation to the second, and fails a launch that is not dated later.
    time.sleep(1.1)
    call("scontrol", "update", f"JobId={job.id}", "StartTime=now")


def start_step(nodes: int, *arguments: str) -> subprocess.Popen[bytes]:
    """Inside a job: one process on each of that many nodes, with a standard input that closes when we exit."""
    places = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    argv = ["srun", "--export=ALL", "--mpi=none", *places, *arguments]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def log_file(store: Store, job_id: str) -> Path:
    return Path(store.location(FOLDER) if store.is_local else ".").absolute() / f"slurm-{job_id}.out"


def job_name(label: str, run_id: str, *more: str) -> str:
    """Jobs are found by the run's id in their name."""
    return ".".join((re.sub(r"[^\w-]+", "_", label), run_id, *more))


def describe(job_id: str) -> SlurmJob | None:
    """None once Slurm has forgotten it."""
    try:
        return next(iter(_listing("--states=all", f"--jobs={job_id}")), None)
    except SchedulerError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def live_jobs(run_id: str, of_evals: bool = False) -> list[SlurmJob]:
    jobs = [job for job in _listing() if run_id in job.name.split(".")[1:2]]
    return [job for job in jobs if job.name.endswith(run_id) != of_evals]


def _listing(*options: str) -> list[SlurmJob]:
    return replies.jobs(call("squeue", "--all", "--noheader", f"--Format={replies.LISTING_FORMAT}", *options))


def run_options(compute: Slurm) -> list[str]:
    """For the job of the supervisor and the ranks."""
    limit = compute.time_limit and compute.time_limit.amount
    options = _options(
        nodes=compute.nodes,
        ntasks_per_node=1,
        cpus_per_task=compute.ranks_per_node * (compute.threads or 1),
        gpus_per_node=compute.gpus_per_node or None,
        partition=compute.partition,
        account=compute.account,
        qos=compute.qos,
        time=limit and math.ceil(limit / 60),
        # B: is the supervisor alone, which passes it on.
        signal=f"B:USR1@{min(_WARNING_SECONDS, math.ceil(limit / 4)) if limit else _WARNING_SECONDS}",
    )
    return [*options, *compute.sbatch, "--requeue"]


def check_run(compute: Slurm) -> None:
    """Raises InputError if the cluster could never run it."""
    partition, longest = _try_out(run_options(compute), "compute")
    if compute.time_limit and compute.time_limit.amount > longest:
        problem = f"compute.time_limit is {compute.time_limit}, and partition {partition} allows {longest // 60:g}min."
        raise InputError(f"{problem} Lower it: the run continues in the next allocation.", "compute.time_limit")


def eval_options(compute: Slurm, own: EvalCompute) -> list[str]:
    return _options(
        nodes=1,
        ntasks=1,
        cpus_per_task=own.cpus,
        gpus_per_node=own.gpus or None,
        partition=own.partition or compute.partition,
        account=compute.account,
        qos=own.priority if isinstance(own.priority, str) else compute.qos,
        nice=own.priority if isinstance(own.priority, int) else None,
        container_image=own.image,
    )


def timed_eval_options(compute: Slurm, name: str, own: EvalCompute, timeout_seconds: float) -> list[str]:
    _, longest = _try_out(options := eval_options(compute, own), f"evals.{name}.compute")
    minutes = math.ceil(min(timeout_seconds + _EVAL_START_SECONDS, longest) / 60)
    return [*options, f"--time={minutes}", "--no-requeue"]


def _options(**values: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]


def _try_out(options: list[str], key: str) -> tuple[str | None, float]:
    """The partition that Slurm would choose, and its longest time in seconds: it queues a longer job for ever."""
    try:
        answer = call("sbatch", *options, "--test-only", "/dev/stdin", script=_SCRIPT)
    except SchedulerError as error:
        raise InputError(f"Slurm refuses what {key} asks for ({' '.join(options)}): {error}.", key) from None
    if not (partition := replies.chosen_partition(answer)):
        return None, math.inf
    return partition, replies.time_limit_seconds(call("sinfo", "--noheader", f"--partition={partition}", "--format=%l"))
