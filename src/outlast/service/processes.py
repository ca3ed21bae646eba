"""A run's `outlast run` process, which has a session of its own and so outlives the server.

It inherits a locked file and holds it until it exits. The lock is taken before the process exists, so whenever a
server dies, the next can tell whether the run has a process, and never starts a second.
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import IO

from outlast.job.paths import Kind, map_paths
from outlast.job.uploads import UPLOAD
from outlast.runs import Json
from outlast.runs.secrets import looks_secret, masker
from outlast.service.protocol import is_run_id
from outlast.service.rules import Rules, cores

# Anything else, the database's URL included, reaches a run only through the administrator's compute.env or secrets.
_INHERITED = """PATH HOME USER LOGNAME LANG LC_* TZ TMPDIR XDG_* VIRTUAL_ENV PYTHONPATH LD_LIBRARY_PATH CC DO_NOT_TRACK
    SSL_CERT_* *_CA_BUNDLE HTTP_PROXY HTTPS_PROXY NO_PROXY HF_* TORCH_* PYTORCH_* CUDA_* NCCL_* GLOO_* OMP_* MKL_*
    SLURM_CONF RAY_* KUBECONFIG KUBERNETES_* MODAL_* AZURE_*
    WANDB_* AWS_* OUTLAST_CACHE OUTLAST_HOST OUTLAST_STORAGE_PATIENCE"""
_OUTPUT_BYTES = 4000


def try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_alive(rules: Rules, run_id: str) -> bool:
    with suppress(FileNotFoundError), (rules.process_folder(run_id) / "lock").open("a") as lock:
        return not try_lock(lock)
    return False


def launch(rules: Rules, run_id: str, stored: Json, slots: list[int]) -> subprocess.Popen[bytes]:
    folder = rules.process_folder(run_id)
    # Workers import from their working folder and look for names in it, so it holds nothing of the user's.
    (workdir := folder / "start").mkdir(parents=True, exist_ok=True)
    job = runnable_job(rules, run_id, stored)
    if rules.gpus:
        visible = ",".join(rules.gpus[slot % len(rules.gpus)] for slot in slots)
        job["compute"]["env"] = job["compute"].get("env", {}) | {"CUDA_VISIBLE_DEVICES": visible}
    (workdir / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-P", "-m", "outlast", "run", "job.json", "--dir", rules.location(run_id)]
    with (folder / "lock").open("w") as lock, (folder / "output.txt").open("w") as output:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        process = subprocess.Popen(
            command,
            cwd=workdir,
            env=environment_for(rules, os.environ),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(str(process.pid))
    return process


def terminate(rules: Rules, run_id: str) -> None:
    """Only while `is_alive`, when the recorded id is certainly the run's."""
    with suppress(ValueError, ProcessLookupError):
        os.kill(int((rules.process_folder(run_id) / "lock").read_text()), signal.SIGTERM)


def last_output(rules: Rules, run_id: str) -> str:
    """What the process said last. A job that fails in set-up has no journal, and this is all that there is."""
    try:
        text = (rules.process_folder(run_id) / "output.txt").read_text(errors="replace")
    except FileNotFoundError:
        return ""
    text = masker(os.environ, rules.secrets)(text)
    return text.replace(f"{rules.inputs(run_id)}/", "")[-_OUTPUT_BYTES:].strip()


def runnable_job(rules: Rules, run_id: str, stored: Json) -> Json:
    """The submitted job, with this server's paths and the administrator's settings."""

    def placed(_key: str, kind: Kind, path: str) -> str:
        if path.startswith(UPLOAD):
            return f"{rules.inputs(run_id)}/{path.removeprefix(UPLOAD)}"
        return rules.location(path) if kind == "model" and is_run_id(path) else path

    job: Json = map_paths(stored, placed)
    compute = _for_ranks(rules.settings.get("compute", {}), job["compute"]["ranks"]) | job["compute"]
    return job | {"compute": compute, "trackers": rules.settings.get("trackers", {}) | job["trackers"]}


def _for_ranks(compute: Json, ranks: int) -> Json:
    """The administrator describes the machines. A job takes only as much of them as its ranks are charged for."""
    if most := compute.get("gpus_per_node"):
        nodes = math.ceil(ranks / most)
        return compute | {"nodes": nodes, "gpus_per_node": math.ceil(ranks / nodes)}
    return compute | {"nodes": min(compute["nodes"], ranks)} if "nodes" in compute else compute


def environment_for(rules: Rules, ours: Mapping[str, str]) -> dict[str, str]:
    inherited = {name for name in ours if any(fnmatchcase(name.upper(), pattern) for pattern in _INHERITED.split())}
    passed = {*rules.secrets, *(name for name in inherited if not looks_secret(name))}
    if rules.settings.get("compute", {}).get("launcher") == "modal":  # for submitting; they go no further
        passed |= {"MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET"}
    environment = {name: value for name, value in ours.items() if name in passed}
    if rules.settings.get("compute", {}).get("launcher", "local") == "local":
        environment.setdefault("OMP_NUM_THREADS", str(max(cores() // rules.slots, 1)))
    return environment
